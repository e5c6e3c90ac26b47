"""What each of torch's Python functions may do to a tensor that has no values yet."""

import enum
from typing import Any

import torch

from ..._lowering.registry import DVM_OP_REGISTRY
from ..._torch import OperatorBase, OpOverloadPacket
from .operators import READ_NO_VALUES, name_of


class Access(enum.Enum):
    METADATA = enum.auto()  # it reads no values
    OPERATORS = enum.auto()  # it reaches values only through the dispatcher, so its calls can be recorded
    INNER = enum.auto()  # it calls other functions of torch or of the user, which are judged by themselves
    POINTER = enum.auto()  # it hands out the memory, which anyone may then read or write
    UNKNOWN = enum.auto()  # it may read or write the memory while it runs


POINTER_METHODS = """__array__ __dlpack__ _typed_storage const_data_ptr data_ptr numpy share_memory_ storage
untyped_storage""".split()
# These are called from C++, or do their work, while torch's modes are off.
READING_METHODS = """__bool__ __complex__ __deepcopy__ __float__ __format__ __index__ __int__ __reduce_ex__
__repr__ item tolist""".split()

_METADATA = """__get__ __hash__ __len__ __set__ _is_view _set_grad_enabled dim element_size get_device
is_complex is_conj is_contiguous is_floating_point is_inference is_same_size is_signed ndimension nelement
numel register_hook register_post_accumulate_grad_hook requires_grad_ result_type retain_grad size
storage_offset stride""".split()
# Beside those that have the name of a fusible operator.
_OPERATORS = """__and__ __eq__ __floordiv__ __getitem__ __iand__ __idiv__ __ifloordiv__ __ilshift__
__imod__ __invert__ __ior__ __ipow__ __irshift__ __iter__ __itruediv__ __ixor__ __matmul__ __mod__
__or__ __pow__ __rand__ __rdiv__ __rfloordiv__ __rmatmul__ __rmod__ __ror__ __rpow__ __rsub__
__rtruediv__ __rxor__ __setitem__ __xor__ _batch_norm_with_update _int_mm _native_multi_head_attention
_threshold _transformer_encoder_layer_fwd _weight_int4pack_mm_for_cpu _weight_int8pack_mm absolute
adaptive_avg_pool1d adaptive_avg_pool2d avg_pool1d avg_pool2d baddbmm batch_norm bfloat16 bool
broadcast_tensors broadcast_to byte char chunk clip concat concatenate conj conj_physical contiguous
conv1d conv2d conv3d conv_transpose1d conv_transpose2d convolution cosine_similarity cpu cross_entropy
cross_entropy_loss divide double dropout dropout1d dropout2d dropout3d einsum expand_as expit flatten
float float_power group_norm half hstack instance_norm int isclose isreal kl_div l1_loss layer_norm
linalg_matmul linalg_norm linalg_vector_norm linear log_sigmoid log_softmax long max_pool2d moveaxis
movedim multiply nanmean narrow native_batch_norm negative nll_loss normalize npu outer pad
pixel_shuffle pixel_unshuffle positive prelu ravel real relu6 repeat_interleave reshape_as rms_norm
scaled_dot_product_attention selu short softmax softmin softsign special_expit special_ndtr square
subtract sum_to_size swapaxes swapdims tanhshrink tensordot tile to true_divide type type_as unflatten
unsafe_chunk view_as vstack""".split()
_INNER = "backward grad multi_head_attention_forward".split()
_MODULES = (None, "torch", "torch._tensor", "torch.autograd", "torch.functional", "torch.nn.functional")


def access_of(function: Any) -> Access:
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None)
    if isinstance(function, OperatorBase | OpOverloadPacket):
        is_torchs, name = str(function).startswith("aten."), name.partition(".")[0]
        if (
            str(function).startswith("quantized_decomposed.")
            or function in DVM_OP_REGISTRY
            or any(getattr(op, "overloadpacket", 0) is function for op in DVM_OP_REGISTRY)
        ):
            return Access.OPERATORS
    else:
        is_torchs = module in _MODULES or module.startswith("torch._C.")
    if not is_torchs:
        return Access.UNKNOWN
    if name in POINTER_METHODS or function == torch.Tensor.data.__set__:  # type: ignore[attr-defined]
        return Access.POINTER
    if name in _METADATA:
        return Access.METADATA
    if name in _INNER:
        return Access.INNER
    known = {*_OPERATORS, *READ_NO_VALUES, *map(name_of, DVM_OP_REGISTRY)}
    plain = name.removeprefix("_foreach_")
    return Access.OPERATORS if plain in known or plain.removesuffix("_") in known else Access.UNKNOWN
