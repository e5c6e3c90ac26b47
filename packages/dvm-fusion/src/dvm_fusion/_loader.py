"""Loading a plan into the native runner. _native/runtime/plan.h describes what that is given."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch

from . import _vm
from ._ir import contractions
from ._ir import plan as ir
from ._ir.constants import constants_of
from ._ir.evaluate import evaluator, formula, symbols_in
from ._ir.plan import Plan, Ref
from ._ir.tensor import Graph
from ._options import Options
from ._planning.memory import share_memory
from ._planning.neighbours import join_neighbours
from ._planning.planner import plan_tensor_graph
from ._targets.ascend.capturing import CAPTURED, cut_for_capture
from ._targets.ascend.program import AscendProgram
from ._targets.ascend.replay import Replaying, warn_uncaptured
from ._targets.host.constants import Constants
from ._targets.host.contractions import filters_to_check, has_larger_tiles, may_round, run_in_library
from ._targets.host.cores import cpu_quota
from ._targets.host.launcher import Launcher
from ._targets.host.output_stage import as_output_stage
from ._torch import without_python_frame

LauncherFor = Callable[[ir.Launch, Sequence[ir.Layout | None]], Launcher]
# Gives what is called in the program's place.
Watch = Callable[[ir.DeviceLaunch, AscendProgram], Callable[..., Any]]
Record = dict[str, Any]

_DTYPES = {getattr(torch, name): number for number, name in enumerate(_vm.DTYPES)}


def _conforming(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape != shape:
        raise ValueError(f"a tensor has shape {list(tensor.shape)}, but was traced with {list(shape)}")
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _evaluate(expression: Any, symbols: tuple[sympy.Symbol, ...], *values: Any) -> Any:
    return evaluator(expression, symbols)(values)


def _fields(value: Any) -> Any:
    """Turns named tuples into dictionaries, at any depth."""
    return (
        {key: _fields(item) for key, item in value._asdict().items()} if hasattr(value, "_asdict") else value
    )


def _multiplied_dtype(step: ir.Contraction) -> torch.dtype:
    """Operands that are quantized are decoded to float32, unless their sums are integers."""
    if step.dtypes[len(step.arguments)] == torch.int32:
        return torch.int8
    is_quantized = {torch.int8, torch.uint8} & set(step.dtypes) or getattr(
        step.operation, "quantization", None
    )
    return torch.float32 if is_quantized else step.dtypes[0]


class LoadedPlan:
    """Call it with the plan's inputs."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        launcher_for: LauncherFor | None = None,
        watch: Watch | None = None,
    ) -> None:
        plan.validate()
        _vm.set_cpu_quota(cpu_quota())
        self.plan, self.options = plan, options
        has_device = any(isinstance(step, ir.DeviceLaunch) for step in plan.steps)
        if (
            has_device
            and options.mode in ("reduce-overhead", "max-autotune")
            and not (watch or options.check)
        ):
            plan, reason = cut_for_capture(plan)
            if reason:
                warn_uncaptured(reason)
        loader = Loader(plan, options, launcher_for, watch)
        self.runner = _vm.Runner(loader.description())
        self.launchers, self.device_programs = loader.launchers, loader.device_programs

    def __call__(self, *inputs: Any) -> Any:
        return self.runner.run(*inputs)

    def boxed(self) -> Any:
        """As AOTAutograd calls it: with one list, which is emptied so that saved tensors are freed early."""
        run: Any = functools.partial(self.runner)
        run._boxed_call = True
        return run


def load_tensor_graph(graph: Graph, options: Options, *, allocates: bool = True) -> LoadedPlan:
    plan = plan_tensor_graph(graph, options, allocates=allocates)
    # Results that the caller provides may share memory with a matmul's operands, which rules an epilogue out.
    return LoadedPlan(share_memory(join_neighbours(plan, is_training=False) if allocates else plan), options)


