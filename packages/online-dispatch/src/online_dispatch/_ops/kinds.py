"""What an op's schema and tags do not say: how it rounds, and what of it can be compared."""

import enum
from typing import Any

import torch


class Family(enum.Enum):
    """How rounding errors arise in an op."""

    EXACT = "moves, selects or casts values"
    POINTWISE = "rounds a few times for each element"
    SOFTMAX = "sums positive terms, so that even its smallest results are accurate"
    ATTENTION = "rounds intermediate matrices to the input's dtype, as attention and fused RNNs do"
    SUM = "may accumulate terms of either sign; also whatever is unknown"


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# The tables hold stems: `add` stands for `add_`, `_foreach_add_` and every overload.
_EXACT = names("""
    _to_copy copy clone cat stack _chunk_cat index index_select gather take embedding where masked_fill
    masked_select masked_scatter fill full full_like new_full zero zeros zeros_like new_zeros ones ones_like
    new_ones eye scalar_tensor flip roll repeat tril triu constant_pad_nd slice_backward select_backward
    slice_scatter select_scatter index_copy index_fill neg sign relu threshold threshold_backward hardtanh
    ceil floor trunc clamp clamp_min clamp_max maximum minimum max min amax amin aminmax sort topk kthvalue
    median nanmedian mode cummax cummin max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d
    adaptive_max_pool3d _local_scalar_dense npu_dtype_cast _npu_dtype_cast _npu_dtype_cast_backward
    npu_dtype_cast_backward npu_format_cast _npu_format_cast npu_moe_init_routing npu_moe_init_routing_v2
    npu_moe_token_permute npu_moe_compute_expert_tokens npu_confusion_transpose
    npu_confusion_transpose_backward npu_sort_v2
""")
_POINTWISE = names("""
    gelu_backward native_dropout _fused_adam _fused_adamw _fused_sgd _fused_adagrad glu
    _amp_foreach_non_finite_check_and_unscale npu_rotary_mul npu_swiglu npu_swiglu_backward npu_gelu
    npu_gelu_backward npu_apply_rotary_pos_emb npu_apply_adam_w npu_apply_adam npu_fast_gelu fast_gelu
    npu_fast_gelu_backward npu_mish npu_mish_backward
""")
NEVER_CANCELLING = names("mul div sqrt rsqrt reciprocal exp exp2 log log2 log10 pow abs sigmoid tanh silu")
MATMULS = names("""
    mm bmm addmm baddbmm addbmm mv addmv dot vdot _addmm_activation matmul linear
    matmul_backward linear_backward npu_grouped_matmul npu_linear npu_linear_backward
""")
RECURRENT = names("""
    mkldnn_rnn_layer _cudnn_rnn miopen_rnn _lstm_npu _gru_npu npu_lstm _thnn_fused_lstm_cell
    _thnn_fused_gru_cell
""")
BOUND_TO_DTYPE = names("nextafter nan_to_num frexp linalg_pinv _pdist_backward _cdist_backward")
OVERWRITING = names("copy fill zero uniform normal bernoulli random exponential geometric cauchy log_normal")
_NOT_COMPARABLE = {
    "returns uninitialised memory": names("""
        empty empty_like empty_strided empty_permuted new_empty new_empty_strided _empty_affine_quantized
        _efficientzerotensor
    """),
    "computes nothing": names("""
        _unsafe_view unsafe_split unsafe_split_with_sizes set resize resize_as _resize_output record_stream
        _pin_memory is_pinned is_set_to is_same_size _has_same_storage_numel _fused_sdp_choice _print
        _assert_async _assert_scalar _assert_tensor_metadata _linalg_check_errors lift from_file
        _new_zeros_with_same_feature_meta sym_size sym_stride sym_numel sym_storage_offset
    """),
    "reads storage outside its input": names("as_strided_copy as_strided_scatter _reshape_alias_copy"),
    "has many right answers": names("""
        linalg_eig _linalg_eigvals _linalg_eigh _linalg_svd linalg_qr geqrf linalg_lu linalg_lu_factor_ex
        linalg_ldl_factor_ex linalg_lstsq
    """),
}
CASTS = names("_to_copy copy npu_dtype_cast _npu_dtype_cast npu_dtype_cast_backward _npu_dtype_cast_backward")
TRANSFER_FLAGS = names("pin_memory non_blocking half_to_float")
COLLECTIVE = "is a collective, whose result depends on other ranks"
_COLLECTIVE_NAMESPACES = names("c10d c10d_functional _c10d_functional _c10d_functional_autograd symm_mem")
# Only this many results have a defined meaning. The rest are saved for backward as each kernel likes.
PUBLIC_RESULTS = {
    "log_sigmoid_forward": 1,
    "multilabel_margin_loss_forward": 1,
    "_embedding_bag": 1,
    "_embedding_bag_forward_only": 1,
    "_ctc_loss": 1,
    "_linalg_det": 1,
    "_linalg_slogdet": 2,
    "_linalg_solve_ex": 1,
    "_batch_norm_with_update": 3,
    "_batch_norm_no_update": 1,
    "_native_batch_norm_legit_no_training": 1,
    "_scaled_dot_product_attention_math_for_mps": 1,
    "mkldnn_rnn_layer": 3,
    "_cudnn_rnn": 3,
    "miopen_rnn": 3,
}
# Memory that a forward kernel hands its backward, which may use it up.
WORKSPACES = names("workspace reserve weight_buf dropout_state")
_SECRETLY_WRITTEN = {
    "npu_apply_rotary_pos_emb": names("query key"),
    "npu_apply_adam": names("out"),
    "npu_apply_adam_w": names("out max_grad_norm"),
}
_RUNNING_STATISTICS = names("running_mean running_var")


def secretly_written(stem: str) -> frozenset[str]:
    """The arguments that an op may modify although its schema does not say so."""
    return _SECRETLY_WRITTEN.get(stem, frozenset() if "backward" in stem else _RUNNING_STATISTICS)


def family_of(stem: str, namespace: str) -> Family:
    if stem in _EXACT:
        return Family.EXACT
    if stem in ("_softmax", "_safe_softmax", "_masked_softmax", "npu_scaled_masked_softmax"):
        return Family.SOFTMAX
    if "attention" in stem or stem.removesuffix("_backward") in RECURRENT:
        return Family.ATTENTION
    # In-place, out= and foreach variants often lack the tag that their plain op has.
    packet = getattr(getattr(torch.ops, namespace), stem, None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if callable(packet) else []
    if stem in _POINTWISE or any(torch.Tag.pointwise in overload.tags for overload in overloads):
        return Family.POINTWISE
    return Family.SUM


def skip_reason(function: Any, stem: str) -> str | None:
    if function.namespace in _COLLECTIVE_NAMESPACES or stem.startswith("npu_moe_distribute"):
        return COLLECTIVE
    if function.is_view or torch.Tag.inplace_view in function.tags:
        return "computes nothing"
    if function.namespace in ("profiler", "prim"):
        return "computes nothing"
    return next((reason for reason, stems in _NOT_COMPARABLE.items() if stem in stems), None)
