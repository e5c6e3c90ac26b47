"""`python -m dvm_fusion bench`: times `fuse` against eager, and looks for settings that are faster."""

import functools
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _vm
from .._options import Options
from .eager.fuse import fuse

F = nn.functional
_ROUNDS, _SECONDS_A_ROUND = 5, 0.02
_WORTHWHILE = 1.07  # a smaller gain may be noise


class _Int8Linear(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.codes = nn.Buffer(torch.randint(-127, 128, (size, size), dtype=torch.int8))
        self.scales = nn.Buffer(torch.full((size,), 1 / 4000))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(x, self.codes.float()) * self.scales


def _convolutions(*channels: int, groups: int = 1) -> nn.Module:
    pairs = itertools.pairwise(channels)
    blocks = (
        (nn.Conv2d(a, b, 3, 1 + (b > a), 1, groups=groups), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairs
    )
    return nn.Sequential(*(layer for block in blocks for layer in block))


def _cases() -> Iterator[tuple[str, Callable[[torch.Tensor], torch.Tensor], torch.Tensor]]:
    rows, token = torch.randn(512, 1024), torch.randn(1, 2048)
    yield "linear and GELU, 512 x 1024", nn.Sequential(nn.Linear(1024, 1024), nn.GELU()), rows
    yield "4 linears on one token", nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(4))), token
    yield "the same with int8 weights", nn.Sequential(*(_Int8Linear(2048) for _ in range(4))), token
    yield (
        "attention, 12 x 512 x 64",
        lambda x: F.scaled_dot_product_attention(x, x, x),
        torch.randn(1, 12, 512, 64),
    )
    yield "SwiGLU and norm, 4096 x 1024", lambda x: F.layer_norm(F.silu(x) * x, [1024]), rows.repeat(8, 1)
    yield "3 x 3 convolution, 128 x 56 x 56", _convolutions(128, 128), torch.randn(1, 128, 56, 56)
    yield "depthwise, 8 x 96 x 56 x 56", _convolutions(96, 96, groups=96), torch.randn(8, 96, 56, 56)
    layers = (
        nn.TransformerEncoderLayer(384, 12, 1536, activation="gelu", batch_first=True) for _ in range(2)
    )
    yield "a transformer, 4 x 128 tokens", nn.Sequential(*layers), torch.randn(4, 128, 384)
    yield (
        "a convolutional net, 4 images",
        _convolutions(3, 32, 64, 64, 128, 128, 256),
        torch.randn(4, 3, 160, 160),
    )


class _Contender(NamedTuple):
    run: Callable[[], Any]
    threads: int

    def seconds(self) -> float:
        torch.set_num_threads(self.threads)
        self.run()  # refills the caches that the contender before has emptied
        start, calls = time.perf_counter(), 0
        while not calls or time.perf_counter() < start + _SECONDS_A_ROUND:
            self.run()
            calls += 1
        return (time.perf_counter() - start) / calls


def _other_options() -> list[dict[str, Any]]:
    now = Options.read()
    others = (isa for isa in _vm.INSTRUCTION_SETS if isa not in (now.isa, "baseline"))
    return [
        {"freezing": True},
        {"cpu_matmul": torch.float32 not in now.matmul_dtypes},
        *({"isa": i} for i in others),
    ]


def thread_counts(usual: int, cores: int) -> list[int]:
    """Powers of two and the two given. A large machine gets powers of four, which keeps its run short."""
    step = 2 if cores <= 16 else 4
    return sorted({n for power in range(6) if (n := step**power) < cores} | {usual, cores})


def advice(gains: Mapping[str, Mapping[str, list[float]]]) -> Iterator[str]:
    """`gains` has each round's gain over the defaults, by setting and case. One slow round is excused."""
    found = False
    for setting, cases in gains.items():
        faster = {
            name: statistics.median(each) for name, each in cases.items() if sorted(each)[1] >= _WORTHWHILE
        }
        if faster:
            found, mean = True, statistics.geometric_mean(map(statistics.median, cases.values()))
            yield f"{setting} is faster here on some cases. Over all of them it gives {mean:.2f}x."
            yield from (f"  {gain:.2f}x on {name}" for name, gain in faster.items())
    if not found:
        yield "No setting that was tried is faster here than the defaults."


def bench() -> Iterator[str]:
    """The lines of the report, as they become known."""
    usual = _vm.pool_threads() or 1
    torch.set_num_threads(os.cpu_count() or 1)
    counts = thread_counts(usual, _vm.pool_threads() or 1)
    gains: dict[str, dict[str, list[float]]] = {}
    yield "\nMilliseconds for a call under fuse, and in brackets how many times as fast as eager that is."
    yield f"{'threads':34}" + "".join(f"{count:>17}" for count in counts)
    with torch.no_grad():
        for name, fn, x in _cases():
            fn = fn.eval() if isinstance(fn, nn.Module) else fn
            eager, ours = functools.partial(fn, x), functools.partial(fuse(fn), x)
            settings = {f"torch.set_num_threads({count})": _Contender(ours, count) for count in counts}
            settings |= {
                f"options={options}": _Contender(functools.partial(fuse(fn, options), x), usual)
                for options in _other_options()
            }
            for contender in settings.values():
                torch.testing.assert_close(contender.run(), eager(), rtol=1e-3, atol=1e-3)
            # Changing the number of threads starts or ends some, so equal numbers go together.
            everyone = sorted(
                [*settings.values(), *(_Contender(eager, n) for n in counts)], key=lambda c: c.threads
            )
            rounds = [{each: each.seconds() for each in everyone} for _ in range(_ROUNDS)]
            cells = []
            for count in counts:
                took = statistics.median(each[_Contender(ours, count)] for each in rounds)
                gain = statistics.median(
                    each[_Contender(eager, count)] / each[_Contender(ours, count)] for each in rounds
                )
                cells.append(f"{took * 1e3:.2f} ({gain:.2f}x)")
            yield f"{name:34}" + "".join(f"{cell:>17}" for cell in cells)
            for setting, contender in settings.items():
                gains.setdefault(setting, {})[name] = [
                    each[_Contender(ours, usual)] / each[contender] for each in rounds
                ]
    yield ""
    yield from advice(gains)
