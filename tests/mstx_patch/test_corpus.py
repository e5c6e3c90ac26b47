"""Real jobs: the healthy ones get no verdict, and each planted problem is named with its place."""

import pytest
import torch

from mstx_patch import annotate, apply_mstx_patch

from .jobs import corpus
from .support import place, place_of, printed, summary

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    """Runs a job, but only once for all tests, and gives its folder."""
    folders = {}

    def record(job):
        if job not in folders:
            folders[job] = tmp_path_factory.mktemp("trace")
            torch.manual_seed(0)
            with apply_mstx_patch(folders[job]):
                job()
        return folders[job]

    return record


@pytest.mark.parametrize("job", corpus.HEALTHY)
def test_a_healthy_job_gets_no_verdict(record, job):
    result = summary(record(job))
    assert result["verdicts"] == []
    assert result["steady_steps"]["count"] >= 15
    assert result["headline"]["message"].startswith("Most of the time went to ")


@pytest.mark.parametrize(
    ("job", "phase", "function"),
    [
        (corpus.slow_forward, "forward", corpus.Slow.forward),
        (corpus.slow_backward, "backward", corpus.SlowGradient.backward),
    ],
)
def test_a_slow_module_without_weights(record, job, phase, function):
    result = summary(record(job))
    (verdict,) = result["verdicts"]
    assert (verdict["kind"], verdict["phase"]) == ("slow_module", phase)
    assert verdict["module"].startswith("Net.middle (Slow") and place(verdict["line"]) == place_of(function)
    assert 40 < verdict["step_ms"] < 120
    assert "Net.middle" in result["headline"]["message"] and not result["headline"]["all_clear"]


@pytest.mark.parametrize(
    ("job", "phase", "module"),
    [
        (corpus.leaked_forward_hook, "forward", "Net.middle (ReLU)"),
        (corpus.leaked_gradient_hook, "backward", None),
    ],
)
def test_a_hook_that_is_leaked_at_each_step(record, job, phase, module):
    (verdict,) = summary(record(job))["verdicts"]
    assert [verdict[name] for name in ("kind", "phase", "module")] == ["slowing_down", phase, module]
    assert place(verdict["line"]) == place_of(corpus.log_statistics)
    assert verdict["last_ms"] > verdict["first_ms"] + 50


def test_compare_names_the_phase_the_module_and_the_line(record, trace):
    with apply_mstx_patch(trace):
        corpus.fit(corpus.Net(torch.nn.ReLU()), torch.ones(8))
    for job, phase, function in [
        (corpus.slow_forward, "forward", corpus.Slow.forward),
        (corpus.slow_backward, "backward", corpus.SlowGradient.backward),
    ]:
        file, line = place_of(function)
        _, said = printed("compare", trace, record(job)).split("step mean. ")
        assert said.startswith(f"{phase} grew from ") and "ms a step, in Net.middle (Slow" in said
        assert f"at {file}:{line} in {phase}" in said


def test_a_diffusion_loops_models_are_kept_apart(record):
    result = summary(record(corpus.diffusion))
    modules = {each["name"]: each for each in result["code"]["modules"]}
    assert [name for name, each in modules.items() if each["depth"] == 0] == ["UNet", "VAE"]
    assert modules["VAE"]["total_ms"] >= 5 * 70 and modules["UNet"]["total_ms"] >= 50 * 18
    # These two are exact, and owe nothing to the samples.
    both = modules["VAE"]["total_ms"] + modules["UNet"]["total_ms"]
    assert both == pytest.approx(result["breakdown"]["owners"]["forward"]["total_ms"])
    assert modules["VAE.decoder.first"]["share"] > 0.03


def test_the_environment_is_named_and_a_rollout_is_no_evaluation(record):
    result = summary(record(corpus.reinforcement_learning))
    assert place(result["breakdown"]["lines"][0]) == place_of(corpus.env_step)
    assert "in env_step" in result["headline"]["message"] and not result["headline"]["all_clear"]
    assert "evaluat" not in printed("summary", record(corpus.reinforcement_learning)).replace(
        str(record(corpus.reinforcement_learning)), ""
    )
    assert [result["phases"][name]["count"] for name in ("rollout", "forward (rollout)")] == [6, 240]


def test_a_range_around_the_environment_owns_its_time(trace):
    with apply_mstx_patch(trace):
        corpus.reinforcement_learning(annotate(corpus.env_step))
    assert summary(trace)["headline"]["message"].startswith("Most of the time went to env_step (")


def test_workers_that_restart_are_told_to_persist(record):
    verdicts = summary(record(corpus.restarting_workers))["verdicts"]
    assert verdicts[0]["kind"] == "waiting_on_input" and verdicts[0]["restarts_share"] > 0.5
    for verdict in verdicts:
        assert (
            "Try persistent_workers=True" in verdict["message"] and "more workers" not in verdict["message"]
        )
