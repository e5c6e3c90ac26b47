"""PyTorch's own operator samples, as functions of flat lists of tensors."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    # Importing the database otherwise freezes torch.backends' flags for the whole process.
    frozen = torch.backends.disable_global_flags
    torch.backends.disable_global_flags = lambda: None
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo

    torch.backends.disable_global_flags = frozen

OPS = {op.full_name: op for op in op_db}


def _entries(kinds, names, functional=""):
    """Those of these classes, and those that the database files under no class of their own."""
    found = [name for name, op in OPS.items() if isinstance(op, kinds)]
    listed = [*names.split(), *(f"nn.functional.{name}" for name in functional.split())]
    real = [
        name for name in found + listed if OPS[name].supported_dtypes("cpu") & {torch.float32, torch.int64}
    ]
    return [name for name in real if not name.startswith("jiterator")]  # those need CUDA


ELEMENTWISE = _entries(
    (UnaryUfuncInfo, BinaryUfuncInfo),
    "addcdiv addcmul clamp lerp logaddexp2 masked_fill where native_dropout_backward",
    "gelu hardswish leaky_relu",
)
BINARY = _entries(BinaryUfuncInfo, "")
REDUCTIONS = _entries(
    ReductionOpInfo,
    """aminmax dist logsumexp max.reduction_no_dim max.reduction_with_dim min.reduction_no_dim
    min.reduction_with_dim norm norm.fro norm.inf std_mean std_mean.unbiased sum_to_size var_mean
    var_mean.unbiased linalg.vecdot""",
)
NORMS_AND_SOFTMAXES = _entries(
    (),
    """_batch_norm_with_update _native_batch_norm_legit _softmax_backward_data log_softmax
    log_softmax.with_dtype masked.log_softmax masked.normalize masked.softmax masked.softmin native_batch_norm
    native_group_norm native_layer_norm softmax softmax.with_dtype torch.ops.aten._safe_softmax.default""",
    "batch_norm cosine_similarity glu group_norm instance_norm layer_norm normalize rms_norm softmin "
    "softmin.with_dtype",
)
LOSSES = _entries(
    (),
    "",
    """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy ctc_loss
    gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss nll_loss pairwise_distance
    poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss triplet_margin_with_distance_loss""",
)
VIEWS_AND_MOVES = _entries(
    (),
    """H T __getitem__ as_strided atleast_3d broadcast_tensors broadcast_to cat chunk clone contiguous
    diagonal diagonal_scatter
    expand expand_as flatten flip full_like gather hsplit index_select mT movedim narrow new_full
    ones_like permute ravel repeat reshape reshape_as roll rot90 select select_scatter slice slice_scatter
    split split.list_args split_with_sizes squeeze squeeze.multiple stack t take_along_dim tensor_split
    tile transpose tril triu unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze view view_as
    zeros_like""",
    "pad.constant",
)
SCANS_AND_SCATTERS = _entries(
    (),
    """cummax cummin cumprod cumsum index_add index_copy index_fill index_put index_reduce.amax
    index_reduce.amin index_reduce.mean index_reduce.prod logcumsumexp scatter scatter_add scatter_reduce.amax
    scatter_reduce.amin scatter_reduce.mean scatter_reduce.prod scatter_reduce.sum""",
    """interpolate.bicubic interpolate.bilinear interpolate.linear interpolate.nearest
    interpolate.nearest-exact interpolate.trilinear""",
)
CONTRACTIONS = _entries(
    (),
    "addmm addmm.decomposed baddbmm bmm einsum matmul mm tensordot",
    """avg_pool1d avg_pool2d conv1d conv2d conv3d conv_transpose1d conv_transpose2d linear max_pool1d
    max_pool2d scaled_dot_product_attention""",
)
ENTRIES = [*ELEMENTWISE, *REDUCTIONS, *NORMS_AND_SOFTMAXES, *LOSSES, *VIEWS_AND_MOVES, *SCANS_AND_SCATTERS]
# These entries set the seed, which a graph cannot do.
_WITHOUT_SEEDING = {
    f"nn.functional.{name}": getattr(torch.nn.functional, name)
    for name in ("rrelu", "scaled_dot_product_attention")
}


class Sample(NamedTuple):
    fn: Callable
    tensors: list
    text: str


def _flat(op, sample, in_place=False):
    leaves, spec = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def fn(*tensors):
        filled = list(leaves)
        for place, tensor in zip(places, tensors, strict=True):
            filled[place] = tensor
        args, kwargs = tree_unflatten(filled, spec)
        return (op.inplace_variant if in_place else _WITHOUT_SEEDING.get(op.full_name, op.op))(
            *args, **kwargs
        )

    return Sample(fn, [leaves[place] for place in places], sample.summary())


def samples(name, dtype, *, limit, requires_grad=False, in_place=False):
    """Up to `limit` of an op's samples, evenly spread, every other one with non-contiguous tensors."""
    op = OPS[name]
    if dtype not in (op.supported_backward_dtypes if requires_grad else op.supported_dtypes)("cpu"):
        return []
    if (requires_grad and not op.supports_autograd) or (in_place and not op.inplace_variant):
        return []
    torch.manual_seed(0)
    found = list(op.sample_inputs("cpu", dtype, requires_grad=requires_grad))
    if requires_grad and "attention" in name:
        # With scores of a hundred, the gradient of the softmax is the rounding error of a weight of 1.
        for sample in found:
            sample.input.data /= 16
    step = -(-len(found) // limit) or 1
    chosen = found[:: step | ("max_pool" in name)]  # of those, every other one asks for the indices
    chosen += chosen * (len(chosen) == 1)
    return [
        _flat(op, sample.noncontiguous() if n % 2 else sample, in_place) for n, sample in enumerate(chosen)
    ]


def wider_scalar_samples(name):
    """A binary op on a vector and a 0-dim tensor that its dtype cannot hold, where eager allows it."""
    found = []
    for dtype, wide, values in [
        (torch.int8, torch.int64, [256, 259]),
        (torch.float32, torch.float64, [1e-300, 1e300]),
        (torch.float16, torch.float32, [2.0005]),
    ]:
        for value, order in itertools.product(values, (1, -1)):
            tensors = [torch.tensor([-3, 0, 1, 2, 3], dtype=dtype), torch.tensor(value, dtype=wide)][::order]
            with contextlib.suppress(RuntimeError, TypeError):
                OPS[name].op(*tensors)
                found.append(Sample(OPS[name].op, tensors, str(tensors)))
    return found


def extreme_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, 2, 3, 7, 8, 31, 33, 64, 100, -1, -2, -7, limits.min + 1, limits.max]).to(
            dtype
        )
    limits = torch.finfo(dtype)
    sizes = [0, limits.tiny / 4, limits.tiny, limits.eps, 0.5, 1, 1 + limits.eps, 2.5, 3, 20, 88.5, 501]
    sizes += [limits.max**0.5 * 2, limits.max, math.inf]
    return torch.tensor([*sizes, *(-size for size in map(float, sizes)), math.nan], dtype=torch.float64).to(
        dtype
    )


