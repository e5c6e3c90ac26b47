"""The FLOPs in an execution trace, by the formulas of torch's FlopCounterMode."""

import functools
import json
import math
import mmap
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import IO, Any

import torch

from .._faults import log

Formula = Callable[..., int]

# The file as a whole is not always valid JSON, and is large. Only the operators that count are parsed.
_NODE = re.compile(
    rb'"id": (\d+), "name": "([^"\n]*)", "ctrl_deps": (\d+),\s*"inputs": (.*),\s*"outputs": (.*),'
    rb'\s*"attrs": (.*)'
)
_SCHEMA = re.compile(rb'"op_schema", "type": "string", "value": "(.*?)"}')
_END = b'"finish_ts"'


def _formulas() -> tuple[dict[bytes, Formula], dict[bytes, Formula]]:
    """By operator: formulas that count all of its work, and ones for when its parts have counted none."""
    from torch.utils import flop_counter

    def attention(query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        # Each head of the query does the work, even where heads share their keys.
        batch = math.prod(query[:-2])
        return int(flop_counter.sdpa_flop_count(*((batch, 1, *each[-2:]) for each in (query, key, value))))

    def attention_backward(gradient: Any, query: Any, key: Any, value: Any, *_: Any, **__: Any) -> int:
        shapes = ((math.prod(query[:-2]), 1, *each[-2:]) for each in (gradient, query, key, value))
        return int(flop_counter.sdpa_backward_flop_count(*shapes))

    def npu_attention_backward(query: Any, key: Any, value: Any, gradient: Any, *rest: Any, **_: Any) -> int:
        return attention_backward(gradient, query, key, value) if rest[1] == "BNSD" else 0

    def product(left: Any, *_: Any, out_val: Any) -> int:
        return int(2 * math.prod(out_val) * left[-1])

    def matmul_backward(gradient: Any, left: Any, _right: Any, wanted: Any, **_: Any) -> int:
        return sum(wanted) * product(left, out_val=gradient)

    def linear_backward(left: Any, gradient: Any, _weight: Any, wanted: Any, **_: Any) -> int:
        return sum(wanted[:2]) * product(left, out_val=gradient)

    def recurrent(inputs: Any, input_weight: Any, hidden_weight: Any, *_: Any, **__: Any) -> int:
        return int(2 * math.prod(inputs[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight)))

    whole = {
        name.encode(): formula
        for operator, formula in flop_counter.flop_registry.items()
        if (name := getattr(operator, "_qualified_op_name", None))
    }
    # torch's counter lacks these, and the operators below, which torch_npu does not decompose.
    lacking: dict[bytes, Formula] = {
        b"aten::_scaled_dot_product_flash_attention_for_cpu": attention,
        b"aten::_scaled_dot_product_flash_attention_for_cpu_backward": attention_backward,
        b"aten::_addmm_activation": whole[b"aten::addmm"],
        b"aten::addmm_": whole[b"aten::addmm"],
        b"aten::mkldnn_rnn_layer": recurrent,
        b"aten::mkldnn_rnn_layer_backward": lambda *args, **_: 2 * recurrent(*args),
    }
    return lacking | whole, {
        b"aten::matmul": product,
        b"aten::linear": product,
        b"aten::matmul_backward": matmul_backward,
        b"aten::linear_backward": linear_backward,
        b"aten::scaled_dot_product_attention": attention,
        b"npu::npu_fusion_attention_grad": npu_attention_backward,
        b"npu::npu_fusion_attention_grad_v3": npu_attention_backward,
    }


def count_flops(file: IO[bytes]) -> int:
    """An operator is written after the ones that it calls, so their count is known when its turn comes."""
    whole, undecomposed = _formulas()
    beneath: dict[bytes, Counter[bytes]] = defaultdict(Counter)
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as trace:
        if _END not in trace[-100:]:
            raise OSError("its temporary file was cut short, as on a full disk")
        for node in _NODE.finditer(trace):
            number, name, parent = node.group(1, 2, 3)
            counts = beneath.pop(number) if number in beneath else None
            formula = whole.get(name) or (None if counts else undecomposed.get(name))
            # A tensor subclass calls the operator again on what it holds, such as a DTensor's own shard.
            if (
                formula
                and name not in (counts or ())
                and (count := _apply(formula, name, *node.group(4, 5, 6)))
            ):
                counts = Counter({name: count})
            if counts:
                beneath[parent].update(counts)
    return sum(counts.total() for counts in beneath.values())


def _apply(formula: Formula, name: bytes, inputs: bytes, outputs: bytes, attributes: bytes) -> int:
    try:
        arguments, results = _values(inputs), _values(outputs)
        if schema := _SCHEMA.search(attributes):  # The formulas would take an `out=` for something else.
            del arguments[_positional(schema[1]) :]
        return int(formula(*arguments, out_val=results[0] if len(results) == 1 else results))
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        # As with nested tensors, whose shapes the trace lacks. The operators beneath it still count.
        log.debug("mstx-patch has no count for %s: %r", name, error)
        return 0


@functools.lru_cache(maxsize=256)
def _positional(schema: bytes) -> int:
    return sum(not each.kwarg_only for each in torch._C.parse_schema(json.loads(b'"%b"' % schema)).arguments)


def _values(text: bytes) -> list[Any]:
    """The formulas take a tensor's shape in its place."""
    found = json.loads(text)
    return [
        torch.Size(shape) if kind.startswith("Tensor") else None if kind == "None" else value
        for value, shape, kind in zip(found["values"], found["shapes"], found["types"], strict=True)
    ]
