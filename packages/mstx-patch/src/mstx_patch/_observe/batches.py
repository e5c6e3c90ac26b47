"""Noting what each call of a model is given: how many samples and tokens, and how much padding."""

import functools
import inspect
from collections.abc import Mapping
from time import perf_counter_ns as now
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch._C import _is_tracing
from torch._C._functorch import is_functorch_wrapped_tensor

from .._format import BATCH, PADDING, READING, Module, event_head
from .._inspect.names import unwrapped
from .._record.recorder import local, recorder
from .._record.sinks import accelerator_in_use, is_capturing
from .intercept import Args, Keywords

# Each mask's name, and whether it is nonzero for padding rather than for tokens.
_MASKS = {"attention_mask": False, "src_key_padding_mask": True, "key_padding_mask": True}
_TOKEN_TYPES = (torch.int64, torch.int32)
# Reading a mask costs more than a range does, so only the first are all read.
FIRST_MASKS = 64
THEN_ONE_MASK_IN = 7


class Batches:
    """Those of one model, or of one part that the job calls itself."""

    def __init__(self, module: nn.Module, name: Module) -> None:
        self._name = name
        code = getattr(inspect.unwrap(getattr(unwrapped(module), "forward", len)), "__code__", None)
        parameters = code.co_varnames[1 : code.co_argcount] if code else ()
        self._mask_places = [(place, each) for place, each in enumerate(parameters) if each in _MASKS]
        self._shape: object = None
        self._head = _head(name, (), False)
        self._masks = 0
        # Of a mask on a device: an event, and the arguments for `_write_padding` once it has passed.
        self._unread: tuple[Any, Tensor, int, bool, int] | None = None

    def note(self, args: Args, keywords: Keywords) -> None:
        if _is_tracing():  # torch.jit.trace would put our look at a shape into its graph.
            return
        named: Mapping[Any, Any] = keywords
        # Subclasses are left alone, since asking for their shape may run the job's own code.
        if not args or type(inputs := args[0]) is not Tensor or inputs.is_nested:
            inputs, named = _find_inputs(args, keywords)
        shape = () if inputs is None else inputs.shape
        if shape != self._shape:
            self._shape = shape
            self._head = _head(self._name, shape, inputs is not None and inputs.dtype in _TOKEN_TYPES)
        events = recorder.events
        events += (self._head, local.thread.track, now(), 0)
        if named or self._mask_places:
            placed = [(name, args[place]) for place, name in self._mask_places if place < len(args)]
            for name, mask in placed or ((name, named.get(name)) for name in _MASKS):
                # With a cache, the mask also covers the earlier tokens, and is longer than the input.
                if _is_plain(mask) and mask.dim() == 2 and set(mask.shape) <= set(shape[:2]):
                    self._read_mask(mask, _MASKS[name])
                    break

    def _read_mask(self, mask: Tensor, marks_padding: bool) -> None:
        if is_functorch_wrapped_tensor(mask):  # Under vmap, its values cannot be read.
            return
        self._masks += 1
        weight = 1 if self._masks <= FIRST_MASKS else THEN_ONE_MASK_IN
        device = None if mask.is_cpu else accelerator_in_use()
        if self._masks % weight or not (
            mask.is_cpu or (hasattr(device, "Event") and not is_capturing(device))
        ):
            return
        # No mode of the job's may see these operators.
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if device is None:
                _write_padding(mask.count_nonzero(), mask.numel(), marks_padding, weight)
            elif self._unread is None or self._unread[0].query():
                if self._unread is not None:
                    _write_padding(*self._unread[1:])
                # The count is read at a later call, so that the host does not wait for the device.
                count, copied = mask.count_nonzero().to("cpu", non_blocking=True), device.Event()
                copied.record()
                self._unread = copied, count, mask.numel(), marks_padding, weight


def _write_padding(nonzero: Tensor, places: int, marks_padding: bool, weight: int) -> None:
    padding = int(nonzero) if marks_padding else places - int(nonzero)
    head = event_head("M", PADDING, READING, args={"padding": padding * weight, "of": places * weight})
    recorder.emit(head, local.thread.track, now(), 0)


def _is_plain(value: Any) -> TypeGuard[Tensor]:
    return type(value) is Tensor and not value.is_nested


def _find_inputs(args: Args, keywords: Keywords) -> tuple[Any, Mapping[Any, Any]]:
    """The tensor whose shape is the batch's, or None; and the arguments that have names."""
    first = args[0] if args else next(iter(keywords.values()), None)
    named = {**first, **keywords} if isinstance(first, Mapping) else keywords
    candidates = [named.get("input_ids"), *args, *named.values()]
    # A pair of inputs and labels, but not a list of images.
    if type(first) in (list, tuple) and len({each.dim() for each in first[:4] if _is_plain(each)}) > 1:  # type: ignore[index]
        candidates.insert(0, first[0])  # type: ignore[index]
    return next(filter(_is_plain, candidates), None), named


@functools.lru_cache(maxsize=1024)
def _head(name: Module, shape: tuple[int, ...], integers: bool) -> bytes:
    args: dict[str, Any] = {"model": name.model, "shape": list(shape)}
    return event_head(
        "M",
        BATCH,
        READING,
        args=args | ({"part": name.path} if name.path else {}) | ({"ids": True} if integers else {}),
    )
