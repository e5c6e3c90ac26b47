"""The JIT's machine code against the separate instructions that it replaces."""

import mmap
import random
import subprocess

import pytest
import torch

from dvm_fusion import _vm
from dvm_fusion._ir import loop
from dvm_fusion._ir.primitives import COMPUTE_DTYPE, ELEMENTWISE, HALVES, REDUCTIONS
from dvm_fusion._ir.sizes import ZERO, Affine
from dvm_fusion._targets.host.bytecode import assemble
from tests.harness.compilers import against_a_wall, assert_same_bits, copied
from tests.harness.processes import run_python

from .test_vm import special_values, vector_kernel

IN_LANES = (torch.float32, torch.int32, torch.bool)
NOT_COMPILED = """sin cos tan asin acos atan sinh cosh asinh acosh atanh log10 erfc pow atan2 hypot fmod
shift_left shift_right int_div int_pow philox""".split()
CHEAP = "add sub mul add sub mul fma abs neg maximum minimum where where lt le eq ne bit_and bit_not".split()
STORED = [torch.float32] * 4 + [
    torch.bfloat16,
    torch.float16,
    torch.bool,
    torch.int32,
    torch.uint8,
    torch.int8,
]


@pytest.fixture(params=[name for name in _vm.INSTRUCTION_SETS if name != "baseline"])
def isa(request):
    return request.param


def assert_jit_like_plain(kernel, tensors, isa, copy=copied):
    """Returns the compiled kernel's chains."""
    bytecode, results = assemble(kernel), []
    for use in ("plain", "jit"):
        native = _vm.Kernel("test", bytecode.words, isa, use)
        results.append(copy(tensors))
        native.launch(bytecode.sizes, (), *results[-1])
    try:
        assert_same_bits(*results)
    except AssertionError as error:
        raise AssertionError(f"{kernel}\n{[t.stride() for t in tensors]}") from error
    return native.chains()


def values_of(dtype, count):
    pool = torch.cat([special_values(dtype), (torch.randn(200) * 3).to(dtype)])
    return pool[torch.randint(len(pool), (count,))]


@pytest.mark.parametrize("op", ELEMENTWISE)
def test_each_primitive(op, isa):
    for dtype in ELEMENTWISE[op].dtypes.intersection(IN_LANES):
        dtypes = [torch.bool, dtype, dtype] if op == "where" else [dtype] * ELEMENTWISE[op].arity
        inputs = [values_of(each, 60_001) for each in dtypes]
        if dtype == torch.float32:
            inputs[-1][:30_000].view(torch.int32).random_(-(2**31), 2**31)
        kernel, output = vector_kernel(lambda builder, *args: builder.apply(op, *args), inputs)
        chains = assert_jit_like_plain(kernel, [*inputs, output], isa)
        assert any(loops for _, loops in chains) is (op not in NOT_COMPILED)


@pytest.mark.parametrize("use", ["stored", "rounded", "rounded and read again"])
def test_every_way_to_round_to_bfloat16(use, isa):
    """With ties, overflow, and the NaNs that a carry would turn into numbers."""
    uppers, lowers = torch.arange(-(2**15), 2**15) << 16, torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (uppers[:, None] | lowers).flatten().int().view(torch.float32)

    def compute(builder, value):
        value = builder.apply("neg", value)
        result = value if use == "stored" else builder.rounded(value, torch.bfloat16)
        return builder.apply("copysign", result, value) if use == "rounded and read again" else result

    kernel, output = vector_kernel(compute, [x], torch.bfloat16 if use == "stored" else None)
    bytecode = assemble(kernel)
    native = _vm.Kernel("test", bytecode.words, isa, "jit")
    native.launch(bytecode.sizes, (), x, output)
    assert any(loops for _, loops in native.chains())
    assert_same_bits(output.float(), (-x).bfloat16().float())


def laid_out(rng, shape, dtype, *, is_written):
    """Mostly in rows, which may lie apart or repeat."""
    rows, columns = shape
    strides = [(columns, 1)] * 4 + [(columns + 5, 1)] * 2 + [(1, rows), (2 * columns, 2)]
    strides = rng.choice(strides + [(0, 1), (1, 0), (0, 0)] * (not is_written))
    span = (rows - 1) * strides[0] + (columns - 1) * strides[1] + 1
    finite = (torch.randn(span) * 2).to(dtype)
    return (values_of(dtype, span) if rng.random() < 0.2 else finite).as_strided(shape, strides)


