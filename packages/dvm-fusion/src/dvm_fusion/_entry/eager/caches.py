"""What a fused function remembers from one call to the next. All of it is bounded."""

from collections.abc import Callable
from typing import Any

import torch

from ..._ir.graph import TensorType
from ..._ir.plan import Plan
from ..._options import Options
from .calls import Call, Effect, Signature, Spec, estimate_seconds, form_and_numbers, is_trifle
from .plans import Plans

_MOST_ENTRIES = 8192


class Bounded(dict[Any, Any]):
    """A dictionary that starts afresh when it is full. What is still in use comes back within one call."""

    def keep(self, key: Any, value: Any) -> Any:
        if len(self) >= _MOST_ENTRIES:
            self.clear()
        self[key] = value
        return value


class Caches:
    def __init__(self, options: Options, observe: Callable[[Plan], None] | None = None) -> None:
        self.plans = Plans(options, observe)
        self.accesses = Bounded()  # of each Python function, its `Access`
        self.macros = Bounded()  # by the function or operator, and its arguments
        # Those that have had a macro. Python functions and operators are kept apart, because users may call
        # an operator above autograd too.
        self.repeatable_functions: set[Any] = set()
        self.repeatable_operators: set[Any] = set()
        self.decompositions = Bounded()  # of each operator, or None
        self.calls = Bounded()  # by the operator and its arguments: a `Call`, or why it is not deferred
        self.weights = Bounded()  # by `id`, what each parameter was to the last trace that took it
        self._specs, self._forms = Bounded(), Bounded()

    def spec(self, dtype: torch.dtype, shape: Any, strides: Any, device: str, offset: int = 0) -> Spec:
        key = dtype, shape, strides, device, offset
        found: Spec = self._specs.get(key) or self._specs.keep(
            key, Spec(TensorType(dtype, tuple(shape), strides, device, offset))
        )
        return found

    def call(self, signature: Signature, effect: Effect, operands: tuple[Spec, ...]) -> Call:
        kinds = signature.result if type(signature.result) is tuple else (signature.result,)
        results = tuple(x and self.spec(x.dtype, x.shape, x.strides, x.device, x.offset) for x in kinds)
        form, numbers = form_and_numbers(signature)
        return Call(
            signature,
            effect,
            () if effect is Effect.WRITE else results,
            operands,
            self._forms.get((effect, form)) or self._forms.keep((effect, form), object()),
            numbers,
            0.0 if effect is Effect.VIEW else estimate_seconds(signature),
            effect is not Effect.VIEW and is_trifle(signature),
        )
