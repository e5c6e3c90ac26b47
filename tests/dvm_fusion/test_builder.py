import pytest
import torch

import dvm_fusion as dvm
from tests.harness.compilers import watch

F32, F16 = dvm.float32, dvm.float16


def build(body, *inputs, dynamic=False, ktype="split"):
    """A kernel that loads these inputs and stores what `body` makes of them."""

    @dvm.kernel(ktype, dyn_shape=dynamic)
    def built(k):
        results = body(k, *(k.load([-1] * x.dim() if dynamic else x.shape, x.dtype) for x in inputs))
        for result in results if isinstance(results, list) else [results]:
            k.store(result)

    return built


def softmax(k, x):
    top = k.max(x, [-1], True)
    k.spec_next()
    weights = k.exp(k.sub(x, top))
    total = k.sum(weights, [-1], keepdims=True)
    k.spec_next()
    return k.div(weights, total)


METHODS = {
    **{
        name: (lambda k, x, y, name=name: getattr(k, name)(x), lambda x, y, name=name: getattr(x, name)())
        for name in "sqrt abs log exp reciprocal isfinite round floor ceil trunc".split()
    },
    **{
        name: (
            lambda k, x, y, name=name: getattr(k, name)(x, y),
            getattr(torch, {"equal": "eq"}.get(name, name)),
        )
        for name in "add sub mul div pow maximum minimum equal not_equal greater greater_equal less "
        "less_equal".split()
    },
    "numbers": (lambda k, x, y: k.sub(2, k.mul(x, 0.5)), lambda x, y: 2 - x * 0.5),
    "logic": (
        lambda k, x, y: k.logical_or(k.logical_and(k.less(x, y), k.less(0, x)), k.logical_not(k.less(y, 2))),
        lambda x, y: (x < y) & (x > 0) | ~(y < 2),
    ),
    "copy": (lambda k, x, y: k.copy(x), lambda x, y: x),
    "cast": (lambda k, x, y: k.cast(k.cast(x, F16), F32), lambda x, y: x.half().float()),
    "select": (lambda k, x, y: k.select(k.greater(x, 0), x, y), lambda x, y: x.where(x > 0, y)),
    "full": (lambda k, x, y: k.add(x, k.full(1.5, [1, 1], F32)), lambda x, y: x + 1.5),
    "element_any": (lambda k, x, y: k.element_any(x), lambda x, y: torch.ones(1)),
    "sum": (lambda k, x, y: k.sum(x, [0]), lambda x, y: x.sum(0)),
    "max of all": (lambda k, x, y: k.max(x, []), lambda x, y: x.max()),
    "min": (lambda k, x, y: k.min(x, [-1], True), lambda x, y: x.amin(-1, True)),
    "broadcast": (lambda k, x, y: k.broadcast(y, [2, 3, -1]), lambda x, y: y.expand(2, 3, -1)),
    "reshape": (lambda k, x, y: k.reshape(k.add(x, y), [-1, 2]), lambda x, y: (x + y).view(-1, 2)),
    "permute": (lambda k, x, y: k.permute(x, [1, 0]), lambda x, y: x.t()),
    "slice": (lambda k, x, y: k.slice(x, [1, 2], [2, 3]), lambda x, y: x[1:3, 2:5]),
    "slice_dim": (lambda k, x, y: k.slice_dim(x, 1, -5, 2**62), lambda x, y: x[:, -5:]),
    "concat": (lambda k, x, y: k.concat([x, k.mul(x, y)], -1), lambda x, y: torch.cat([x, x * y], -1)),
    "split": (lambda k, x, y: k.split(k.slice_dim(x, 1, 0, 5), 1, 3, 2), lambda x, y: x[:, :5].split(3, 1)),
    "softmax": (lambda k, x, y: softmax(k, x), lambda x, y: x.softmax(-1)),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_method(name, dynamic):
    body, expected = METHODS[name]
    calls = [
        (torch.randn(rows, columns) * 3, torch.randn(columns) * 3)
        for rows, columns in [(4, 6), (9, 70), (6, 6)]
    ]
    fn = build(body, *calls[0], dynamic=dynamic)
    for args in calls if dynamic else calls[:1]:
        activity = watch(fn, *args)
        torch.testing.assert_close(activity.result, expected(*args), equal_nan=True)
        assert activity.kernels
        assert not activity.aten


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_with_an_epilogue(dynamic, transposed):
    a, b, bias, residual = (torch.randn(shape).half() for shape in [(2, 5, 8), (8, 7), (7,), (5, 7)])

    def body(k, a, b, bias, residual):
        return k.maximum(k.add(k.matmul(a, b, False, transposed, bias), residual), 0)

    args = a, b.t().contiguous() if transposed else b, bias, residual
    with torch.autocast("cpu", torch.bfloat16):
        activity = watch(build(body, *args, dynamic=dynamic, ktype="mix"), *args)
    torch.testing.assert_close(activity.result, (a @ b + bias + residual).relu(), rtol=4e-3, atol=4e-3)
    assert len(activity.kernels) == 1


@pytest.mark.usefixtures("our_contractions")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shapes", [[(40, 50), (33, 50)], [(2, 3, 40, 50), (3, 33, 50)]])
def test_matmul_runs_on_our_kernel(dynamic, shapes):
    a, b = (torch.randint(-3, 4, shape).float().requires_grad_() for shape in shapes)
    fn = build(lambda k, a, b: k.maximum(k.matmul(a, b, False, True), 0), a, b, dynamic=dynamic, ktype="mix")
    activity = watch(fn, a, b)
    assert torch.equal(activity.result, (a @ b.mT).relu())
    assert (activity.contractions, len(activity.kernels)) == (["dvm::matmul"], 1)
    assert not activity.aten & {"mm", "bmm", "matmul"}


def test_scalars_follow_the_order_of_declaration():
    @dvm.kernel("vector", dyn_shape=True)
    def scale(k):
        gain, x, copies, dims = k.scalar(), k.load([-1], F32), k.scalar(dvm.int64), k.int_array()
        k.store(k.sum(k.broadcast(k.mul(x, gain), [copies, -1]), dims), F16)

    for gain, size, copies, dims in [(0.5, 3, 2, [0]), (3, 9, 4, [1]), (2.5, 1, 1, [0, 1]), (1.5, 0, 3, [0])]:
        x = torch.randn(size)
        torch.testing.assert_close(
            scale(gain, x, copies, dims, stream=0), (x * gain).expand(copies, -1).sum(dims).half()
        )


def test_dynamic_kernel_is_built_once_for_like_shapes():
    fn = build(lambda k, x, y: softmax(k, k.add(x, y)), torch.ones(1, 1), torch.ones(1, 1), dynamic=True)
    assert fn.das() == ""
    for rows in range(2, 400):
        fn(torch.ones(rows, 500), torch.ones(1, 500))
    assert len(fn._variants) == 1
    x, y = torch.randn(3, 1), torch.randn(3, 4)
    torch.testing.assert_close(fn(x, y), (x + y).softmax(-1))


def test_strided_loads_and_stores_and_gather():
    @dvm.kernel("vector:opt_fractal")
    def fn(k):
        x = k.view_load([3, 4], [1, 3], F32)
        rows = k.gather_load([9, 4], k.global_access([3], dvm.int32), F32)
        k.view_store(k.add(x, rows), [1, 3])

    x, index, table = torch.randn(4, 3).t(), torch.tensor([8, 0, 2], dtype=torch.int32), torch.randn(9, 4)
    torch.testing.assert_close(
        fn(x, index, table), (x + table[index]).t().contiguous().t(), check_stride=True
    )
    with pytest.raises(ValueError, match=r"argument 0 must have strides \[1, 3\], not \[4, 1\]"):
        fn(x.contiguous(), index, table)
    with pytest.raises(IndexError, match="index 9 is out of range"):
        fn(x, index + 1, table)


@pytest.mark.parametrize("dynamic", [False, True])
def test_run_writes_into_given_tensors(dynamic):
    x = torch.randn(40, 40)
    fn = build(lambda k, x: [k.add(x, k.permute(x, [1, 0])), k.sum(x, [1])], x, dynamic=dynamic)
    expected = x + x.t(), x.sum(1)
    outputs = torch.empty(40, 40).t(), torch.empty(80)[::2]
    assert fn.run(x, *outputs) is None
    torch.testing.assert_close(outputs, expected)
    fn.run(x, x, outputs[1])
    torch.testing.assert_close((x, outputs[1]), expected)
    with pytest.raises(ValueError, match=r"output 1 must have shape \[40\], not \[41\]"):
        fn.run(x, outputs[0], torch.empty(41))
    with pytest.raises(ValueError, match="several of its elements share memory"):
        fn.run(x, outputs[0], torch.empty(1).expand(40))


def test_dump_and_das():
    fn = build(softmax, torch.ones(3, 9), ktype="spec")
    assert "float32[3, 1] = max(%0, (1,))" in fn.kobj.dump()
    assert "for i0 < 3, reduce i1 < 9:" in fn.dump()
    assert fn.kobj.das().count("sweep:") == 3
    assert "r5 = exp_nonpositive.f r4" in fn.das()


BAD_PROGRAMS = {
    r"shapes \[4, 6\] and \[4\] do not broadcast": lambda k, x, h, v: k.add(x, v),
    "the operands are float16 and float32": lambda k, x, h, v: k.mul(x, h),
    r"dimensions \[2\] do not all exist": lambda k, x, h, v: k.sum(x, [2]),
    "inner sizes": lambda k, x, h, v: k.matmul(x, x, False, False),
    "one floating-point dtype": lambda k, x, h, v: k.matmul(x, h, False, True),
    "does not fit": lambda k, x, h, v: k.matmul(x, x, True, False, v),
    "cannot be reshaped": lambda k, x, h, v: k.reshape(x, [5, -1]),
    "does not broadcast": lambda k, x, h, v: k.broadcast(x, [4, 7]),
    "no permutation": lambda k, x, h, v: k.permute(x, [0, 0]),
    "a slice of": lambda k, x, h, v: k.slice(x, [3, 0], [2, 6]),
    "differ in more than": lambda k, x, h, v: k.concat([x, k.permute(x, [1, 0])], 0),
    "do not make up": lambda k, x, h, v: k.split(x, 1, 2, 2),
    "expected a tensor": lambda k, x, h, v: k.select(k.less(x, 0), x, 1.0),
    "cast it to a floating-point type": lambda k, x, h, v: k.exp(k.cast(x, dvm.int32)),
    "is not one of": lambda k, x, h, v: k.cast(x, torch.complex64),
    "may have 12 dimensions": lambda k, x, h, v: k.broadcast(x, [1] * 11 + [4, 6]),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("message", BAD_PROGRAMS)
def test_bad_program_is_refused_with_its_line(message, dynamic):
    args = torch.ones(4, 6), torch.ones(4, 6).half(), torch.ones(4)
    body = BAD_PROGRAMS[message]
    with pytest.raises(
        (TypeError, ValueError), match=f"test_builder.py:{body.__code__.co_firstlineno}: .*{message}"
    ):
        build(body, *args, dynamic=dynamic)(*args)


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((), TypeError, "takes 1 inputs, but got 0"),
        (([1.0],), TypeError, "must be a tensor, not a list"),
        ((torch.ones(4),), ValueError, r"must have shape \[3\], not \[4\]"),
        ((torch.ones(3).double(),), TypeError, "must be torch.float32, not torch.float64"),
        ((torch.ones(3, device="meta"),), ValueError, "must be on the CPU or an NPU, not on meta"),
    ],
)
def test_bad_launch_is_refused(args, error, message):
    with pytest.raises(error, match=message):
        build(lambda k, x: k.exp(x), torch.ones(3))(*args)


