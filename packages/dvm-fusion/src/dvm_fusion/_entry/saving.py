"""A plan on torch's ahead-of-time route, which pickles it. Only that route imports this module.

Saved files name `restore` and each backend's `load`, so those keep their places and their arguments.
"""

import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor.output_code import OutputCode

from .. import _vm
from .._ir import serialize
from .._ir.plan import Contraction, Plan
from .._loader import LoadedPlan
from .._options import Options
from .._version import __version__

# Takes a plan, and the options and the mode as torch.compile was given them.
Load = Callable[[Plan, dict[str, Any], str | None], LoadedPlan]


@contextlib.contextmanager
def bundling() -> Iterator[None]:
    """What is saved is an entry of AOTAutograd's cache, whose key knows no backend. So none may match."""
    with (
        autograd_config.patch(enable_autograd_cache=True, enable_remote_autograd_cache=False),
        torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex),  # type: ignore[attr-defined]
    ):
        yield


class SavedPlan(OutputCode):
    def __init__(
        self, loaded: LoadedPlan, written: bytes, load: Load, given: dict[str, Any], mode: str | None
    ) -> None:
        """`written` has a flag for each input if the function updates any, and is empty otherwise."""
        self._boxed_call, self._loaded, self._written, self._how = True, loaded, written, (load, given, mode)

    def __call__(self, inputs: Any) -> Any:
        if self._written and _vm.overlaps(tuple(inputs), self._written):
            raise ValueError(
                "this function updates a tensor in place that shares memory with another argument. It was "
                "compiled ahead of time for separate tensors: pass a clone of one of them"
            )
        return self._loaded.runner(inputs)

    def __deepcopy__(self, _: Any = None) -> "SavedPlan":
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> Any:
        objects: list[Any] = []
        text, options = serialize.to_json(self._loaded.plan, objects), self._loaded.options
        header = {
            "format": serialize.VERSION,
            "version": __version__,
            "isa": options.isa,
            "written": self._written,
        }
        return restore, (header, text, objects, *self._how)

    def prepare_for_serialization(self) -> None:
        """`__reduce__` does it all."""

    def post_compile(self, *_: Any, **__: Any) -> None:
        """So does `restore`."""

    def set_triton_bundle(self, triton_bundle: Any) -> None:
        """There is no Triton code."""


def restore(
    header: dict[str, Any], text: str, objects: list[Any], load: Load, given: dict[str, Any], mode: str | None
) -> SavedPlan:
    if header["format"] != serialize.VERSION:
        raise ValueError(
            f"this function was saved by dvm-fusion {header['version']} in format {header['format']}, and "
            f"dvm-fusion {__version__} reads format {serialize.VERSION}: compile and save it again"
        )
    plan = serialize.from_json(text, objects)
    operations = (step.operation for step in plan.all_steps() if isinstance(step, Contraction))
    if packings := {packing for each in operations if (packing := getattr(each, "packing", None))}:
        needs_bfloat16, isa = any(packing.kr == 2 for packing in packings), header["isa"]
        if isa not in _vm.INSTRUCTION_SETS or (needs_bfloat16 and not Options(isa=isa).multiplies_bfloat16):
            raise ValueError(
                f"this function's weights are frozen for {isa}{' with bfloat16' * needs_bfloat16}, which "
                "this processor lacks: compile it here, or without the option 'freezing'"
            )
        given = given | {"isa": isa}
    return SavedPlan(load(plan, given, mode), header["written"], load, given, mode)
