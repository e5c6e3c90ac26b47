"""Fused RNNs, whose forward hands their backward a private workspace."""

import pytest
import torch
from torch import nn

from tests.online_dispatch.devices import aten
from tests.online_dispatch.faults import after

LAYER, BACKWARD = aten.mkldnn_rnn_layer.default, aten.mkldnn_rnn_layer_backward.default
with_onednn = pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="the CPU's fused LSTM is oneDNN's"
)


def training(dtype=torch.float32, **options):
    model, x = nn.LSTM(12, 16, **options).to(dtype), torch.randn(20, 3, 12).to(dtype).requires_grad_()

    def step():
        output, (hidden, cell) = model(x)
        (output.square().sum() + hidden.sum() + cell.sin().sum()).backward()

    return step


@with_onednn
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_layers": 2, "bidirectional": True, "batch_first": True},
        {"bias": False},
        {"dtype": torch.bfloat16},
    ],
    ids=str,
)
def test_a_right_lstm_passes(checked, options):
    run = checked(training(**options))
    assert not run.failures and not any("rnn" in op for op, _ in run.skipped), run.summary()


@with_onednn
@pytest.mark.parametrize(
    ("op", "position"), [*((LAYER, i) for i in range(3)), *((BACKWARD, i) for i in range(7))]
)
def test_each_result_of_a_wrong_one_fails(checked, op, position):
    run = checked(training(), {op: after(lambda result: result * 1.001, position)})
    assert (run.failures[0].op, run.failures[0].worst.name) == (str(op), f"output[{position}]")


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("mode", "model"),
    [
        (0, nn.RNN(4, 6, 2, "relu")),
        (2, nn.LSTM(4, 6, 2, bidirectional=True, proj_size=3)),
        (3, nn.GRU(4, 6, bias=False)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_cudnns_ops_are_compared_with_torchs_modules(checked, mode, model, is_packed):
    """cuDNN's kernels are stood in for by the module, on the CPU."""
    x, count = torch.randn(5, 3, 4), model.num_layers * (1 + model.bidirectional)
    packed = nn.utils.rnn.pack_padded_sequence(x, [5, 3, 2])
    x = (packed.data if is_packed else x).requires_grad_()
    states = [torch.randn(count, 3, size, requires_grad=True) for size in ([3, 6] if mode == 2 else [6])]
    output, final = model(packed._replace(data=x) if is_packed else x, states if mode == 2 else states[0])
    results = [output[0] if is_packed else output, *(final if mode == 2 else [final])]
    weights, grads = list(model.parameters()), list(map(torch.randn_like, results))
    found = torch.autograd.grad(results, [x, *states, *weights], grads)
    blank, cell = torch.zeros(1), states[1] if mode == 2 else None
    inputs = (x, weights, len(weights) // count, blank, states[0], cell)
    sizes = packed.batch_sizes.tolist() if is_packed else []
    options = (mode, 6, model.proj_size, model.num_layers, False, 0.0, True, model.bidirectional, sizes, None)
    wanted = [True, True, mode == 2, True]
    for op, args, right in (
        (aten._cudnn_rnn.default, (*inputs, *options), [*results, blank, blank, blank][:5]),
        (
            aten._cudnn_rnn_backward.default,
            (*inputs, results[0], *[*grads, None][:3], *options, blank, wanted),
            [*found[:2], found[2] if mode == 2 else blank, list(found[-len(weights) :])],
        ),
    ):
        for factor, status in ((1, "pass"), (1.001, "fail")):
            given = (right[0].detach() * factor, *right[1:])
            with torch.no_grad():
                run = checked(lambda: op(*args), {op: lambda *_: given})  # noqa: B023
            assert run.counts[status] == 1, run.summary()


def test_the_fused_cells(checked):
    x, hidden, cell = torch.randn(3, 3, 4)
    lstm, gru = nn.LSTMCell(4, 4).requires_grad_(False), nn.GRUCell(4, 4).requires_grad_(False)
    for op, model, state, right in (
        (aten._thnn_fused_lstm_cell.default, lstm, cell, lstm(x, (hidden, cell))),
        (aten._thnn_fused_gru_cell.default, gru, hidden, (gru(x, hidden),)),
    ):
        args = (x @ model.weight_ih.T, hidden @ model.weight_hh.T, state, model.bias_ih, model.bias_hh)
        for factor, status in ((1, "pass"), (1.001, "fail")):
            given = (right[0] * factor, *right[1:], x)
            assert checked(lambda: op(*args), {op: lambda *_: given}).counts[status] == 1  # noqa: B023
