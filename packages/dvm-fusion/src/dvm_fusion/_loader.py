"""Loading a plan into the native runner. _native/runner/plan.h describes what that is given."""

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
from ._ir.evaluate import evaluator, symbols_in
from ._ir.plan import Plan, Ref
from ._ir.primitives import dtype_name
from ._ir.tensor import Graph
from ._options import Options
from ._planning.memory import share_memory
from ._planning.planner import plan_tensor_graph
from ._targets.ascend.program import AscendProgram
from ._targets.ascend.replay import Replaying
from ._targets.host.constants import Constants
from ._targets.host.cores import cpu_quota
from ._targets.host.launcher import Launcher
from ._torch import without_python_frame

LauncherFor = Callable[[ir.Launch, Sequence[ir.Layout | None]], Launcher]
# Gives what is called in the program's place.
Watch = Callable[[ir.DeviceLaunch, AscendProgram], Callable[..., Any]]


def _conforming(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    if tensor.shape != shape:
        raise ValueError(f"a tensor has shape {list(tensor.shape)}, but was traced with {list(shape)}")
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def _stacks(plan: Plan) -> list[list[int]]:
    """The positions of the steps that run as one. The first stands for the inputs."""
    stacks = [[-1]]
    for position, step in enumerate(plan.steps):
        stacks += [[]] * (not getattr(step, "is_stacked", False))
        stacks[-1].append(position)
    return stacks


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
        loader = _Loader(plan, options, launcher_for, watch)
        self.plan, self.options = plan, options
        self.runner: _vm.Runner | Replaying = loader.runner()
        if loader.device_programs and options.mode in ("reduce-overhead", "max-autotune") and not watch:
            self.runner = Replaying(self.runner, plan)
        self.launchers, self.device_programs = loader.launchers, loader.device_programs

    def __call__(self, *inputs: Any) -> Any:
        return self.runner.run(*inputs)

    def boxed(self) -> Any:
        """As AOTAutograd calls it: with one list, which is emptied so that saved tensors are freed early."""
        run: Any = functools.partial(self.runner)
        run._boxed_call = True
        return run


def load_tensor_graph(graph: Graph, options: Options, *, allocates: bool = True) -> LoadedPlan:
    return LoadedPlan(share_memory(plan_tensor_graph(graph, allocates=allocates)), options)


class _Loader:
    def __init__(
        self, plan: Plan, options: Options, launcher_for: LauncherFor | None, watch: Watch | None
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

    def positions(self, numbers: Sequence[Any]) -> tuple[int, ...]:
        return tuple([self.numbers.setdefault(number, len(self.numbers)) for number in numbers])

    def value(self, value: ir.Value, is_base: bool) -> tuple[Any, ...]:
        if value.layout is None or (isinstance(value, ir.External) and not is_base):
            return "external", -1, (), ()
        dtype, shape, strides = value.layout
        code = _vm.DTYPES.index(name) if (name := dtype_name(dtype)) in _vm.DTYPES else -1
        place = (value.base, *self.positions([value.offset])) if isinstance(value, ir.View) else ()
        return type(value).__name__.lower(), code, self.positions(shape), self.positions(strides), *place

    def argument(self, value: Any, *, may_share: bool = True) -> tuple[Any, ...]:
        """A container of constants is built once, unless the caller may change it."""
        if isinstance(value, Ref):
            return "value", value.value
        if isinstance(value, sympy.Basic):
            return "number", *self.positions([value])
        if not isinstance(value, tuple | list | dict):
            return "constant", self.body(value) if isinstance(value, Plan) else value
        items = value.items() if isinstance(value, dict) else value
        make: Any = None if isinstance(value, tuple) else type(value)
        parts = tuple(self.argument(item, may_share=may_share) for item in items)
        if may_share and all(part[0] == "constant" for part in parts):
            return "constant", (make or tuple)(tuple(part[1] for part in parts))
        return "tuple", make, parts

    def launch(self, step: ir.Launch, launcher: Launcher | None = None) -> tuple[Any, ...]:
        launcher = launcher or self.launcher_for(step, [self.plan.values[v].layout for v in step.operands])
        self.launchers.append(launcher)
        numbers = launcher.bytecode.sizes, launcher.bytecode.scalars, launcher.symbols
        return launcher.native, launcher, step.operands, *map(self.positions, numbers)

    def contraction(self, step: ir.Contraction) -> tuple[Any, ...]:
        values = [
            tuple(-1 if value is None else value for value in each) for each in (step.arguments, step.results)
        ]
        dtypes = tuple(_vm.DTYPES.index(dtype_name(dtype)) for dtype in step.dtypes)
        how = contractions.name_of(step.operation), tuple(map(float, step.operation.settings))
        where = (None, False) if step.reason else (self.options.isa, self.options.multiplies_pairs)
        library = getattr(torch, step.library) if step.library else None, contractions.SHORTEST_MATMUL
        neighbours = (each and self.launch(each) for each in (step.prologue, step.epilogue))
        mods = (each and self.launch(each, self.on_vm(each.origin.name, each.kernel)) for each in step.mods)
        return step.origin.name, *how, *values, dtypes, *where, *library, *neighbours, *mods

    def step(self, step: ir.Step) -> tuple[Any, ...]:
        if isinstance(step, ir.Launch):
            return "launch", *self.launch(step)
        if isinstance(step, ir.Contraction):
            return "contract", *self.contraction(step)
        if isinstance(step, ir.Call) and step.target is constants_of:
            body, *weights = step.args
            layouts = tuple(self.plan.values[weight.value].layout for weight in weights)
            step = ir.Call(Constants.shared(body, layouts, self.body(body)), tuple(weights), {}, step.result)
        if isinstance(step, ir.Call) and step.target is torch.ops.higher_order.invoke_subgraph:
            # It only calls the body, after 160 us of dispatching in Python.
            body, _identifier, *operands = step.args
            if isinstance(body, Plan):
                step = ir.Call(self.body(body), tuple(operands), {}, step.result)
        if isinstance(step, ir.DeviceLaunch):
            graph = dataclasses.replace(step.graph, device="cpu")
            on_host = functools.cache(functools.partial(load_tensor_graph, graph, self.options))
            unfused = functools.partial(self.body, step.unfused) if step.unfused else None
            self.device_programs.append(program := AscendProgram(step.graph, on_host, unfused))
            target = self.watch(step, program) if self.watch else program
            step = ir.Call(target, (*map(Ref, step.operands), *graph.symbols), {}, step.result)
        args, kwargs = self.argument(step.args), self.argument(step.kwargs or None)
        return "call", without_python_frame(step.target), args, kwargs, step.result

    def evaluations(self) -> Iterator[tuple[int, tuple[Any, ...]]]:
        """For each step after which new symbols can be read, the evaluation of all that is then known."""
        needed = set(symbols_in(tuple(self.numbers)))
        bindings = [binding for binding in self.plan.bindings if binding.symbol in needed]
        read_after = {binding.symbol: self.plan.lifetimes[binding.value][0] for binding in bindings}
        known_after = defaultdict(list)
        for number in self.numbers.keys() - read_after.keys():
            known_after[max(map(read_after.__getitem__, symbols_in(number)), default=-1)].append(number)
        for position in sorted({-1, *read_after.values()}):
            new = [binding for binding in bindings if read_after[binding.symbol] == position]
            sources = tuple((*self.positions([b.symbol]), b.value, b.method, b.dim) for b in new)
            numbers = tuple(known_after[position])
            earlier = [symbol for symbol in symbols_in(numbers) if read_after[symbol] < position]
            function = evaluator(numbers, [*earlier, *(binding.symbol for binding in new)])
            yield position, ("evaluate", sources, self.positions(earlier), function, self.positions(numbers))

    def runner(self) -> _vm.Runner:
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
            if isinstance(value, ir.External) and root in bases:
                after[first].append(("conform", root, _conforming))
        steps: list[tuple[Any, ...]] = []
        for positions in _stacks(plan):
            own = [main[at] for at in positions if at >= 0]
            steps += [("stack", tuple(launch[1:] for launch in own))] if len(own) > 1 else own
            steps += [step for at in positions for step in after[at]]
            if dead := tuple(root for at in positions for root in dying[at]):
                steps.append(("free", dead))
        limit = min(int(self.options.arena_mb * 1e6), 1 << 56)
        arena = tuple(event for *_, event in sorted(arena_events)), limit
        return _vm.Runner(plan.inputs, len(self.numbers), values, tuple(steps), result, *arena)
