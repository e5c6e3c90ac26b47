"""`watch`: its alarms, the steps that it keeps, and that the job notices nothing."""

import contextlib
import copy
import io
import json
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from online_dispatch import check, watch
from online_dispatch._intercept.compiled import COMPILES_UNDER_MODES
from online_dispatch._store.kept_steps import load_step
from online_dispatch._store.reader import open_watch
from online_dispatch._store.watched import steps_of
from tests.harness.processes import run_python
from tests.online_dispatch.saved import SAMPLES, saved_calls
from tests.online_dispatch.training import make_trainer


class Gate(torch.nn.Module):
    """Multiplies by a number that a test can change, in forward or in backward alone."""

    forward_factor = backward_factor = 1.0

    def forward(self, x):
        x = x * self.forward_factor
        if x.requires_grad:
            x.register_hook(lambda grad, factor=self.backward_factor: grad * factor)
        return x


def train(steps=30, trouble=lambda step, job: None, make_optimizer=torch.optim.SGD, backward=None):
    """`trouble` may change the job's `x`, `y`, `gate` and `optimizer` before each step."""
    torch.manual_seed(0)
    gate, job = Gate(), type("Job", (), {})
    layers = (
        torch.nn.Linear(8, 16),
        torch.nn.Dropout(0.1),
        torch.nn.Linear(16, 16),
        gate,
        torch.nn.Linear(16, 1),
    )
    model = torch.nn.Sequential(*layers)
    job.gate, job.optimizer = gate, make_optimizer(model.parameters(), lr=0.01)
    for step in range(steps):
        job.x, gate.forward_factor, gate.backward_factor = torch.randn(32, 8), 1.0, 1.0
        job.y = job.x[:, :1].sin()
        trouble(step, job)
        job.optimizer.zero_grad()
        loss = F.mse_loss(model(job.x), job.y)
        if backward:
            backward(loss, job.optimizer)
        else:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            job.optimizer.step()
    return model


def at_20(change):
    return lambda step, job: step == 20 and change(job)


@pytest.fixture
def watched(tmp_path, capsys):
    def run_watched(function, out="watched", **options):
        with watch(tmp_path / out, quiet=True, **options) as watching:
            function()
        assert "has lost some figures" not in capsys.readouterr().err
        return watching

    return run_watched


NAN = float("nan")
TROUBLES = {
    "a spike in forward": (
        lambda job: setattr(job.gate, "forward_factor", 1e4),
        "spike",
        "forward",
        "Sequential.3",
    ),
    "a NaN in forward": (
        lambda job: setattr(job.gate, "forward_factor", NAN),
        "nan",
        "forward",
        "Sequential.3",
    ),
    "a spike in backward": (
        lambda job: setattr(job.gate, "backward_factor", 1e4),
        "spike",
        "backward",
        "Sequential.2",
    ),
    "a NaN in backward": (
        lambda job: setattr(job.gate, "backward_factor", NAN),
        "nan",
        "backward",
        "Sequential.2",
    ),
    "a huge input": (lambda job: job.x.mul_(1e4), "spike", "batch", "Sequential.0"),
    "a NaN in the input": (lambda job: job.x[3].fill_(NAN), "nan", "batch", "Sequential.0"),
    "huge labels": (lambda job: job.y.mul_(1e4), "spike", "batch", ""),
    "a wild rate": (
        lambda job: job.optimizer.param_groups[0].update(lr=5.0),
        "spike",
        "update",
        "Sequential.0",
    ),
}


@pytest.mark.parametrize("case", TROUBLES)
def test_an_alarm_names_the_step_and_where_it_begins(watched, cli, case):
    change, *expected = TROUBLES[case]
    watching = watched(lambda: train(22, at_20(change)))
    (alarm,) = watching.alarms
    assert [alarm.step, alarm.rank, alarm.kind, alarm.stage, alarm.module] == [20, 0, *expected]
    assert bool(load_step(alarm.kept).weights) == (alarm.stage != "update")
    status, printed = cli("report", watching.folder.parent)
    assert status == 0 and alarm.detail in printed and alarm.detail in watching.summary()


def test_the_figures_are_those_of_their_definitions(watched):
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.randn(5, 4)
    before, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.5)
    watching = watched(lambda: (model(x).sum().backward(), optimizer.step()))
    (step,) = steps_of(open_watch(watching.folder)[0])
    grads = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    rms = lambda values: pytest.approx(values.square().mean().sqrt().item(), rel=1e-3)  # noqa: E731
    assert step.activations == {
        "Sequential.0": rms(before[0](x)),
        "Sequential.1": rms(before(x)),
        "Sequential": rms(before(x)),
    }
    assert step.gradients == {"Sequential.0": pytest.approx(grads.norm().item(), rel=1e-3)}
    assert step.updates == {"Sequential.0": rms(grads / 2)} and step.loss == pytest.approx(
        before(x).sum().item()
    )


