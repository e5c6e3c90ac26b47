"""The model file as safetensors: a header of JSON, and tensors that are mapped into memory."""

import json
import os
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch

from ..._ir.reference import memory_of
from ..._ir.sizes import span
from ..._torch import address_of

FORMAT, VERSION = "dvm-fusion model", 1
LARGEST_HEADER = 100_000_000  # bytes, which is safetensors' own limit
_LINE = 64  # bytes; a tensor that starts on a cache line is read faster


def _checksum(memory: torch.Tensor) -> int:
    """The sum of its 64-bit words, which is as fast as reading them."""
    return int(memory.view(torch.int64).sum())


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Its bytes from its first element to its last, with zeros up to the end of a cache line."""
    data = memory_of(tensor.resolve_neg().resolve_conj()).view(torch.uint8)
    is_whole = len(data) % _LINE == data.storage_offset() % 8 == 0
    return data if is_whole else torch.cat([data, data.new_zeros(-len(data) % _LINE)])


def _text_fields(fields: Mapping[str, Any]) -> dict[str, str]:
    texts = {name: json.dumps(value, separators=(",", ":")) for name, value in fields.items()}
    checksums = {name: zlib.crc32(text.encode()) for name, text in texts.items()}
    return {"format": FORMAT, "version": str(VERSION), "checksums": json.dumps(checksums), **texts}


def write(path: Path, fields: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    """Either the whole file appears, or an older one stays. A process that has loaded that one keeps it."""
    memories, layouts, names = dict[str, torch.Tensor](), {}, dict[Any, str]()
    for name, tensor in tensors.items():
        layout: dict[str, Any] = {
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "shape": tensor.shape,
            "strides": tensor.stride(),
        }
        stored = names.setdefault((address_of(tensor), *layout.values()), name)
        memory = memories.get(stored) if stored != name else _memory_of(tensor)
        if memory is not None and memory.view(torch.int64).any():  # an empty cache takes no room
            memories[stored] = memory
            layout |= {"stored_as": stored, "checksum": _checksum(memory)}
        layouts[name] = layout
    metadata = _text_fields({**fields, "tensors": layouts})
    specs = {
        name: safetensors.TensorSpec(dtype="uint8", shape=[len(x)], data_ptr=address_of(x), data_len=len(x))
        for name, x in memories.items()
    }
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        made = Path(folder, "model")
        Path(folder, "usual").touch()  # it gets the permissions that the user's new files have
        safetensors.serialize_file(specs, made, metadata | {"padding": " " * _padding(memories, metadata)})
        made.chmod(Path(folder, "usual").stat().st_mode)
        with made.open("rb") as file:
            os.fsync(file.fileno())
        made.replace(path)


def _padding(memories: Mapping[str, torch.Tensor], metadata: dict[str, str]) -> int:
    """How much longer the header must be for the tensors to start on a cache line."""
    header: dict[str, Any] = {"__metadata__": metadata | {"padding": ""}}
    end = 0
    for name in sorted(memories):
        start, end = end, end + len(memories[name])
        header[name] = {"dtype": "U8", "shape": [end - start], "data_offsets": [start, end]}
    length = len(json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode())
    if length + _LINE > LARGEST_HEADER:
        raise ValueError(
            f"the graph takes {length} bytes, and a model file's header holds at most {LARGEST_HEADER}"
        )
    return -(8 + length) % _LINE


class Reader:
    """Each field and each tensor is checked when it is first asked for. A problem raises ValueError."""

    def __init__(self, path: Path) -> None:
        path.open("rb").close()  # safetensors' own errors for a folder or a forbidden file name no cause
        try:
            self._file: Any = safetensors.safe_open(path, "pt")
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is cut short, damaged or no safetensors file ({error})") from None
        self._metadata = self._file.metadata() or {}
        if self._metadata.get("format") != FORMAT:
            raise ValueError("it is a safetensors file, but dvm_fusion.save did not write it")
        if (version := self._metadata.get("version")) != str(VERSION):
            raise ValueError(
                f"it has format version {version}, and this dvm-fusion reads {VERSION}: upgrade dvm-fusion"
            )
        self._checksums = json.loads(self._metadata["checksums"])
        self._layouts = self.field("tensors")

    def field(self, name: str) -> Any:
        if zlib.crc32(self._metadata[name].encode()) != self._checksums[name]:
            raise ValueError(f"its {name} field is damaged")
        return json.loads(self._metadata[name])

    def tensor(self, name: str) -> torch.Tensor:
        layout = self._layouts[name]
        shape, strides = layout["shape"], layout["strides"]
        if not isinstance(dtype := vars(torch).get(layout["dtype"]), torch.dtype):
            raise ValueError(f"its tensor {name} has the unknown dtype {layout['dtype']}")
        if "stored_as" not in layout:
            return torch.zeros(span(shape, strides), dtype=dtype, device="cpu").as_strided(shape, strides)
        memory: torch.Tensor = self._file.get_tensor(layout["stored_as"])
        if span(shape, strides) * dtype.itemsize > memory.nbytes or _checksum(memory) != layout["checksum"]:
            raise ValueError(f"its tensor {name} is damaged")
        return memory.view(dtype).as_strided(shape, strides)
