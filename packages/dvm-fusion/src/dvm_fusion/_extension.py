"""All that inductor-npu uses of this package. It is not for users: inductor-npu pins our exact version."""

from collections.abc import Container
from pathlib import Path

from torch import fx

from ._aten.foreach import foreach_decompositions
from ._aten.lower import Lowerer
from ._aten.registry import DVM_OP_REGISTRY, registry_fingerprint, source_digest
from ._explain import op_name, source_line
from ._fx.dropout import draw_dropout_mask, split_dropout
from ._fx.partition import label
from ._fx.support import Role, Support, device_of
from ._host.bytecode import Instruction, assemble_plainly
from ._host.fuse import axes_taken, shared_space
from ._host.indexing import IndexSpace, NotAffine, SplitAxis
from ._host.jobs import choose_roots
from ._host.launcher import Launcher, instruction_set
from ._host.sweeps import Section, Step, into_sections, protect_stored_loads
from ._ir import loop, primitives, serialize, sizes, tensor
from ._ir.reference import interpret, memory_of
from ._native.flags import FLAGS, INSTRUCTION_SET_FLAGS
from ._programs import kernel_name
from ._source import Source
from ._version import __version__
from ._vm import Kernel as VmKernel


def fuse_groups(graph: fx.Graph, device_types: Container[str]) -> Support:
    """Imported late, since it defines an operator and loads Inductor."""
    from ._inductor import fusion_pass

    return fusion_pass.fuse_groups(graph, device_types)


def define_fused_operator() -> None:
    from ._inductor import operator  # noqa: F401


HEADERS = Path(__file__).with_name("_native")

__all__ = [
    "DVM_OP_REGISTRY",
    "FLAGS",
    "HEADERS",
    "INSTRUCTION_SET_FLAGS",
    "IndexSpace",
    "Instruction",
    "Launcher",
    "Lowerer",
    "NotAffine",
    "Role",
    "Section",
    "Source",
    "SplitAxis",
    "Step",
    "Support",
    "VmKernel",
    "__version__",
    "assemble_plainly",
    "axes_taken",
    "choose_roots",
    "define_fused_operator",
    "device_of",
    "draw_dropout_mask",
    "foreach_decompositions",
    "fuse_groups",
    "instruction_set",
    "interpret",
    "into_sections",
    "kernel_name",
    "label",
    "loop",
    "memory_of",
    "op_name",
    "primitives",
    "protect_stored_loads",
    "registry_fingerprint",
    "serialize",
    "shared_space",
    "sizes",
    "source_digest",
    "source_line",
    "split_dropout",
    "tensor",
]
