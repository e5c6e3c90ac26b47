"""Measuring activations, gradients and updates. The figures stay on the device until they are all read."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from .._ops.tensors import is_plain_type, local_part

# Copying all weights would cost more than the optimizer does, so an update is measured on this many of each.
_SAMPLE = 32
# For the norm. Only float16 has too small a range for one, and widening costs a copy on the CPU.
_MEASURED = {torch.float32: None, torch.float64: None, torch.bfloat16: None, torch.float16: torch.float32}
_vector_norm = torch.linalg.vector_norm
_is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor


class Norms:
    """Figures on their way from the device, in the order in which they were taken."""

    def __init__(self) -> None:
        self.entries: list[tuple[str, Tensor, int]] = []

    def add(self, name: str, tensor: Tensor, *, is_mean: bool = False) -> None:
        """Its norm or, with `is_mean`, its root mean square."""
        if type(tensor) is not Tensor or tensor.layout is not torch.strided:
            tensor = tensor._values() if tensor.layout is torch.sparse_coo else local_part(tensor)
            if not is_plain_type(tensor):
                return
        dtype = tensor.dtype
        if dtype in _MEASURED and not (tensor.is_nested or tensor.is_meta or _is_wrapped(tensor)):
            norm = _vector_norm(tensor.detach(), dtype=_MEASURED[dtype])
            self.entries.append((name, norm, (tensor.numel() or 1) if is_mean else 1))

    def read(self) -> list[tuple[str, float]]:
        """Each name with its figure. This waits once for each device."""
        entries, self.entries = self.entries, []
        values = read_scalars([entry[1] for entry in entries])
        return [(name, value / size**0.5) for (name, _, size), value in zip(entries, values, strict=True)]


def read_scalars(scalars: list[Tensor]) -> list[float]:
    values = [scalar.item() if scalar.is_cpu else 0.0 for scalar in scalars]
    elsewhere: defaultdict[object, list[int]] = defaultdict(list)
    for position, scalar in enumerate(scalars):
        if not scalar.is_cpu:
            elsewhere[scalar.device, scalar.dtype].append(position)
    for positions in elsewhere.values():
        for position, value in zip(
            positions, torch.stack([scalars[i] for i in positions]).tolist(), strict=True
        ):
            values[position] = value
    return values


class Updates:
    """How far one optimizer moves evenly spaced elements of each of its parameters."""

    def __init__(self) -> None:
        self._addresses: list[int] = []
        self._views: list[list[Tensor]] = []
        """For each device and dtype."""
        self._names: dict[str, int] = {}
        self._owners = np.zeros(0, int)
        """For each sampled element, its module's place among the names."""
        self._samples: list[Tensor] = []

    def begin(self, parameters: list[Tensor], name_of: Callable[[Tensor], str]) -> None:
        self._aim(parameters, name_of)
        self._samples = [torch.cat(views) for views in self._views]

    def _aim(self, parameters: list[Tensor], name_of: Callable[[Tensor], str]) -> None:
        """Find the elements anew if the parameters have moved to other memory."""
        tensors = [local_part(parameter) for parameter in parameters]
        addresses = [tensor.data_ptr() if type(tensor) in (Tensor, Parameter) else 0 for tensor in tensors]
        if addresses == self._addresses:
            return
        self._addresses, self._names, groups = addresses, {}, defaultdict(list)
        for parameter, tensor in zip(parameters, tensors, strict=True):
            if is_plain_type(tensor) and tensor.dtype in _MEASURED and (size := tensor.numel()):
                view = tensor.detach().as_strided((min(size, _SAMPLE),), (max(size // _SAMPLE - 1, 1) | 1,))
                owner = self._names.setdefault(name_of(parameter), len(self._names))
                groups[tensor.device, tensor.dtype].append((view, owner))
        self._views = [[view for view, _ in group] for group in groups.values()]
        self._owners = np.array(
            [owner for group in groups.values() for view, owner in group for _ in range(len(view))], int
        )

    def end(self, parameters: list[Tensor], name_of: Callable[[Tensor], str]) -> dict[str, float]:
        """The root mean square of each module's change."""
        self._aim(parameters, name_of)  # An optimizer may give a parameter new memory.
        before, self._samples = self._samples, [torch.cat(views) for views in self._views]
        if not before:
            return {}
        changes = [(new - old).cpu().double().numpy() for old, new in zip(before, self._samples, strict=True)]
        with np.errstate(all="ignore"):
            squares = np.bincount(self._owners, np.concatenate(changes) ** 2) / np.bincount(self._owners)
        return dict(zip(self._names, np.sqrt(squares).tolist(), strict=True))