class Loader:
    """Describes a plan to the runtime, and loads its kernels."""

    def __init__(
        self,
        plan: Plan,
        options: Options,
        launcher_for: LauncherFor | None = None,
        watch: Watch | None = None,
    ) -> None:
        self.plan, self.options, self.watch = plan, options, watch
        self.on_vm = functools.cache(
            lambda name, kernel: Launcher(name, kernel, options.isa)
        )  # layers repeat
        self.launcher_for = launcher_for or (lambda step, _: self.on_vm(step.origin.name, step.kernel))
        self.body = functools.cache(lambda body: LoadedPlan(body, options, launcher_for, watch))
        self.numbers: dict[Any, int] = {}
        self.launchers: list[Launcher] = []
        self.device_programs: list[AscendProgram] = []

    def position(self, number: Any) -> int:
        return self.numbers.setdefault(number, len(self.numbers))

    def positions(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        return tuple([self.numbers.setdefault(number, len(self.numbers)) for number in numbers])

    def value(self, value: ir.Value, is_base: bool) -> Record:
        if value.layout is None or (isinstance(value, ir.External) and not is_base):
            return {"kind": "external", "dtype": -1, "shape": (), "strides": ()}
        dtype, shape, strides = value.layout
        record = {
            "kind": type(value).__name__.lower(),
            "dtype": _DTYPES.get(dtype, -1),
            "shape": self.positions(shape),
            "strides": self.positions(strides),
        }
        if isinstance(value, ir.View):
            record.update(base=value.base, offset=self.position(value.offset))
        return record

    def argument(self, value: Any, *, may_share: bool = True) -> tuple[Any, ...]:
        """Says how to build a value. Constant containers are built once, unless `may_share` is off."""
        if isinstance(value, Ref):
            return "value", value.value
        if isinstance(value, sympy.Basic):
            return "number", self.position(value)
        if not isinstance(value, tuple | list | dict):
            return "constant", self.body(value) if isinstance(value, Plan) else value
        items = value.items() if isinstance(value, dict) else value
        make: Any = None if isinstance(value, tuple) else type(value)
        parts = tuple(self.argument(item, may_share=may_share) for item in items)
        if may_share and all(part[0] == "constant" for part in parts):
            return "constant", (make or tuple)(tuple(part[1] for part in parts))
        return "tuple", make, parts

    def callback(self, function: Any, args: Any, kwargs: Any = None) -> list[Any]:
        """A call that the runtime makes back into Python."""
        return [function, self.argument(args), self.argument(kwargs or None)]

    def launch(self, step: ir.Launch, linked: Sequence[int | None] = (), is_mod: bool = False) -> Record:
        """Describes a launch. For an epilogue, `linked` are the results; for a prologue, the operands."""
        if is_mod:
            launcher = self.on_vm(step.origin.name, step.kernel)
        else:
            launcher = self.launcher_for(step, [self.plan.values[v].layout for v in step.operands])
        self.launchers.append(launcher)
        links = {self.plan.root(value): at for at, value in enumerate(linked) if value is not None}
        return {
            "kind": "launch",
            "kernel": launcher.native,
            "operands": step.operands,
            "sizes": self.positions(launcher.bytecode.sizes),
            "scalars": self.positions(launcher.bytecode.scalars),
            "symbols": self.positions(launcher.symbols),
            "links": tuple([links.get(self.plan.root(value), -1) for value in step.operands]),
            "diverted": self.callback(launcher, (*map(Ref, step.operands), *launcher.symbols)),
        }

    def contraction(self, step: ir.Contraction) -> Record:
        library, fallback, (score_mod, mask_mod) = None, None, step.mods
        operands, results = (
            tuple(None if x is None else Ref(x) for x in each) for each in (step.arguments, step.results)
        )
        if step.library:
            a, b, bias = operands
            library = self.callback(
                getattr(torch, step.library), (bias, a, b)[not bias :], {"out": results[0]}
            )
        elif (checked := filters_to_check(step.operation)) is not None:
            function = functools.partial(run_in_library, step.operation)
            fallback = {"unless_finite": checked, "call": self.callback(function, (results, *operands))}
        epilogue, stage = None, None
        if step.epilogue:
            epilogue = self.launch(step.epilogue, step.results)
            stage = as_output_stage(step.epilogue.kernel, epilogue["links"])
        return {
            "kind": "contract",
            "name": step.origin.name,
            "operation": contractions.name_of(step.operation),
            "settings": _fields(step.operation),
            "tuning": _fields(step.tuning),
            "operands": tuple(-1 if value is None else value for value in step.arguments),
            "results": tuple(-1 if value is None else value for value in step.results),
            "dtypes": tuple(_DTYPES[dtype] for dtype in step.dtypes),
            "instruction_set": self.options.isa,
            "microkernel": self.options.microkernel(_multiplied_dtype(step)).name,
            "library": library,
            "fallback": fallback,
            "may_round": self.callback(may_round, ()) if has_larger_tiles(step.operation) else None,
            "prologue": step.prologue and self.launch(step.prologue, step.arguments[:2]),
            "epilogue": epilogue,
            "output_stage": _fields(stage),
            "score_mod": score_mod and self.launch(score_mod, is_mod=True),
            "mask_mod": mask_mod and self.launch(mask_mod, is_mod=True),
        }

    def bands(self, layers: Sequence[Any]) -> Record:
        numbers = {root: at for at, root in enumerate(root for layer in layers for root in layer.banded)}

        def slab(value: int) -> int:
            return numbers.get(self.plan.root(value), -1)

        described = tuple(
            {
                "images": slab(layer.arguments[0]),
                "result": slab(layer.results[0]),
                "epilogue": tuple(map(slab, layer.epilogue.operands if layer.epilogue else ())),
            }
            for layer in layers
        )
        return {"kind": "bands", "slabs": len(numbers), "layers": described}

    def step(self, step: ir.Step) -> Record:
        if isinstance(step, ir.Launch):
            return self.launch(step)
        if isinstance(step, ir.Contraction):
            return self.contraction(step)
        if isinstance(step, ir.Call) and step.target is constants_of:
            body, *weights = step.args
            layouts = tuple(self.plan.values[weight.value].layout for weight in weights)
            step = ir.Call(Constants.shared(body, layouts, self.body(body)), tuple(weights), {}, step.result)
        if isinstance(step, ir.Call) and step.target is torch.ops.higher_order.invoke_subgraph:
            # It only calls the body, after 160 us of dispatching in Python.
            body, _identifier, *operands = step.args
            if isinstance(body, Plan):
                step = ir.Call(self.body(body), tuple(operands), {}, step.result)
        if isinstance(step, ir.Call) and step.target is CAPTURED:
            body, *operands = step.args
            stretch = LoadedPlan(body, dataclasses.replace(self.options, mode="default"))
            self.device_programs += stretch.device_programs
            replaying = Replaying(stretch.runner.run, is_dynamic=bool(self.plan.bindings))
            step = ir.Call(replaying, tuple(operands), {}, step.result)
        if isinstance(step, ir.DeviceLaunch):
            graph = dataclasses.replace(step.graph, device="cpu")
            on_host = functools.cache(functools.partial(load_tensor_graph, graph, self.options))
            unfused = functools.partial(self.body, step.unfused) if step.unfused else None
            self.device_programs.append(program := AscendProgram(step.graph, on_host, unfused))
            target = self.watch(step, program) if self.watch else program.launcher
            step = ir.Call(target, (*map(Ref, step.operands), *graph.symbols), {}, step.result)
        function = self.callback(without_python_frame(step.target), step.args, step.kwargs)
        return {"kind": "call", "function": function, "result": step.result}

    def result_of(self, expression: Any) -> Record:
        symbols = symbols_in(expression)
        return {
            "number": self.position(expression),
            "formula": formula(expression, self.position),
            "otherwise": self.callback(functools.partial(_evaluate, expression, symbols), symbols),
        }

    def evaluations(self) -> Iterator[tuple[int, Record]]:
        """For each step after which new symbols can be read, the evaluation of all that is then known."""
        needed = set(symbols_in(tuple(self.numbers)))
        bindings = [binding for binding in self.plan.bindings if binding.symbol in needed]
        read_after = {binding.symbol: self.plan.lifetimes[binding.value][0] for binding in bindings}
        known_after = defaultdict(list)
        for number in self.numbers:
            if isinstance(number, sympy.Basic) and number not in read_after:
                known_after[max(map(read_after.__getitem__, number.free_symbols), default=-1)].append(number)
        for position in sorted({-1, *read_after.values()}):
            sources = tuple(
                {"number": self.position(symbol), "value": value, "attribute": method or "", "dimension": dim}
                for symbol, value, method, dim, _ in bindings
                if read_after[symbol] == position
            )
            results = tuple(map(self.result_of, known_after[position]))
            yield position, {"kind": "evaluate", "sources": sources, "results": results}

    def description(self) -> Record:
        plan = self.plan
        bases = {value.base for value in plan.values if isinstance(value, ir.View)}
        values = tuple(self.value(value, number in bases) for number, value in enumerate(plan.values))
        main, result = [self.step(step) for step in plan.steps], self.argument(plan.outputs, may_share=False)
        after = defaultdict(list, {at: [step] for at, step in self.evaluations()})
        dying, arena_events = defaultdict(list), []
        for root, (first, last) in plan.lifetimes.items():
            value = plan.values[root]
            if isinstance(value, ir.Buffer) and value.in_arena:
                arena_events += [(first, 0, root), (last, 1, ~root)]
                continue
            dying[last].append(root)
            if isinstance(value, ir.External) and value.layout and root in bases:
                copy = self.callback(_conforming, (Ref(root), value.layout.shape, value.layout.strides))
                after[first].append({"kind": "conform", "value": root, "copy": copy})
        steps: list[Record] = []
        # The first position stands for the inputs.
        for positions in (range(-1, 0), *plan.launched_together):
            own = [main[at] for at in positions if at >= 0]
            if len(own) > 1 and own[0]["kind"] == "contract":
                own.insert(0, self.bands([plan.steps[at] for at in positions]))
            elif len(own) > 1:
                own = [{"kind": "horizontal_fusion", "launches": tuple(own)}]
            steps += own
            steps += [step for at in positions for step in after[at]]
            if dead := tuple(root for at in positions for root in dying[at]):
                steps.append({"kind": "free", "values": dead})
        return {
            "inputs": plan.inputs,
            "numbers": tuple(None if isinstance(number, sympy.Basic) else number for number in self.numbers),
            "values": values,
            "steps": tuple(steps),
            "result": [None, result, self.argument(None)],
            "arena_order": tuple(event for *_, event in sorted(arena_events)),
            "arena_limit": min(int(self.options.arena_mb * 1e6), plan.arena_limit or 1 << 56),
        }
