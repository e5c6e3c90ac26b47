"""The verdicts on one call of a compiled graph: one for its forward, and one for its backward."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._ops.evidence import Uncheckable, require_readable
from .._ops.tensors import is_ordinary
from .._records import FAIL, SEVERITY, WARN, Output, flag
from .graph import Graph, calls_of, inputs_of, name_of, why_not_run_twice
from .noise import Experiment
from .randomness import Twin, random_nodes
from .search import Finding, Search, values_of
from .trials import GRADIENT, Conditions, forward_results

_KEPT_OUTPUTS = 4
_VANISHES = "Looking inside the graph makes the fault vanish"


@dataclass
class Verdict:
    phase: str
    outputs: list[Output]
    finding: Finding = field(default_factory=Finding)


def _has_failed(outputs: list[Output]) -> bool:
    return any(output.status == FAIL for output in outputs)


def _is_finite(value: Any) -> bool:
    return not isinstance(value, torch.Tensor) or bool((value.isfinite() | (value == -torch.inf)).all())


class GraphCall:
    """All that is compiled runs before the job's own call, whose results a device graph could overwrite."""

    def __init__(
        self, graph: Graph, compiled: Callable[..., Any], inputs: Sequence[Any], max_bytes: float
    ) -> None:
        if reason := why_not_run_twice(graph.module):
            raise Uncheckable(reason)
        inputs = [*inputs, *(tensor.detach() for tensor in graph.attributes)]
        for item in inputs:
            if not (is_ordinary(item) if isinstance(item, torch.Tensor) else isinstance(item, int | float)):
                raise Uncheckable("has inputs that cannot be copied", type(item).__name__)
        require_readable(inputs, max_bytes)
        self._graph, self._conditions = graph, Conditions(inputs, graph.module)
        self.used_twin = False
        """Whether a second compilation stood in for the job's, because of its random numbers."""
        outputs = self._try(partial(self._sparing_attributes, compiled))
        gradients = [output for output in outputs if output.name.startswith(GRADIENT)]
        self._forward = self._verdict(
            "forward", [item for item in outputs if not item.name.startswith(GRADIENT)]
        )
        # A wrong forward makes the gradients wrong too.
        has_backward = gradients and not _has_failed(self._forward.outputs)
        self._backward = self._verdict("backward", gradients) if has_backward else None

    def _sparing_attributes(self, compiled: Callable[..., Any], *inputs: Any) -> Any:
        """The compiled graph may update its own tensors. That is undone, and done to their copies."""
        count = len(inputs) - len(self._graph.attributes)
        try:
            return compiled(*inputs[:count])
        finally:
            for own, copy in zip(self._graph.attributes, inputs[count:], strict=True):
                if not torch.equal(own, copy):
                    old = copy.clone()
                    copy.copy_(own.data)
                    own.data.copy_(old)

    def _try(self, compiled: Callable[..., Any]) -> list[Output]:
        graph, conditions = self._graph, self._conditions
        if "twin" not in graph.notes:
            self._experiment = Experiment(graph.module, conditions.inputs, conditions)
            outputs = self._experiment.judge(conditions.run(compiled, conditions.inputs))
            if not (_has_failed(outputs) and random_nodes(graph.module, conditions)):
                return outputs
            graph.notes["twin"] = Twin(graph, conditions)
        self.used_twin = True
        twin: Twin = graph.notes["twin"]
        self._experiment, results, wrong_rates = twin.run(conditions)
        return wrong_rates or self._experiment.judge(results)

    def _verdict(self, phase: str, outputs: list[Output]) -> Verdict:
        verdict = Verdict(phase, outputs)
        wrong = [output for output in outputs if output.status == FAIL]
        if not wrong:
            return verdict
        if wrong[0].kind == "distribution":
            verdict.finding.node = next(
                (n for n in calls_of(self._graph.module) if n.name == wrong[0].name), None
            )
            return verdict
        if phase not in self._graph.notes:
            search = Search(self._experiment, self._graph.backend, is_backward=phase == "backward")
            verdict.finding = search.run()
            self._graph.notes[phase] = Finding(verdict.finding.node, verdict.finding.is_exact)
        else:
            verdict.finding = self._graph.notes[phase]
        for output in wrong:
            output.reason += f". {self._where(verdict)}"
        return verdict

    def _where(self, verdict: Verdict) -> str:
        node = verdict.finding.node
        if node is None:
            return f"{_VANISHES}, so it lies in how ops are fused, or memory is reused" + (
                ", or in a random op" * self.used_twin
            )
        what = f"{'the backward of ' * (verdict.phase == 'backward')}`{name_of(node)}`"
        if verdict.finding.is_exact:
            return f"The first op to differ is {what}"
        return (
            f"{_VANISHES}, unless only modules' results are shown: the first of those to differ is at {what}"
        )

    def finish(self, results: Sequence[Any], inputs: Sequence[Any]) -> list[Verdict]:
        """With the results of the job's own call, and its inputs as they are now."""
        forward = self._forward
        if not (self.used_twin or _has_failed(forward.outputs)):
            own = forward_results(results, [*inputs, *self._graph.attributes], self._conditions.inputs)
            forward.outputs = self._experiment.judge(own, has_gradients=False)
            for output in forward.outputs:
                if output.status == FAIL:
                    output.reason += f". {_VANISHES}: on copies of the same inputs it was right"
        if not _has_failed(forward.outputs):
            self._note_non_finite(forward)
        verdicts = [verdict for verdict in (forward, self._backward) if verdict and verdict.outputs]
        for verdict in verdicts:
            verdict.outputs.sort(key=lambda output: (-SEVERITY[output.status], -(output.ratio or 0.0)))
            del verdict.outputs[_KEPT_OUTPUTS:]
            self._name_inputs(verdict.outputs)
        return verdicts

    def _name_inputs(self, outputs: list[Output]) -> None:
        """Dynamo spells `model.fc.weight` as `l_self_modules_fc_parameters_weight_`."""
        nodes = inputs_of(self._experiment.module)
        for output in outputs:
            prefix, found, position = output.name.partition("input[")
            if found:
                name = nodes[int(position[:-1])].name.strip("_")[2:].removeprefix("self_")
                name = re.sub(r"^(.*?_)??(modules|parameters|buffers)_", "", name)
                output.name = prefix + re.sub(r"_(modules|parameters|buffers)_", ".", name)

    def _note_non_finite(self, verdict: Verdict) -> None:
        """Eager has them too, so the backend is not at fault. This finds the node that makes them."""
        affected = [output for output in verdict.outputs if output.device.nan or output.device.inf]
        if not affected or not all(map(_is_finite, self._experiment.inputs)):
            return
        values = values_of(self._experiment)
        sources = [node for node in values if node.op == "output"]
        # Backwards from the results, so that values which are thrown away are passed over.
        makers: set[fx.Node] = set()
        for node in sources:
            spoilt = [
                source
                for source in node.all_input_nodes
                if not all(map(_is_finite, tree_leaves(values[source])))
            ]
            sources += [source for source in spoilt if source not in sources]
            makers |= set() if spoilt or node.op == "output" else {node}
        if first := next((node for node in values if node in makers), None):
            verdict.finding.node = first
            for output in affected:
                reason = f"`{name_of(first)}` makes NaN or inf from finite inputs, as it does in eager"
                flag(output, WARN, "nan" if output.device.nan else "inf", reason)
