"""online-dispatch against torch_npu's own kernels, which decide each call's name, shapes and dtypes."""

import contextlib
import json
import re

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from torch.utils._pytree import tree_leaves

import online_dispatch
from online_dispatch._judge.references import BUILT_IN, ON_ASCEND
from tests.harness.ascend import cann, stubbed
from tests.harness.models import build_model, make_batch

from .support import on_npu
from .test_online_dispatch_kernels import KERNELS, is_950

pytestmark = [pytest.mark.every_chip, pytest.mark.filterwarnings("ignore::UserWarning")]
npu = torch_npu
ROUTINE = {"computes nothing", "returns uninitialised memory"}
simulated = pytest.mark.skipif(not cann.is_simulated(), reason="plants a fault in the simulation")


@pytest.fixture(scope="module", autouse=True)
def real_kernels():
    with stubbed.real_kernels() if cann.is_simulated() else contextlib.nullcontext():
        yield


@pytest.fixture
def checked(tmp_path):
    def run_checked(program, kernels=None, **options):
        torch.manual_seed(0)
        values = (
            stubbed.Values(KERNELS | (kernels or {})) if cann.is_simulated() else contextlib.nullcontext()
        )
        with values, online_dispatch.check(tmp_path, quiet=True, **options) as run:
            result = tree_leaves(program())[0]
            if result.requires_grad:
                result.backward(r(*result.shape, dtype=result.dtype, grad=False))
        return run

    return run_checked


def checked_ops(run):
    records = map(json.loads, (run.folder / "calls.jsonl").read_text().splitlines())
    return {record["op"].rpartition(".")[0] for record in records if record["type"] == "call"}


def r(*shape, dtype=torch.float16, grad=True):
    return torch.randn(shape).to(dtype).npu().requires_grad_(grad)


def c(*shape, dtype=torch.float16):
    return r(*shape, dtype=dtype, grad=False)


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values).to(dtype).npu()


def mask(*shape):
    """No row is hidden whole."""
    return (torch.rand(shape) < torch.linspace(0, 0.7, shape[-1])).npu()


def triangle():
    return torch.ones(2048, 2048, dtype=torch.bool).triu(1).npu()


def experts():
    return ints(torch.rand(6, 4).argsort()[:, :2])


def places():
    return ints(torch.randperm(12))


def qkv(query, key=None, make=r):
    return make(*query), make(*key or query), make(*key or query)


def recurrent(kind, **options):
    return kind(8, 16, **options).npu()(r(5, 3, 8, dtype=torch.float32))


def fusion(inputs, layout, **options):
    return npu.npu_fusion_attention(*inputs, 4, layout, scale=0.25, **options)


def infer(inputs, layout, **options):
    return npu.npu_fused_infer_attention_score(
        *inputs, num_heads=4, num_key_value_heads=2, input_layout=layout, scale=0.25, **options
    )


def adam_w():
    state = (c(64, dtype=torch.float32), c(64, dtype=torch.float32), torch.zeros(64).npu())
    options = (0.9**3, 0.999**3, 0.1, 0.01, 0.9, 0.999, 1e-8, c(64, dtype=torch.float32), None, False, True)
    return npu.npu_apply_adam_w(*options, out=state)


def adam(nesterov):
    state = (c(64, dtype=torch.float32), c(64, dtype=torch.float32), torch.zeros(64).npu())
    options = (0.9**3, 0.999**3, 0.1, 0.9, 0.999, 1e-8, c(64, dtype=torch.float32), False, nesterov)
    return npu.npu_apply_adam(*options, out=state)


def fused_adamw():
    """In a first step the squares are `1 - beta2` times the gradient's, and show how the beta was rounded."""
    weight, grad, mean = (c(64, dtype=torch.float32) for _ in range(3))
    lists = [weight], [grad], [mean], [torch.zeros(64).npu()], [], [torch.ones(1).npu()]
    options = {"lr": 0.1, "beta1": 0.9, "beta2": 0.999, "weight_decay": 0.01, "eps": 1e-8}
    torch._fused_adamw_(*lists, **options, amsgrad=False, maximize=False)
    return weight


