import pytest
import torch

from dvm_fusion import _vm


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def backend():
    return "dvm"


@pytest.fixture(params=_vm.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_ISA", request.param)
    return request.param
