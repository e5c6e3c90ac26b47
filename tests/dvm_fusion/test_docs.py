import re

import pytest

from tests.harness.docs import run_examples
from tests.harness.processes import REPOSITORY, run_python


@pytest.mark.parametrize(
    "page",
    [
        "packages/dvm-fusion/README.md",
        "docs/dvm-fusion.md",
        "docs/fuse.md",
        "docs/features.md",
        "docs/serving.md",
        "docs/migrating.md#From torch_npu's compilers",
    ],
)
def test_examples_run(page, tmp_path):
    assert run_examples(page, tmp_path).returncode == 0


def test_table_of_operators_is_up_to_date():
    def names(page):  # without their overloads, which vary with torch's version
        return set(re.findall(r"`((?:prims\.)?\w+)", page))

    printed = run_python(REPOSITORY / "packages" / "dvm-fusion" / "tools" / "operator_table.py").stdout
    assert names((REPOSITORY / "docs" / "operators.md").read_text()) == names(printed) > {"gelu", "softplus"}


def test_demo_works_offline():
    printed = run_python(REPOSITORY / "examples" / "demo.py", env={"HF_HUB_OFFLINE": "1"}).stdout
    assert int(re.search(r"fused into (\d+) kernels", printed)[1]) > 10
    assert float(re.search(r"largest error +(\S+),", printed)[1]) < 1e-5
    assert re.search(r"eager .*\nfuse .* s .* ms.*\ntorch.compile .* s .* ms", printed)


def test_demo_names_a_model_that_it_cannot_load(tmp_path):
    done = run_python(REPOSITORY / "examples" / "demo.py", "--model", tmp_path, check=False)
    assert (done.returncode, f"cannot load '{tmp_path}'" in done.stderr) == (1, True)
