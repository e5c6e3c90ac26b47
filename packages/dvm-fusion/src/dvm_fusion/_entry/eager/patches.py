"""What is changed in torch for as long as any thread records. Each change acts only on those threads."""

import functools
import sys
import threading
from typing import Any

import torch

from .watched import this_thread


class _EagerStance:
    """Has `torch.compile` leave its functions to Python, which is then recorded too.

    `torch.compiler.set_stance` would do that for all threads, and import Dynamo. So this stands in for the
    stance's field instead. It also waits on `sys.meta_path`, in case the function imports Dynamo.
    """

    def __get__(self, stance: Any, owner: Any = None) -> Any:
        own = getattr(stance, "__dict__", {}).get("stance", "default")
        return "force_eager" if this_thread.is_watching else own

    def __set__(self, stance: Any, value: str) -> None:
        stance.__dict__["stance"] = value

    def find_spec(self, *_: Any) -> None:
        _set_stance_field(self)


def _set_stance_field(field: Any) -> bool:
    if owner := getattr(sys.modules.get("torch._dynamo.eval_frame"), "DynamoStance", None):
        owner.stance = field
    return owner is not None


@functools.cache
def _encoding_padded_batches_in_eager(forward: Any) -> Any:
    """In eval mode, eager's encoder skips the padding and gives zeros for it, unless a mode is on."""

    @functools.wraps(forward)
    def patched(
        self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Any:
        call = functools.partial(forward, self, src, mask, src_key_padding_mask, is_causal)
        if not this_thread.is_watching or self.training or src_key_padding_mask is None:
            return call()
        modes = this_thread.modes
        try:
            modes.stop("nn.TransformerEncoder has a padding mask, and runs on nested tensors")
            return call()
        finally:
            modes.start()

    return patched


class _Patches:
    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._stance: Any = _EagerStance()
        self._encoder: Any = torch.nn.TransformerEncoder

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._forward = self._encoder.forward
                self._encoder.forward = _encoding_padded_batches_in_eager(self._forward)
                if not _set_stance_field(self._stance):
                    sys.meta_path.insert(0, self._stance)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._encoder.forward = self._forward
                _set_stance_field("default")
                if self._stance in sys.meta_path:  # a new list, since another thread may be importing
                    sys.meta_path = [finder for finder in sys.meta_path if finder is not self._stance]


patches = _Patches()
