"""What the partitioner may hand to each device."""

from collections.abc import Callable

from .. import _vm
from .._ir.tensor import Matmul, Node, Unsupported
from .._options import Options
from .ascend import runtime
from .ascend.chips import AscendTarget


def _check_for_host(node: Node) -> None:
    if isinstance(node, Matmul):  # it is a step of its own
        raise Unsupported("a library kernel is used")
    if node.rank > _vm.MAX_AXES:
        raise Unsupported(f"more than {_vm.MAX_AXES} dimensions")


def check_for(device: str, options: Options) -> Callable[[Node], None]:
    """A function that raises `Unsupported` for a node that the device cannot run."""
    if device == "cpu":
        return _check_for_host
    if device.startswith("npu"):
        return AscendTarget(runtime.current_chip(), options.npu_matmul).check
    raise Unsupported(f"a tensor on {device.partition(':')[0]}")
