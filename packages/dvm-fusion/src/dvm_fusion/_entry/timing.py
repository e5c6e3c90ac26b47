"""The doctor's second part: a few kernels and a small model, timed against eager and torch_npu's backend."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch import with_torch_npus_backend

F = torch.nn.functional
_SECONDS_A_ROUND, _ROUNDS = 0.02, 5


def _cases(device: str) -> dict[str, Callable[[], torch.Tensor]]:
    """They are in half precision on an NPU, since DVM multiplies no other matrices."""
    place: Any = {"device": device, "dtype": torch.float32 if device == "cpu" else torch.float16}
    x, small, square, weight = (
        torch.randn(shape).to(**place) for shape in ((512, 512), (8, 64), (512, 512), (512,))
    )
    layers = [(torch.randn(4, 512, 512) / 32).to(**place).unbind() for _ in range(2)]

    def model() -> torch.Tensor:
        y = x[:64]
        for query, key, up, down in layers:
            normal = F.layer_norm(y, [512], weight)
            y = y + ((normal @ query) @ (normal @ key).t() / 512).softmax(-1) @ normal
            y = y + F.gelu(F.layer_norm(y, [512], weight) @ up, approximate="tanh") @ down
        return y

    return {
        "three ops on 512 elements": lambda: (small * small + 1).relu(),
        "SwiGLU on 512 x 512": lambda: F.silu(x) * square,
        "add and layer norm": lambda: F.layer_norm(x + square, [512], weight),
        "softmax": lambda: (x * 0.125).softmax(-1),
        "matmul, bias and relu": lambda: (x @ square + weight).relu(),
        "two layers of a transformer": model,
    }


def _seconds(fn: Callable[[], Any], device: str) -> float:
    """Of one call among many, so that a queue of launches fills as it does in a model."""

    def run(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = fn()
        result.flatten()[:1].cpu()  # this waits for the device
        return (time.perf_counter() - start) / calls

    run(3)
    calls = max(1, min(1000, int(_SECONDS_A_ROUND / run(1))))
    return statistics.median(run(calls) for _ in range(_ROUNDS))


def _ways(device: str) -> dict[str, Callable[[Any], Any]]:
    ours = functools.partial(torch.compile, backend="dvm", dynamic=False)
    ways: dict[str, Callable[[Any], Any]] = {"eager": lambda fn: fn, "dvm": ours}
    if device != "cpu":
        ways["dvm"] = functools.partial(ours, options={"npu_matmul": False})
        ways["dvm with npu_matmul"] = functools.partial(ours, options={"npu_matmul": True})
        if os.environ.get("TASK_QUEUE_ENABLE") != "2":
            ways["dvm under reduce-overhead"] = functools.partial(ours, mode="reduce-overhead")
        ways["torch_npu's dvm"] = with_torch_npus_backend  # last, since it changes Inductor for good
    return ways


def timings(device: str) -> Iterator[str]:
    """Pieces of text. Each name comes before its run, so that a crash leaves its culprit's name."""
    cases, eager = _cases(device), dict[str, float]()
    for way, wrap in _ways(device).items():
        for name, fn in cases.items():
            yield f"{way}, {name}: "
            torch.compiler.reset()
            try:
                with torch.no_grad():
                    seconds = _seconds(wrap(fn), device)
            except Exception as error:
                yield f"could not run: {type(error).__name__}: {str(error).strip().splitlines()[:1]}\n"
                continue
            ratio = f", {eager[name] / seconds:.2f}x eager" if name in eager else ""
            eager.update({name: seconds} if way == "eager" else {})
            yield f"{seconds * 1e6:.1f} us{ratio}\n"
