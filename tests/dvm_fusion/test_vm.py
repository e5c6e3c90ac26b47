"""The native core against the reference interpreter, and against bad input."""

import collections
import itertools
import random
import sys
import threading
from array import array

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir import loop
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE, REDUCTIONS
from dvm_fusion._ir.reference import interpret
from dvm_fusion._ir.sizes import ZERO, Affine
from dvm_fusion._options import Options
from dvm_fusion._targets.host.launcher import Launcher
from tests.harness.compilers import assert_same_bits, assert_same_zeros, threads
from tests.harness.processes import run_python

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-40, 1e30, -1e30, torch.inf, -torch.inf, torch.nan]


def load(kernel):
    return Launcher("dvm_test", kernel, Options.read().isa)


def launch(kernel, *tensors):
    launcher = load(kernel)
    launcher.native.launch(launcher.bytecode.sizes, (), *tensors)
    return launcher


def assert_like_reference(kernel, inputs, outputs, **tolerance):
    expected = [torch.zeros_like(output) for output in outputs]
    interpret(kernel, [*inputs, *expected])
    launch(kernel, *inputs, *outputs)
    torch.testing.assert_close(outputs, expected, equal_nan=True, **tolerance)
    return expected


def vector_kernel(compute, inputs, dtype=None):
    builder = loop.Builder([loop.Axis(len(inputs[0]))])
    index = (Affine.of(0),)
    value = compute(builder, *(builder.load(builder.tensor(x.dtype, tuple(x.shape)), index) for x in inputs))
    output = torch.empty(len(inputs[0]), dtype=dtype or builder.dtype(value))
    builder.store(builder.tensor(output.dtype, tuple(output.shape)), index, value)
    return builder.finish(), output


def special_values(dtype):
    if dtype.is_floating_point:
        return torch.tensor(SPECIAL).to(dtype)
    if dtype == torch.bool:
        return torch.tensor([False, True])
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, -3, 7, 31, 32, 64, 100, limits.min, limits.max]).to(dtype)


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_primitive_on_special_values(op, instruction_set):
    for dtype in ELEMENTWISE[op].dtypes:
        dtypes = [torch.bool, dtype, dtype] if op == "where" else [dtype] * ELEMENTWISE[op].arity
        columns = [special_values(d) for d in dtypes]
        choices = torch.meshgrid([torch.arange(len(column)) for column in columns], indexing="ij")
        inputs = [column[choice.flatten()] for column, choice in zip(columns, choices, strict=True)]
        if op == "fmod":  # eager's vector code gives NaN where the quotient overflows
            inputs = [x[(inputs[0] / inputs[1]).abs() < 1e37] for x in inputs]
        kernel, output = vector_kernel(lambda builder, *args: builder.apply(op, *args), inputs)
        tolerance = {"rtol": 4 * torch.finfo(dtype).eps, "atol": 1e-44} if output.is_floating_point() else {}
        (expected,) = assert_like_reference(kernel, inputs, [output], **tolerance)
        assert_same_zeros(output, expected)


@pytest.mark.parametrize("source", COMPUTE_DTYPE)
def test_casts(source, instruction_set):
    for target in COMPUTE_DTYPE:
        x = torch.cat([special_values(source), (torch.randn(600) * 40).to(source)])
        if source.is_floating_point and not target.is_floating_point and target != torch.bool:
            x = x[x.abs() < 128]  # beyond the target's range, C++ leaves the result undefined
        kernel, output = vector_kernel(lambda b, v, t=target: b.rounded(b.convert(v, t), t), [x], target)
        launch(kernel, x, output)
        assert_same_bits(output, x.to(target))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_rounds_as_torch_does(dtype, instruction_set):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    kernel, wide = vector_kernel(lambda _, value: value, [every])
    launch(kernel, every, wide)
    assert_same_bits(wide, every.float())
    midpoints = (wide[:-1] / 2 + wide[1:] / 2).view(torch.int32)
    x = torch.cat([midpoints - 1, midpoints, midpoints + 1]).view(torch.float32)
    for target in (dtype, torch.float32):
        kernel, output = vector_kernel(lambda builder, value: builder.rounded(value, dtype), [x], target)
        launch(kernel, x, output)
        assert_same_bits(output, x.to(dtype).to(target))


