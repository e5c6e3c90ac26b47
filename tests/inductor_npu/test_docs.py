import pytest

from tests.harness.docs import run_examples


@pytest.mark.parametrize("page", ["packages/inductor-npu/README.md", "docs/inductor-npu.md"])
def test_examples_run(page, tmp_path):
    assert run_examples(page, tmp_path).returncode == 0
