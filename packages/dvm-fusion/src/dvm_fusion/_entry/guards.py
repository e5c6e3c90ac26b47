"""The guard filter that torch's ahead-of-time route needs for a real model."""

import re
import sys
from collections.abc import Sequence
from typing import Any

import torch

_INSIDE_A_FUNCTION = re.compile(r"\.__(closure|code|defaults|kwdefaults)__")


def _survives_pickling(source: Any) -> bool:
    from torch._dynamo.source import get_global_source_name

    return not get_global_source_name(source) and not _INSIDE_A_FUNCTION.search(source.name)


def keep_savable_guards(guards: Sequence[Any]) -> list[bool]:
    """Pass it as `options={"guard_filter_fn": ...}` to torch.compile, before `aot_compile`.

    A saved function then does not check global variables, the defaults and closures of the functions that it
    calls, nor that a class, a function or any other object is the very one that was traced. It still checks
    the arguments' values, dtypes, sizes and strides.
    """
    from torch._dynamo.guards import CheckFunctionManager

    # When it loads guards, Dynamo looks these dictionaries up again, even if no guard on them is left. It
    # finds some by their position in others, which another process may have filled in another order.
    if graph := sys._getframe(1).f_locals.get("output_graph"):
        graph.guard_on_key_order &= set(filter(_survives_pickling, graph.guard_on_key_order))
        # With dynamic shapes, Dynamo's code turns floats into tensors through a global name for torch.
        graph.import_sources.update(
            {name: "torch" for name, value in graph.global_scope.items() if value is torch}
        )
    by_identity = set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
    return [
        by_identity.isdisjoint((guard.guard_type, *guard.derived_guard_types))
        and not guard.orig_guard._unserializable  # it names a class that was defined inside a function
        and _survives_pickling(guard.orig_guard.originating_source)
        for guard in guards
    ]
