"""The names that users write for ops."""

import pytest
import torch
from torch import nn

from online_dispatch._ops.names import selects
from tests.online_dispatch.devices import aten, scaled
from tests.online_dispatch.saved import saved_calls

F = nn.functional
X, IMAGE = torch.randn(2, 4, 8, requires_grad=True), torch.randn(2, 4, 8, 8, requires_grad=True)
# A call, and the ops at its heart, forward and backward.
PYTHON = {
    "linear": (lambda: nn.Linear(8, 3)(X), "addmm mm"),
    "nn.Linear": (lambda: nn.Linear(8, 3, bias=False)(X), "mm"),
    "matmul": (lambda: X @ X.mT, "bmm"),
    "layer_norm": (lambda: F.layer_norm(X, [8]), "native_layer_norm native_layer_norm_backward"),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4)(X), "native_group_norm native_group_norm_backward"),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4)(IMAGE), "native_batch_norm native_batch_norm_backward"),
    "softmax": (lambda: X.softmax(1), "_softmax _softmax_backward_data"),
    "F.log_softmax": (lambda: X.log_softmax(1), "_log_softmax _log_softmax_backward_data"),
    "conv2d": (lambda: nn.Conv2d(4, 2, 3)(IMAGE), "convolution convolution_backward"),
    "torch.addmm": (lambda: torch.addmm(X[0, :, :4], X[0], X[0].T), "addmm"),
    "torch.nn.functional.gelu": (lambda: F.gelu(X), "gelu gelu_backward"),
    "ReLU": (lambda: nn.ReLU(inplace=True)(X * 1), "relu_ threshold_backward"),
    "max_pool2d": (
        lambda: F.max_pool2d(IMAGE, 2),
        "max_pool2d_with_indices max_pool2d_with_indices_backward",
    ),
    "nn.Embedding": (lambda: nn.Embedding(3, 2)(torch.tensor([1])), "embedding embedding_dense_backward"),
    "cross_entropy": (
        lambda: F.cross_entropy(X[0], torch.arange(4)),
        "_log_softmax nll_loss_forward nll_loss_backward _log_softmax_backward_data",
    ),
    "scaled_dot_product_attention": (
        lambda: F.scaled_dot_product_attention(IMAGE, IMAGE, IMAGE),
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward",
    ),
    "interpolate": (
        lambda: F.interpolate(IMAGE, scale_factor=2),
        "upsample_nearest2d upsample_nearest2d_backward",
    ),
    "torch.linalg.inv": (lambda: torch.linalg.inv(IMAGE), "linalg_inv_ex"),
    "half": (lambda: X.half(), "_to_copy"),
}


@pytest.mark.parametrize("name", PYTHON)
def test_pythons_names_select_the_ops_that_they_dispatch(checked, name):
    program, ops = PYTHON[name]
    run = checked(lambda: program().sum().backward(), ops=name)
    assert {call.op.split(".")[1] for call in saved_calls(run.folder)} == set(ops.split())
    assert "no call matched" not in run.summary()


@pytest.mark.parametrize(
    ("name", "op"),
    [
        *(("add", "aten.add_.Tensor"), ("add_", "aten.add.Tensor"), ("gelu", "aten.gelu_backward.default")),
        *(
            ("softmax", "aten._log_softmax.default"),
            ("mm", "aten.addmm.default"),
            ("copy", "aten._to_copy.default"),
        ),
        *(("aten.linear", "aten.mm.default"), ("_softmax", "aten._softmax_backward_data.default")),
    ],
)
def test_an_ops_own_name_selects_no_other(name, op):
    assert not selects(name, op)


def test_they_select_ascends_ops_too():
    for name, ops in {
        "linear": ["aten.matmul.default", "aten.matmul_backward.default"],
        "sdpa": ["npu.npu_fusion_attention_v3.default", "npu.npu_fusion_attention_grad_v3.default"],
        "LSTM": ["npu._lstm_npu_backward.default", "npu.npu_lstm.default"],
        "rms_norm": ["npu.npu_rms_norm_backward.default"],
        "torch_npu.npu_swiglu": ["npu.npu_swiglu.default", "npu.npu_swiglu_backward.default"],
    }.items():
        assert all(selects(name, op) for op in ops), name


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU())(X)


WRONG = {aten.addmm: scaled(1.01)}


@pytest.mark.parametrize(
    "name", ["linear", F.linear, nn.Linear, torch.addmm], ids=lambda name: getattr(name, "__name__", name)
)
def test_in_each_option(checked, name):
    assert checked(block, WRONG, ops=[name, "layer_norm,gelu"]).counts["fail"] == 1
    assert checked(block, WRONG, skip_ops=name).counts["fail"] == 0


@pytest.mark.parametrize(
    "text", ["aten_ops_blacklist: [linear]", "tolerances: {torch.addmm: {rtol: 0.1, atol: 0.1}}"]
)
def test_in_the_config(checked, tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    run = checked(block, WRONG, config=tmp_path / "config.yaml")
    assert not run.failures and "no call matched" not in run.summary()


def test_what_matched_no_call_is_reported_with_the_nearest_names(checked, tmp_path, capsys, cli):
    (tmp_path / "config.yaml").write_text("aten_ops_blacklist: [gleu]\ntolerances: {addm: {rtol: 1}}")
    options = {"skip_ops": "conv2d", "modules": ["0", "Sequental"], "fallback": "liner"}
    run = checked(block, ops="linear,layernrom", config=tmp_path / "config.yaml", **options)
    for printed in (capsys.readouterr().err, run.summary(), cli("report", run.folder)[1]):
        for words in (
            "in ops, no call matched 'layernrom' (nearest: layer_norm",
            "in skip_ops, no call matched 'conv2d'.",
            "in aten_ops_blacklist, no call matched 'gleu' (nearest: gelu)",
            "in tolerances, no call matched 'addm' (nearest: addmm",
            "in modules, no call matched 'Sequental' (nearest: Sequential)",
            "in fallback, no call matched 'liner' (nearest: linear",
        ):
            assert words in printed
