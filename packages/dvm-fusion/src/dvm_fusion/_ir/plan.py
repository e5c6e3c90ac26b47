"""The plan: a whole graph as values, and steps that name them by position."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch

from . import loop
from .contractions import Operation
from .evaluate import leaves, symbols_in
from .sizes import Shape, Size
from .tensor import Graph, type_text

# Torch's functions, by their rank and whether they add a bias.
LIBRARY_MATMULS = {(2, False): "mm", (2, True): "addmm", (3, False): "bmm", (3, True): "baddbmm"}


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: Shape
    strides: Shape

    def __str__(self) -> str:
        return f"{type_text(self.dtype, self.shape)} by {list(self.strides)}"


@dataclass(frozen=True)
class External:
    """An input, or the result of a call. It can be any object."""

    layout: Layout | None = None  # what tracing predicts, if it is a dense CPU tensor
    is_owned: bool = False  # nothing outside the plan shares its memory


@dataclass(frozen=True)
class Buffer:
    """Memory that the plan allocates."""

    layout: Layout
    in_arena: bool = False


@dataclass(frozen=True)
class View:
    layout: Layout
    base: int  # no view itself
    offset: Size = 0


Value: TypeAlias = External | Buffer | View


@dataclass(frozen=True)
class Ref:
    """Stands for a value among a call's arguments, or the plan's outputs."""

    value: int

    def __repr__(self) -> str:
        return f"%{self.value}"


class Binding(NamedTuple):
    """Where a symbol is read, as soon as that value exists."""

    symbol: sympy.Symbol
    value: int
    method: str | None = None  # "size" or "stride"; None if the value is the number itself
    dim: int = 0
    example: Any = None  # the number that tracing saw


class Origin(NamedTuple):
    """What a step stands for. Bytes are counted for the sizes that tracing saw."""

    name: str = ""  # in the profiler
    ops: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()  # the user's lines, as "file:line"
    bytes_moved: int = 0
    bytes_unfused: int = 0
    note: str = ""  # the quantized format that a contraction reads, or why it reads none


@dataclass(frozen=True)
class Launch:
    """A loop kernel on the host. It reads and writes its operands."""

    kernel: loop.Kernel
    operands: tuple[int, ...]
    origin: Origin
    joins_previous: bool = False  # it is launched as one with the step before it, and in any order


class Tuning(NamedTuple):
    """Choices for a contraction that overrule the runtime's cost models. Only `algorithm` changes any bit.

    They hold for a result of half to twice the measured size, and all but `algorithm` only for as many
    threads.
    """

    measured_elements: int  # of the first result
    measured_threads: int
    algorithm: str = ""  # of a 3 x 3 convolution: "direct", "winograd 2", or "winograd 4" if that is allowed
    layout: str = ""  # "as given", or "transposed", which swaps the operand that is packed
    cut: str = ""  # whether the threads share the result out by "rows" or by "columns"
    blocks: float = 1  # scales the blocks that are kept in cache
    tasks: float = 1  # scales the number of tasks for each thread
    threads: str = ""  # "one" or "all"


@dataclass(frozen=True)
class Contraction:
    """A matmul, convolution, pooling or attention on the host.

    It computes what its prologue, itself and its epilogue would, one after the other. Those kernels run on
    each block while it is in cache, and the prologue's result is then not stored.
    """

    operation: Operation
    arguments: tuple[int | None, ...]
    results: tuple[int | None, ...]  # buffers
    dtypes: tuple[torch.dtype, ...]  # of the arguments, and then of the results
    origin: Origin
    library: str = ""  # the function of torch that runs this matmul; empty if our kernel does
    prologue: Launch | None = None
    epilogue: Launch | None = None
    # Flex attention's score_mod and mask_mod. Before its operands, each kernel takes some scores, which it
    # changes in place, and their batch, head, queries and keys.
    mods: tuple[Launch | None, ...] = (None, None)
    tuning: Tuning | None = None
    joins_previous: bool = False  # it takes the images of the step before it, a band of rows at a time
    banded: tuple[int, ...] = ()  # the buffers that it writes, of which only such a band need exist

    @property
    def reason(self) -> str:
        """Why it is left to ATen, if it is."""
        return "; ".join(filter(None, ("a library kernel is used", self.origin.note))) if self.library else ""

    @functools.cached_property
    def operands(self) -> tuple[int, ...]:
        captured = (value for mod in self.mods if mod for value in mod.operands)
        return *(value for value in self.arguments if value is not None), *captured


@dataclass(frozen=True)
class DeviceLaunch:
    """A tensor graph on an Ascend device. Its result is a tuple of the graph's new tensors."""

    graph: Graph
    operands: tuple[int, ...]
    result: int
    kernels: tuple[Origin, ...]
    layouts: tuple[
        Layout | None, ...
    ] = ()  # what tracing predicts of the operands, where the graph's symbols tell
    # The graph's ops as calls of ATen, for operands that turn out to have other dtypes or shapes than were
    # traced.
    unfused: Plan | None = None


