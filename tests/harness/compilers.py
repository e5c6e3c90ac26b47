"""Holding a torch.compile backend to eager's answer, and seeing which kernels gave it."""

import contextlib
import ctypes
import mmap
import operator
from dataclasses import dataclass

import torch
from torch._dynamo import lookup_backend
from torch.utils._pytree import tree_leaves, tree_map_only

# What a compiled graph may ask of ATen without computing anything.
PLUMBING = frozenset(
    "alias as_strided detach empty empty_like empty_strided expand permute reshape select slice squeeze t "
    "transpose unsqueeze view _unsafe_view lift_fresh item _local_scalar_dense scalar_tensor set_ "
    "_reshape_alias split split_with_sizes unbind diagonal unfold sym_size _assert_scalar "
    "_efficientzerotensor".split()
)
KERNEL_PREFIXES = ("dvm_", "inductor_npu_")


@dataclass
class Activity:
    result: object
    kernels: list  # ours, by name, one for each launch
    aten: set  # the ATen ops that computed something
    contractions: list  # ours
    bands: int  # how often several of those ran together over bands of rows


def watch(fn, *args, **kwargs):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        result = fn(*args, **kwargs)
    events = profile.function_events
    outermost = (e for e in events if not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")))
    aten = {e.name.removeprefix("aten::") for e in outermost if e.name.startswith("aten::")}
    kernels, contractions = (
        [e.name for e in events if e.name.startswith(p)] for p in (KERNEL_PREFIXES, "dvm::")
    )
    return Activity(
        result, kernels, aten - PLUMBING, contractions, sum(e.name == "dvm.bands" for e in events)
    )


def tensors_in(*values):
    return [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def in_float64(values):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), values)


def one_rounding_away(values, seed):
    generator = torch.Generator().manual_seed(seed)

    def moved(x):
        if not x.is_floating_point():
            return x.clone()
        return x.nextafter(x * torch.randint(3, x.shape, generator=generator))

    return tree_map_only(torch.Tensor, moved, values)


def assert_same_values(got, want, exact=None, *, one_by_one=False, nearby=()):
    """Floats are within rounding of eager's, or no further from `exact()` than eager's are.

    Beside a huge value any error is small, so `one_by_one` allows each element its own alone.
    `nearby` are eager's results for arguments that are one rounding away, and so as right as `want`.
    """
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.is_complex():
        got, want = (torch.view_as_real(t.resolve_conj()) for t in (got, want))
        exact = None
    if not want.is_floating_point():
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        return
    rtol = {torch.float64: 1e-12, torch.float32: 1e-5}.get(want.dtype, 2 * torch.finfo(want.dtype).eps)
    close = torch.isclose(got, want, rtol=rtol, atol=rtol / 100, equal_nan=True)
    if not close.all() and exact is not None:
        truth = exact().double()
        finite = truth.isfinite() & want.isfinite()
        errors = (want - truth).abs().where(finite, 0)
        # Where terms cancel, a result carries the rounding of the largest ones.
        last_place = (
            torch.finfo(torch.promote_types(want.dtype, torch.float32)).eps
            * truth.where(finite, 0).abs().max()
        )
        noise = errors if one_by_one else errors.max() + 2 * last_place
        close |= (got - truth).abs() <= noise
        close |= torch.isclose(got.double(), truth.to(got.dtype).double(), rtol, rtol / 100, equal_nan=True)
        for other in () if close.all() else nearby:
            close |= (got - truth).abs() <= noise + (other - want).abs().nan_to_num(0, 0)
    assert close.all(), f"{int((~close).sum())} differ, such as {got[~close][:4]} for {want[~close][:4]}"


