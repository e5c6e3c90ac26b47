"""Fused RNNs. Each hands its backward a private workspace, so both are computed anew from their inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._ops.arguments import Arguments
from ..._ops.evidence import Evidence, Uncheckable
from .table import by_name, gradients, like_the_op, refuse_unless

# cuDNN's numbers, which oneDNN and MIOpen share.
_RELU, _TANH, _LSTM, _GRU = range(4)
State = list[Tensor]
"""The hidden state and, in an LSTM, the cell."""


def _cell(mode: int, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    if mode == _LSTM:
        admit, keep, candidate, emit = (from_input + from_hidden).chunk(4, -1)
        cell = keep.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
        return [emit.sigmoid() * cell.tanh(), cell]
    if mode == _GRU:
        reset, update, _ = (from_input + from_hidden).sigmoid().chunk(3, -1)
        candidate = (from_input.chunk(3, -1)[2] + reset * from_hidden.chunk(3, -1)[2]).tanh()
        return [candidate + update * (state[0] - candidate)]
    return [(torch.tanh if mode == _TANH else torch.relu)(from_input + from_hidden)]


def _layer(
    mode: int, steps: Sequence[Tensor], state: State, weights: Sequence[Tensor], reverse: bool
) -> tuple[list[State], State]:
    """The state after each step, and the last. In a packed batch, later steps have fewer rows."""
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)
    history = []
    for x in steps[::-1] if reverse else steps:
        active = [part[: len(x)] for part in state]
        from_hidden = F.linear(active[0], weights[1], hidden_bias)
        active = _cell(mode, F.linear(x, weights[0], input_bias), from_hidden, active)
        if len(weights) % 2:
            active[0] = F.linear(active[0], weights[-1])  # An LSTM's projection.
        state = [torch.cat((new, old[len(x) :])) for new, old in zip(active, state, strict=True)]
        history.append(active)
    return history[::-1] if reverse else history, state


@dataclass
class _Stack:
    """All layers and directions of an `nn.RNN`, `nn.LSTM` or `nn.GRU`."""

    mode: int
    given: Arguments

    def __call__(self, x: Tensor, *tensors: Tensor) -> list[Tensor]:
        """From the input, the states and the weights, to the output and the states."""
        given, states = self.given, 1 + (self.mode == _LSTM)
        if given["dropout"] and given["train"] and given["num_layers"] > 1:
            raise Uncheckable("mixes random numbers into its arithmetic")
        sizes = given["batch_sizes"]
        sizes = sizes.tolist() if isinstance(sizes, Tensor) else sizes
        time = int(bool(given["batch_first"]))
        steps: Sequence[Tensor] = x.flatten(0, -2).split(sizes) if sizes else x.unbind(time)
        directions, weights = 1 + given["bidirectional"], tensors[states:]
        each = len(weights) // (given["num_layers"] * directions)
        finals = []
        for layer in range(given["num_layers"]):
            outputs = []
            for index in range(layer * directions, (layer + 1) * directions):
                own, first = weights[index * each :][:each], [part[index] for part in tensors[:states]]
                history, final = _layer(self.mode, steps, first, own, reverse=index % directions == 1)
                outputs.append([state[0] for state in history])
                finals.append(final)
            steps = [torch.cat(both, -1) for both in zip(*outputs, strict=True)]
        output = torch.cat(list(steps)) if sizes else torch.stack(list(steps), time)
        return [output, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


def _vendor_inputs(given: Arguments) -> list[Tensor]:
    states = [given["hx"], given["cx"]] if given["mode"] == _LSTM else [given["hx"]]
    return [given["input"], *states, *given["weight"]]


@by_name("aten._cudnn_rnn aten.miopen_rnn")
def vendor_rnn(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    return tuple(_Stack(given["mode"], given)(*_vendor_inputs(given)))


@by_name("aten._cudnn_rnn_backward aten.miopen_rnn_backward")
def vendor_rnn_backward(given: Arguments, evidence: Evidence) -> tuple[Any, ...]:
    grads = [given[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    found = gradients(_Stack(given["mode"], given), _vendor_inputs(given), grads)
    return found[0], found[1], found[2] if given["mode"] == _LSTM else None, found[-len(given["weight"]) :]


def _npu_stack(given: Arguments) -> tuple[_Stack, list[Tensor]]:
    is_lstm = not isinstance(given["hx"], Tensor)
    states = given["hx"] if is_lstm else [given["hx"]]
    return _Stack(_LSTM if is_lstm else _GRU, given), [given["input"], *states, *given["params"]]


@by_name("_lstm_npu _gru_npu")
def npu_rnn(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    stack, inputs = _npu_stack(given)
    return tuple(stack(*inputs))


@by_name("_lstm_npu_backward _gru_npu_backward")
def npu_rnn_backward(given: Arguments, evidence: Evidence) -> tuple[Any, ...]:
    stack, inputs = _npu_stack(given)
    grads = [given[name] for name in evidence.op.argument_names if name.startswith("grad_")]
    found = gradients(stack, inputs, grads)
    return found[0], found[1:3] if stack.mode == _LSTM else found[1], found[-len(given["params"]) :]


def _onednn_layer(given: Arguments, evidence: Evidence) -> tuple[Any, list[Tensor]]:
    """The op as a function, and its inputs. Time comes first in them, whatever `batch_first` says."""

    def layer(x: Tensor, hidden: Tensor, cell: Tensor, *weights: Tensor) -> list[Tensor]:
        first = [state.reshape(x.shape[1], -1) for state in (hidden, cell)]
        history, final = _layer(given["mode"], x.unbind(), first, weights, given["reverse"])
        return [torch.stack([state[0] for state in history]), *(part.view(hidden.shape) for part in final)]

    x, *weights, hidden, cell = (given[name] for name in evidence.op.argument_names[:7])
    return layer, [x, hidden, cell, *weights[: 4 if given["has_biases"] else 2]]


@by_name("aten.mkldnn_rnn_layer")
def onednn_layer(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    layer, inputs = _onednn_layer(given, evidence)
    return tuple(layer(*inputs))


@by_name("aten.mkldnn_rnn_layer_backward")
def onednn_layer_backward(given: Arguments, evidence: Evidence) -> tuple[Tensor | None, ...]:
    grads = [given[name] for name in ("grad_output", "grad_hy", "grad_cy")]
    x, hidden, cell, *weights = gradients(*_onednn_layer(given, evidence), grads)
    found = (x, *[*weights, None, None][:4], hidden, cell)
    # Gradients are float32 even for a layer in half precision.
    return tuple(
        None if grad is None else grad.to(torch.promote_types(x.dtype, torch.float32)) for grad in found
    )


def _dynamic_rnn(x: Tensor, weight: Tensor, bias: Tensor, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    """One layer, with both weights in one matrix. It returns the states of every step."""
    weights = [*weight.T.split([x.shape[-1], hidden.shape[-1]], -1), bias, torch.zeros_like(bias)]
    first = [state.reshape(x.shape[1], -1) for state in (hidden, cell)]
    history, _ = _layer(_LSTM, x.unbind(), first, weights, reverse=False)
    hiddens, cells = (torch.stack(parts) for parts in zip(*history, strict=True))
    return [hiddens, hiddens, cells]


@by_name("npu_lstm")
def npu_lstm(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    refuse_unless(not (given["flag_seq"] or given["direction"]), "a packed sequence")
    return tuple(_dynamic_rnn(*(given[name] for name in ("input", "weight", "bias", "h", "c"))))


@by_name("npu_lstm_backward")
def npu_lstm_backward(given: Arguments, evidence: Evidence) -> tuple[Tensor, ...]:
    inputs = [given[name] for name in ("input", "weight", "bias", "hx", "cx")]
    return tuple(gradients(_dynamic_rnn, inputs, [given[name] for name in ("grady", "gradh", "gradc")]))


def _fused_cell(
    mode: int, gates: Sequence[Tensor], state: State, biases: Sequence[Any]
) -> tuple[Tensor, ...]:
    pairs = zip(gates, [*biases, None, None], strict=False)
    from_input, from_hidden = (gate if bias is None else gate + bias for gate, bias in pairs)
    return tuple(_cell(mode, from_input, from_hidden, state))


@like_the_op("aten._thnn_fused_lstm_cell")
def fused_lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Any
) -> tuple[Tensor, ...]:
    return _fused_cell(_LSTM, (from_input, from_hidden), [cell, cell], biases)


@like_the_op("aten._thnn_fused_gru_cell")
def fused_gru_cell(
    from_input: Tensor, from_hidden: Tensor, hidden: Tensor, *biases: Any
) -> tuple[Tensor, ...]:
    return _fused_cell(_GRU, (from_input, from_hidden), [hidden], biases)
