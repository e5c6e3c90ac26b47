"""A stand-alone script for a bug report. It needs torch and NumPy, and nothing of ours."""

import base64
import io
import pprint
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import torch

from .._judge.expectation import Expectation
from .._judge.floats import allowed_error
from .._judge.samples import distance_limit
from .._judge.ties import index_output
from .._ops.evidence import Evidence
from .._ops.tensors import as_tensor
from .._store.dumps import Encoder

_MAX_EMBEDDED_BYTES = 4 << 20


def filled(template: str, **parts: str) -> str:
    folder = files(__package__)
    loader = (folder / "tensor.py.in").read_text("utf-8").strip()
    return Template((folder / template).read_text("utf-8")).substitute(parts, load_tensor=loader)


def _describe_outputs(
    dump: Evidence, expectation: Expectation, encoder: Encoder
) -> dict[str, dict[str, Any]]:
    outputs = {}
    for name, value in expectation.reference.items():
        expected = as_tensor(value).to(expectation.right_dtype(name))
        entry = outputs[name] = {"expected": encoder.encode(expected)}
        if expectation.is_random:
            entry["distance"] = distance_limit(max(expected.numel(), 1), expected.dtype)
        elif name == index_output(dump):
            entry["may_tie"] = True
        elif (allowed := allowed_error(expectation, name)) is not None:
            entry["allowed"] = encoder.encode(torch.from_numpy(allowed))
    return outputs


def packed(path: Path, encoder: Encoder) -> tuple[str, list[Path]]:
    """Code that gives the tensors' archive to the script at `path`, and the files that make up the script."""
    archive = io.BytesIO()
    arrays: dict[str, Any] = encoder.arrays
    np.savez_compressed(archive, **arrays)
    written = [path]
    if archive.getbuffer().nbytes <= _MAX_EMBEDDED_BYTES:
        text = base64.encodebytes(archive.getvalue()).decode()
        tensors = f'io.BytesIO(base64.b64decode("""\n{text}"""))'
    else:
        written.append(path.with_name(f"{path.name}.npz"))
        written[-1].write_bytes(archive.getvalue())
        tensors = '__file__ + ".npz"'
    return tensors, written


def write_script(
    path: Path, dump: Evidence, finding: str, expectation: Expectation, imports: list[str]
) -> list[Path]:
    """The tensors go inside the script, or beside it if they are large. Returns the files written."""
    encoder = Encoder()
    op = dump.op
    call = {
        "op": op.name,
        "arguments": {name: encoder.encode(value) for name, value in dump.arguments.items()},
        "positional": dump.positional,
        "modifies": list(op.written),
        "device": dump.device,
        "on_host": list(dump.on_host),
        "outputs": _describe_outputs(dump, expectation, encoder),
    }
    tensors, written = packed(path, encoder)
    # Text from the dump enters the script only as Python literals.
    source = filled(
        "repro.py.in",
        finding=pprint.pformat(finding, width=100),
        call=pprint.pformat(call, width=110, sort_dicts=False),
        imports=repr(imports),
        tensors=tensors,
    )
    path.write_text(source, "utf-8")
    return written
