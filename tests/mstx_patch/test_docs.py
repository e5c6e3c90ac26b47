"""The examples in the README and the manual, run as they are written."""

import os
import re
import subprocess
import sysconfig

import pytest

from tests.harness.processes import REPOSITORY

from .support import LOOPBACK, counts, free_port, summary, verdicts

README = REPOSITORY / "packages" / "mstx-patch" / "README.md"
MANUAL = REPOSITORY / "docs" / "mstx-patch.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def run_commands(page, folder):
    (folder / "examples").symlink_to(REPOSITORY / "examples")
    script = re.sub(r"^pip install .*", "", "".join(blocks(page, "sh")), flags=re.MULTILINE)
    environment = (
        os.environ
        | LOOPBACK
        | {
            "PATH": sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"],
            # torchrun's default port may be taken.
            "PET_MASTER_PORT": str(free_port()),
        }
    )
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_quick_start_prints_what_the_readme_shows(tmp_path):
    def wording(text):
        # Collections may or may not come.
        return " ".join(re.sub(r"[\d.]+|^gc .*", "", text, flags=re.MULTILINE).split())

    (shown,) = blocks(README, "text")
    assert wording(shown) in wording(run_commands(README, tmp_path))
    assert (tmp_path / "trace" / "merged.json").exists()


def test_the_manuals_python(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(MANUAL, "python")
    exec(example, {})
    in_each_step = dict.fromkeys(["step", "augment", "forward", "backward", "clip", "optimizer"], 8)
    assert counts(tmp_path / "from_python") == in_each_step | {"dataloader": 10, "epoch": 1}


@pytest.mark.slow
def test_the_manuals_commands(tmp_path):
    assert "No slowdown" in run_commands(MANUAL, tmp_path)
    assert verdicts(tmp_path / "ranks") == [("slow_rank", [1])]
    assert [rank["steps"] for rank in summary(tmp_path / "ranks")["ranks"]] == [30, 30]
    assert (tmp_path / "timeline.json.gz").exists()
