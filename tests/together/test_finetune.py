"""All four packages in one job of two ranks: examples/finetune.py, held to the same job in eager mode."""

import json
import os
import shlex
from collections import Counter

import pytest

from tests.harness.processes import REPOSITORY, run_python

EXAMPLE = REPOSITORY / "examples" / "finetune.py"
TORCHRUN = [
    *("-m", "torch.distributed.run", "--nproc-per-node=2"),
    *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
]
RANKS, STEPS = (0, 1), 5
BACKENDS = ("dvm", "inductor_npu")


def finetune(out, backend, *options, **variables):
    """Run the example, see that it was checked and traced, and return each rank's result."""
    variables = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_CACHE_DIR": str(out / "inductor"),
        "INDUCTOR_NPU_CACHE_DIR": str(out / "kernels"),
        "INDUCTOR_NPU_TIER": "vm",
        **({} if "--model" in options else {"HF_HUB_OFFLINE": "1"}),
        **variables,
    }
    arguments = ["--backend", backend, "--steps", STEPS, "--out", out, *options]
    run_python(*TORCHRUN, EXAMPLE, *arguments, env=variables, timeout=1200)
    assert_checked(out / "check")
    assert_traced(out / "trace")
    return [json.loads((out / f"rank{rank}.json").read_text()) for rank in RANKS]


def assert_checked(folder):
    for rank in RANKS:
        records = map(json.loads, (folder / f"rank{rank}" / "calls.jsonl").read_text().splitlines())
        calls = [record for record in records if record["type"] == "call"]
        passed = Counter(call["phase"] for call in calls if call["status"] == "pass")
        assert min(passed[phase] for phase in ("forward", "backward", "optimizer")) > 20
        assert not [call for call in calls if call["status"] == "fail"]


def assert_traced(folder):
    summary = json.loads(run_python("-m", "mstx_patch", "summary", "--json", folder).stdout)
    assert [(each["rank"], each["steps"]) for each in summary["ranks"]] == [(rank, STEPS) for rank in RANKS]
    for phase in ("backward", "gradient_sync", "optimizer"):
        assert summary["phases"][phase]["count"] == STEPS * len(RANKS)


def assert_trains_like_eager(results, eager, backend):
    assert eager[0]["losses"] != eager[1]["losses"], "the ranks must see different batches"
    assert results[0]["gradient_norms"] == results[1]["gradient_norms"], "the ranks must share gradients"
    for ours, expected in zip(results, eager, strict=True):
        assert ours["losses"] == pytest.approx(expected["losses"], rel=1e-5)
        # Adam hides a gradient's scale from the losses.
        assert ours["gradient_norms"] == pytest.approx(expected["gradient_norms"], rel=1e-4)
        assert not expected["kernels"]
        assert all(name.startswith(f"{backend}_") for name in ours["kernels"])
        assert sum(ours["kernels"].values()) >= 20
        assert any("backward" in name for name in ours["kernels"])


def logging_compiler(folder):
    """A value for CXX, and the file in which it lists the libraries that it builds."""
    script, log = folder / "compiler.sh", folder / "built.txt"
    script.write_text(
        f'for last; do :; done\ncase "$last" in *.so) echo "$last" >> {shlex.quote(str(log))};; esac\n'
        f'exec {os.environ.get("CXX", "c++")} "$@"\n'
    )
    return shlex.join(["sh", str(script)]), log


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    results = finetune(tmp_path_factory.mktemp("eager"), "eager")
    assert all(result["losses"][-1] < 0.95 * result["losses"][0] for result in results)
    return results


def test_ddp_on_dvm(eager, tmp_path):
    assert_trains_like_eager(finetune(tmp_path, "dvm"), eager, "dvm")


@pytest.mark.slow
def test_ddp_on_inductor_npu_whose_ranks_build_each_kernel_once_between_them(eager, tmp_path):
    out, (compiler, log) = tmp_path / "out", logging_compiler(tmp_path)
    results = finetune(out, "inductor_npu", INDUCTOR_NPU_TIER="native", CXX=compiler)
    assert_trains_like_eager(results, eager, "inductor_npu")
    # On this tier both ranks need a library for each kernel, so with separate caches each is built twice.
    assert results[0]["kernels"] == results[1]["kernels"]
    built, cached = log.read_text().splitlines(), list((out / "kernels").rglob("*.so"))
    assert len(built) == len(set(built)) == len(cached) >= len(results[0]["kernels"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--checkpointing", "--fsdp", "--fsdp --checkpointing", "--model distilbert/distilgpt2"]
)
def test_other_ways_to_train(options, tmp_path, subtests):
    eager = finetune(tmp_path / "eager", "eager", *options.split())
    for backend in BACKENDS:
        with subtests.test(backend):
            assert_trains_like_eager(finetune(tmp_path / backend, backend, *options.split()), eager, backend)
