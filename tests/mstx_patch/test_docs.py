"""The examples in the README and the manual, run as they are written."""

import re
from collections import Counter

import pytest

from tests.harness.docs import code_blocks, run_commands, run_examples, wording

from .support import counts, summary, verdicts

README = "packages/mstx-patch/README.md"
MANUAL = "docs/mstx-patch.md"
READING = "docs/mstx-patch-reading.md"


def test_the_quick_start_prints_what_the_readme_shows(tmp_path):
    def words(text):  # Rows of a like size may change places, and small ones come and go.
        return Counter(wording(re.sub(r"\S*examples/|[(),]", "", text)).split())

    (shown,) = code_blocks(README, "text")
    printed = run_commands(README, tmp_path).stdout
    assert not words(shown) - words(printed[printed.index("1 rank") : printed.index("Wrote")])
    assert (tmp_path / "trace" / "merged.json").exists()


def test_the_manuals_python(tmp_path):
    run_examples(MANUAL, tmp_path)
    in_each_step = dict.fromkeys(["step", "augment", "forward", "backward", "clip", "optimizer"], 8)
    assert counts(tmp_path / "from_python") == in_each_step | {"dataloader": 10, "epoch": 1}


def test_moving_from_torch_npu(tmp_path):
    run_examples("docs/migrating.md#From torch_npu's mstx patch", tmp_path)
    assert counts(tmp_path / "mstx_trace") == {
        "epoch": 1,
        "dataloader": 4,
        "preprocess": 2,
        "save_checkpoint": 1,
    }


@pytest.mark.slow
def test_the_manuals_commands(tmp_path):
    run_commands(MANUAL, tmp_path)
    assert verdicts(tmp_path / "ranks") == [("slow_rank", [1])]
    assert [rank["steps"] for rank in summary(tmp_path / "ranks")["ranks"]] == [30, 30]


@pytest.mark.slow
def test_the_commands_for_reading(tmp_path):
    printed = run_commands(READING, tmp_path).stdout
    (shown,) = code_blocks(READING, "text")
    assert wording(shown) in wording(printed.replace(f"{tmp_path}/", ""))
    assert all(words in printed for words in ("Ended at step 29", "100 tokens in 5 calls", "No slowdown"))
    assert (tmp_path / "timeline.json.gz").exists() and (tmp_path / "trace" / "summary.html").exists()
