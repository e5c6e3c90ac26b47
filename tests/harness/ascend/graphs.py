"""Stream capture for the numbers: what is computed during a capture is undone, and done at each replay."""

import functools

import torch

_steps, _undo = [], []


def compute(step, *written):
    """`step` reads and writes aliases on the host, so it knows addresses alone, as a captured launch does."""
    if torch.npu.is_current_stream_capturing():
        _steps.append(step)
        _undo.extend((tensor, tensor.clone()) for tensor in written)
    return step()


def install():
    kind, end, replay = torch.npu.NPUGraph, torch.npu.NPUGraph.capture_end, torch.npu.NPUGraph.replay

    @functools.wraps(end)
    def capture_end(graph):
        graph.steps, _steps[:] = _steps[:], []
        while _undo:
            torch.Tensor.copy_(*_undo.pop())
        end(graph)

    @functools.wraps(replay)
    def replay_steps(graph):
        replay(graph)
        with torch.no_grad():
            for step in graph.steps:
                step()

    kind.capture_end, kind.replay = capture_end, replay_steps