@dataclass(frozen=True)
class Call:
    """A call of ATen or Python. Its arguments may hold Refs, expressions and plans, in any nest."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: int
    origin: Origin = field(default_factory=Origin)
    reason: str = ""  # why it is not fused; empty for views and bookkeeping
    borrows: bool = False  # it neither keeps, aliases nor changes its arguments
    uncaptured: str = ""  # why a graph capture on an NPU has to end before it

    @functools.cached_property
    def operands(self) -> tuple[int, ...]:
        return refs_in((self.args, self.kwargs))


Step: TypeAlias = Launch | Contraction | DeviceLaunch | Call


class Region(NamedTuple):
    """Consecutive steps that must compute what a plan of ATen calls does. Only checking needs these."""

    start: int
    end: int
    inputs: tuple[Any, ...]  # Refs and symbols
    outputs: tuple[Ref, ...]
    reference: Plan
    origin: Origin


def refs_in(nest: Any) -> tuple[int, ...]:
    return tuple(leaf.value for leaf in leaves(nest) if isinstance(leaf, Ref))


def parts_of(step: Step) -> tuple[Step, ...]:
    """In the order in which they would run by themselves."""
    return (
        tuple(filter(None, (step.prologue, step, step.epilogue)))
        if isinstance(step, Contraction)
        else (step,)
    )


def results_of(step: Step) -> tuple[int, ...]:
    if isinstance(step, Contraction):
        return tuple(value for value in step.results if value is not None)
    return () if isinstance(step, Launch) else (step.result,)


def values_of(step: Step) -> tuple[int, ...]:
    return tuple(value for part in parts_of(step) for value in (*part.operands, *results_of(part)))


@functools.lru_cache(maxsize=4096)
def target_name(target: Any) -> str:
    return str(target if hasattr(target, "overloadpacket") else getattr(target, "__name__", target))


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    inputs: int  # that many of the values come first
    values: tuple[Value, ...]
    bindings: tuple[Binding, ...]
    steps: tuple[Step, ...]
    outputs: Any  # a nest, like a call's arguments
    fused_ops: tuple[str, ...] = ()
    regions: tuple[Region, ...] = ()
    arena_limit: int | None = None  # in bytes, where that is less than the options allow

    def root(self, value: int) -> int:
        """The value whose memory this one is."""
        return view.base if isinstance(view := self.values[value], View) else value

    def touched(self, step: Step) -> set[int]:
        """The roots of all that a step reads or writes."""
        return set(map(self.root, values_of(step)))

    def written(self, step: Step) -> set[int]:
        """The roots of a step's results, and of what its kernels store."""
        kernels = [part for part in parts_of(step) if isinstance(part, Launch)]
        stored = [each.operands[store.access.tensor or 0] for each in kernels for store in each.kernel.stores]
        return set(map(self.root, (*stored, *results_of(step))))

    @functools.cached_property
    def launched_together(self) -> list[range]:
        """The positions of the steps, in the runs that are launched as one."""
        starts = [at for at, step in enumerate(self.steps) if not getattr(step, "joins_previous", False)]
        return list(map(range, starts, [*starts[1:], len(self.steps)]))

    @functools.cached_property
    def lifetimes(self) -> dict[int, tuple[int, int]]:
        """For each root, the first and last step that needs it. Inputs begin at -1; outputs outlive all."""
        spans = dict.fromkeys(range(self.inputs), (-1, -1))
        for position, values in enumerate([*map(values_of, self.steps), refs_in(self.outputs)]):
            for root in map(self.root, values):
                spans[root] = spans.get(root, (position,))[0], position
        # Layers that run over bands are all under way at once. A banded buffer is used only if they do not.
        for run in (run for run in self.launched_together if len(run) > 1):
            layers = [step for step in self.steps[run.start : run.stop] if isinstance(step, Contraction)]
            roots = {root for layer in layers for root in self.touched(layer)}
            for root in roots.difference(*(layer.banded for layer in layers)):
                spans[root] = min(spans[root][0], run[0]), max(spans[root][1], run[-1])
        return spans

    def with_bodies(self) -> Iterator[Plan]:
        """Itself, and once each the bodies of its control flow."""
        yield self
        calls = (step.args for step in self.steps if isinstance(step, Call) and step.reason)
        for body in dict.fromkeys(leaf for args in calls for leaf in leaves(args) if isinstance(leaf, Plan)):
            yield from body.with_bodies()

    def all_steps(self) -> Iterator[Step]:
        """With each prologue and epilogue as a step of its own."""
        return (part for body in self.with_bodies() for step in body.steps for part in parts_of(step))

    def kernels(self) -> Iterator[Origin]:
        for step in self.all_steps():
            if isinstance(step, DeviceLaunch):
                yield from step.kernels
            elif isinstance(step, Launch) or (isinstance(step, Contraction) and not step.reason):
                yield step.origin
                yield from (mod.origin for mod in getattr(step, "mods", ()) if mod)

    def fallbacks(self) -> Iterator[tuple[Origin, str]]:
        """What ATen computes, and why."""
        return (
            (s.origin, s.reason) for s in self.all_steps() if isinstance(s, Call | Contraction) and s.reason
        )

    def validate(self) -> None:
        """Raise ValueError unless each step finds its values and symbols defined."""
        defined, sources = set(range(self.inputs)), {each.symbol: each.value for each in self.bindings}

        def need(holds: bool, problem: str) -> None:
            if not holds:
                raise ValueError(f"invalid plan: {problem}")

        def know(nest: Any) -> None:
            for symbol in symbols_in(nest):
                need(sources.get(symbol) in defined, f"{symbol} is used before it is read")

        def use(number: int, *, writes: bool = False) -> None:
            need(0 <= number < len(self.values), f"there is no %{number}")
            value, root = self.values[number], self.root(number)
            need(0 <= root < len(self.values) and self.root(root) == root, f"%{number} is a view of no base")
            if isinstance(base := self.values[root], Buffer) and (writes or 0 in base.layout.shape):
                defined.add(root)
            need(root in defined, f"%{number} is read before it is made")
            know(() if isinstance(value, External) else (value.layout, getattr(value, "offset", 0)))

        for step in (part for whole in self.steps for part in parts_of(whole)):
            stores = step.kernel.stores if isinstance(step, Launch) else ()
            for position, value in enumerate(step.operands):
                use(value, writes=any(store.access.tensor == position for store in stores))
            if isinstance(step, Launch):
                need(len(step.operands) == len(step.kernel.tensors), f"{step.origin.name} lacks operands")
            elif isinstance(step, Contraction):
                need(step.library in ("", *LIBRARY_MATMULS.values()), f"torch has no matmul {step.library}")
                for value in results_of(step):
                    use(value, writes=True)
            else:
                know((step.args, step.kwargs) if isinstance(step, Call) else step.graph.symbols)
                need(step.result not in defined, f"%{step.result} is made twice")
                defined.add(step.result)
        know(self.outputs)
        for value in refs_in(self.outputs):
            use(value)
            need(not getattr(self.values[self.root(value)], "in_arena", False), f"%{value} leaves the arena")

    def __repr__(self) -> str:
        return f"<plan of {len(self.steps)} steps>"

    def __str__(self) -> str:
        lines = []
        for number, value in enumerate(self.values):
            if isinstance(value, View):
                place = f"view of %{value.base} at {value.offset}"
            else:
                kind = "external" if isinstance(value, External) else "arena" if value.in_arena else "tensor"
                place = "{}, steps {} to {}".format(kind, *self.lifetimes.get(number, "--"))
            lines.append(f"%{number}: {value.layout or 'object'}, {place}")
        lines += [f"{s} = %{value}" + f".{way}({d})" * bool(way) for s, value, way, d, _ in self.bindings]
        for position, step in enumerate(self.steps):
            lines.append(
                f"{position}. "
                + "and at once " * getattr(step, "joins_previous", False)
                + ", then ".join(map(_step_text, parts_of(step)))
            )
        return "\n".join([*lines, f"return {self.outputs!r}"])


def _step_text(step: Step) -> str:
    arguments = [f"%{value}" for value in step.operands]
    if isinstance(step, Call):
        name = target_name(step.target)
        arguments = [*map(repr, step.args), *(f"{key}={item!r}" for key, item in step.kwargs.items())]
    elif isinstance(step, DeviceLaunch):
        name = " + ".join(kernel.name for kernel in step.kernels) or "views"
    else:
        name = " with ".join(each.origin.name for each in (step, *getattr(step, "mods", ())) if each)
    if tuning := getattr(step, "tuning", None):
        arguments += [
            f"{key}={x!r}"
            for key, usual in Tuning._field_defaults.items()
            if (x := getattr(tuning, key)) != usual
        ]
    results = ", ".join(f"%{value}" for value in results_of(step))
    return f"{results}{' = ' * bool(results)}{name}({', '.join(arguments)})"
