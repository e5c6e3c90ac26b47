"""online-dispatch raises no false alarm on the graphs of our two backends, in train mode."""

import pytest
import torch

from tests.online_dispatch.conftest import checked  # noqa: F401
from tests.online_dispatch.test_compiled import assert_no_false_alarm

QUICK = [("dvm", "gpt2", "bfloat16")]
CASES = [
    pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow)
    for backend in ("dvm", "inductor_npu")
    for name in ("gpt2", "llama", "resnet")
    for case in ((backend, name, precision) for precision in ("float32", "bfloat16", "autocast"))
]


@pytest.mark.parametrize(("backend", "name", "precision"), CASES)
def test_a_training_run(checked, backend, name, precision):  # noqa: F811
    torch.compiler.reset()
    assert_no_false_alarm(checked, backend, name, precision, layers=1, steps=2)
