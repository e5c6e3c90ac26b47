"""The references that are built in: for ops that the CPU lacks, or that mean something else on a device.

They are found by name, so torch_npu is never imported. docs/online-dispatch-ascend.md lists this table.
"""

from . import ascend_aten, attention, fused, losses, moe, optimizers, recurrent
from .table import BUILT_IN, ON_ASCEND, ByName

__all__ = ["BUILT_IN", "ON_ASCEND", "ByName"]
__all__ += ["ascend_aten", "attention", "fused", "losses", "moe", "optimizers", "recurrent"]
