"""All that is public. What was released keeps working: add to these lists, but change no entry."""

import dataclasses
import pkgutil

import pytest
import torch

import dvm_fusion
from dvm_fusion._options import Options
from tests.harness.surface import public_names, signature

FUNCTIONS = {
    "arena_bytes": "()",
    "empty_cache": "()",
    "explain": "(fn, /, *args, **kwargs)",
    "fuse": "(fn_or_module=None, options=None)",
    "is_fx_dynamic": "(gm)",
    "keep_savable_guards": "(guards)",
    "kernel": "(ktype='split', dyn_shape=False)",
    "load": "(path)",
    "register_dvm_op": "(*ops, rule=None)",
    "save": "(program, path, options=None)",
}
CLASSES = {
    "DataType": "bool float16 bfloat16 float32 int32 int64",
    "DvmGraphFusionPatch": "enable disable",
    "Explanation": "bytes_saved",
    "FusedKernel": "run kobj dump das",
    "Kernel": """load view_load global_access gather_load scalar int_array store view_store sqrt abs log exp
        reciprocal isfinite logical_not round floor ceil trunc copy element_any cast add sub mul div pow
        maximum minimum logical_and logical_or equal not_equal greater greater_equal less less_equal select
        full sum max min matmul broadcast reshape permute slice slice_dim concat split spec_next
        set_store_inplace grouped_matmul parallel_add seq_add set_store_temp set_load_bind
        K_VEC K_CUBE K_MIX K_PARAL K_SEQ F_DYN F_SPEC""",
}
OTHERS = "AccuracyError DVM_OP_REGISTRY bool_ float16 bfloat16 float32 int32 int64".split()


def test_functions_and_classes():
    assert {name: signature(getattr(dvm_fusion, name)) for name in FUNCTIONS} == FUNCTIONS
    for name, members in CLASSES.items():
        assert public_names(getattr(dvm_fusion, name)) == set(members.split())


@pytest.mark.usefixtures("cumsum_in_aten")
def test_fields_of_an_explanation():
    report = dvm_fusion.explain(lambda x: x.cumsum(0).sin() + 1, torch.ones(3))
    parts = report, *report.kernels, *report.fallbacks
    assert [" ".join(field.name for field in dataclasses.fields(part)) for part in parts] == [
        "kernels fallbacks fused_ops breaks",
        "name phase ops sources bytes_moved bytes_unfused quantization",
        "op phase reason source",
    ]


def test_options():
    assert (
        Options.names()
        == "check isa cpu_matmul npu_matmul arena_mb layout_optimization freezing fallback_random".split()
    )


def test_nothing_else_is_public():
    assert (
        public_names(dvm_fusion) == {*FUNCTIONS, *CLASSES, *OTHERS} == {*dvm_fusion.__all__} - {"__version__"}
    )
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(dvm_fusion.__path__))
    assert not public_names(dvm_fusion.DVM_OP_REGISTRY[torch.ops.aten.sin.default])
