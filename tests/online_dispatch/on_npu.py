"""Tests on the emulated `npu`. test_npu.py runs them in a process of their own."""

import pytest
import torch

import online_dispatch
from tests.harness.models import MODELS
from tests.online_dispatch import emulated_npu
from tests.online_dispatch.devices import BAD_TANH, BAD_TANH_BACKWARD, OTHER_ROUNDING, aten, scaled
from tests.online_dispatch.training import TANH_LINE, Net, make_trainer


@pytest.fixture(autouse=True)
def kernels():
    yield emulated_npu.KERNELS
    emulated_npu.KERNELS.clear()


def ones(*shape):
    return torch.ones(shape).to("npu")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_training_has_no_false_failure(checked, kernels, name, precision):
    _, step = make_trainer(name, precision, device="npu", layers=1)
    kernels.update(OTHER_ROUNDING)
    run = checked(step)
    assert not run.failures and run.counts["pass"] > 200, run.summary()
    assert {reason for _, reason in run.skipped} <= {"computes nothing", "returns uninitialised memory"}
    assert '"device":"npu:0"' in (run.folder / "calls.jsonl").read_text()


def test_backward_on_the_devices_thread_points_to_the_forward_line(checked, kernels):
    model = Net().to("npu")
    kernels.update(BAD_TANH_BACKWARD)
    run = checked(lambda: model(ones(3, 4)).backward())
    assert [(call.device, call.module, call.source.line) for call in run.failures] == [
        ("npu:0", f"Net.blocks.{block}", TANH_LINE) for block in (1, 0)
    ]


def test_a_stop_in_backward_waits_for_the_main_thread(checked, kernels):
    model = Net().to("npu")
    kernels.update(BAD_TANH_BACKWARD)
    with pytest.raises(online_dispatch.OpFailedError, match="tanh_backward"):
        checked(lambda: model(ones(3, 4)).backward(), stop_on_failure=True)


def test_a_dump_fails_again_on_the_device_and_passes_on_the_cpu(checked, kernels, cli):
    kernels.update(BAD_TANH)
    (call,) = checked(ones(3, 4).t().tanh).failures
    status, printed = cli("replay", call.dump)
    assert status == 1 and "on npu:0" in printed
    assert cli("replay", call.dump, "--device", "cpu")[0] == 0


def test_the_light_fallback_reaches_the_device_and_its_backward(kernels):
    x = torch.rand(3, 4)
    on_device = x.to("npu").requires_grad_()
    kernels.update(BAD_TANH | BAD_TANH_BACKWARD)
    with online_dispatch.fallback(torch.tanh):
        on_device.tanh().sum().backward()
    torch.testing.assert_close(on_device.grad.cpu(), 1 - x.tanh() ** 2)


def test_workers_need_no_device(kernels, tmp_path, monkeypatch):
    monkeypatch.setattr("online_dispatch._msprobe.dispatch.perform", lambda task: 1 / 0)
    kernels.update(BAD_TANH)
    with online_dispatch.PtdbgDispatch(dump_path=tmp_path, process_num=1) as run:
        ones(3).tanh()
    assert run.counts["pass"] == 2 and len(run.failures) == 1


def test_a_clobbered_input_is_seen_on_the_device(checked, kernels):
    kernels[aten.neg.default] = lambda op, x: x.neg_().clone()
    assert [call.kind for call in checked(ones(4).neg).failures] == ["clobber"]


def test_a_bit_mask_in_place_of_pooling_indices_is_not_compared(checked, kernels):
    kernels[aten.max_pool2d_with_indices.default] = lambda op, *args: (op(*args)[0], torch.ones(16).char())
    image = ones(1, 1, 4, 4)
    assert checked(lambda: aten.max_pool2d_with_indices(image, [2, 2])).counts["pass"] == 1


def test_hf32_is_allowed_only_when_it_is_switched_on(checked, kernels, monkeypatch):
    kernels[aten.mm.default] = scaled(1 + 2**-11)
    x = torch.randn(8, 8).to("npu")
    assert checked(lambda: x @ x).failures
    monkeypatch.setattr(torch.npu, "matmul", type("Settings", (), {"allow_hf32": True}), raising=False)
    assert not checked(lambda: x @ x).failures