MATMULS = [
    *(((2, 4, 6, 8), (2, 1, 8, 6)), ((1, 6, 8), (3, 8, 5)), ((2, 6, 8), (8, 5)), ((6, 8), (2, 8, 5))),
    *(((8,), (8, 5)), ((8,), (2, 8, 5)), ((2, 6, 8), (8,)), ((8,), (8,))),
]
PROGRAMS = {
    **{f"matmul {a} {b}": lambda a=a, b=b: r(*a) @ r(*b) for a, b in MATMULS},
    "batch norm": lambda: torch.nn.BatchNorm2d(3).npu()(r(4, 3, 5, 5, dtype=torch.float32) * 3),
    "batch norm in half": lambda: torch.nn.BatchNorm2d(3).npu()(r(4, 3, 5, 5) * 3),
    "batch norm in eval": lambda: torch.nn.BatchNorm2d(3).npu().eval()(r(4, 3, 5, 5)),
    "dropout": lambda: F.dropout(r(9, 30), 0.3),
    "max pool with ties": lambda: F.max_pool2d((r(2, 3, 9, 9) - 1).relu(), 3, 2, 1),
    "max pool in 3-d": lambda: F.max_pool3d(r(2, 3, 4, 7, 7), 2, ceil_mode=True),
    "adaptive max pool": lambda: F.adaptive_max_pool2d(r(2, 3, 8, 8), 3),
    "adaptive max pool in 3-d": lambda: F.adaptive_max_pool3d(r(2, 3, 4, 8, 8), 2),
    "log sigmoid": lambda: F.logsigmoid(r(5, 7)),
    "kl_div": lambda: F.kl_div(r(5, 7), r(5, 7).exp(), reduction="batchmean"),
    "kl_div of logs": lambda: F.kl_div(r(5, 7), r(5, 7), reduction="none", log_target=True),
    "l1 loss": lambda: F.l1_loss(r(5, 7), r(5, 7)),
    "bce": lambda: F.binary_cross_entropy_with_logits(
        r(5, 7), c(5, 7).sigmoid(), c(7), pos_weight=c(7).exp()
    ),
    "repeat": lambda: r(5, 3).repeat_interleave(2, 1),
    "repeat by a tensor": lambda: r(2, 3).repeat_interleave(ints([1, 2], torch.int64), 0, output_size=3),
    "cast": lambda: npu.npu_dtype_cast(r(5, 3), torch.float32),
    "private cast": lambda: torch.ops.npu._npu_dtype_cast(r(5, 3), torch.float32),
    "lstm": lambda: recurrent(torch.nn.LSTM),
    "deep lstm": lambda: recurrent(torch.nn.LSTM, num_layers=2, bidirectional=True, batch_first=True),
    "gru": lambda: recurrent(torch.nn.GRU, num_layers=2, bidirectional=True),
    "causal sdpa": lambda: F.scaled_dot_product_attention(*qkv((2, 4, 6, 16)), is_causal=True),
    "masked sdpa": lambda: F.scaled_dot_product_attention(
        *qkv((2, 4, 6, 16), (2, 2, 7, 16)), ~mask(2, 1, 6, 7), enable_gqa=True
    ),
    "attention with a bias": lambda: fusion(qkv((2, 6, 64)), "BSH", pse=c(2, 4, 6, 6), atten_mask=mask(6, 6)),
    "attention right-down": lambda: fusion(
        qkv((5, 2, 64), (9, 2, 32)), "SBH", atten_mask=triangle(), sparse_mode=3
    ),
    "attention in a band": lambda: fusion(
        qkv((2, 9, 4, 16)), "BSND", atten_mask=triangle(), sparse_mode=4, pre_tockens=3, next_tockens=1
    ),
    "packed attention": lambda: fusion(
        qkv((9, 4, 16)),
        "TND",
        atten_mask=triangle(),
        sparse_mode=2,
        actual_seq_qlen=[4, 9],
        actual_seq_kvlen=[4, 9],
    ),
    "prefill": lambda: infer(
        qkv((2, 4, 6, 16), (2, 2, 8, 16), c), "BNSD", atten_mask=triangle(), sparse_mode=3
    ),
    "packed prefill": lambda: infer(
        qkv((9, 4, 16), (9, 2, 16), c), "TND", actual_seq_lengths=[4, 9], actual_seq_lengths_kv=[4, 9]
    ),
    "masked decode": lambda: infer(qkv((2, 1, 4, 16), (2, 8, 2, 16), c), "BSND", atten_mask=mask(2, 1, 1, 8)),
    "paged decode": lambda: infer(
        qkv((2, 1, 64), (5, 16, 32), c),
        "BSH",
        block_table=ints([[3, 1], [4, 0]]),
        block_size=16,
        actual_seq_lengths_kv=[20, 7],
    ),
    "rotary with float32 tables": lambda: npu.npu_rotary_mul(
        r(2, 3, 4, 16), c(1, 3, 1, 16, dtype=torch.float32), c(1, 3, 1, 16, dtype=torch.float32)
    ),
    "rotary in place": lambda: npu.npu_apply_rotary_pos_emb(
        *qkv((1, 3, 2, 128), make=c)[:2], *[c(1, 3, 1, 128)] * 2
    ),
    "rms norm": lambda: npu.npu_rms_norm(r(2, 4, 16), r(16)),
    "add rms norm": lambda: npu.npu_add_rms_norm(c(2, 4, 16), c(2, 4, 16), c(16)),
    "add layer norm": lambda: npu.npu_add_layer_norm(r(2, 4, 16), r(2, 4, 16), r(16), r(16)),
    "add layer norm and sum": lambda: sum(
        npu.npu_add_layer_norm(r(4, 16), r(4, 16), r(16), r(16), 1e-5, True)[::3]
    ),
    "swiglu": lambda: npu.npu_swiglu(r(4, 16)),
    "gelu": lambda: npu.npu_gelu(r(4, 16, dtype=torch.float32), approximate="tanh"),
    "geglu": lambda: npu.npu_geglu(r(4, 16)),
    "geglu on the left": lambda: npu.npu_geglu(r(4, 16), 0, 0, True),
    "masked softmax": lambda: npu.npu_scaled_masked_softmax(r(2, 2, 32, 32), mask(2, 1, 32, 32), 0.5),
    "cross entropy": lambda: npu.npu_cross_entropy_loss(r(4, 9), ints([1, -100, 8, 0], torch.int64)),
    "smoothed cross entropy": lambda: npu.npu_cross_entropy_loss(
        r(4, 9, dtype=torch.float32), ints([1, 2, 8, 0], torch.int64), torch.rand(9).npu(), "none", 2, 0.1
    ),
    "adam": adam_w,
    "fused AdamW": fused_adamw,
    "plain adam": lambda: adam(False),
    "adam with momentum": lambda: adam(True),
    "fast gelu": lambda: npu.npu_fast_gelu(r(4, 16, dtype=torch.float32)),
    "fast gelu by its old name": lambda: torch.ops.npu.fast_gelu(r(4, 16)),
    "mish": lambda: npu.npu_mish(r(4, 16, dtype=torch.float32)),
    "linear": lambda: npu.npu_linear(r(4, 16), r(5, 16), c(5)),
    "transpose, then reshape": lambda: npu.npu_confusion_transpose(
        r(2, 3, 4, 6), (2, 0, 1, 3), (4, 2, 18), True
    ),
    "reshape, then transpose": lambda: npu.npu_confusion_transpose(
        r(2, 3, 4, 6), (2, 0, 1), (2, 12, 6), False
    ),
    "layer norm in eval": lambda: npu.npu_layer_norm_eval(c(6, 16), [16], c(16), c(16)),
    "group norm and silu": lambda: npu.npu_group_norm_silu(c(2, 8, 3, 3), c(8), c(8), 4),
    "sort": lambda: npu.npu_sort_v2(c(4, 16), -1, True),
    "gating by default": lambda: npu.npu_moe_gating_top_k(c(6, 32), 4),
    "attention v2": lambda: torch.ops.npu.npu_fusion_attention_v2(
        *qkv((2, 9, 4, 16)),
        4,
        "BSND",
        scale=0.25,
        pse=c(2, 4, 9, 9),
        pse_type=0,
        atten_mask=triangle(),
        sparse_mode=4,
        pre_tokens=3,
        next_tokens=1,
    ),
    "decode v2": lambda: npu.npu_fused_infer_attention_score_v2(
        *qkv((2, 1, 4, 16), (2, 8, 2, 16), c),
        num_query_heads=4,
        num_key_value_heads=2,
        input_layout="BSND",
        softmax_scale=0.25,
        actual_seq_kvlen=[8, 5],
    ),
    "gating with ties": lambda: npu.npu_moe_gating_top_k_softmax(c(6, 8).round(), None, 3),
    "gating renormalised": lambda: npu.npu_moe_gating_top_k_softmax_v2(c(6, 8), k=2, renorm=1),
    "gating by groups": lambda: npu.npu_moe_gating_top_k(
        c(6, 32),
        4,
        bias=c(32),
        k_group=2,
        group_count=4,
        group_select_mode=1,
        norm_type=1,
        routed_scaling_factor=2.5,
    ),
    "routing": lambda: npu.npu_moe_init_routing(
        c(6, 8), ints(torch.arange(12).view(2, 6).T.contiguous()), experts(), 6
    ),
    "routing v2": lambda: npu.npu_moe_init_routing_v2(
        c(6, 8),
        experts(),
        expert_num=4,
        expert_tokens_num_type=1,
        expert_tokens_num_flag=True,
        active_expert_range=[0, 4],
    ),
    "expert tokens": lambda: npu.npu_moe_compute_expert_tokens(ints([0, 0, 2, 2, 2, 3]), 5),
    "finalize routing": lambda: npu.npu_moe_finalize_routing(
        c(12, 8), c(6, 8), None, c(4, 8), c(6, 2), places(), experts()
    ),
    "permute": lambda: npu.npu_moe_token_permute(r(6, 8), experts()),
    "permute's gradient": lambda: npu.npu_moe_token_permute_grad(c(6, 8), c(12, 8), experts(), places()),
    "unpermute": lambda: npu.npu_moe_token_unpermute(r(12, 8), places(), r(6, 2)),
    "unpermute's gradient": lambda: npu.npu_moe_token_unpermute_grad(c(12, 8), c(6, 8), places(), c(6, 2)),
    "grouped matmul": lambda: npu.npu_grouped_matmul(
        [c(8, 32)],
        [c(3, 32, 5)],
        bias=[c(3, 5)],
        group_list=ints([2, 2, 8], torch.int64),
        split_item=2,
        group_type=0,
    ),
    "grouped matmul by counts": lambda: npu.npu_grouped_matmul(
        [c(8, 32)],
        [c(3, 32, 5)],
        group_list=ints([2, 5, 1], torch.int64),
        split_item=3,
        group_type=0,
        group_list_type=1,
    ),
    "separate matmuls": lambda: npu.npu_grouped_matmul([c(4, 6), c(2, 3)], [c(6, 5), c(3, 7)], group_type=-1),
}