def random_chain(seed):
    """Up to a hundred values, so that registers and pointers run out. Returns the kernel and its tensors."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = rng.choice([1, 3, 9, 70]), rng.choice([5, 32, 45, 64, 96, 127, 1024, 2100])
    reduced = rng.choice([None, None, 0, 1])
    builder = loop.Builder([loop.Axis(size, axis == reduced) for axis, size in enumerate(shape)])
    index, tensors, values, loaded = (Affine.of(0), Affine.of(1)), [], [], []

    def tensor(dtype, shape=shape, is_written=True):
        tensors.append(laid_out(rng, shape, dtype, is_written=is_written))
        return builder.tensor(dtype, shape)

    def pick(dtype):
        if rng.random() < 0.15:
            return builder.scalar(
                rng.choice([0, 1, -2, 0.5, 3, torch.nan][: 3 + 3 * dtype.is_floating_point]), dtype
            )
        recent = values[-2:] if rng.random() < 0.6 else values
        return (
            builder.convert(rng.choice(recent), dtype) if dtype != torch.int32 else whole(rng.choice(recent))
        )

    def whole(value):
        """Beyond the range, processors differ."""
        if builder.dtype(value) == torch.float32:
            is_small = builder.apply("lt", builder.apply("abs", value), builder.scalar(1e9, torch.float32))
            value = builder.apply("where", is_small, value, builder.scalar(7, torch.float32))
        return builder.convert(value, torch.int32)

    for _ in range(rng.choice([1, 2, 4, 16])):
        is_updated = rng.random() < 0.3
        number = tensor(rng.choice(STORED), is_written=is_updated)
        position = index if is_updated else tuple(ZERO if rng.random() < 0.1 else i for i in index)
        values.append(builder.load(number, position))
        loaded += [number] * is_updated
    for _ in range(rng.choice([2, 8, 30, 60])):
        op = rng.choice(
            CHEAP if rng.random() < 0.8 else ["exp", "tanh", "div", "sqrt", "floor", "log", "sin"]
        )
        dtype = rng.choice(
            [each for each in (*IN_LANES, *[torch.float32] * 6) if each in ELEMENTWISE[op].dtypes]
        )
        dtypes = [torch.bool, dtype, dtype] if op == "where" else [dtype] * ELEMENTWISE[op].arity
        values.append(builder.apply(op, *map(pick, dtypes)))
        if rng.random() < 0.05:
            values.append(builder.rounded(pick(torch.float32), rng.choice(HALVES)))
        if reduced is not None and rng.random() < 0.15:
            values.append(builder.reduce(rng.choice(list(REDUCTIONS)), pick(torch.float32)))
            row = tuple(ZERO if axis == reduced else i for axis, i in enumerate(index))
            sizes = tuple(1 if axis == reduced else size for axis, size in enumerate(shape))
            builder.store(tensor(torch.float32, sizes), row, values[-1])
    for number in loaded + [tensor(rng.choice(STORED)) for _ in range(rng.choice([1, 1, 3]))]:
        dtype = builder.tensors[number].dtype
        builder.store(number, index, builder.convert(pick(COMPUTE_DTYPE[dtype]), dtype))
    return builder.finish(), tensors


@pytest.mark.parametrize("first", range(0, 800, 200))
def test_random_chains(first, isa):
    chains = [assert_jit_like_plain(*random_chain(seed), isa) for seed in range(first, first + 200)]
    assert sum(any(loops for _, loops in each) for each in chains) > 150
    assert max(length for each in chains for length, loops in each if loops) > 60


@pytest.mark.parametrize("at_end", [False, True])
def test_compiled_code_stays_inside_its_tensors(at_end, isa):
    for seed in range(1000, 1150):
        assert_jit_like_plain(*random_chain(seed), isa, lambda ts: against_a_wall(ts, at_end=at_end))


def test_swap_in_place(isa):
    for size in (64, 77):
        builder, index = loop.Builder([loop.Axis(size)]), (Affine.of(0),)
        a, b = (builder.load(builder.tensor(torch.int32, (size,)), index) for _ in range(2))
        zero = builder.scalar(0, torch.int32)
        builder.store(0, index, builder.apply("bit_or", b, zero))
        builder.store(1, index, builder.apply("sub", a, zero))
        bytecode, (x, y) = assemble(builder.finish()), torch.arange(2 * size).int().view(2, size)
        _vm.Kernel("test", bytecode.words, isa).launch(bytecode.sizes, (), x, y)
        assert torch.cat([y, x]).tolist() == list(range(2 * size))


def executable_bytes():
    """That are not writable."""
    with open("/proc/self/maps") as maps:
        anonymous = [line.split() for line in maps if len(line.split()) == 5]
    spans = (fields[0].split("-") for fields in anonymous if fields[1] == "r-xp")
    return sum(int(end, 16) - int(start, 16) for start, end in spans)


def test_code_is_not_writable_and_goes_with_its_kernel(isa):
    x = torch.randn(100)
    kernel, output = vector_kernel(lambda builder, value: builder.apply("exp", value), [x])
    bytecode, before = assemble(kernel), executable_bytes()
    natives = [_vm.Kernel("test", bytecode.words, isa) for _ in range(50)]
    for number in range(len(natives)):
        natives[number].launch(bytecode.sizes, (), x, output)
    held = executable_bytes()
    natives.clear()
    assert held - executable_bytes() >= 50 * mmap.PAGESIZE
    assert executable_bytes() <= before


REFUSING = """
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
extern "C" int mprotect(void* at, size_t bytes, int rights) {
  return rights & PROT_EXEC && getenv("REFUSE") ? -1 : syscall(SYS_mprotect, at, bytes, rights);
}
"""
SCRIPT = """
import os, sys, torch
from tests.dvm_fusion.test_jit import _vm, assert_jit_like_plain, random_chain
isa = _vm.INSTRUCTION_SETS[0]
if sys.argv[1] == "later":
    assert_jit_like_plain(*random_chain(0), isa)
os.environ["REFUSE"] = "1"
chains = [chain for seed in range(60) for chain in assert_jit_like_plain(*random_chain(seed), isa)]
print(bool(chains), sum(loops for _, loops in chains))
"""


@pytest.mark.parametrize(("when", "expected"), [("at once", "False 0"), ("later", "True 0")])
def test_plain_instructions_run_where_executable_memory_is_refused(when, expected, tmp_path):
    library = tmp_path / "refusing.so"
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", library], input=REFUSING.encode(), check=True
    )
    assert run_python("-c", SCRIPT, when, env={"LD_PRELOAD": str(library)}).stdout.strip() == expected
