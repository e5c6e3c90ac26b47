"""Telling which memory can change without torch's knowing, as that which NumPy shares."""

from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

import torch

from ..._targets.host.watching import safetensors_mapping
from ..._torch import address_of, has_storage_to_itself

# The storages whose pointer a fused function has taken. The program may keep it for a later call.
POINTED_AT: WeakSet[torch.UntypedStorage] = WeakSet()
_is_mapped: WeakKeyDictionary[torch.UntypedStorage, bool] = WeakKeyDictionary()
# Each mapping that was found, for as long as a storage keeps it in place.
_mappings: WeakValueDictionary[range, torch.UntypedStorage] = WeakValueDictionary()


def is_exposed(tensor: torch.Tensor, storage: torch.UntypedStorage) -> bool:
    """For a storage that cannot be resized. That is so for foreign memory, and once an array was made.

    Pretrained weights are foreign memory too, but only torch refers to their mapping.
    """
    if (is_mapped := _is_mapped.get(storage)) is None:
        address = address_of(tensor)
        if any(address in addresses for addresses in list(_mappings)):
            is_mapped = _is_mapped[storage] = True
        # Reading the process's memory map takes a millisecond, which is too long for each batch of data.
        elif isinstance(tensor, torch.nn.Parameter):
            is_mapped = _is_mapped[storage] = (addresses := safetensors_mapping(address)) is not None
            if addresses is not None:
                _mappings[addresses] = storage
    return not (is_mapped and has_storage_to_itself(tensor))