@pytest.mark.parametrize(
    ("name", "precision"), [("gpt2", "float32"), ("llama", "autocast"), ("resnet", "bfloat16")]
)
def test_a_healthy_model_gets_no_alarm_and_the_same_bits(watched, name, precision):
    def results():
        model, step = make_trainer(name, precision, layers=1, width=32)
        losses = [step() for _ in range(25)]
        return losses, model.state_dict(), torch.get_rng_state()

    expected, found = results(), []
    watching = watched(lambda: found.append(results()))
    assert not watching.alarms and "25 steps watched: no NaN and no spike" in watching.summary()
    torch.testing.assert_close(found[0], expected, rtol=0, atol=0)


def with_a_scaler():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, growth_interval=4)

    def backward(loss, optimizer):
        scaler.scale(loss * 8).backward()
        scaler.step(optimizer)
        scaler.update()

    return backward


def with_a_closure(loss, optimizer):
    optimizer.step(loss.backward)


def by_autograd_grad(loss, optimizer):
    parameters = optimizer.param_groups[0]["params"]
    for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = grad
    optimizer.step()


def skipping_bad_batches(loss, optimizer):
    if loss.isfinite():
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    "make",
    [with_a_scaler, *(lambda f=f: f for f in (with_a_closure, by_autograd_grad, skipping_bad_batches))],
)
def test_other_loops_get_an_alarm_only_for_a_nan(watched, make):
    assert not watched(lambda: train(backward=make())).alarms
    (alarm,) = watched(lambda: train(22, at_20(TROUBLES["a NaN in forward"][0]), backward=make())).alarms
    assert (alarm.kind, alarm.module) == ("nan", "Sequential.3") and load_step(alarm.kept).weights


JOBS = {
    "a checkpoint": lambda model, x: checkpoint(model, x, use_reentrant=False).sum(),
    "a reentrant checkpoint": lambda model, x: checkpoint(
        model, x.requires_grad_(), use_reentrant=True
    ).sum(),
    "a compiled model": lambda model, x: torch.compile(model, backend="aot_eager")(x).sum(),
    "a compiled loss": lambda model, x: torch.compile(F.mse_loss, backend="aot_eager")(model(x), x),
    "a default device": lambda model, x: in_context(torch.device("cpu"), model, x),
    "vmap": lambda model, x: torch.vmap(model, randomness="same")(x).sum(),
    "a second gradient": lambda model, x: (
        torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)[0].square().sum()
    ),
    "a traced model": lambda model, x: torch.jit.trace(model, x, check_trace=False)(x).sum(),
    "a direct forward": lambda model, x: model.forward(x).sum(),
}


def in_context(context, model, x):
    with context:
        result = model(x)
    return result.sum()


@pytest.mark.parametrize("tool", [watch, check])
@pytest.mark.parametrize("job", [*JOBS, "a compiled step"])
def test_no_kind_of_job_is_changed_and_nothing_is_left_behind(tmp_path, capsys, job, tool):
    if "compiled" in job and tool is check and not COMPILES_UNDER_MODES:
        pytest.skip("this torch runs checked steps uncompiled")

    def results(context):
        torch._dynamo.reset()
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(), torch.nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x):
            JOBS.get(job, lambda model, x: model(x).sum())(model, x).backward()
            optimizer.step()

        with context as run:
            for _ in range(2):
                (step if job in JOBS else torch.compile(step, backend="aot_eager"))(torch.randn(3, 4))
            torch.save(model, io.BytesIO())
        assert not any(parameter._backward_hooks for parameter in model.parameters())
        return run, (model.state_dict(), torch.get_rng_state())

    patched = torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.scale
    (_, expected), (run, found) = results(contextlib.nullcontext()), results(tool(tmp_path, quiet=True))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert patched == (torch.Tensor.backward, torch.autograd.backward, torch.amp.GradScaler.scale)
    assert not torch._C._len_torch_function_stack() and "online-dispatch" not in capsys.readouterr().err
    if tool is watch:
        assert [bool(step.gradients or step.updates) for step in steps_of(open_watch(tmp_path)[0])] == [
            True
        ] * 2
    else:
        assert not run.failures and "error in online-dispatch" not in run.summary()


def test_a_loop_with_no_optimizer_is_watched_call_by_call(watched):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Gate())

    @torch.inference_mode()
    def generate():
        for token in range(12):
            model[1].forward_factor = 1e5 if token == 9 else 1.0
            model(torch.ones(4))

    (alarm,) = watched(generate).alarms
    assert (alarm.step, alarm.kind, alarm.module) == (9, "spike", "Sequential.1")


def test_a_spike_that_a_norm_hides_from_the_loss(watched):
    model, step = make_trainer("llama", layers=1, width=32)

    def program():
        for number in range(12):
            model.model.layers[0].mlp.up_proj.weight.data *= 1e4 if number == 10 else 1
            step()

    (alarm,) = watched(program).alarms
    assert (alarm.step, alarm.stage, alarm.module) == (
        10,
        "forward",
        "LlamaForCausalLM.model.layers.0.mlp.up_proj",
    )