def test_philox_gives_its_published_answer_in_any_order(instruction_set):
    """For a zero key and counter, from the known-answer tests of Random123."""
    positions = torch.cat(
        [torch.arange(300), torch.arange(2**34 - 70, 2**34 + 4000), torch.randint(2**62, (99,))]
    )
    for keys in (
        torch.zeros(1).long().expand_as(positions),
        torch.randint(-(2**63), 2**63 - 1, positions.shape),
    ):
        kernel, output = vector_kernel(
            lambda builder, *args: builder.apply("philox", *args), [keys, positions]
        )
        assert_like_reference(kernel, [keys, positions], [output])
        words = [word % 2**32 for word in output[:64:16].tolist()]
        assert (words == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]) is not bool(keys.any())


def strided(rng, shape, dtype, *, may_broadcast):
    """A tensor with its dimensions in any order in memory, some with gaps, and some repeated."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else range(len(shape))
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        if not (may_broadcast and rng.random() < 0.2):
            strides[dim] = span * rng.choice([1, 1, 1, 2])
            span = strides[dim] * max(shape[dim], 1) + rng.choice([0, 0, 3])
    return torch.randint(-4, 5, (span,)).to(dtype).as_strided(shape, strides)


def random_kernel(seed):
    """Small whole numbers keep every order of summation exact."""
    rng = random.Random(seed)
    while True:
        shape = [
            rng.choice([1, 2, 3, 7, 16, 33, 64, 77, 515, 1100, 9001, 70_001])
            for _ in range(rng.randint(1, 4))
        ]
        if (100_000 if seed % 3 == 0 else 0) < torch.Size(shape).numel() < 600_000:
            break
    reduced = [rng.random() < 0.4 for _ in shape]
    dtype = rng.choice([torch.float32, torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int8])
    builder = loop.Builder([loop.Axis(*axis) for axis in zip(shape, reduced, strict=True)])
    index = tuple(Affine.of(axis) for axis in range(len(shape)))
    inputs = [strided(rng, shape, dtype, may_broadcast=True) for _ in range(2)]
    a, b = (builder.load(builder.tensor(dtype, tuple(shape)), index) for _ in inputs)
    position = builder.convert(builder.is_negative(index[-1].shifted(-shape[-1] // 2)), dtype)
    value = builder.apply("add", builder.apply("mul", a, b), position)
    results = []
    for _ in range(rng.randint(1, 3) * any(reduced)):
        row = builder.reduce(rng.choice([op for op in REDUCTIONS if op != "prod"]), value)
        results.append((row, tuple(ZERO if r else i for i, r in zip(index, reduced, strict=True))))
        bounded = builder.apply("minimum", builder.apply("abs", row), builder.scalar(5, dtype))
        value = builder.apply("sub", value, bounded)
    if any(reduced) and rng.random() < 0.3:
        results.append((builder.scan(rng.choice(["cumsum", "cummax", "cummin"]), value), index))
    results += [(value, index)] * (not results or rng.random() < 0.6)
    outputs = []
    for result, where in results:
        sizes = [1 if i is ZERO else size for i, size in zip(where, shape, strict=True)]
        outputs.append(strided(rng, sizes, COMPUTE_DTYPE[dtype], may_broadcast=False))
        builder.store(builder.tensor(outputs[-1].dtype, tuple(sizes)), where, result)
    return builder.finish(), inputs, outputs


def test_random_layouts_and_reductions(instruction_set):
    tilings = set()
    for seed in range(200):
        kernel, inputs, outputs = random_kernel(seed)
        assert_like_reference(kernel, inputs, outputs, rtol=0, atol=0)
        launcher = load(kernel)
        tiling = launcher.native.tiling(launcher.bytecode.sizes, (), *inputs, *outputs)
        tilings.add((tiling["across"], tiling["chunks"] > 1))
    assert len(tilings) == 4


def random_scatter(seed):
    """Into the first dimension, with the other axes anywhere among the reduced ones."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 5, 33, 70]) for _ in range(rng.randint(0, 2))] + [rng.choice([3, 64, 600])]
    rng.shuffle(shape)
    reduced = [rng.random() < 0.5 for _ in shape]
    reduced[rng.randrange(len(shape))] = True
    dtype = rng.choice([torch.float32, torch.float64, torch.int64, torch.int8])
    builder = loop.Builder([loop.Axis(*axis) for axis in zip(shape, reduced, strict=True)])
    index, parallel = tuple(map(Affine.of, range(len(shape)))), [a for a, r in enumerate(reduced) if not r]
    inputs = [strided(rng, shape, each, may_broadcast=True) for each in (dtype, torch.int64)]
    value, row = (builder.load(builder.tensor(x.dtype, tuple(shape)), index) for x in inputs)
    output = strided(rng, [5, *(shape[a] for a in parallel)], dtype, may_broadcast=False).zero_()
    position = Affine.of(~builder.check_index(row, 5, wraps=True)), *(index[a] for a in parallel)
    builder.store(
        builder.tensor(dtype, tuple(output.shape)), position, value, rng.choice(["", "sum", "max", "min"])
    )
    return builder.finish(), inputs, [output]