def runs_here(name):
    """The 950 has no kernels for these."""
    return not (is_950() and name in ("mish", "layer norm in eval", "sort"))


def off_by_a_tenth(kernel):
    def wrong(*args, **kwargs):
        first, *rest = tree_leaves(kernel(*args, **kwargs))
        return first.mul_(1.1) if first.is_floating_point() else first + 1, *rest

    return wrong


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_right_call_passes_and_a_wrong_one_is_blamed(checked, name):
    if not runs_here(name):
        pytest.skip("this chip lacks the op")
    run = checked(PROGRAMS[name])
    assert not run.failures and {reason for _, reason in run.skipped} <= ROUTINE, run.summary()
    for op in checked_ops(run) & {*BUILT_IN, *ON_ASCEND} if cann.is_simulated() else ():
        bare = op.partition(".")[2]
        right = KERNELS.get(bare) or (lambda real, *args, bare=bare: getattr(torch.ops.aten, bare)(*args))
        run = checked(PROGRAMS[name], {bare: off_by_a_tenth(right)})
        assert run.failures and run.failures[0].op.startswith(f"{op}."), f"{op}: {run.summary()}"


def test_every_reference_for_ascend_is_among_those_calls(checked):
    reached = set().union(*(checked_ops(checked(PROGRAMS[name])) for name in filter(runs_here, PROGRAMS)))
    unreached = {op for op in (*BUILT_IN, *ON_ASCEND) if op.startswith("npu.") or op in ON_ASCEND} - reached
    # Which of these a chip uses varies, and tests/online_dispatch has the format casts.
    varying = "lstm|_v3|format_cast|npu.npu_moe_token_unpermute$" + "|mish|norm_eval|sort_v2" * is_950()
    assert all(re.search(varying, op) for op in unreached), unreached