def test_version_1_stays_readable(cli, tmp_path):
    status, printed = cli("report", SAMPLES / "watch-v1", "-o", tmp_path / "page.html")
    assert status == 0 and "3 steps watched: 1 alarm" in printed and "It begins in the batch" in printed
    kept = load_step(SAMPLES / "watch-v1/rank0/steps/00000002.npz")
    assert kept.step == 2 and kept.batch["input[0] of Linear"].isnan().all()
    assert kept.weights["Linear"]["weight"].shape == (1, 2)


def test_the_budget_holds(watched):
    def trouble(step, job):
        job.gate.forward_factor = 1e4 if step % 40 == 39 else NAN if step == 140 else 1.0

    watching = watched(lambda: train(150, trouble), keep_mb=0.06)
    kept = [alarm.kept and bool(load_step(alarm.kept).weights) for alarm in watching.alarms]
    assert (
        [alarm.step for alarm in watching.alarms] == [39, 79, 119, 140]
        and kept[0]
        and kept[-1]
        and not all(kept)
    )
    assert sum(file.stat().st_size for file in watching.folder.glob("steps/*")) <= 0.06 * 2**20
    assert (
        "run --steps 20 "
        in watched(lambda: train(22, at_20(TROUBLES["huge labels"][0])), keep_mb=0).summary()
    )


JOB = """
import sys, torch, torch.nn.functional as F

# Each run has other weights, data and masks, so only what was kept brings the step back.
torch.manual_seed(int(sys.argv[1]))
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(14):
    x, y = torch.randn(16, 8), torch.randn(16, 1)
    if step == 12 and sys.argv[1] == "1":
        y[5] = 1e6
    loss = (model(x) - y).square().mean()
    print(step, loss.item().hex())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print("saved")
"""


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "train.py").write_text(JOB)


def test_the_printed_command_checks_just_that_step_with_the_same_bits(cli, job, tmp_path):
    status, printed = cli("watch", "train.py", "1")
    loss = next(line for line in printed.splitlines() if line.startswith("12 ")).split()[1]
    command = printed.rpartition("To check that step: online-dispatch ")[2].splitlines()[0].split()
    assert status == 0 and "input[1] of sub at line" in printed and command[-2:] == ["train.py", "1"]
    status, printed = cli(*command[:-1], "2")
    assert status == 0 and printed.startswith(f"0 {loss}\nonline-dispatch: ") and "Note" not in printed, (
        printed
    )
    calls = saved_calls(tmp_path / "online-dispatch-out")
    assert {(call.step, call.phase) for call in calls} == {
        (12, "forward"),
        (12, "backward"),
        (12, "optimizer"),
    }
    header = json.loads((tmp_path / "online-dispatch-watch/rank0/watch.jsonl").read_text().splitlines()[0])
    assert header["program"] == ["train.py", "ARGUMENTS"]


def test_without_the_weights_the_job_trains_up_to_the_step(cli, job, tmp_path):
    losses = cli("watch", "--keep-mb", 0.02, "train.py", "1")[1].partition("\n13 ")[0]
    status, printed = cli("run", "--kept-step", *tmp_path.glob("*/rank0/steps/*"), "train.py", "1")
    assert status == 0 and printed.startswith(f"{losses}\nonline-dispatch: the weights were not kept"), (
        printed
    )
    assert {call.step for call in saved_calls(tmp_path / "online-dispatch-out")} == {12}


@pytest.mark.filterwarnings("ignore:.*NOTHING WAS CHECKED")
def test_bad_input_is_named(cli, job, tmp_path):
    cli("watch", "train.py", "1")
    (kept,) = tmp_path.glob("*/rank0/steps/*")
    (tmp_path / "other.py").write_text("import torch\ntorch.nn.Linear(2, 2)(torch.ones(2))")
    for args, expected, words in (
        (["watch", "--keep-mb", "-1", "train.py"], 2, "keep_mb must be"),
        (["run", "--kept-step", "train.pt", "train.py"], 2, "train.pt does not exist"),
        (["run", "--kept-step", kept, "--steps", "3", "train.py"], 2, "leave out --steps"),
        (["replay", kept], 2, "a kept step is for `run --kept-step`"),
        (["run", "--kept-step", kept, "other.py"], 3, "never made the kept step's call of Sequential"),
        (["diff", "online-dispatch-watch", "online-dispatch-out"], 2, "needs two alike"),
    ):
        status, printed = cli(*args)
        assert status == expected and words in printed, printed


SPAWNING = """
import torch

def work(rank):
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    data = [torch.ones(2)] * 3 + [torch.full((2,), torch.nan)]
    for x in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context="fork"):
        model(x).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.spawn(work)
"""


@pytest.mark.slow
def test_a_process_that_the_job_starts_is_watched(tmp_path):
    (tmp_path / "job.py").write_text(SPAWNING)
    done = run_python("-m", "online_dispatch", "watch", "job.py", cwd=tmp_path)
    assert "1 of the job's processes watched: 1 alarm" in done.stderr and "Step 3, rank 0" in done.stderr