def test_bad_decoration_is_refused():
    with pytest.raises(ValueError, match="ktype must be one of"):
        dvm.kernel("cube")
    with pytest.raises(ValueError, match="stores nothing"):
        dvm.kernel()(lambda k: k.load([1], F32))
    with pytest.raises(ValueError, match="needs a kernel with dyn_shape=True"):
        dvm.kernel()(lambda k: k.scalar())


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("list_type", [0, 1])
def test_grouped_matmul(list_type, dynamic):
    def grouped(shape, group_type):
        @dvm.kernel("mix", dyn_shape=dynamic)
        def fn(k):
            a, b, bias = (k.load(each, dvm.float32) for each in ([6, 6], shape, [3, 5]))
            product = k.grouped_matmul(a, b, True, False, bias, k.load([3], dvm.int64), group_type, list_type)
            k.store(k.mul(product, 2))

        return fn

    a, b, bias = torch.randn(6, 6), torch.randn(3, 6, 5), torch.randn(3, 5)
    groups, parts = torch.tensor([2, 0, 3] if list_type else [2, 2, 5]), [slice(2), slice(0), slice(2, 5)]
    rows = [a.T[part] @ b[n] + bias[n] for n, part in enumerate(parts)]
    torch.testing.assert_close(
        grouped([3, 6, 5], 0)(a, b, bias, groups), 2 * torch.cat([*rows, torch.zeros(1, 5)])
    )
    terms = [a.T[:, part] @ b[0, part] + bias[n] for n, part in enumerate(parts)]
    torch.testing.assert_close(grouped([6, 5], 2)(a, b[0], bias, groups), 2 * torch.stack(terms))
    with pytest.raises(ValueError, match="do not rise from 0 to at most 6"):
        grouped([3, 6, 5], 0)(a, b, bias, groups + 2)
    with pytest.raises(ValueError, match="group_type must be 0"):
        grouped([3, 6, 5], 1)(a, b, bias, groups)