def assert_same_bits(got, want):
    """Of two nests of tensors. Unlike `torch.equal`, it tells 0.0 from -0.0. Any NaN stands for any other."""
    for ours, theirs in zip(tensors_in(got), tensors_in(want), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert_same_zeros(ours, theirs)


def assert_same_zeros(got, want, also_right=tuple):
    if (
        want.is_floating_point()
        and (wrong := (want == 0) & (got == 0) & (got.signbit() != want.signbit())).any()
    ):
        for other in also_right():
            wrong &= got.signbit() != other.signbit()
        assert not wrong.any(), f"a zero has the wrong sign at {wrong.nonzero()[0].tolist()}"


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _aliasing(tensors):
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def assert_same_call(compiled, fn, make_args, *, zeros=True, roundings=0):
    """Compare values, dtypes, aliasing, strides, and the arguments afterwards."""
    args, eager_args = make_args(), make_args()
    got, want = tensors_in(compiled(*args), args), tensors_in(fn(*eager_args), eager_args)
    assert _aliasing(got) == _aliasing(want), f"aliasing {_aliasing(got)} for {_aliasing(want)}"

    def exact(position):
        wide = in_float64(make_args())
        return tensors_in(fn(*wide), wide)[position]

    def nearby(position):
        for seed in range(roundings):
            moved = one_rounding_away(make_args(), seed)
            yield tensors_in(fn(*moved), moved)[position]

    for position, (ours, eager) in enumerate(zip(got, want, strict=True)):
        assert_same_values(ours, eager, lambda position=position: exact(position), nearby=nearby(position))
        has_strides = not eager.numel() or significant_strides(ours) == significant_strides(eager)
        assert has_strides, f"result {position} has strides {ours.stride()}, not {eager.stride()}"
        if zeros:
            assert_same_zeros(ours, eager)


def fused(fn, options=None):
    """Memory that waits for its values is spoiled, since it might otherwise hold them from an earlier run."""
    import dvm_fusion
    from dvm_fusion._entry.eager import internals, macros

    def spoiled(*layout):
        tensor = internals.empty_on_cpu(*layout)
        ctypes.memset(tensor.const_data_ptr(), 0x7F, tensor.nbytes)
        return tensor

    macros.empty_on_cpu = spoiled
    return dvm_fusion.fuse(fn, options)


def speed_up(fn, backend, **settings):
    """`backend` is one of torch.compile's, or "fuse"."""
    if backend == "fuse":
        return fused(fn, settings.get("options"))
    return torch.compile(fn, backend=backend, **settings)


def without_dynamo(fn, backend):
    """Like torch.compile for one set of shapes and scalars, in a third of the time. Results are flat."""
    compiled = []

    def run(*args):
        tensors = [arg for arg in args if isinstance(arg, torch.Tensor)]

        def flat(*inputs):
            given = iter(inputs)
            results = fn(*(next(given) if isinstance(arg, torch.Tensor) else arg for arg in args))
            return tuple(leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor))

        if not compiled:
            graph = torch.fx.Graph()
            call = graph.call_function(flat, tuple(graph.placeholder(f"t{n}") for n in range(len(tensors))))
            with torch.random.fork_rng([]):
                count = len(flat(*copied(tensors)))
            graph.output(tuple(graph.call_function(operator.getitem, (call, n)) for n in range(count)))
            compiled.append(lookup_backend(backend)(torch.fx.GraphModule({}, graph), tensors))
        return compiled[0](*tensors)

    return run


def copied(args):
    def copy(tensor):
        span = tensor.detach().as_strided(
            (tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0
        )
        return span.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, copy, args)


def against_a_wall(tensors, *, at_end):
    """Copies that end, or begin, at a page that must not be touched."""
    page, copies = mmap.PAGESIZE, []
    for tensor in tensors:
        size = tensor.untyped_storage().nbytes()
        memory = torch.frombuffer(mmap.mmap(-1, (size // page + 3) * page), dtype=torch.uint8)
        for wall in (memory[:page], memory[-page:]):
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(wall.data_ptr()), page, 0) == 0
        own = memory[-page - size : -page] if at_end else memory[page : page + size]
        own.copy_(torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()))
        copies.append(own.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()))
    return copies


@contextlib.contextmanager
def matmul_precision(precision):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


@contextlib.contextmanager
def threads(count):
    """Kernels get that many threads, even where the machine has fewer cores."""
    from dvm_fusion import _vm

    before = torch.get_num_threads()
    torch.set_num_threads(count)
    _vm.assume_cores(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
        _vm.assume_cores(0)


def with_threads(count, fn, *args):
    with threads(count):
        return fn(*copied(args))


def check(backend, fn, *calls, kernels=None, aten=(), dynamic=None, options=None):
    """Compile `fn`, compare it with eager on each tuple of arguments, and check who did the work."""
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
    for args in calls:
        assert_same_call(compiled, fn, lambda args=args: copied(args), roundings=8)
    activity = watch(compiled, *copied(calls[-1]))
    assert activity.aten == set(aten), activity.aten
    assert len(activity.kernels) == kernels if kernels is not None else activity.kernels, activity.kernels
    return activity
