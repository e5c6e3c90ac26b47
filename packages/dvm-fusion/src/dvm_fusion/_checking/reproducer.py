"""Writing a group and its arguments as a test that needs only torch and the backend."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .._ir.reference import memory_of

_TEST = """
import math
from pathlib import Path


{unfused}


def tensor(file, dtype, shape, strides, device):
    data = bytearray(Path(__file__).with_name(file).read_bytes())
    memory = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return memory.to(device).as_strided(shape, strides)


def test_compiled_gives_eagers_answer():
    args = [
{arguments}
    ]
    for options in {options!r}:
        torch.compiler.reset()
        compiled = torch.compile(unfused, backend={backend!r}, options=options, dynamic={dynamic})
        problem = first_difference(outcome(compiled, copies(args)), unfused, args)
        assert problem is None, (options, problem)


if __name__ == "__main__":
    test_compiled_gives_eagers_answer()
"""
_OPTIONS = {"dvm": [None], "inductor_npu": [{"tier": "vm"}, {"tier": "native"}]}


def write_test(folder: Path, name: str, backend: str, unfused: str, args: Sequence[Any]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    own = Path(tempfile.mkdtemp(prefix=f"{name}_", dir=folder))  # several ranks may fail at once
    lines = []
    for number, arg in enumerate(args):
        if isinstance(arg, torch.Tensor):
            file, memory = f"input{number}.bin", memory_of(arg).cpu().resolve_neg().view(torch.uint8)
            data = bytearray(len(memory))
            if data:
                torch.frombuffer(data, dtype=torch.uint8).copy_(memory)
            (own / file).write_bytes(data)
            lines.append(
                f"tensor({file!r}, {arg.dtype}, {tuple(arg.shape)}, {arg.stride()}, {str(arg.device)!r})"
            )
        else:
            lines.append(f"float('{arg}')" if isinstance(arg, float) else repr(arg))
    test = _TEST.format(
        unfused=unfused,
        arguments="\n".join(f"        {line}," for line in lines),
        options=_OPTIONS[backend],
        backend=backend,
        dynamic=not all(isinstance(arg, torch.Tensor) for arg in args),
    )
    path = own / f"test_{own.name}.py"
    path.write_text(Path(__file__).with_name("judge.py").read_text() + test, encoding="utf-8")
    return path
