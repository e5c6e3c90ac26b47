"""Each of the VM's formulas against the separate instructions that it replaces."""

import itertools

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._host.bytecode import assemble, assemble_plainly
from dvm_fusion._host.superinstructions import _FORMULAS
from dvm_fusion._host.sweeps import into_sections
from dvm_fusion._ir import loop
from dvm_fusion._ir.primitives import REGISTER_LETTERS
from dvm_fusion._ir.sizes import Affine

DTYPES = {letter: dtype for dtype, letter in REGISTER_LETTERS.items()}
FORMULAS = {
    f"{each.name}.{letter}": (each, DTYPES[letter])
    for (_, letter), all_ in _FORMULAS.items()
    for each in all_
}


def kernel_of(formula, dtype, shape):
    reduces = formula.tree[0] == "sum"
    builder = loop.Builder([loop.Axis(shape[0]), loop.Axis(shape[1], reduces)])
    index, count = (Affine.of(0), Affine.of(1)), max(int(c) for c in formula.name if c.isdigit()) + 1
    operands = [builder.load(builder.tensor(dtype, shape), index) for _ in range(count)]

    def value(tree):
        return (
            operands[tree] if type(tree) is int else builder._add(tree[0], dtype, tuple(map(value, tree[1:])))
        )

    result_shape = shape[: 2 - reduces]
    builder.store(builder.tensor(dtype, result_shape), index[: len(result_shape)], value(formula.tree))
    return builder.finish(), count, result_shape


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_is_chosen_and_gives_the_same_bits(name, instruction_set):
    formula, dtype = FORMULAS[name]
    for shape in [(5, 96), (7, 45), (9, 6)]:
        kernel, count, result_shape = kernel_of(formula, dtype, shape)
        merged, plain = assemble(kernel), assemble_plainly(kernel, into_sections(kernel))
        assert formula.name in str(merged)
        assert "(" not in str(plain)
        # Each operand is dense, the same along each row, or a slice.
        for kinds in itertools.product(range(3), repeat=count):
            wide = torch.randn(count, shape[0], 100, dtype=dtype)
            wide[:, 0, :4] = torch.tensor([torch.nan, torch.inf, -0.0, 1e-41])
            inputs = [
                (x[:, : shape[1]].clone(), x[:, 4:5].expand(shape), x[:, : shape[1]])[kind]
                for x, kind in zip(wide, kinds, strict=True)
            ]
            results = [torch.empty(result_shape, dtype=dtype) for _ in range(2)]
            for bytecode, result in zip((merged, plain), results, strict=True):
                _vm.Kernel("test", bytecode.words, instruction_set).launch(
                    bytecode.sizes, (), *inputs, result
                )
            assert torch.equal(*(result.nan_to_num(7).view(torch.int32) for result in results))