def test_random_scatters(instruction_set):
    for seed in range(100):
        assert_like_reference(*random_scatter(seed), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
def test_reductions_down_short_rows(dtype, instruction_set):
    """Several such rows share a block. The rows around the tensor would spoil any result."""
    for rows, columns in itertools.product([8, 16, 17, 341, 40_000], [2, 3, 5, 11, 16, 17]):
        builder = loop.Builder([loop.Axis(rows, reduced=True), loop.Axis(columns)])
        value = builder.load(builder.tensor(dtype, (rows, columns)), (Affine.of(0), Affine.of(1)))
        for op, term in [("sum", value), ("sum", builder.apply("mul", value, value)), ("max", value)]:
            builder.store(builder.tensor(dtype, (columns,)), (Affine.of(1),), builder.reduce(op, term))
        x = torch.full((rows + 40, columns), 1000, dtype=dtype)[20:-20].random_(-9, 9)
        outputs = torch.empty(3, columns, dtype=dtype)
        launch(builder.finish(), x, *outputs)
        assert outputs.tolist() == [x.sum(0).tolist(), x.square().sum(0).tolist(), x.amax(0).tolist()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=str)
def test_transposing_a_few_rows(dtype, instruction_set):
    for few, length, flipped in itertools.product([2, 3, 4, 5], [9, 67, 3001], [False, True]):
        shape, index = (few, length) if flipped else (length, few), (Affine.of(0), Affine.of(1))
        x = torch.randint(-99, 99, shape[::-1]).to(dtype).T
        for reduces in (False, True):
            builder = loop.Builder([loop.Axis(size, reduces and size == few) for size in shape])
            value = builder.load(builder.tensor(dtype, shape), index)
            value = builder.apply("sub", value, builder.reduce("max", value)) if reduces else value
            builder.store(builder.tensor(dtype, shape), index, value)
            launch(builder.finish(), x, output := torch.empty(shape, dtype=dtype))
            assert torch.equal(output, x - x.amax(shape.index(few), keepdim=True) * reduces)


def normalising_kernel(shape, reduced):
    builder = loop.Builder([loop.Axis(size, axis in reduced) for axis, size in enumerate(shape)])
    index = tuple(Affine.of(axis) for axis in range(len(shape)))
    x = builder.apply("exp", builder.load(builder.tensor(torch.float32, shape), index))
    builder.store(
        builder.tensor(torch.float32, shape), index, builder.apply("div", x, builder.reduce("sum", x))
    )
    return builder.finish()


@pytest.mark.parametrize("reduced", [[0], [1], [0, 1]])
@pytest.mark.parametrize("shape", [(700, 900), (5, 140_001), (70_001, 200)])
def test_same_bits_for_any_number_of_threads(shape, reduced):
    """Long rows are cut into chunks, which few threads sum row by row, and many threads side by side."""
    x, kernel, results = torch.randn(shape), normalising_kernel(shape, reduced), []
    for count in (1, 2, 5, 96):
        results.append(torch.empty_like(x))
        with threads(count):
            launch(kernel, x, results[-1])
    assert_same_bits(results, results[:1] * len(results))
    assert_like_reference(kernel, [x], results[:1])


def test_thread_count_is_torchs_and_a_fork_survives():
    script = """
import os, torch
from tests.dvm_fusion.test_vm import _vm, launch, normalising_kernel
threads = lambda: len(os.listdir("/proc/self/task"))
torch.set_num_threads(1)
x, out, kernel = torch.ones(2000, 1000), torch.empty(2000, 1000), normalising_kernel((2000, 1000), [1])
before = threads()
launch(kernel, x, out)
assert threads() == before
torch.set_num_threads(3)
_vm.assume_cores(3)
before = threads()
launch(kernel, x, out)
assert threads() == before + 2
out[-1, -1] = 0
if not os.fork():
    launch(kernel, x, out)
    os._exit(abs(out[-1, -1].item() - 0.001) > 1e-8)
assert os.wait()[1] == 0
"""
    run_python("-c", script)


def test_gil_is_released():
    x = torch.ones(1, 1).expand(3000, 3000)
    launcher, output = load(normalising_kernel((3000, 3000), [1])), torch.empty(3000, 3000)
    go, ran = threading.Lock(), []
    go.acquire()
    other = threading.Thread(target=lambda: ran.append(go.acquire()))
    interval = sys.getswitchinterval()
    other.start()
    sys.setswitchinterval(1000)  # the other thread runs only when this one lets go by itself
    try:
        go.release()
        for _ in range(200):
            if not ran:
                launcher.native.launch(launcher.bytecode.sizes, (), x, output)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize(
    ("bad", "error", "message"),
    [
        (lambda: None, TypeError, "tensor 0 is a NoneType, not a Tensor"),
        (lambda: torch.ones(4, 6), ValueError, r"tensor 0 has shape \[4, 6\], not \[4, 5\]"),
        (lambda: torch.ones(20), ValueError, r"has shape \[20\]"),
        (lambda: torch.ones(4, 5).int(), TypeError, "has dtype torch.int32, not torch.float32"),
        (lambda: torch.ones(4, 5, device="meta"), ValueError, "must be a dense CPU tensor, but .* on meta"),
        (
            lambda: torch.ones(4, 5).to_sparse(),
            ValueError,
            "must be a dense CPU tensor, but is torch.sparse_coo",
        ),
        (lambda: torch._efficientzerotensor((4, 5)), ValueError, "no memory of its own"),
    ],
)
def test_wrong_tensor_is_refused(bad, error, message):
    with pytest.raises(error, match=message):
        launch(normalising_kernel((4, 5), [1]), bad(), torch.empty(4, 5))


def test_wrong_sizes_are_refused():
    launcher, tensors = (
        load(normalising_kernel((4, 5), [1])),
        (torch.ones(4, 5), torch.ones(4, 5)),
    )
    for place in range(len(launcher.bytecode.sizes)):
        for wrong in (-1, 77, 2**62):
            sizes = list(launcher.bytecode.sizes)
            sizes[place] = wrong
            with pytest.raises(ValueError, match="dvm_test: "):
                launcher.native.launch(tuple(sizes), (), *tensors)
    with pytest.raises(TypeError, match="expected sizes, scalars and 2 tensors"):
        launcher.native.launch(launcher.bytecode.sizes, (), tensors[0])


def test_wrong_arguments_raise_or_run_within_their_tensors():
    rng, outcomes = random.Random(0), collections.Counter()
    junk = [
        None,
        "x",
        1.5,
        -1,
        0,
        3,
        2**31,
        2**62,
        2**70,
        (),
        [1],
        torch.ones(0),
        torch.ones(()),
        torch.ones(3, 2),
    ]
    for seed in range(1, 60, 3):
        kernel, inputs, outputs = random_kernel(seed)
        launcher = load(kernel)
        for _ in range(80):
            args = [list(launcher.bytecode.sizes), (), *inputs, *outputs]
            place = rng.randrange(len(args))
            if place == 0:
                args[0][rng.randrange(len(args[0]))] = rng.choice(junk)
            elif place > 1 and rng.random() < 0.7:
                x = args[place]
                args[place] = rng.choice(
                    [x[:-1].clone(), x.transpose(0, -1), x[:1].clone().expand(x.shape), x.double()]
                )
            else:
                args[place] = rng.choice(junk)
            try:
                launcher.native.launch(tuple(args[0]), *args[1:])
                outcomes["ran"] += 1
            except (TypeError, ValueError, OverflowError, RuntimeError):
                outcomes["refused"] += 1
    assert min(outcomes["ran"], outcomes["refused"]) > 100


def damaged(rng, bytecode):
    words = array("q", bytecode)
    place = rng.randrange(len(words))
    words[place] = rng.choice([words[place] + 1, words[place] - 1, 0, 1, rng.randrange(300), -(2**63)])
    return words.tobytes()


def test_damaged_bytecode_raises_or_runs_within_its_tensors():
    rng, refused, ran = random.Random(0), 0, 0
    for seed in range(40):
        kernel, inputs, outputs = (random_kernel if seed % 4 else random_scatter)(seed)
        bytecode = load(kernel).bytecode
        for _ in range(60):
            try:
                native = _vm.Kernel("damaged", damaged(rng, bytecode.words), _vm.INSTRUCTION_SETS[0])
                native.launch(bytecode.sizes, (), *inputs, *outputs)
                ran += 1
            except (TypeError, ValueError, IndexError, RuntimeError):
                refused += 1
    assert min(refused, ran) > 200


def test_unknown_instruction_set(monkeypatch):
    monkeypatch.setenv("DVM_FUSION_ISA", "mmx")
    with pytest.raises(ValueError, match="DVM_FUSION_ISA is 'mmx', but this processor runs"):
        load(normalising_kernel((4, 5), [1]))
