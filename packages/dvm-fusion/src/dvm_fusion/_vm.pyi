import torch

INSTRUCTION_SETS: tuple[str, ...]
"""Those that this processor runs, best first."""
OPCODES: tuple[tuple[str, str, str, str], ...]
"""By number: name, result type ("-" for none), source types, and the dtype of a load or store."""
DTYPES: tuple[str, ...]
MAX_AXES: int
IS_AMD: bool
SMALLEST_PRODUCT: tuple[int, int, int]
"""The rows, depth and columns below which `multiply` declines."""

def multiply(instruction_set: str, out: torch.Tensor, /, *operands: torch.Tensor) -> bool:
    """mm, addmm or bmm of float32 tensors. False if their shapes or strides are better left to ATen."""

class Kernel:
    plans_made: int
    launches: int
    def __init__(self, name: str, bytecode: bytes, instruction_set: str, /) -> None: ...
    def launch(self, sizes: tuple[int, ...], scalars: tuple[float, ...], /, *tensors: torch.Tensor) -> None:
        """Check the arguments, plan if their sizes or strides are new, and run without the GIL."""

    def launch_through(
        self,
        library: tuple[int, bytes],
        tiling: tuple[int, int, int],
        symbols: tuple[float, ...],
        /,
        *tensors: torch.Tensor,
    ) -> None:
        """Launch by way of a library's `wrapper`, given its address and kernel key. See library.h."""

    def plan(
        self, sizes: tuple[int, ...], scalars: tuple[float, ...], /, *tensors: torch.Tensor
    ) -> dict[str, int]:
        """Make the plan that `launch` would. The tensors may be meta tensors."""
