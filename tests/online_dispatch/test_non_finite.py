"""Which op is named for a NaN: the one whose values reach the loss, a gradient or the output."""

import csv

import pytest
import torch
import transformers as hf

from online_dispatch import OpFailedError, PtdbgDispatch, check
from online_dispatch._judge import flow
from tests.online_dispatch.devices import aten
from tests.online_dispatch.saved import saved_calls

IDS = torch.arange(24).view(2, 12) + 3


def t5():
    config = hf.T5Config(
        vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0
    )
    return hf.T5ForConditionalGeneration(config).eval()


def first_non_finite(run):
    return run.summary().partition("First NaN or inf: ")[2]


def test_a_t5_is_blamed_on_its_overflow_and_not_on_the_log_that_it_discards(checked, cli):
    model = t5().half()
    with torch.no_grad():
        model.decoder.block[0].layer[2].DenseReluDense.wi.weight.mul_(6e4)
    run = checked(lambda: model(input_ids=IDS, labels=IDS).loss.backward())
    first = first_non_finite(run)
    assert first.startswith("aten.mm.default in T5ForConditionalGeneration.decoder.block.0.layer.2")
    assert "It reaches the loss" in first and "aten.log" not in run.summary()
    assert first.splitlines()[0] in cli("report", run.folder)[1]
    logs = [call for call in saved_calls(run.folder) if call.op == "aten.log.default"]
    assert logs and {(call.status, call.reaches, call.dump) for call in logs} == {("pass", "nothing", None)}
    assert not list(run.folder.glob("dumps/*log.*"))
    with (run.folder / "calls.csv").open(newline="") as file:
        assert [row["status"] for row in csv.DictReader(file) if row["op"] == "aten.log.default"] == [
            "pass"
        ] * len(logs)


def vit():
    config = hf.ViTConfig(
        hidden_size=32, num_hidden_layers=1, num_attention_heads=4, intermediate_size=64, image_size=32
    )
    return hf.ViTForImageClassification(config), {
        "pixel_values": torch.randn(2, 3, 32, 32),
        "labels": IDS[0, :2] % 2,
    }


@pytest.mark.parametrize("make", [vit, lambda: (t5(), {"input_ids": IDS, "labels": IDS})], ids=["vit", "t5"])
def test_a_clean_model_gets_no_warning(checked, make):
    model, batch = make()
    optimizer = torch.optim.AdamW(model.parameters())
    run = checked(lambda: (model(**batch).loss.backward(), optimizer.step()))
    assert not run.warnings and run.counts["warn"] == run.counts["fail"] == 0 and not first_non_finite(run)


X = torch.tensor([0.0, 1.0, 2.0, 300.0])


def mask():
    return X.sign().log()


def gradient_of_a_discarded_branch():
    x = X.clone().requires_grad_()
    torch.where(x > 0, x.log(), 0).sum().backward()
    if not x.grad.isfinite().all():
        x.grad.zero_()


def skipped_step():
    loss = X.log().sum()
    return loss.isfinite().item()


def overwritten_in_part():
    cache = torch.zeros(8)
    cache[:4] = X.log()
    cache[4:] = X
    return cache * 2


# The program, the ops that are warned of, and what the first NaN or inf reaches.
CASES = {
    "discarded by where": (lambda: torch.where(X > 0, X.log(), 0), [], None),
    "sliced away": (lambda: X.log()[1:].sum(), [], None),
    "cleaned in place": (lambda: X.log().nan_to_num_().sum(), [], None),
    "a mask": (lambda: (X + mask()).softmax(0), [], None),
    "masks that overflow": (lambda: (X.half().sign().sub(1) * 60000 * 2).softmax(0), [], None),
    "an overflow beside a mask": (
        lambda: (mask() + X.half().square()).softmax(0),
        ["pow", "_softmax"],
        "the output",
    ),
    "an overflow under a mask": (
        lambda: (mask().flip(0) + X.half().square()).softmax(0),
        ["pow", "add"],
        "the output",
    ),
    "the kept side of a where": (lambda: torch.where(X > 0, X.log() + X.exp(), 1) * 2, ["exp"], "the output"),
    "a gradient": (gradient_of_a_discarded_branch, ["div"], "a gradient"),
    "a loss that is only looked at": (skipped_step, ["log"], "the output"),
    "a loss that is read": (lambda: X.log().sum().item(), ["log"], "the loss"),
    "a choice": (lambda: X.exp().argmax(), ["exp"], "the output"),
    "a cache": (overwritten_in_part, ["log"], "the output"),
    "an overflow that is clamped": (lambda: X.half().square().clamp(max=6e4), ["pow"], None),
    "an overflow that turns into zeros": (lambda: X / X.half().square().sum().sqrt(), ["pow"], None),
}


