"""What becomes one kernel, and what must not."""

import pytest
import torch
import torch.nn.functional as F

from tests.harness.compilers import check, watch


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def interleaved_rotary(x, weight):
    even, odd, angle = x[..., ::2], x[..., 1::2], weight[::2]
    return torch.stack((even * angle - odd, even + odd * angle), -1).flatten(-2) * 2


ONE_KERNEL = {
    "softmax": lambda x, w: (x * w).softmax(-1),
    "softmax over a middle axis": lambda x, w: x.softmax(1),
    "log_softmax": lambda x, w: x.log_softmax(0),
    "layer_norm": lambda x, w: F.layer_norm(x + w, w.shape, w, w),
    "rms_norm": rms_norm,
    "built-in rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "rotary": lambda x, w: x * w + torch.cat((-x[..., 12:], x[..., :12]), -1) * w,
    "interleaved rotary": interleaved_rotary,
    "several outputs": lambda x, w: ((y := (x + w).exp()).sin(), y.cos(), y.sum(-1)),
    "siblings": lambda x, w: (x.amax(-1), x.mean(-1), x.argmin(-1), x.var(-1)),
    "two axes apart": lambda x, w: (x * w).sum((0, 2)),
    "all axes": lambda x, w: x - x.mean(),
    "views": lambda x, w: (x.permute(2, 0, 1)[1::3].unsqueeze(0) * 2).flip(1) + 1,
    "merged and split": lambda x, w: ((x * w).view(-1, 24).relu().view(x.shape[0], -1, 6) + 1).sum(-1),
    "arange and full": lambda x, w: x * torch.arange(24) + torch.full((24,), 3.0),
    "pad": lambda x, w: F.pad(x, (2, -3, 1, 0), value=1.5) * 2,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel(name, dynamic):
    weight = torch.randn(24)
    torch._dynamo.mark_static(weight)
    inputs = [torch.randn(5, 7, 24), torch.randn(3, 40, 24)]
    for x in inputs:
        torch._dynamo.mark_static(x, 2)
    check("dvm", ONE_KERNEL[name], *((x, weight) for x in inputs), kernels=1, dynamic=dynamic)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["softmax", "layer_norm", "built-in rms_norm", "rotary", "siblings"])
def test_one_kernel_in_other_dtypes(name, dtype):
    check("dvm", ONE_KERNEL[name], (torch.randn(5, 7, 24).to(dtype), torch.randn(24).to(dtype)), kernels=1)


def test_rms_norm_that_widens_is_one_kernel():
    check("dvm", rms_norm, (torch.randn(5, 24).bfloat16(), torch.randn(24).bfloat16()), kernels=1)


def test_embedding_fuses_into_its_norm():
    def fn(table, positions, ids):
        return F.layer_norm(F.embedding(ids, table) + F.embedding(torch.arange(6), positions), (40,))

    check("dvm", fn, (torch.randn(11, 40), torch.randn(9, 40), torch.randint(11, (3, 6))), kernels=1)


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.AdamW])
@pytest.mark.parametrize("foreach", [False, True])
def test_adam_update_is_one_kernel(optimizer, foreach):
    ours = [torch.randn(shape, requires_grad=True) for shape in [(30, 50), (7,)]]
    eager = [p.detach().clone().requires_grad_() for p in ours]
    steps = [optimizer(parameters, lr=0.1, foreach=foreach).step for parameters in (ours, eager)]
    compiled = torch.compile(steps[0], backend="dvm")
    for _ in range(3):
        for a, b in zip(ours, eager, strict=True):
            a.grad = b.grad = torch.randn_like(a)
        activity = watch(compiled)
        steps[1]()
    torch.testing.assert_close(ours, eager)
    assert len(activity.kernels) == len(ours)
    assert not activity.aten


@pytest.mark.usefixtures("cumsum_in_aten")
def test_no_cycle_through_an_unfused_op():
    def fn(x):
        y = x.exp()
        return y + y.cumsum(0) * y.sort().values

    check("dvm", fn, (torch.randn(20),), kernels=2, aten={"cumsum", "sort"})


def test_a_result_read_elsewhere_gets_an_earlier_kernel():
    def fn(x):
        y = x.exp()
        return y + y.t(), y.sum(0) + y.sum(1)

    check("dvm", fn, (torch.randn(20, 20),))


def test_expensive_operand_is_not_recomputed_for_each_row():
    check("dvm", lambda x, angle: x * angle.cos(), (torch.randn(50, 9), torch.randn(9)), kernels=2)


def test_reshape_that_strides_cannot_express():
    def fn(x, y):
        return (x.t() * 2).reshape(6, 4).t().reshape(-1)[3:] + y, (x + 1).view(4, 6) * x.view(4, 6)[0]

    check("dvm", fn, (torch.randn(6, 4), torch.randn(21)))


def test_long_cat_writes_each_part_in_place():
    parts = [torch.randn(3, n) for n in (1, 5, 5, 2, 9, 0)]
    check("dvm", lambda *parts: torch.cat([p * 2 for p in parts], 1).exp(), parts)


def test_long_chain_is_cut_into_kernels():
    def fn(x):
        for step in range(300):
            x = x * 0.99 + step if step % 2 else x.sin()
        return x

    assert 1 < len(check("dvm", fn, (torch.randn(40, dtype=torch.float64),)).kernels) < 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("columns", [1, 40])
def test_sum_of_a_hundred_million(dtype, columns):
    tenth = torch.tensor(0.1, dtype=dtype)
    compiled = torch.compile(lambda x: (x.expand(10**8 // columns, columns) * 1.0).sum(0), backend="dvm")
    activity = watch(compiled, tenth.repeat(columns))
    assert activity.kernels
    exact = torch.full((columns,), tenth.item() * (10**8 // columns), dtype=torch.float64)
    torch.testing.assert_close(activity.result.double(), exact, rtol=4 * torch.finfo(dtype).eps, atol=0)
