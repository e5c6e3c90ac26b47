"""The guard filter that torch's ahead-of-time route needs for a real model."""

import sys
from collections.abc import Sequence
from typing import Any

from .._torch import forget_order_of_global_keys, unsavable_guard_types


def keep_savable_guards(guards: Sequence[Any]) -> list[bool]:
    """Pass it as `options={"guard_filter_fn": ...}` to torch.compile, before `aot_compile`.

    A saved function then does not check global variables, nor that a class, a function or any other object
    is the very one that was traced. It still checks the arguments' types, values, dtypes, sizes and strides.
    """
    forget_order_of_global_keys(sys._getframe(1))
    unsavable = unsavable_guard_types()
    return [not g.is_global and unsavable.isdisjoint((g.guard_type, *g.derived_guard_types)) for g in guards]
