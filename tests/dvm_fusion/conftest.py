import pytest

from dvm_fusion import _vm


@pytest.fixture(autouse=True)
def always_fresh(fresh_compiler):
    pass


@pytest.fixture(params=_vm.INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("DVM_FUSION_ISA", request.param)
    return request.param
