"""All that inductor-npu uses of this package. It is not for users: inductor-npu pins our exact version."""

from collections.abc import Container
from pathlib import Path

from torch import fx

from ._aten.decompositions import decompositions
from ._aten.lower import Lowerer
from ._aten.registry import DVM_OP_REGISTRY, registry_fingerprint, source_digest
from ._checking.checker import AccuracyError, is_checking
from ._checking.judge import copy_with_layout, differing
from ._explain import op_name
from ._fx.dropout import draw_dropout_mask, split_dropout
from ._fx.partition import label
from ._fx.support import Role, Support, device_of, source_line
from ._fx.updates import protecting_updates
from ._host.bytecode import Instruction, assemble_plainly
from ._host.fuse import axes_taken, shared_space
from ._host.indexing import IndexSpace, NotAffine, SplitAxis
from ._host.jobs import choose_roots
from ._host.launcher import Launcher, instruction_set
from ._host.products import PRODUCT_KERNELS, own_products_are_wanted, product_kernel
from ._host.rewrites import prepared
from ._host.sweeps import Section, Step, into_sections
from ._ir import loop, primitives, serialize, sizes, tensor
from ._ir.reference import interpret
from ._native.flags import FLAGS, INSTRUCTION_SET_FLAGS
from ._programs import kernel_name
from ._shortcut import Shortcut
from ._source import Source
from ._version import __version__
from ._vm import Kernel as VmKernel


def fuse_groups(graph: fx.Graph, device_types: Container[str]) -> Support:
    """Imported late, since it defines an operator and loads Inductor."""
    from ._inductor import fusion_pass

    return fusion_pass.fuse_groups(graph, device_types)


def insert_checks(graph: fx.Graph, backend: str) -> None:
    from ._inductor import checks

    checks.insert_checks(graph, backend)


def define_operators() -> None:
    """Those that code from Inductor's cache may call."""
    from ._inductor import checks, operator  # noqa: F401


HEADERS = Path(__file__).with_name("_native")

__all__ = [
    "DVM_OP_REGISTRY",
    "FLAGS",
    "HEADERS",
    "INSTRUCTION_SET_FLAGS",
    "PRODUCT_KERNELS",
    "AccuracyError",
    "IndexSpace",
    "Instruction",
    "Launcher",
    "Lowerer",
    "NotAffine",
    "Role",
    "Section",
    "Shortcut",
    "Source",
    "SplitAxis",
    "Step",
    "Support",
    "VmKernel",
    "__version__",
    "assemble_plainly",
    "axes_taken",
    "choose_roots",
    "copy_with_layout",
    "decompositions",
    "define_operators",
    "device_of",
    "differing",
    "draw_dropout_mask",
    "fuse_groups",
    "insert_checks",
    "instruction_set",
    "interpret",
    "into_sections",
    "is_checking",
    "kernel_name",
    "label",
    "loop",
    "op_name",
    "own_products_are_wanted",
    "prepared",
    "primitives",
    "product_kernel",
    "protecting_updates",
    "registry_fingerprint",
    "serialize",
    "shared_space",
    "sizes",
    "source_digest",
    "source_line",
    "split_dropout",
    "tensor",
]
