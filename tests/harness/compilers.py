"""Holding a torch.compile backend to eager's answer, and seeing which kernels gave it."""

from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

# What a compiled graph may ask of ATen without computing anything.
PLUMBING = frozenset(
    "alias as_strided detach empty empty_like empty_strided expand permute reshape select slice squeeze t "
    "transpose unsqueeze view _unsafe_view lift_fresh item _local_scalar_dense scalar_tensor set_ "
    "_reshape_alias split split_with_sizes unbind diagonal unfold sym_size _assert_scalar".split()
)
KERNEL_PREFIXES = ("dvm_", "inductor_npu_")


@dataclass
class Activity:
    result: object
    kernels: list  # ours, by name, one for each launch
    aten: set  # the ATen ops that computed something


def watch(fn, *args, **kwargs):
    with torch.autograd.profiler.profile(use_kineto=False) as profile:
        result = fn(*args, **kwargs)
    events = profile.function_events
    outermost = (e for e in events if not (e.cpu_parent and e.cpu_parent.name.startswith("aten::")))
    aten = {e.name.removeprefix("aten::") for e in outermost if e.name.startswith("aten::")}
    return Activity(result, [e.name for e in events if e.name.startswith(KERNEL_PREFIXES)], aten - PLUMBING)


def tensors_in(*values):
    return [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def in_float64(values):
    return tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t.clone(), values)


def assert_same_values(got, want, exact=None):
    """Floats are within rounding of eager's, or no further from `exact()` than eager's are."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if not want.is_floating_point():
        torch.testing.assert_close(got, want, rtol=0, atol=0)
        return
    rtol = {torch.float64: 1e-12, torch.float32: 1e-5}.get(want.dtype, 2 * torch.finfo(want.dtype).eps)
    close = torch.isclose(got, want, rtol=rtol, atol=rtol / 100, equal_nan=True)
    if not close.all() and exact is not None:
        truth = exact().double()
        # Where terms cancel, both results carry the rounding of the largest ones.
        finite = truth.isfinite() & want.isfinite()
        noise = (want - truth)[finite].abs().max() * 4 if finite.any() else 0
        close |= (got - truth).abs() <= noise
        close |= torch.isclose(got.double(), truth.to(got.dtype).double(), rtol, rtol / 100, equal_nan=True)
    assert close.all(), f"{int((~close).sum())} differ, such as {got[~close][:4]} for {want[~close][:4]}"


def assert_same_zeros(got, want):
    if want.is_floating_point():
        zero = (want == 0) & (got == 0)
        assert torch.equal(got.signbit()[zero], want.signbit()[zero]), "a zero has the wrong sign"


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _aliasing(tensors):
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    return [storages.index(storage) for storage in storages]


def assert_same_call(compiled, fn, make_args, *, zeros=True, strides=True):
    """Compare values, dtypes, strides, aliasing and the arguments afterwards."""
    args, eager_args = make_args(), make_args()
    got, want = tensors_in(compiled(*args), args), tensors_in(fn(*eager_args), eager_args)
    assert _aliasing(got) == _aliasing(want), f"aliasing {_aliasing(got)} for {_aliasing(want)}"

    def exact(position):
        wide = in_float64(make_args())
        return tensors_in(fn(*wide), wide)[position]

    for position, (ours, eager) in enumerate(zip(got, want, strict=True)):
        assert_same_values(ours, eager, lambda position=position: exact(position))
        if strides and eager.numel():
            assert significant_strides(ours) == significant_strides(eager), f"strides of result {position}"
        if zeros:
            assert_same_zeros(ours, eager)


def copied(args):
    def copy(tensor):
        span = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.element_size(),), (1,), 0)
        return span.clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, copy, args)


def check(backend, fn, *calls, kernels=None, aten=(), dynamic=None, options=None):
    """Compile `fn`, compare it with eager on each tuple of arguments, and check who did the work."""
    compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic, options=options)
    for args in calls:
        assert_same_call(compiled, fn, lambda args=args: copied(args))
    activity = watch(compiled, *copied(calls[-1]))
    assert activity.aten == set(aten), activity.aten
    assert len(activity.kernels) == kernels if kernels is not None else activity.kernels, activity.kernels
    return activity
