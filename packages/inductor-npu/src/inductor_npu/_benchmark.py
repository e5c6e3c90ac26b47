"""What a kernel's benchmark script runs."""

from collections.abc import Sequence

import torch

from dvm_fusion._extension import Launcher, evaluate

from ._checks import Launch, launch_and_check
from ._native.compiler import CannotCompile
from ._native.kernels import NpuInductorAutoTuneKernel
from ._native.library import load_library
from ._spec import KernelSpec
from ._tuning.search import race


def _example(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int] | None = None) -> torch.Tensor:
    strides = strides or torch.empty(shape, device="meta").stride()
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))
    # One is a valid divisor, and an index into anything with more than one row.
    memory = torch.rand(span) + 0.5 if dtype.is_floating_point else torch.ones(span)
    return memory.to(dtype).as_strided(shape, strides)


def benchmark(text: str, symbols: Sequence[float]) -> None:
    spec = KernelSpec.from_json(text)
    layouts = tuple(
        layout or tensor for layout, tensor in zip(spec.layouts, spec.kernel.tensors, strict=True)
    )
    args = [*(_example(*layout) for layout in evaluate.evaluator(layouts, spec.symbols)(symbols)), *symbols]
    tiers: dict[str, Launch] = {"vm": Launcher(spec.name, spec.kernel, spec.options.isa, spec.symbols)}
    print(spec)
    try:
        native = NpuInductorAutoTuneKernel(spec, load_library(spec))
        native.tune(args, rival=tiers["vm"])
        tiers["native"] = native.run
    except CannotCompile as problem:
        print(f"no native tier: {problem}")
    for launch in tiers.values():
        launch_and_check(spec, launch, args)
    for tier, seconds in zip(tiers, race(list(tiers.values()), args), strict=True):
        print(f"{tier:8}{seconds * 1e6:10.1f} us, matches the reference")
