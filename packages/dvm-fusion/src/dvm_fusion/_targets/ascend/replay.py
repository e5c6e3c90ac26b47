"""`mode="reduce-overhead"`: a stretch is captured once for each size, and then replayed."""

import threading
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._ir.reference import memory_of
from ..._ir.sizes import is_dense
from ..._torch import reinterpret_tensor, storage_identity
from . import runtime

MOST_SIZES = 16  # that one stretch is captured for
_MOST_COUNTED = 1024  # sizes that have not recurred yet


def warn_uncaptured(reason: str) -> None:
    warnings.warn(f"this graph runs without torch.npu.graph, since {reason}", stacklevel=1)


class _Pool:
    """The memory that all captures on one device share.

    That is safe because they run one at a time, and what a replay leaves there is copied out before the next.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()  # a pool ends with its last graph
        self._stream: Any = None
        self._stream_id = 0

    def follow_last_replay(self, device: torch.device) -> None:
        if (current := runtime.stream_id(device)) != self._stream_id or self._stream is None:
            stream = runtime.npu().current_stream(device)
            if self._stream is not None:
                stream.wait_stream(self._stream)
            self._stream, self._stream_id = stream, current


_pools: dict[torch.device, _Pool] = defaultdict(_Pool)


class _Capture:
    def __init__(
        self, run: Callable[..., Any], inputs: Sequence[Any], moving: set[int], device: torch.device
    ) -> None:
        """The `moving` inputs are copied into place for each replay. The others are read where they are."""
        with torch.inference_mode(False), torch.no_grad():  # so that an update is counted
            spans = {at: memory_of(inputs[at]).clone() for at in moving}
            self._copies = {
                at: span.as_strided(inputs[at].shape, inputs[at].stride()) for at, span in spans.items()
            }
        self._spans = {
            at: None if is_dense(x.shape, x.stride()) else spans[at] for at, x in self._copies.items()
        }
        given = [self._copies.get(at, x) for at, x in enumerate(inputs)]
        npu, pool = runtime.npu(), _pools[device]
        self._graph, stream = npu.NPUGraph(), runtime.capture_stream(device)
        own, other = npu.current_stream(), next(iter(pool.graphs), None)
        try:
            with npu.graph(self._graph, other and other.pool(), stream, capture_error_mode="thread_local"):
                self._outputs = run(*given)
        finally:
            npu.set_stream(own)  # torch_npu does not go back to it if the capture fails to begin or to end
        pool.graphs.add(self._graph)
        tensors = [x for x in self._outputs if torch.is_tensor(x) and x.numel()]
        if any(x.device != device for x in tensors):
            raise RuntimeError("a result is not on the device, where no replay would compute it again")
        self._updated = [at for at, copy in self._copies.items() if copy._version]
        owners = {
            storage_identity(x): (at, x.storage_offset()) for at, x in enumerate(given) if torch.is_tensor(x)
        }
        self._wholes: list[torch.Tensor] = []
        self._makers = [
            self._maker(x, owners, Counter(map(storage_identity, tensors))) for x in self._outputs
        ]
        self._held = given  # a storage's identity is its own only while it lives

    def _maker(self, output: Any, owners: dict[int, Any], users: Counter[int]) -> Callable[..., Any]:
        """The next replay overwrites the captured results, so the caller gets copies that alias alike.

        What it returns takes the inputs, followed by the copies of `_wholes`.
        """
        if not torch.is_tensor(output):
            return lambda _: output
        if not output.numel():
            return lambda _: torch.empty_like(output)
        storage, layout = storage_identity(output), (tuple(output.shape), output.stride())
        if storage not in owners:
            if not runtime.is_plain(output) or (users[storage] == 1 and output.is_contiguous()):
                return lambda _: output.clone()
            self._wholes.insert(0, output.new_empty(0).set_(output.untyped_storage()))
            owners[storage] = -len(self._wholes), 0
        at, start = owners[storage]
        offset = output.storage_offset() - start
        return lambda bases: reinterpret_tensor(bases[at], *layout, offset)

    def __call__(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        for at, span in self._spans.items():
            self._copies[at].copy_(inputs[at]) if span is None else span.copy_(memory_of(inputs[at]))
        self._graph.replay()
        for at in self._updated:
            inputs[at].copy_(self._copies[at])
        bases = (*inputs, *[whole.clone() for whole in self._wholes])
        return tuple([make(bases) for make in self._makers])


class _OneSize:
    def __init__(self) -> None:
        self.calls = 0
        self.capture: _Capture | None = None
        self.addresses: list[int] = []
        self.moving: set[int] = set()


class Replaying:
    """Stands in for a stretch's runner. The first call builds the kernels, and the second captures them.

    With symbols, the second call builds kernels for its very sizes, and the third captures those.
    """

    def __init__(self, run: Callable[..., Any], *, is_dynamic: bool) -> None:
        self._run, self._is_dynamic, self._is_refused = run, is_dynamic, False
        self._sizes: dict[Any, _OneSize] = {}
        self._captured = 0
        self._device: Any = None
        self._tensors: list[int] = []  # positions among the inputs
        self._others: list[int] = []

    def _learn(self, inputs: Sequence[Any]) -> None:
        self._tensors = [at for at, x in enumerate(inputs) if torch.is_tensor(x)]
        self._others = [at for at, x in enumerate(inputs) if not torch.is_tensor(x)]
        devices = (inputs[at].device for at in self._tensors if not inputs[at].is_cpu)
        self._device = next(devices, torch.device("npu", runtime.npu().current_device()))

    def __call__(self, *inputs: Any) -> Any:
        if self._is_refused or runtime.is_capturing():
            return self._run(*inputs)
        if self._device is None:
            self._learn(inputs)
        pool = _pools[self._device]
        with pool.lock, torch.no_grad(), runtime.on_device(self._device):
            key = tuple([inputs[at] for at in self._others])
            if self._is_dynamic:  # an operator's sizes need not all be among its arguments
                key += tuple([(inputs[at].shape, inputs[at].stride()) for at in self._tensors])
            if len(self._sizes) >= _MOST_COUNTED:
                self._sizes = {key: size for key, size in self._sizes.items() if size.calls > 1}
            size = self._sizes.get(key) or self._sizes.setdefault(key, _OneSize())
            if size.calls == 1 and self._captured == MOST_SIZES:
                return self._run(*inputs)
            size.calls += 1
            self._captured += size.calls == 2
            with runtime.static_kernels(self._is_dynamic and size.calls > 1):
                if self._update_capture(size, inputs):
                    pool.follow_last_replay(self._device)
                    return size.capture(inputs)  # type: ignore[misc]
                return self._run(*inputs)

    def _update_capture(self, size: _OneSize, inputs: Sequence[Any]) -> bool:
        """Returns whether the size has a capture that suits these inputs."""
        before, size.addresses = size.addresses, [inputs[at].data_ptr() for at in self._tensors]
        if size.calls <= 1 + self._is_dynamic:
            return False
        moved = {at for at, old, new in zip(self._tensors, before, size.addresses, strict=True) if old != new}
        changing = self._tensors if size.capture is None else moved | size.moving
        # Attention's backward gets its seed on the CPU from a forward that was not captured.
        if any(inputs[at].device != self._device for at in changing) or not all(
            runtime.is_plain(inputs[at]) for at in moved | size.moving
        ):
            size.capture = None
        elif size.capture is None or not moved <= size.moving:
            size.capture, size.moving = None, size.moving | moved
            try:
                size.capture = _Capture(self._run, inputs, size.moving, self._device)
            except RuntimeError as error:  # a capture only records, so the call can still be made without one
                self._is_refused = True
                warn_uncaptured(f"the capture failed: {error}")
        return size.capture is not None
