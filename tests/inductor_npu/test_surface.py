"""All that is public. What was released keeps working: add to these lists, but change no entry."""

import pkgutil

import inductor_npu
from inductor_npu._cli import _parser
from inductor_npu._options import Options
from tests.harness.surface import commands, public_names, signature

CLASSES = "AccuracyError FusedLayoutContractError NpuInductorAutoTuneKernel NpuInductorKernel Summary".split()


def test_names():
    assert signature(inductor_npu.summary) == "(*, reset=False)"
    assert public_names(inductor_npu.summary()) == {"lowered", "fallbacks"}
    assert all(isinstance(getattr(inductor_npu, name), type) for name in CLASSES)
    assert public_names(inductor_npu) <= {*inductor_npu.__all__} == {*CLASSES, "summary", "__version__"}
    assert all(module.name.startswith("_") for module in pkgutil.iter_modules(inductor_npu.__path__))


def test_options():
    shared = "check isa cpu_matmul npu_matmul arena_mb layout_optimization freezing fallback_random"
    assert Options.names() == f"{shared} tier autotune check_layout check_accuracy debug_log".split()


def test_commands():
    assert commands(_parser()) == {
        "": "--version",
        "cache": "",
        "cache info": "",
        "cache clear": "",
        "build": "MODEL -o/--output= --name= --no-tuning",
    }
