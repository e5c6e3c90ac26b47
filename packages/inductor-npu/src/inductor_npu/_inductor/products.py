"""dvm-fusion's matrix products, as library calls of Inductor's wrapper."""

from typing import Any

from torch._inductor import ir
from torch._inductor.select_algorithm import ExternKernelChoice
from torch._inductor.virtualized import V

from dvm_fusion._extension import PRODUCT_KERNELS

_choices: dict[str, Any] = {}


def register_products() -> None:
    """Under names that code from Inductor's cache may use too."""
    _choices.update({name: ExternKernelChoice(run, name=name) for name, run in PRODUCT_KERNELS.values()})


def lower_product(name: str, *operands: Any) -> Any:
    inputs = [ir.ExternKernel.realize_input(operand) for operand in operands]
    traced = V.graph.current_node.meta["val"]
    shape = [*inputs[-2].get_size()[:-1], inputs[-1].get_size()[-1]]
    return _choices[name].bind(inputs, ir.FixedLayout(traced.device, traced.dtype, shape)).output_node()
