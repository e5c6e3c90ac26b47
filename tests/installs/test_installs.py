"""Each package, installed as a user would, does its main job with only what it declares."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.harness.processes import REPOSITORY

from .archives import PACKAGES, archive, import_name, version

JOBS = Path(__file__).with_name("jobs")
# Our names are on no index, so a user gives pip both.
ALSO_NEEDS = {"inductor-npu": ["dvm-fusion"]}


def from_wheel(package):
    return archive(package, ".whl")


def from_git(package):
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=REPOSITORY, text=True).strip()
    return f"{package} @ git+{REPOSITORY.as_uri()}@{commit}#subdirectory=packages/{package}"


def fuses_without_a_compiler(environment):
    assert environment.run("python", JOBS / "compile.py", "dvm", PATH="", CXX="").startswith("dvm_")


def compiles_on_both_tiers(environment):
    def libraries_after(tier):
        kernels = environment.run("python", JOBS / "compile.py", "inductor_npu", INDUCTOR_NPU_TIER=tier)
        assert kernels.startswith("inductor_npu_")
        return int(re.search(r"kernels +(\d+)", environment.run("inductor-npu", "cache", "info"))[1])

    assert libraries_after("vm") == 0
    assert libraries_after("native") > 0


def names_the_faulty_op(environment):
    assert environment.run("python", JOBS / "faulty_op.py").split() == ["jobs.softplus.default"]
    environment.run("online-dispatch", "run", "-o", "results", JOBS / "train.py")
    environment.run("online-dispatch", "report", "results")
    (page,) = environment.folder.glob("results/*.html")
    assert "aten.addmm.default" in page.read_text()


def times_the_phases(environment):
    environment.run("mstx-patch", "run", "-o", "trace", JOBS / "train.py")
    phases = json.loads(environment.run("mstx-patch", "summary", "--json", "trace"))["phases"]
    assert [phases[name]["count"] for name in ("step", "backward", "optimizer")] == [3, 3, 3]


MAIN_JOBS = {
    "dvm-fusion": fuses_without_a_compiler,
    "inductor-npu": compiles_on_both_tiers,
    "online-dispatch": names_the_faulty_op,
    "mstx-patch": times_the_phases,
}


@pytest.mark.parametrize("package", PACKAGES)
@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_install(source, package, environment):
    ours = {package, *ALSO_NEEDS.get(package, ())}
    environment.pip("install", *map(source, sorted(ours)))
    environment.pip("check")
    installed = {each["name"] for each in json.loads(environment.pip("list", "--format=json"))}
    assert installed & {*PACKAGES, "pytest", "transformers"} == ours

    program = f"import {import_name(package)} as package; print(package.__version__, package.__file__)"
    found_version, file = environment.run("python", "-c", program).split(maxsplit=1)
    assert (found_version, Path(file).is_relative_to(environment.folder)) == (version(package), True)
    if package != "dvm-fusion":  # which has no command
        assert environment.run(package, "--version").split() == [package, version(package)]
        assert environment.run(package, "--help").startswith(f"usage: {package}")
    MAIN_JOBS[package](environment)
