"""Measuring activations, gradients and updates. The figures stay on the device until they are all read."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._ops.tensors import is_plain_type, local_part

# Copying all weights would cost more than the optimizer does, so an update is measured on this many of each.
_SAMPLE = 64
_WIDE = (torch.float32, torch.float64)
_MEASURED = (*_WIDE, torch.bfloat16, torch.float16)
_Entry = tuple[str, Tensor, bool, float]
"""A name, a norm or its square, which of the two it is, and a factor for the square."""


class Norms:
    """Figures on their way from the device, in the order in which they were taken."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []

    def add(self, name: str, tensor: Tensor, *, is_mean: bool = False) -> None:
        """Its norm or, with `is_mean`, its root mean square."""
        if type(tensor) is not Tensor:
            tensor = local_part(tensor)
            if not is_plain_type(tensor):
                return
        if tensor.layout is torch.sparse_coo:
            tensor = tensor._values()
        dtype = tensor.dtype
        if (
            dtype not in _MEASURED
            or tensor.layout is not torch.strided
            or tensor.is_nested
            or tensor.is_meta
            or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
            or not (size := tensor.numel())
        ):
            return
        values = tensor.detach()
        is_squared = dtype in _WIDE and values.is_cpu and (values.is_contiguous() or _is_transposed(values))
        if is_squared:
            values = values.as_strided((size,), (1,))
            figure = values.dot(values)  # BLAS does this several times as fast as a norm.
        else:
            # Only float16 has too small a range for a norm, and widening costs a copy on the CPU.
            figure = torch.linalg.vector_norm(values, dtype=torch.float32 if dtype is torch.float16 else None)
        self.entries.append((name, figure, is_squared, 1 / size if is_mean else 1.0))

    def read(self) -> list[tuple[str, float]]:
        """Each name with its figure. This waits once for each device."""
        entries, self.entries = self.entries, []
        values = read_scalars([entry[1] for entry in entries])
        return [
            (name, math.sqrt((value if is_squared else value * value) * factor))
            for (name, _, is_squared, factor), value in zip(entries, values, strict=True)
        ]


def _is_transposed(values: Tensor) -> bool:
    return values.dim() == 2 and values.stride() == (1, len(values))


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
        self._groups: list[tuple[list[str], list[Tensor]]] = []
        self._before: list[Tensor] = []

    def begin(self, parameters: list[Tensor], name_of: Any) -> None:
        tensors = [local_part(parameter) for parameter in parameters]
        if (addresses := _addresses(tensors)) != self._addresses:
            self._addresses, groups = addresses, defaultdict(list)
            for parameter, tensor in zip(parameters, tensors, strict=True):
                if is_plain_type(tensor) and tensor.dtype in _MEASURED and (size := tensor.numel()):
                    spacing = max(size // _SAMPLE - 1, 1) | 1
                    view = tensor.detach().as_strided((min(size, _SAMPLE),), (spacing,))
                    groups[tensor.device, tensor.dtype].append((name_of(parameter), view))
            self._groups = [
                ([name for name, _ in group], [view for _, view in group]) for group in groups.values()
            ]
        self._before = [torch.cat(views) for _, views in self._groups]

    def end(self, parameters: list[Tensor], name_of: Any) -> dict[str, float]:
        """The root mean square of each module's change."""
        before = self._before
        self.begin(parameters, name_of)  # An optimizer may give a parameter new memory.
        squares: defaultdict[str, float] = defaultdict(float)
        counts: defaultdict[str, int] = defaultdict(int)
        for (names, views), old, new in zip(self._groups, before, self._before, strict=True):
            change = np.square((new - old).cpu().double().numpy())
            sizes = [view.numel() for view in views]
            sums = np.add.reduceat(change, np.cumsum([0, *sizes[:-1]])).tolist()
            for name, total, size in zip(names, sums, sizes, strict=True):
                squares[name] += total
                counts[name] += size
        return {name: math.sqrt(total / counts[name]) for name, total in squares.items()}


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor.data_ptr() if type(tensor) in (Tensor, torch.nn.Parameter) else 0 for tensor in tensors]
