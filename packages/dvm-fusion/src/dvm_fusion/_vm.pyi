from collections.abc import Callable
from typing import Any, TypeAlias

import torch

INSTRUCTION_SETS: tuple[str, ...]
"""Those that this processor runs, best first."""
OPCODES: tuple[tuple[str, str, str, str], ...]
"""By number: name, result type ("-" for none), source types, and the dtype of a load or store."""
DTYPES: tuple[str, ...]
MAX_AXES: int
GEMV_COLUMNS: int
QUANTIZED_GEMV_COLUMNS: int
MICROKERNELS: tuple[tuple[tuple[str, str, int, int], ...], ...]
"""For each instruction set, the name, dtype, NR and KR of those that this processor runs, best first."""

_Library: TypeAlias = tuple[Kernel, int, int, bytes, tuple[int, int, int]]
"""The kernel it was generated from, the addresses of `wrapper` and `set_prof_enabled`, its key, a tiling."""

class IndexOutOfRange(IndexError, RuntimeError): ...

def arena_bytes() -> int: ...
def empty_cache() -> None: ...
def set_cpu_quota(cores: int, /) -> None:
    """Kernels take no more threads than this, nor than the affinity mask allows."""

def assume_cores(cores: int, /) -> None:
    """Lets tests run more threads than the machine has cores. 0 undoes it."""

def pool_threads() -> int:
    """How many threads a large kernel gets. 0 in a forked child, where OpenMP's threads are gone."""

def time_shares(
    threads: int, fn: Callable[[], Any], /
) -> tuple[tuple[str, float, tuple[tuple[float, ...], ...]], ...]:
    """Calls `fn`, whose plans are cut for so many threads, and runs their shares one after the other.

    For each step, returns its name, its seconds, and those of each share of each of its parallel launches.
    """

def overlaps(inputs: tuple[Any, ...], is_written: bytes, /) -> tuple[tuple[int, int, int], ...]:
    """The pairs of tensors whose memory overlaps, and of which one is written.

    Each is two positions, and the bytes from the start of the first tensor to that of the second.
    """

def launch_library(library: _Library, symbols: tuple[float, ...], /, *tensors: torch.Tensor) -> None: ...
def play_tape(
    player: Any, record: Callable[[bytes, tuple[Any, ...]], Any], /, *args: Any
) -> tuple[torch.Tensor, ...]:
    """Plays the tape for such arguments. If there is none, `record` gets their key and the arguments."""

def connect_recording(*objects: Any) -> None:
    """Hands over the classes and functions that the others below use. python/recording.cpp lists them."""

def describe_call(
    tools: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], /
) -> tuple[bytes, tuple[int, ...], tuple[Any, ...]]:
    """The key of a call under `fuse`, and the slots and types of its tensors."""

def record_call(
    tools: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], macro: Any, /
) -> Any:
    """Appends the macro's calls to the trace, and returns what the function would."""

def name_tensor(
    entries: dict[int, Any], tensor: torch.Tensor, slot: int, spec: Any, /
) -> tuple[Any, int, Any]:
    """Enters a tensor into a trace, and has it watched."""

def intercept_function(mode: Any, function: Any, types: Any, args: Any = ..., kwargs: Any = ..., /) -> Any:
    """Records the macro that the mode has for this call, or else calls its `take_long_way`."""

def intercept_operator(mode: Any, op: Any, types: Any, args: Any = ..., kwargs: Any = ..., /) -> Any: ...

class Kernel:
    def __init__(self, name: str, bytecode: bytes, instruction_set: str, use: str = "jit", /) -> None:
        """A "plain" one runs each instruction by itself. A "library" one is for compiled code to refer to."""

    def launch(self, sizes: tuple[int, ...], scalars: tuple[float, ...], /, *tensors: torch.Tensor) -> None:
        """Check the arguments, tile them if their sizes or strides are new, and run on the VM."""

    def tiling(
        self, sizes: tuple[int, ...], scalars: tuple[float, ...], /, *tensors: torch.Tensor
    ) -> dict[str, int]:
        """How `launch` would divide the work."""

    def chains(self) -> tuple[tuple[int, int], ...]:
        """For each run of instructions that is one loop: their number, and the loops compiled so far."""

    def use_library(self, library: _Library, /) -> None:
        """From now on, plans launch this in the VM's place."""

    def divert(self, is_diverted: bool, /) -> None:
        """While it is diverted, plans leave its launches to Python."""

class Runner:
    """A loaded plan. runtime/plan.h describes the fields."""

    def __init__(self, description: dict[str, Any], /) -> None: ...
    def __call__(self, inputs: list[Any], /) -> Any:
        """Empties the list, so that each input is freed after its last use."""

    def run(self, /, *inputs: Any) -> Any: ...