@pytest.mark.parametrize("dynamic", [False, True])
def test_stacked_kernels_and_a_bound_load(dynamic):
    @dvm.kernel(dyn_shape=dynamic)
    def fn(k):
        k.parallel_add(k.K_VEC)
        early = k.load([6], dvm.float32)
        temporary = k.store(k.exp(k.load([2, 3], dvm.float32)))
        k.seq_add(k.K_VEC)
        k.set_store_temp(temporary)
        k.set_load_bind(early, temporary)
        k.store(k.add(early, 1))

    x = torch.randn(2, 3)
    torch.testing.assert_close(fn(torch.zeros(6), x), (x.exp(), x.exp().flatten() + 1))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda k, x: k.set_load_bind(x, k.store(k.exp(x))), "it is used before what it is bound to"),
        (lambda k, x: k.set_load_bind(k.exp(x), x), "expected a load of this kernel"),
        (lambda k, x: k.set_load_bind(k.load([5], dvm.float32), x), r"cannot be reshaped to \[5\]"),
        (lambda k, x: k.set_store_temp(x), "expected a store of this kernel"),
        (lambda k, x: k.seq_add("vector"), "ktype must be K_VEC"),
    ],
)
def test_wrong_binding_or_stack(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dvm.kernel()(lambda k: (mistake(k, x := k.load([4], dvm.float32)), k.store(x)))
