"""All that inductor-npu uses of this package. It is not for users: inductor-npu pins our exact version."""

# ruff: noqa: F401
from . import _options as options
from . import _vm as vm
from ._checking import judge
from ._checking.checker import AccuracyError
from ._entry.handover import Handover
from ._entry.model import arguments as model_arguments
from ._entry.model import files as model_files
from ._entry.model import planning as model_planning
from ._entry.model import program as model_program
from ._entry.pipeline import make_plan
from ._entry.tracing.operators import operators_as_in_eager
from ._ir import contractions, evaluate, loop, plan, primitives, reference, serialize, sizes
from ._ir.graph import TensorType
from ._loader import LoadedPlan
from ._lowering import registry
from ._lowering.decompositions import decompositions
from ._native import flags
from ._stored import stored
from ._targets.ascend.program import AscendProgram
from ._targets.host import bytecode, sweeps
from ._targets.host.contractions import has_larger_tiles, may_round
from ._targets.host.launcher import Launcher
