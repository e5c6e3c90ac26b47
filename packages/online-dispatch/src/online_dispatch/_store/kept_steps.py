"""A step that `watch` has kept, in a file like a dump: tensors as raw bytes, and nothing pickled."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from .._ops.arguments import Tensors
from .._ops.tensors import dense_host_copy
from .dump_arrays import STEP_FORMAT, VERSION, opened
from .dumps import Encoder, decode, write_archive


@dataclass
class KeptStep:
    step: int
    batch: Tensors = field(default_factory=dict)
    random_states: dict[str, Tensors] = field(default_factory=dict)
    """As each call of a model began, by device."""
    weights: dict[str, Tensors] = field(default_factory=dict)
    """Each model's parameters and buffers. None if they did not fit, or had been updated already."""

    @property
    def nbytes(self) -> int:
        tables = (self.batch, *self.random_states.values(), *self.weights.values())
        return sum(tensor.nbytes + 512 for table in tables for tensor in table.values()) + 1024


def write_step(path: Path, kept: KeptStep) -> None:
    encoder = Encoder()

    def encode(tensors: Tensors) -> dict[str, object]:
        return {name: encoder.encode(dense_host_copy(tensor.detach())) for name, tensor in tensors.items()}

    manifest = {
        "format": STEP_FORMAT,
        "version": VERSION,
        "step": kept.step,
        "batch": encode(kept.batch),
        "random_states": {call: encode(states) for call, states in kept.random_states.items()},
        "weights": {model: encode(tensors) for model, tensors in kept.weights.items()},
    }
    write_archive(path, manifest, encoder)


def load_step(path: Path) -> KeptStep:
    with opened(path, STEP_FORMAT) as (manifest, arrays):

        def tensors(table: dict[str, object]) -> dict[str, torch.Tensor]:
            return {name: decode(value, arrays, {}) for name, value in table.items()}

        states, weights = (
            {key: tensors(table) for key, table in manifest[part].items()}
            for part in ("random_states", "weights")
        )
        return KeptStep(int(manifest["step"]), tensors(manifest["batch"]), states, weights)
