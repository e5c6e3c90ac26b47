"""A dump's manifest, and its tensors as NumPy arrays. Reading those needs no torch, except for fp8."""

import contextlib
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from .._console import first_line
from .._errors import InputError

FORMAT = "online-dispatch-dump"
STEP_FORMAT = "online-dispatch-step"
VERSION = 1
_KINDS = {
    FORMAT: ("dump", "a run keeps its dumps in rank*/dumps/*.npz, and a kept step is for `run --kept-step`"),
    STEP_FORMAT: ("kept step", "watch keeps steps in rank*/steps/*.npz"),
}
Array = npt.NDArray[Any]
_DAMAGE = (OSError, ValueError, KeyError, TypeError, AttributeError, RuntimeError, zipfile.BadZipFile)


@contextlib.contextmanager
def opened(path: Path, kind: str = FORMAT) -> Iterator[tuple[dict[str, Any], Mapping[str, Array]]]:
    """The manifest, and the bytes of each tensor. An error inside the block is put down to the file."""
    noun, where = _KINDS[kind]
    try:
        if str(path).endswith(".py"):
            raise InputError(f"{path} is a script that reproduces a compiled graph; run it with python")
        if not zipfile.is_zipfile(path):
            problem = f"is not a {noun}, or is cut short" if path.exists() else "does not exist"
            raise InputError(f"{path} {problem}; {where}")
        with np.load(path, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].tobytes())
            if manifest["format"] != kind:
                raise InputError(f"{path} is not a {noun}; {where}")
            if manifest["version"] > VERSION:
                raise InputError(f"{path} is in a newer format; upgrade online-dispatch")
            yield manifest, arrays
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} is not a readable {noun}: {first_line(error)}") from None


def _values(data: Array, dtype: str) -> Array:
    if dtype == "bfloat16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if dtype == "complex32":
        return data.view(np.float16).astype(np.float32).view(np.complex64)
    if dtype.startswith("float8"):
        import torch

        return torch.from_numpy(data.copy()).view(getattr(torch, dtype)).float().numpy()
    if np.dtype(dtype).kind not in "biufc":
        raise ValueError(f"{dtype} is not a dtype of numbers")
    return data.view(dtype)


def dumped_arrays(path: Path) -> dict[str, Array]:
    """The call's input tensors by name, such as `self` or `tensors[1]`."""
    found = {}
    with opened(path) as (manifest, arrays):
        for name, value in manifest["arguments"].items():
            for position, item in enumerate(value if isinstance(value, list) else [value]):
                if isinstance(item, dict) and "tensor" in item:
                    values = _values(arrays[item["tensor"]], item["dtype"]).reshape(item["shape"])
                    found[f"{name}[{position}]" if isinstance(value, list) else name] = values
    return found
