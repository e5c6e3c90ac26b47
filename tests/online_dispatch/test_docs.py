"""The examples in the README and the manual run as they stand."""

import re
import runpy
import shlex
import sys

import pytest

from online_dispatch._cli import _parser
from online_dispatch._config import load_config
from tests.harness.processes import REPOSITORY
from tests.online_dispatch.faults import SMALL_FAULTS, TRAINING_FAULTS

PAGES = [
    REPOSITORY / "packages/online-dispatch/README.md",
    *sorted(REPOSITORY.glob("docs/online-dispatch*.md")),
]
TEXT = "\n".join(page.read_text() for page in PAGES)


def blocks(language):
    found = re.findall(rf"```{language}\n(.*?)```", TEXT, re.DOTALL)
    assert found
    return found


@pytest.mark.parametrize("code", blocks("python"), ids=range(len(blocks("python"))))
def test_python(code, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(code, {"__name__": "__main__"})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)


def test_commands_are_accepted():
    commands = re.findall(
        r"(?:^online-dispatch|-m online_dispatch) (.*)", "".join(blocks("sh")), re.MULTILINE
    )
    assert len(commands) > 5
    assert all(_parser().parse_args(shlex.split(command, comments=True)).handler for command in commands)


def test_the_config(tmp_path):
    (tmp_path / "config.yaml").write_text(*blocks("yaml"))
    assert load_config(tmp_path / "config.yaml").tolerance("aten.convolution.default", "float16").rtol == 1e-3


def test_the_number_of_faults():
    assert f"the {len(SMALL_FAULTS | TRAINING_FAULTS)} injected faults" in TEXT


def test_the_example_finds_the_line(tmp_path, monkeypatch, capsys):
    example = REPOSITORY / "examples/online_dispatch_find_the_nan.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path)])
    call = runpy.run_path(str(example))["run"].warnings[0]
    assert "The loss is nan, because of aten.bmm.default in Sequential.1" in capsys.readouterr().out
    assert "Overflows" in example.read_text().splitlines()[call.source.line - 1]
