"""Print docs/operators.md, which is made from DVM_OP_REGISTRY."""

from collections import defaultdict

from dvm_fusion import DVM_OP_REGISTRY
from dvm_fusion._lowering.foreach import foreach_decompositions
from dvm_fusion._lowering.registry import functional_overloads
from dvm_fusion._torch import OpOverload

# By the module that defines an operator's lowering.
KINDS = {
    "promotion": "Pointwise",
    "reductions": "Reductions and softmaxes",
    "norms": "Norms",
    "losses": "Losses",
    "shapes": "Views, data movement and creation",
    "scans": "Scans",
    "indexing": "Indexing",
    "scatters": "Scatters",
    "matmul": "Matmul inside a kernel, on Ascend",
    "foreach": "Foreach, as one kernel for each tensor",
}
SAME_KIND = {"upsampling": "shapes", "pointwise": "promotion", "activations": "promotion"}

INTRODUCTION = """\
# Fused operators

Both compilers fuse these ATen operators, and whatever torch builds from them, such as `cross_entropy`,
`rms_norm` and `isclose`. A name without an overload stands for all that return a new tensor; in-place
calls reach the compiler as those. `explain` gives the reason when a call is left to ATen all the same.
On the CPU, [matmul, convolution, pooling and attention](dvm-fusion.md#matmul-convolution-and-attention)
are steps of their own. [Ascend](ascend.md) has fewer.

`packages/dvm-fusion/tools/operator_table.py` prints this page from `DVM_OP_REGISTRY`.
"""


def kind(op: OpOverload) -> str:
    if op not in DVM_OP_REGISTRY:
        return "foreach"
    lowering = DVM_OP_REGISTRY[op]._function
    module = getattr(lowering, "func", lowering).__module__.rpartition(".")[2]
    return SAME_KIND.get(module, module)


def page() -> str:
    names, fused = defaultdict(set), {*DVM_OP_REGISTRY, *foreach_decompositions()}
    for op in fused:
        is_whole = fused.issuperset(functional_overloads(op.overloadpacket))
        names[kind(op)].add(str(op.overloadpacket if is_whole else op).removeprefix("aten."))
    assert names.keys() == KINDS.keys(), names.keys()
    rows = (
        f"| {title} | {' '.join(f'`{name}`' for name in sorted(names[key]))} |"
        for key, title in KINDS.items()
    )
    return "\n".join([INTRODUCTION, "| Kind | Operators |", "|---|---|", *rows])


if __name__ == "__main__":
    print(page())