@pytest.mark.parametrize("name", ["llama", "resnet"])
def test_a_training_step_is_checked_whole(checked, name):
    model, batch = build_model(name, layers=1).npu(), on_npu(make_batch(name))
    run = checked(lambda: model(**batch).loss)
    assert not run.failures and {reason for _, reason in run.skipped} <= ROUTINE, run.summary()
    assert any(
        ("attention_grad" if name == "llama" else "batch_norm_backward") in op for op in checked_ops(run)
    )


@simulated
def test_the_tanh_formula_in_an_exact_gelu_is_named_with_its_cure(checked):
    kernels = {
        "gelu": lambda real, x: F.gelu(x, approximate="tanh"),
        "gelu_backward": lambda real, grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    }
    run = checked(lambda: F.gelu(r(8, 16, dtype=torch.float32)), kernels)
    assert ["TORCH_NPU_USE_COMPATIBLE_IMPL=1" in call.reason for call in run.failures] == [True, True]
    run = checked(lambda: F.gelu(c(8, 16, dtype=torch.float32)), {"gelu": lambda real, x: F.silu(x)})
    assert run.failures and "COMPATIBLE" not in run.summary()


@simulated
def test_wild_indices_are_blamed_on_their_maker_and_crash_nothing(checked):
    kernels = {
        "adaptive_max_pool2d": lambda real, x, size: (F.adaptive_max_pool2d(x, size), None),
        "adaptive_max_pool2d_backward": lambda real, grad, x, indices: x,
    }
    run = checked(PROGRAMS["adaptive max pool"], kernels)
    assert [call.op for call in run.failures] == ["aten.adaptive_max_pool2d.default"]
    assert "point outside its input" in run.summary()


