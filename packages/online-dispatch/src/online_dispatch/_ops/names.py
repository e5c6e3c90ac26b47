"""Which ops a name selects: an op's own name, a glob, or the Python function or module that dispatches it."""

import difflib
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

from .._errors import InputError

_PYTHON_PREFIX = re.compile(r"((torch|nn|functional|F|Tensor|linalg|special|torch_npu)\.)+")
_BACKWARD = re.compile(r"(_backward(_data|_int|_tensor)?|_grad)(?=(_v\d)?$)")
_DECORATIONS = re.compile(r"^_*(native_|npu_)?|(_forward|_with_indices|_v\d)$")
_FORWARD_OF = {"threshold_backward": "relu", "embedding_dense_backward": "embedding"}
_PRODUCTS = "mm bmm mv dot matmul"
# Python's names, and the ops that they dispatch under other names. Backward ops, and names such as
# `native_layer_norm` and `_softmax`, follow by rule.
_DISPATCHED = {
    "linear": f"addmm {_PRODUCTS}",
    "matmul einsum tensordot inner": _PRODUCTS,
    "conv conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d": "convolution",
    "softmax softmin": "softmax safe_softmax",
    "cross_entropy cross_entropy_loss": "log_softmax nll_loss nll_loss2d cross_entropy_loss",
    "nll_loss": "nll_loss2d",
    "batch_norm instance_norm sync_batch_norm": """batch_norm batch_norm_legit batch_norm_legit_no_training
        batch_norm_with_update batch_norm_no_update cudnn_batch_norm""",
    "rms_norm": "fused_rms_norm pow mean rsqrt",
    "scaled_dot_product_attention sdpa attention multihead_attention": """fusion_attention safe_softmax bmm
        scaled_dot_product_flash_attention_for_cpu scaled_dot_product_flash_attention multi_head_attention
        scaled_dot_product_efficient_attention scaled_dot_product_cudnn_attention""",
    "lstm": "mkldnn_rnn_layer cudnn_rnn miopen_rnn lstm_npu thnn_fused_lstm_cell",
    "gru": "cudnn_rnn miopen_rnn gru_npu thnn_fused_gru_cell",
    "dropout dropout1d dropout2d dropout3d": "dropout bernoulli",
    "max_pool1d": "max_pool2d",
    "avg_pool1d": "avg_pool2d",
    "adaptive_avg_pool1d": "adaptive_avg_pool2d",
    "adaptive_max_pool1d": "adaptive_max_pool2d",
    "interpolate upsample": """upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d upsample_bilinear2d_aa
        upsample_bicubic2d_aa""",
    "grid_sample": "grid_sampler_2d grid_sampler_3d",
    "pad": """constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
        replication_pad2d replication_pad3d""",
    "to type type_as half float double bfloat16 long int": "to_copy dtype_cast",
    "contiguous": "clone",
    "norm normalize vector_norm": "linalg_vector_norm",
    "square": "pow",
    "outer multiply": "mul",
    "divide true_divide": "div",
    "subtract": "sub",
    "clip": "clamp",
    "relu6": "hardtanh",
    "concat concatenate hstack vstack": "cat",
    "argsort": "sort",
    "item": "local_scalar_dense",
    "bce_loss": "binary_cross_entropy",
    "bce_with_logits_loss": "binary_cross_entropy_with_logits",
}


def _key(name: str) -> str:
    """The same for `layer_norm` and `LayerNorm`, and for `batch_norm` and `BatchNorm2d`."""
    return re.sub(r"(?<=norm)\dd$", "", name.lower().replace("_", ""))


_ALIASES = {
    _key(name): set(map(_key, ops.split())) for names, ops in _DISPATCHED.items() for name in names.split()
}


def op_name(op: object) -> str:
    """`namespace.name`, perhaps with an overload, for a `torch.ops` entry, a custom op or such a name."""
    name = str(getattr(op, "_opoverload", op)).removeprefix("torch.ops.").replace("::", ".")
    if not re.fullmatch(r"[^\W\d]\w*\.\w+(\.\w+)?", name):
        raise InputError(f"{op!r} is not an op: pass torch.ops.mylib.my_op or 'mylib::my_op'")
    return name


def is_named(op: str, pattern: str) -> bool:
    """Whether it is the op's own name: `mm`, `aten.mm`, `aten::mm`, `aten.mm.default`, or a glob."""
    namespace, bare, overload = op.split(".")
    pattern = pattern.removeprefix("torch.ops.").replace("::", ".")
    spellings = (bare, f"{bare}.{overload}", f"{namespace}.{bare}", op)
    return any(fnmatchcase(spelling, pattern) for spelling in spellings)


@lru_cache(maxsize=1 << 14)
def selects(pattern: str, op: str) -> bool:
    prefix = _PYTHON_PREFIX.match(pattern)
    name = pattern[prefix.end() :] if prefix else pattern
    if is_named(op, pattern) or (prefix and is_named(op, name)):
        return True
    if not re.fullmatch(r"[A-Za-z]\w*[A-Za-z0-9]", name):
        return False
    bare = op.split(".")[1]
    forward = _FORWARD_OF.get(bare) or _BACKWARD.sub("", bare).removesuffix("_")
    if forward == pattern and _key(name) not in _ALIASES:
        return False  # An op's own name: `add` is not `add_`, and `gelu` is not `gelu_backward`.
    if prefix and "linalg" in prefix[0] and forward.lstrip("_").removesuffix("_ex") == f"linalg_{name}":
        return True
    wanted = {_key(name), *_ALIASES.get(_key(name), ())}
    return _key(_DECORATIONS.sub("", forward)) in wanted or _key(forward) in wanted


def any_selects(patterns: Iterable[str], op: str) -> bool:
    return any(selects(pattern, op) for pattern in patterns)


def nearest_names(pattern: str, ops: Collection[str]) -> list[str]:
    """Names that would have selected some of these ops, or else Python's names that are spelt alike."""
    names = {op.split(".")[1] for op in ops}
    names |= {_DECORATIONS.sub("", name) for name in names}
    names |= {name for group in _DISPATCHED for name in group.split()}
    typed = pattern.replace("::", ".").removesuffix(".default").rpartition(".")[2].strip("*").lower()
    close = difflib.get_close_matches(typed, sorted(names), n=8)
    useful = [name for name in close if any(selects(name, op) for op in ops)]
    return useful[:3] or ([] if typed in names else close[:1])
