"""What decides a run's results, for `diff`: versions, settings, seeds, the first weights and each batch.

No secret is recorded. Variables, and settings that hold text, are taken only from the lists here.
"""

import contextlib
import functools
import hashlib
import math
import operator
import os
import platform
import random
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import Module
from torch.optim import Optimizer

from .._ops.tensors import (
    Array,
    dense_host_copy,
    dtype_name,
    flat_values,
    is_inexact,
    is_plain_type,
    local_part,
)
from .sites import ModuleNames

Settings = dict[str, Any]
"""JSON values, each under a key whose first word is its group, as in `optimizer SGD.lr`."""

_PACKAGES = """torch torch_npu numpy transformers accelerate deepspeed peft datasets torchvision lightning
    triton dvm_fusion inductor_npu""".split()
_VARIABLES = """OMP_NUM_THREADS MKL_NUM_THREADS MKL_CBWR ATEN_CPU_CAPABILITY ONEDNN_MAX_CPU_ISA
    ONEDNN_DEFAULT_FPMATH_MODE PYTHONHASHSEED WORLD_SIZE TORCH_COMPILE_DISABLE TORCHDYNAMO_DISABLE
    TORCHINDUCTOR_FREEZING TORCHINDUCTOR_NPU_BACKEND CUBLAS_WORKSPACE_CONFIG CUDA_LAUNCH_BLOCKING
    NVIDIA_TF32_OVERRIDE TORCH_ALLOW_TF32_CUBLAS_OVERRIDE NCCL_ALGO NCCL_PROTO TORCH_NPU_USE_COMPATIBLE_IMPL
    ASCEND_LAUNCH_BLOCKING TASK_QUEUE_ENABLE COMBINED_ENABLE INF_NAN_MODE_ENABLE HCCL_DETERMINISTIC
    HCCL_OP_EXPANSION_MODE CLOSE_MATMUL_K_SHIFT MULTI_STREAM_MEMORY_REUSE""".split()
_OF_TORCH = """get_default_dtype get_num_threads get_float32_matmul_precision is_anomaly_enabled
    are_deterministic_algorithms_enabled backends.cpu.get_cpu_capability backends.mkldnn.enabled
    backends.cudnn.benchmark backends.cudnn.deterministic backends.cudnn.allow_tf32
    backends.cuda.matmul.allow_tf32 backends.cuda.matmul.allow_fp16_reduced_precision_reduction
    backends.cuda.matmul.allow_bf16_reduced_precision_reduction""".split()
_OF_NPU = "npu.get_device_name npu.matmul.allow_hf32 npu.conv.allow_hf32 npu.matmul.cube_math_type".split()
_TEXT_SETTINGS = """approximate reduction padding padding_mode mode nonlinearity hidden_act
    activation_function line_search_fn _attn_implementation_internal""".split()
_MAX_ITEMS = 8
_MAX_BATCH_TENSORS = 64
_SAMPLE_SIZE = 1 << 14


def _plain(name: str, value: Any) -> Any:
    """The value for JSON, or None if it is not a setting that may be recorded."""
    if isinstance(value, torch.Tensor) and name == "lr":
        value = value.item()
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    if isinstance(value, int):
        return value if isinstance(value, bool) else int(value)
    if isinstance(value, tuple | list) and 0 < len(value) <= _MAX_ITEMS:
        items = [_plain("", item) if isinstance(item, int | float) else None for item in value]
        return None if None in items else items
    return value[:40] if isinstance(value, str) and name in _TEXT_SETTINGS else None


def _members(prefix: str, members: dict[str, Any]) -> Settings:
    shown = (
        name for name in members if isinstance(name, str) and (name[:1] != "_" or name in _TEXT_SETTINGS)
    )
    values = {name: _plain(name, members[name]) for name in shown if name != "params"}
    return {f"{prefix}.{name}": value for name, value in values.items() if value is not None}


