"""torch.nn's transformer modules, each of which is a single op in eval mode."""

import pytest
import torch
from torch import nn

from tests.harness.compilers import watch

pytestmark = pytest.mark.usefixtures("our_contractions")
PADDING = torch.arange(40) >= torch.tensor([[40], [25], [0]])  # the last sequence sees nothing, and gives NaN
CAUSAL = torch.ones(40, 40, dtype=torch.bool).triu(1)
MASKS = [(None, None), (PADDING, None), (None, CAUSAL), (PADDING, CAUSAL)]


@torch.no_grad()
def assert_like_eager(backend, fn, *args, dynamic=False):
    eager, compiled = watch(fn, *args), torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)
    assert eager.aten & {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
    compiled(*args)
    ours = watch(compiled, *args)
    torch.testing.assert_close(ours.result, eager.result, equal_nan=True, check_stride=True)
    assert "dvm::matmul" in ours.contractions
    assert not ours.aten
    return ours


@pytest.mark.parametrize(
    ("padding", "mask", "weights"),
    [*((*masks, "none") for masks in MASKS), (None, None, "averaged"), (PADDING, CAUSAL, "by head")],
)
def test_multihead_attention(backend, padding, mask, weights):
    module = nn.MultiheadAttention(128, 4, batch_first=True).eval()
    nn.init.normal_(module.in_proj_bias)

    need_weights, averages = weights != "none", weights == "averaged"
    parameters = module.in_proj_weight, module.in_proj_bias, module.out_proj.weight, module.out_proj.bias

    def as_op(x):
        merged, kind = module.merge_masks(mask, padding, x)
        return torch._native_multi_head_attention(
            x, x, x, 128, 4, *parameters, merged, need_weights, averages, kind
        )

    def as_module(x):
        return module(x, x, x, padding, need_weights, mask, averages)

    for fn in (as_op, as_module):
        activity = assert_like_eager(backend, fn, torch.randn(3, 40, 128))
        assert ("dvm::attention" in activity.contractions) == (not need_weights)


@pytest.mark.parametrize(("heads", "bias"), [(3, True), (4, False)])
@torch.no_grad()
def test_a_query_that_sees_nothing_gives_zeros_where_eager_takes_its_slower_path(backend, heads, bias):
    module = nn.MultiheadAttention(96, heads, bias=bias, batch_first=True).eval()

    def fn(x):
        attn_output = module(x, x, x, PADDING, need_weights=False)[0].contiguous()
        return attn_output + 1

    x = torch.randn(3, 40, 96)
    activity = watch(torch.compile(fn, backend=backend, fullgraph=True), x)
    torch.testing.assert_close(activity.result, fn(x))
    assert "dvm::attention" in activity.contractions


@pytest.mark.parametrize(("padding", "mask"), [*MASKS, (None, torch.randn(40, 40).tril(-1))])
@pytest.mark.parametrize(("activation", "norm_first"), [("relu", False), ("gelu", True)])
def test_encoder_layer(backend, padding, mask, activation, norm_first):
    layer = nn.TransformerEncoderLayer(128, 4, 64, 0.1, activation, batch_first=True, norm_first=norm_first)
    layer.eval()
    for norm in (layer.norm1, layer.norm2):
        nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    x = torch.randn(3, 40, 128)
    activity = assert_like_eager(backend, lambda x: layer(x, mask, padding), x, dynamic=norm_first)
    assert "dvm::attention" in activity.contractions


@pytest.mark.parametrize("requires_grad", [False, True])
def test_attention_with_a_symbolic_head_size_and_no_scale(backend, requires_grad):
    def run(fn, q, k, v):
        result = fn(q, k, v)
        return result, *(torch.autograd.grad(result, (q, k, v), q.detach()) if requires_grad else ())

    attend = nn.functional.scaled_dot_product_attention
    compiled = torch.compile(lambda q, k, v: attend(q, k, v), backend=backend, dynamic=True)
    for size in (24, 40):
        args = [torch.randn(2, 3, 17, size, requires_grad=requires_grad) for _ in range(3)]
        with torch.compiler.set_stance("default" if size == 24 else "fail_on_recompile"):
            run(compiled, *args)
            activity = watch(run, compiled, *args)
        torch.testing.assert_close(activity.result, run(attend, *args))
        assert activity.contractions == ["dvm::attention", "dvm::attention_backward"][: 1 + requires_grad]
