import re

import pytest

from dvm_fusion._entry.bench import advice, thread_counts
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


def test_bench_reports_each_case_for_each_number_of_threads(tmp_path):
    printed = run_python("-m", "dvm_fusion", "bench", cwd=tmp_path).stdout
    report = (tmp_path / "dvm-fusion-bench.txt").read_text()
    assert report in printed and "processor: " in report and " is faster here " in report
    (counts,) = map(str.split, re.findall(r"^threads  +(.*)", report, re.M))
    assert counts[0] == "1" and len(re.findall(r"[\d.]+ \([\d.]+x\)", report)) == 9 * len(counts)


def test_bench_names_a_setting_only_if_it_gains_round_after_round():
    noisy, steady = [0.9, 1.0, 1.3, 1.4, 2.0], [0.9, 1.2, 1.21, 1.3, 1.3]
    assert list(advice({"A": {"x": noisy}})) == [
        "No setting that was tried is faster here than the defaults."
    ]
    assert list(advice({"A": {"x": noisy}, "B": {"x": [1.0] * 5, "y": steady}})) == [
        "B is faster here on some cases. Over all of them it gives 1.10x.",
        "  1.21x on y",
    ]
    assert thread_counts(48, 96) == [1, 4, 16, 48, 64, 96]
