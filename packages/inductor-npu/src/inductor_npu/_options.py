"""The backend's own options. Any other key of `options` is one of Inductor's settings."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

TIERS = ("auto", "vm", "native")


class Options(NamedTuple):
    tier: str | None = None  # None: INDUCTOR_NPU_TIER decides, when a kernel is loaded
    autotune: bool = True
    check_layout: bool = False
    check_accuracy: bool = False
    debug_log: str | None = None

    def chosen_tier(self) -> str:
        tier = self.tier or os.environ.get("INDUCTOR_NPU_TIER") or "auto"
        if tier not in TIERS:
            setting = "the option 'tier'" if self.tier else "INDUCTOR_NPU_TIER"
            raise ValueError(f"{setting} must be one of {', '.join(TIERS)}, not {tier!r}")
        return tier


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    own = {name: value for name, value in given.items() if name in Options._fields}
    for name, value in own.items():
        if isinstance(Options._field_defaults[name], bool) and not isinstance(value, bool):
            raise TypeError(f"the option {name!r} must be True or False, not {value!r}")
    if own.get("debug_log") is not None:
        path = own["debug_log"] = os.path.abspath(os.fsdecode(own["debug_log"]))
        open(path, "a").close()  # a bad path is reported now, not at each launch
    options = Options(**own)
    options.chosen_tier()
    return options, {name: value for name, value in given.items() if name not in own}