def _of_process(device: torch.device) -> Settings:
    settings: Settings = {"version python": platform.python_version(), "torch device": device.type}
    loaded = (name for name in _PACKAGES if name in sys.modules)
    settings |= {f"version {name}": str(getattr(sys.modules[name], "__version__", "")) for name in loaded}
    settings |= {f"variable {name}": os.environ[name][:100] for name in _VARIABLES if name in os.environ}
    for path in _OF_TORCH + _OF_NPU * (device.type == "npu"):
        with contextlib.suppress(AttributeError, RuntimeError):
            value = operator.attrgetter(path)(torch)
            settings[f"torch {path.replace('get_', '')}"] = str(value() if callable(value) else value)
    is_mixed = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    settings["torch autocast"] = dtype_name(torch.get_autocast_dtype(device.type)) if is_mixed else "off"
    numpys: Any = np.random.get_state(legacy=False)
    return settings | {
        "seed of torch": str(torch.initial_seed()),
        "state of Python's random": zlib.crc32(repr(random.getstate()).encode()),
        "state of NumPy's random": zlib.crc32(
            b"".join(np.asarray(x).tobytes() for x in numpys["state"].values())
        ),
    }


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """All its elements or, if it is large, evenly spaced ones."""
    flat = tensor.detach().reshape(-1)
    return flat[:: max(math.ceil(len(flat) / _SAMPLE_SIZE), 1) | 1]


@functools.cache
def _signs() -> Array:
    """As if at random, and the same in every release of NumPy."""
    return 2.0 * np.unpackbits(np.frombuffer(hashlib.shake_128().digest(_SAMPLE_SIZE // 4), np.uint8)) - 1


def fingerprint(tensor: torch.Tensor) -> dict[str, Any]:
    """A checksum, and for floats two figures that rounding hardly moves. Only the second sees their order."""
    values = flat_values(dense_host_copy(_sample(tensor)))
    found = {
        "dtype": dtype_name(tensor.dtype),
        "shape": list(tensor.shape),
        "crc": zlib.crc32(values.tobytes()),
    }
    if not is_inexact(tensor.dtype):
        return found
    wide = values.astype(np.float64)
    wide[~(np.abs(wide) < 1e37)] = 0  # Masks, NaN and inf.
    figures = np.sqrt(np.einsum("i,i", wide, wide)), np.einsum("i,i", wide, _signs()[: len(wide)])
    return found | {name: float(f"{x:.9g}") for name, x in zip(("norm", "projection"), figures, strict=True)}


class SettingsRecorder:
    """Writes each setting when it is first seen, and again whenever it changes."""

    def __init__(self, names: ModuleNames, write: Callable[[Settings], None]) -> None:
        self._names, self._write = names, write
        self._latest: Settings = {}
        self._models: set[str] = set()
        self._optimizers: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
        self._batch_tensors = 0

    def note(self, settings: Settings) -> None:
        if changed := {key: value for key, value in settings.items() if self._latest.get(key) != value}:
            self._latest |= changed
            self._write(changed)

    def begin_step(self) -> None:
        self._batch_tensors = 0

    def model_called(self, key: str, model: Module) -> None:
        name = self._names.name(model)
        if name not in self._models:
            self._models.add(name)
            self.note(self._of_model(model))
        if "(call " not in key:
            state = zlib.crc32(torch.get_rng_state().numpy().tobytes())
            self.note({f"state of torch's random at {key}": state, f"module {key}.training": model.training})

    def _of_model(self, model: Module) -> Settings:
        first = next(model.parameters(), None)
        settings = {} if first is None else _of_process(first.device)
        configs: set[int] = set()
        for module in model.modules():
            path = self._names.name(module, model)
            if "_orig_mod" in module._modules:
                continue
            settings |= {f"class {path}": type(module).__name__} | _members(f"module {path}", vars(module))
            # Each layer of a transformers model holds the same config.
            if (config := vars(module).get("config")) is not None and id(config) not in configs:
                configs.add(id(config))
                settings |= _members(f"config {path}", getattr(config, "__dict__", {}))
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if (
                    tensor is not None
                    and not torch.nn.parameter.is_lazy(tensor)
                    and is_plain_type(local_part(tensor))
                ):
                    settings[f"weights {path}.{name}"] = fingerprint(local_part(tensor))
                    if name in module._parameters:
                        settings[f"module {path}.{name}.requires_grad"] = tensor.requires_grad
        return settings

    def wants_batch(self) -> bool:
        """Whether to take another tensor's fingerprint in this step."""
        self._batch_tensors += 1
        return self._batch_tensors <= _MAX_BATCH_TENSORS

    def optimizer_steps(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers[optimizer] = f"optimizer {len(self._optimizers) + 1}"
        name = self._optimizers[optimizer]
        settings: Settings = {f"{name}.class": type(optimizer).__name__}
        for number, group in enumerate(optimizer.param_groups):
            settings |= _members(f"{name}, group {number}", group)
        self.note(settings)
