"""Seeing every write to a frozen weight.

A tensor's version does not tell: fused optimizers, batch norm's statistics, `.data` and inference mode all
leave it as it is. So a weight's storage is marked as copy-on-write, and torch clears that mark before any of
them writes.
"""

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._torch import (
    address_of,
    has_storage_to_itself,
    is_copy_on_write,
    is_strided,
    make_copy_on_write,
    swap_memory,
)

_MEMORY_MAP = Path("/proc/self/maps")


class Watch:
    """It lives until its storage is freed, or is found to have been written."""


_watches: WeakKeyDictionary[torch.UntypedStorage, Watch] = WeakKeyDictionary()
_mappings: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()


def safetensors_mapping(address: int) -> range | None:
    """The private mapping of such a file in which the address lies, as `from_pretrained` leaves weights."""
    for line in _MEMORY_MAP.read_text(errors="surrogateescape").splitlines() if _MEMORY_MAP.exists() else ():
        span, rights, _, _, _, *name = line.split(maxsplit=5)
        addresses = range(*(int(bound, 16) for bound in span.split("-")))
        if address in addresses and rights.endswith("p") and name and Path(name[0]).is_file():
            with open(name[0], "rb") as file:
                # The file starts with the length of a header, and then its JSON.
                return addresses if file.read(9)[8:] == b"{" else None
    return None


def _is_hidden_from_numpy(weight: torch.Tensor) -> bool:
    """An array writes without asking torch. Making one takes away the storage's right to be resized."""
    return weight.untyped_storage().resizable() or has_storage_to_itself(weight)


def _mark(weight: torch.Tensor) -> bool:
    """A new mark hides the last write from those who watched before, so their watch is ended first."""
    if is_copy_on_write(weight):
        return True
    _watches.pop(weight.untyped_storage(), None)
    return make_copy_on_write(weight)


def can_be_watched(weight: Any) -> bool:
    """True also for a value that has no memory on the CPU."""
    if type(weight) not in (torch.Tensor, torch.nn.Parameter) or not is_strided(weight) or not weight.is_cpu:
        return True
    return _is_hidden_from_numpy(weight) and (_mark(weight) or bool(safetensors_mapping(address_of(weight))))


def watch(weight: torch.Tensor) -> Watch | None:
    """The weight is unchanged while the result lives and `is_copy_on_write(weight)` holds. Hold it weakly.

    None if writes to this weight cannot be seen.
    """
    if not can_be_watched(weight):
        return None
    storage = weight.untyped_storage()
    if not is_copy_on_write(weight):
        # Only torch's own memory can be marked. The mapping is kept, since another thread may be reading it.
        swap_memory(storage, mapped := storage.clone())
        _mappings[storage] = mapped
        _mark(weight)
    return _watches.setdefault(storage, Watch())