def extreme_sample(name, dtype):
    """An elementwise op on every combination of extreme values. Any other gets a few among its own."""
    # Whether a NaN gets through the causal mask depends on where eager's blocks of keys happen to end.
    found = [sample for sample in samples(name, dtype, limit=40) if "'is_causal': 'True'" not in sample.text]
    own = [[t for t in sample.tensors if t.dtype == dtype] for sample in found]
    sizes = [len(tensors) * min(min(t.numel() for t in tensors), 200) if tensors else 0 for tensors in own]
    if not any(sizes):
        return []
    fn, tensors, text = found[sizes.index(max(sizes))]
    values, generator = extreme_values(dtype), torch.Generator().manual_seed(0)

    def drawn(shape):
        return values[torch.randint(len(values), shape, generator=generator)]

    if name == "nn.functional.prelu":  # one weight for each channel
        changed = [values.repeat(1, len(values), 3), values]
    elif name in ELEMENTWISE:
        shape = 2, 2, 4, 64  # some samples ask for channels-last results
        pairs = torch.cartesian_prod(values, values).repeat(-(-1024 // len(values) ** 2), 1)[:1024]
        columns = iter([*pairs.t().reshape(2, *shape), drawn(shape)])
        masks = torch.rand(shape, generator=generator) < 0.5
        changed = [next(columns).clone() if t.dtype == dtype else masks.to(t.dtype) for t in tensors]
        changed = [
            t if not t.dim() and n else new for n, (t, new) in enumerate(zip(tensors, changed, strict=True))
        ]
    else:
        if name == "nn.functional.binary_cross_entropy":  # it takes probabilities alone
            values = values[(values >= 0) & (values <= 1)]
        if name in CONTRACTIONS and "pool" not in name:  # an overflow on the way depends on the sum's order
            values = values[~values.isfinite() | values.float().square().isfinite()]
        rare = [torch.rand(t.shape, generator=generator) < 0.06 for t in tensors]
        changed = [
            drawn(t.shape).where(mask, t) if t.dtype == dtype else t
            for t, mask in zip(tensors, rare, strict=True)
        ]
    return [Sample(fn, changed, f"{text}, with extreme values")]
