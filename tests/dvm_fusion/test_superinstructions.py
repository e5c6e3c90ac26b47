"""Each of the VM's formulas against the separate instructions that it replaces."""

import itertools
import random

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir import loop
from dvm_fusion._ir.primitives import REGISTER_LETTERS
from dvm_fusion._ir.sizes import Affine
from dvm_fusion._targets.host.bytecode import assemble, assemble_plainly
from dvm_fusion._targets.host.superinstructions import _FORMULAS
from dvm_fusion._targets.host.sweeps import into_sections

from .test_vm import launch

DTYPES = {letter: dtype for dtype, letter in REGISTER_LETTERS.items()}
FORMULAS = {
    f"{each.name}.{letter}": (each, DTYPES[letter])
    for (_, letter), all_ in _FORMULAS.items()
    for each in all_
}


def kernel_of(formula, dtype, shape, narrow=()):
    reduces = formula.tree[0] == "sum"
    builder = loop.Builder([loop.Axis(shape[0]), loop.Axis(shape[1], reduces)])
    index, count = (Affine.of(0), Affine.of(1)), max(int(c) for c in formula.name if c.isdigit()) + 1
    stored = [torch.bfloat16 if n in narrow else dtype for n in range(count)]
    operands = [builder.load(builder.tensor(each, shape), index) for each in stored]

    def value(tree):
        if type(tree) is int:
            return operands[tree]
        kind = loop.Reduce if tree[0] == "sum" else loop.Apply
        return builder._add(kind(tree[0], dtype, tuple(map(value, tree[1:]))))

    result_shape = shape[: 2 - reduces]
    builder.store(builder.tensor(dtype, result_shape), index[: len(result_shape)], value(formula.tree))
    return builder.finish(), count, result_shape


def laid_out(x, shape, kind):
    """Dense, the same along each row, or a slice."""
    return (x[:, : shape[1]].clone(), x[:, 4:5].expand(shape), x[:, : shape[1]])[kind]


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_chosen_and_gives_the_same_bits(name, instruction_set):
    formula, dtype = FORMULAS[name]
    for shape in [(5, 96), (7, 45), (9, 6)]:
        kernel, count, result_shape = kernel_of(formula, dtype, shape)
        merged, plain = assemble(kernel), assemble_plainly(kernel, into_sections(kernel))
        assert formula.name in str(merged)
        assert "(" not in str(plain)
        for kinds in itertools.product(range(3), repeat=count):
            wide = torch.randn(count, shape[0], 100, dtype=dtype)
            wide[:, 0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-41])
            inputs = [laid_out(x, shape, kind) for x, kind in zip(wide, kinds, strict=True)]
            results = [torch.empty(result_shape, dtype=dtype) for _ in range(2)]
            for bytecode, result in zip((merged, plain), results, strict=True):
                _vm.Kernel("test", bytecode.words, instruction_set).launch(
                    bytecode.sizes, (), *inputs, result
                )
            assert torch.equal(*(result.nan_to_num(7).view(torch.int32) for result in results))


@pytest.mark.parametrize("name", [name for name in FORMULAS if name.endswith(".f")])
def test_bfloat16_operands_give_the_bits_of_their_floats(name, instruction_set):
    """A formula may read them straight from their tensors, beside floats."""
    formula, rng = FORMULAS[name][0], random.Random(0)
    for shape in [(70, 96), (70, 45), (500, 6), (3, 2100)] * 5:
        narrow = rng.sample(range(5), 3)
        kernel, count, result_shape = kernel_of(formula, torch.float32, shape, narrow)
        values = torch.randn(count, shape[0], shape[1] + 5).bfloat16()
        values[:, 0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-39])
        kinds = [rng.randrange(3) for _ in values]
        floats = [laid_out(x.float(), shape, kind) for x, kind in zip(values, kinds, strict=True)]
        mixed = [laid_out(values[n], shape, kinds[n]) if n in narrow else floats[n] for n in range(count)]
        got, want = torch.empty(2, *result_shape)
        launch(kernel, *mixed, got)
        launch(kernel_of(formula, torch.float32, shape)[0], *floats, want)
        assert torch.equal(got.nan_to_num(7).view(torch.int32), want.nan_to_num(7).view(torch.int32))
