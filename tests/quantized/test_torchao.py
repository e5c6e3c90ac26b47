"""Apart from the others, because transformers imports torchao wherever it finds it."""

from collections import Counter

import pytest
import torch
from torchao.quantization import (
    Float8WeightOnlyConfig,
    Int8DynamicActivationInt8WeightConfig,
    Int8WeightOnlyConfig,
    IntxWeightOnlyConfig,
    MappingType,
    PerGroup,
    quantize_,
)
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import dvm_fusion
from tests.harness.compilers import watch
from tests.harness.contractions import small_cnn, steps_of
from tests.harness.docs import run_examples

pytestmark = pytest.mark.usefixtures("our_contractions")


@torch.no_grad()
@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("rows", [1, 50])
def test_int8_weights_are_read_as_they_are(backend, rows):
    torch.compiler.reset()
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.Linear(200, 64)), torch.randn(rows, 96)
    quantize_(model, Int8WeightOnlyConfig())
    compiled = torch.compile(model, backend=backend, options={"tier": "vm"} if backend != "dvm" else None)
    torch.testing.assert_close(compiled(x), model(x))
    assert steps_of(compiled, x) == Counter(matmul=2, inside=2)


@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients_pass_through_int8_weights(backend, dynamic):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(96, 200), torch.nn.GELU(), torch.nn.Linear(200, 64))
    quantize_(model.requires_grad_(False), Int8WeightOnlyConfig())
    compiled = torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)

    def step(fn, x):
        return (result := fn(x)), torch.autograd.grad(result.square().sum(), x)

    for rows in (33, 45):
        x = torch.randn(rows, 96, requires_grad=True)
        torch.testing.assert_close(step(compiled, x), step(model, x))
    assert watch(step, compiled, x).kernels


CONFIGS = {
    "int4": (
        IntxWeightOnlyConfig(torch.int4, PerGroup(32)),
        "int8 weights with a scale and a zero point for each 32",
    ),
    "asymmetric int4": (
        IntxWeightOnlyConfig(torch.int4, PerGroup(64), mapping_type=MappingType.ASYMMETRIC),
        "int8 weights with a scale and a zero point for each 64",
    ),
    "float8": (Float8WeightOnlyConfig(), "float8_e4m3fn weights with a scale for each output"),
    "dynamic int8": (Int8DynamicActivationInt8WeightConfig(), "int8 times int8, summed in int32"),
}


def notes(model, x):
    kernels = dvm_fusion.explain(model, x).kernels
    return [kernel.quantization for kernel in kernels if kernel.name.startswith("dvm::")]


@torch.no_grad()
@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (50, torch.float32), (6, torch.bfloat16)])
def test_each_format_is_read_as_it_is(backend, name, rows, dtype, fresh_compiler):
    model, x = torch.nn.Sequential(torch.nn.Linear(128, 200)).to(dtype), torch.randn(rows, 128, dtype=dtype)
    quantize_(model, CONFIGS[name][0])
    compiled, slack = torch.compile(model, backend=backend), 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(compiled(x), model(x), rtol=slack, atol=slack)
    assert not watch(compiled, x).aten
    assert notes(model, x) == [CONFIGS[name][1]]


@torch.no_grad()
@pytest.mark.parametrize("backend", ["dvm", "inductor_npu"])
@pytest.mark.parametrize("freezing", [False, True])
def test_a_net_from_pt2e(backend, freezing, fresh_compiler):
    """A sum that rounds otherwise than eager's may move a code by one step, so few results may differ."""
    x = torch.randn(4, 3, 32, 32)
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config())
    observed = prepare_pt2e(torch.export.export(small_cnn(), (x,)).module(), quantizer)
    observed(x)
    net = convert_pt2e(observed)
    compiled = torch.compile(net, backend=backend, options={"freezing": freezing})
    assert (compiled(x) - net(x)).norm() < 2e-3 * net(x).norm()
    assert not watch(compiled, x).aten
    assert notes(net, x).count("int8 times int8, summed in int32") == 3


def test_the_recipes_run(tmp_path):
    assert run_examples("docs/quantization.md", tmp_path).returncode == 0
