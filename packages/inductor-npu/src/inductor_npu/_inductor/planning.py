"""Inductor's last graph pass, which makes the plan.

Inductor's caches hold what it compiles. So the pass replaces the graph by one that returns the plan's JSON,
and Inductor stores that under the key and the guards of the original graph. It lowers and schedules nothing.
"""

import logging
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import fx
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.fx_passes.post_grad import decompose_auto_functionalized
from torch._inductor.fx_passes.reinplace import reinplace_inplaceable_ops_core
from torch.utils._python_dispatch import _disable_current_modes

from dvm_fusion._extension import make_plan, plan, registry, serialize

from .._options import Options
from .._summary import Summary, add_to_total
from .debugging import write_debug_files

log = logging.getLogger("inductor_npu")

_CHUNK = 256  # bytes in an integer, whose digits must stay within Python's limit for printing


def _call_custom_ops_in_place(graph: fx.Graph) -> None:
    """Tracing gave a mutating custom op copies to work on. Inductor knows when it can do without."""
    targets = {node.target for node in graph.nodes}
    # That pass would also take on index_put, even where its operands overlap.
    if (
        torch.ops.higher_order.auto_functionalized_v2 in targets
        and torch.ops.aten.index_put.default not in targets
    ):
        reinplace_inplaceable_ops_core(graph)
        decompose_auto_functionalized(graph)


def _replace_by_text(graph: fx.Graph, text: str) -> None:
    """As integers: a graph cannot return text, and torch_npu prints a warning when a tensor is pickled."""
    for node in reversed(list(graph.nodes)):
        graph.erase_node(node)
    data = zlib.compress(text.encode(), 1)
    numbers = [int.from_bytes(data[at : at + _CHUNK], "little") for at in range(0, len(data), _CHUNK)]
    graph.output(tuple(numbers)).meta.update(user_visible_output_idxs=[], original_output_strides=[])


class PlanningPass(CustomGraphPass):
    def __init__(
        self, module: fx.GraphModule, options: Options, weights: tuple[int, ...], *, is_training: bool
    ) -> None:
        self._module, self._options, self._is_training = module, options, is_training
        self._objects: list[Any] = []
        self._weights = weights

    def __call__(self, graph: fx.Graph) -> None:
        if graph.owning_module is not self._module:  # a body, which is planned with the graph that calls it
            return
        _call_custom_ops_in_place(graph)
        made = make_plan(self._module, self._options, is_training=self._is_training, weights=self._weights)
        ours = (step for step in made.all_steps() if isinstance(step, plan.Contraction) and not step.reason)
        summary = Summary(
            Counter([*made.fused_ops, *(op for step in ours for op in step.origin.ops)]),
            Counter((origin.ops[0], reason) for origin, reason in made.fallbacks()),
        )
        add_to_total(summary)
        log.info("%s", summary)
        log.debug("the plan:\n%s", made)
        if config.trace.enabled:
            write_debug_files(made, summary, self._options)
        _replace_by_text(graph, serialize.to_json(made, self._objects))

    def uuid(self) -> str | None:
        """Part of the graph cache's key. Inductor caches nothing for None."""
        fingerprint, own = registry.registry_fingerprint(), registry.source_digest(Path(__file__).parents[1])
        settings = (
            self._options,
            self._options.matmul_dtypes,
            self._options.multiplies_bfloat16,
            self._weights,
        )
        return fingerprint and f"inductor_npu {fingerprint} {own} {settings}"

    def plan_in(self, compiled: Any, inputs: int) -> plan.Plan:
        """From what Inductor compiled just now, or found in its cache."""
        with _disable_current_modes():  # it may check the alignment of the inputs that the graph once had
            numbers = compiled.current_callable([torch.empty(0, device="cpu")] * inputs)
        text = zlib.decompress(b"".join(number.to_bytes(_CHUNK, "little") for number in numbers)).decode()
        made: plan.Plan = serialize.from_json(text, self._objects)
        return made
