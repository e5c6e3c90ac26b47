"""The backend's options: dvm-fusion's, and those of the native tier."""

import os
from dataclasses import dataclass
from typing import Any, ClassVar

from dvm_fusion._extension import options

CAPTURE_OPTION = options.CAPTURE_OPTION


def _log_path(name: str, value: Any, _: bool) -> str:
    path = os.path.abspath(os.fsdecode(value))
    open(path, "a").close()  # a bad path is reported now, not at each launch
    return path


@dataclass(frozen=True)
class Options(options.Options):
    backend: ClassVar[str] = "inductor_npu"

    tier: str = options.setting("auto", options.one_of("auto", "vm", "native"), "INDUCTOR_NPU_TIER")
    autotune: bool = options.setting(True, options.flag)
    check_layout: bool = options.setting(False, options.flag)
    check_accuracy: bool = options.setting(False, options.flag)
    debug_log: str | None = options.setting(None, _log_path)

    @property
    def generates_code(self) -> bool:
        return self.tier == "native" or (self.tier == "auto" and self.mode.startswith("max-autotune"))

    @property
    def tunes_contractions(self) -> bool:
        return self.autotune and self.mode.startswith("max-autotune")

    @property
    def watches(self) -> bool:
        return bool(self.check_accuracy or self.check_layout or self.debug_log)