@simulated
@pytest.mark.parametrize(
    ("setting", "allows_rounding"),
    [("ALLOW_FP32_DOWN_PRECISION", True), ("USE_FP16", True), ("USE_HF32", True), ("KEEP_DTYPE", False)],
)
def test_cube_math_type_overrides_allow_hf32(checked, setting, allows_rounding):
    def rounded(x):
        return x.half().float() if setting == "USE_FP16" else (x.view(torch.int32) & -(1 << 13)).view(x.dtype)

    def program():
        return (c(16, 64, dtype=torch.float32) * 1e-6) @ c(64, 16, dtype=torch.float32)

    torch.npu.matmul.allow_hf32 = not allows_rounding
    torch.npu.matmul.cube_math_type = getattr(torch.npu.CubeMathType, setting)
    try:
        run = checked(program, {"matmul": lambda real, a, b: rounded(a) @ rounded(b)})
        assert bool(run.failures) != allows_rounding, run.summary()
        assert checked(program, {"matmul": lambda real, a, b: a @ b * 1.1}).failures
    finally:
        torch.npu.matmul.allow_hf32 = False
        torch_npu._C._npu_setOption({"CUBE_MATH_TYPE": ""})


@simulated
def test_a_kernel_that_writes_nothing_falls_back_forward_and_backward():
    """No values are filled in here, so every result that is right has come from the CPU."""
    on_host = [torch.randn(2, 4, 6, 16, requires_grad=True) for _ in range(3)]
    on_device = [x.detach().npu().requires_grad_() for x in on_host]
    grad, results = torch.randn(2, 4, 6, 6), []
    with online_dispatch.fallback("sdpa,matmul"):
        assert not torch._C._len_torch_dispatch_stack()
        for q, k, v in (on_host, on_device):
            scores = F.scaled_dot_product_attention(q, k, v) @ k.detach().mT
            results.append(
                [x.cpu() for x in (scores, *torch.autograd.grad(scores, (q, k, v), grad.to(q.device)))]
            )
    torch.testing.assert_close(results[1], results[0], rtol=1e-4, atol=1e-4)
