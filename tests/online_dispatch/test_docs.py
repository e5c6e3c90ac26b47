"""The examples in the README and the manual, run as they are written."""

import re

import pytest

from online_dispatch._config import load_config
from online_dispatch._judge.inexact import BOUNDS
from online_dispatch._judge.references import BUILT_IN, ON_ASCEND
from tests.harness.docs import code_blocks, run_commands, run_examples, wording
from tests.harness.processes import REPOSITORY
from tests.online_dispatch.faults import SMALL_FAULTS, TRAINING_FAULTS
from tests.online_dispatch.saved import saved_calls

README = "packages/online-dispatch/README.md"
MANUAL = "docs/online-dispatch.md"
WATCH, COMPILED = "docs/online-dispatch-watch.md", "docs/online-dispatch-compiled.md"
FROM_MSPROBE = "docs/migrating.md#From msprobe"
EXAMPLE = REPOSITORY / "examples/online_dispatch_find_the_nan.py"


@pytest.mark.parametrize(
    "page", [README, MANUAL, *(pytest.param(page, marks=pytest.mark.slow) for page in (WATCH, COMPILED))]
)
def test_python_prints_what_its_comments_say(page, tmp_path):
    promised = re.findall(r"print\(.*\)  # (.*)", "".join(code_blocks(page, "python")))
    assert run_examples(page, tmp_path).stdout.splitlines() == promised


def test_the_quick_start_prints_what_the_readme_shows(tmp_path):
    (shown,) = code_blocks(README, "text")
    done = run_commands(README, tmp_path)
    assert wording(shown) in wording(done.stderr.replace(f"{tmp_path}/", ""))
    assert "Replaying aten.bmm.default" in done.stdout and (tmp_path / "results" / "report.html").exists()
    first = next(call for call in saved_calls(tmp_path / "results") if call.status == "warn")
    assert "Overflows" in EXAMPLE.read_text().splitlines()[first.source.line - 1]


def test_moving_from_msprobe(tmp_path):
    run_examples(FROM_MSPROBE, tmp_path)
    assert "AllClose: True" in run_commands(FROM_MSPROBE, tmp_path).stdout


@pytest.mark.slow
def test_the_manuals_commands(tmp_path):
    printed = run_commands(MANUAL, tmp_path).stdout
    assert re.search(r"The values part at the first of these:\n.* aten\.bmm\.default", printed)
    assert "output: right" in printed
    assert {call.rank for call in saved_calls(tmp_path / "ranks")} == {0, 1}


@pytest.mark.slow
def test_watching_prints_what_its_page_shows(tmp_path):
    (shown,) = code_blocks(WATCH, "text")
    printed = run_commands(WATCH, tmp_path).stderr.replace(f"{tmp_path}/", "")
    assert (
        shown in printed and "First NaN or inf: aten.div.Tensor in Sequential.0 (rank 0, step 300" in printed
    )


def test_the_verdicts_page_lists_the_ops_that_are_inexact_by_design():
    page = (REPOSITORY / "docs/online-dispatch-verdicts.md").read_text().split("### Ops that are inexact")[1]
    rows = re.findall(r"(?m)^\| (`.*?) \|", page.split("\n## ")[0])
    assert {name for row in rows for name in re.findall(r"`(\w+)`", row)} == BOUNDS.keys()


def test_the_config(tmp_path):
    (tmp_path / "config.yaml").write_text(*code_blocks(MANUAL, "yaml"))
    assert load_config(tmp_path / "config.yaml").tolerance("aten.convolution.default", "float16").rtol == 1e-3


def test_the_number_of_faults():
    page = (REPOSITORY / "docs/online-dispatch-verdicts.md").read_text()
    assert f"the {len(SMALL_FAULTS | TRAINING_FAULTS)} injected faults" in page


def test_the_ascend_page_lists_the_built_in_references():
    page = (REPOSITORY / "docs/online-dispatch-ascend.md").read_text()

    def listed(heading, column):
        rows = re.findall(r"(?m)^\|.*", page.split(f"## {heading}")[1].split("\n## ")[0])
        return {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[column])}

    for_other_devices = re.compile("mkldnn|cudnn|miopen|thnn")
    assert listed("Ops with", 2) == {op.split(".")[1] for op in BUILT_IN if not for_other_devices.search(op)}
    assert listed("ATen's ops", 1) == {op.split(".")[1] for op in ON_ASCEND}