@pytest.mark.parametrize("case", CASES)
def test_only_harm_is_ranked(checked, case):
    program, ops, reaches = CASES[case]
    run = checked(program)
    for calls in (run.warnings, [call for call in saved_calls(run.folder) if call.status == "warn"]):
        assert [call.op.split(".")[1] for call in calls] == ops, run.summary()
    assert run.counts["warn"] == len(ops)
    first = first_non_finite(run)
    assert first.startswith(f"aten.{ops[0]}.") and f"It reaches {reaches}." in first if reaches else not first


def test_a_nan_in_the_data_is_not_put_down_to_a_mask(checked):
    data = torch.tensor([1.0, torch.nan, 1.0, 1.0])
    run = checked(lambda: (mask() + data).softmax(0))
    assert [(call.op, "no checked op made" in call.reason) for call in run.warnings] == [
        ("aten.add.Tensor", True)
    ]


def test_a_wrong_nan_fails_although_it_is_discarded(checked):
    run = checked(lambda: X.tanh().nan_to_num(), {aten.tanh: lambda op, x: op(x) * torch.nan})
    assert [call.reaches for call in run.failures] == ["nothing"] and not first_non_finite(run)


def test_a_warning_shows_while_its_values_are_still_followed(tmp_path):
    with check(tmp_path, quiet=True) as run:
        logs = X.log()
        assert run.counts["warn"] == len(run.warnings) == 1 and "aten.log.default: inf" in run.summary()
        logs.exp()
    assert run.counts == {"pass": 2, "warn": 0, "fail": 0, "skip": 0}


def test_a_long_run_follows_a_bounded_number(tmp_path, monkeypatch):
    monkeypatch.setattr(flow, "_MAX_PENDING", 8)
    with check(tmp_path, quiet=True) as run:
        for _ in range(50):
            X.log().exp()
            assert len(run.warnings) <= 9
    assert not run.warnings


def test_msprobes_checker_follows_them_too(tmp_path):
    with PtdbgDispatch(dump_path=tmp_path) as run:
        (mask() + X.half().square()).sum()
    assert first_non_finite(run).startswith("aten.pow") and len(run.warnings) == 2
    with PtdbgDispatch(dump_path=tmp_path) as run:
        (X + mask()).softmax(0)
    assert not run.warnings


def harmless_then_harmful(done):
    torch.ones(8).bfloat16().add_(torch.full((8,), 1e-3))
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(0))
    model[0].weight.data.fill_(3e38)
    model(X).sum().backward()
    done.append(True)


def test_a_nan_in_the_loss_ranks_above_a_harmless_warning_and_in_its_own_section(checked):
    before, _, after = (
        checked(lambda: harmless_then_harmful([])).summary().partition("the dtype cannot hold it")
    )
    assert "NaN or inf that does harm\n  1. aten.addmm" in before and "aten.add_" not in before
    assert "1. aten.add_" in after and "It reaches the loss" in after


def test_only_a_nan_in_the_loss_stops_the_job(checked):
    assert checked(
        lambda: (X.log(), torch.where(X > 0, X.log(), 0).sum().item()), stop_on_failure=True
    ).warnings
    done = []
    with pytest.raises(OpFailedError) as raised:
        checked(lambda: harmless_then_harmful(done), stop_on_failure=True)
    assert (raised.value.call.op, raised.value.call.reaches, done) == ("aten.addmm.default", "the loss", [])
