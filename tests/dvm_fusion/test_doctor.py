import re

import pytest

from tests.harness.processes import run_python


def test_doctor_on_the_cpu(tmp_path):
    printed = run_python(
        "-m", "dvm_fusion", "doctor", "--report", report := tmp_path / "my report.txt"
    ).stdout
    assert re.search(r"^instruction set: \w+", printed, re.M)
    (right,) = re.findall(r"On cpu: (\d+) ok, 0 failed", printed)
    assert report.read_text().count(": ok\n") == int(right) > 200
    assert len(re.findall(r"^dvm, .*: [\d.]+ us, [\d.]+x eager$", report.read_text(), re.M)) == 6


@pytest.mark.slow
def test_doctor_says_what_it_lacks(tmp_path):
    for arguments, message in [
        (["--device", "npu"], "finds no NPU"),
        (["--report", tmp_path], "cannot be written"),
    ]:
        done = run_python("-m", "dvm_fusion", "doctor", *arguments, check=False, cwd=tmp_path)
        assert (done.returncode, message in done.stderr) == (2, True)
