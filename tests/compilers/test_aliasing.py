"""Updates in place, aliasing and strides, under any backend."""

import pytest
import torch

from tests.harness.compilers import assert_same_call, check, watch


def update_in_place(x, y):
    x.mul_(y).add_(1)
    return x.sum(-1)


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return old * 2


def normalise_in_place(x, y):
    x.div_(x.abs().sum(-1, keepdim=True))
    y.sub_(x.amax())


def transpose_in_place(x, y):
    x.copy_(x.t() * 2 + y[0])


def use_old_value_later(x, y):
    before = x * 3
    x.zero_()
    return before.cumsum(0) + before + x


def update_a_slice(x, y):
    x[3:9, ::2] += y[:6, 1::2]
    y[0] = x[4]


@pytest.mark.usefixtures("cumsum_in_aten")
@pytest.mark.parametrize("size", [10, 600])
@pytest.mark.parametrize(
    "fn", [update_in_place, swap, normalise_in_place, transpose_in_place, use_old_value_later, update_a_slice]
)
def test_mutated_inputs(backend, fn, size):
    aten = {"cumsum"} if fn is use_old_value_later else ()
    check(backend, fn, (torch.randn(size, size), torch.randn(size, size)), aten=aten)


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_updates_of_a_float64_scalar_are_kept(backend, dynamic, requires_grad):
    """Under `aot_eager` they are lost. `limit` makes Dynamo trace twice anyway."""

    def fn(total, x, limit):
        total.mul_(2)
        total += x.detach().sum()
        return x.clamp(max=limit) * total

    compiled, total = torch.compile(fn, backend=backend, dynamic=dynamic), torch.tensor(1.0).double()
    x = torch.ones(3, requires_grad=requires_grad)
    results = [compiled(total, x, limit).tolist() for limit in (4.0, 0.5, 0.25)]
    assert (results, total.item()) == ([[5] * 3, [6.5] * 3, [7.25] * 3], 29)
    assert watch(compiled, total, x, 0.25).kernels


def put_into_two_results(x, y, rows):
    first = (x * 2).index_put((rows,), y[:2], accumulate=True)
    second = (y * 3).index_put((rows + 1,), x[:2])
    return first, second, first + second


def put_into_an_input(x, y, rows):
    before = x * 2
    x[rows] = x[rows + 1] + y[:2]
    x[:, rows] = before[:, :2]
    return before, x + 1, (y * 2).index_put((rows,), y[:2]), y.index_put((rows,), x[:2])


def put_into_a_view(x, y, rows):
    z = x * 2
    z.t()[1:][rows] = y[:2]
    z[z > 1] = 0
    return z, y * 3, z.sum(0)


def put_into_a_reshape(x, y, rows):
    z = torch.stack([x, y, x]) * 2
    z.reshape(4, -1)[rows] = y[0, 0]
    return z


def put_its_own_element(x, y, rows):
    z = x * y
    return z.index_put((rows,), z[1, 1])


PUTS = [put_into_two_results, put_into_an_input, put_into_a_view, put_into_a_reshape, put_its_own_element]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", PUTS)
def test_index_put(backend, fn, dynamic):
    """It runs in place where it can. The memory that it wrote must not be used again."""
    x, y = torch.randn(2, 6, 6)
    compiled, rows = torch.compile(fn, backend=backend, dynamic=dynamic), torch.tensor([3, 0])
    assert_same_call(compiled, fn, lambda: (x.clone(), y.clone(), rows))
    assert watch(compiled, x.clone(), y.clone(), rows).kernels


@pytest.mark.parametrize("accumulate", [False, True])
def test_repeated_index_into_an_input_of_one_row(backend, accumulate):
    def fn(x, rows, value):
        x.index_put_((rows,), value, accumulate)
        return x * 2

    x = torch.ones(1, 5)
    activity = watch(torch.compile(fn, backend=backend), x, torch.tensor([0, -1]), torch.tensor(3.0))
    assert activity.kernels
    assert (x.unique().item(), activity.result.unique().item()) == ((7, 14) if accumulate else (3, 6))


def test_result_whose_elements_overlap_is_left_to_aten(backend):
    def fn(x):
        windows = (x * 2).unfold(0, 2, 1)
        return windows.slice_scatter(windows[-1:] + 1, 0, 1, 2) + 1

    check(backend, fn, (torch.arange(6.0),), aten={"slice_scatter"})


@pytest.mark.usefixtures("cumsum_in_aten")
def test_input_is_updated_only_after_its_last_reader(backend):
    """The new values exist before the unfused ops that read the old ones."""

    def fn(x, y, z):
        new_x, new_y, new_z = y * 2, x + z, z.tanh()
        total = (new_x + new_y + new_z).cumsum(0)
        later = (total + x.t()).cumsum(1) + y.cumsum(0)
        x.copy_(new_x), y.copy_(new_y), z.copy_(new_z)
        return later * 2

    check(backend, fn, tuple(torch.randn(5, 5) for _ in range(3)), aten={"cumsum"})


def test_mutation_is_seen_by_autograd(backend):
    x, weight = torch.ones(4), torch.ones(4, requires_grad=True)
    loss = (x * weight).sum()
    torch.compile(lambda x: x.mul_(2), backend=backend)(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_views_keep_their_strides(backend, dynamic):
    def fn(x):
        y = x.t() * 2
        return y[1:].select(0, -1), x.atan().flatten()[::2][:-1], y

    check(backend, fn, (torch.randn(5, 6),), dynamic=dynamic)


@pytest.mark.parametrize("dynamic", [False, True])
def test_cache_is_updated_without_a_copy(backend, dynamic):
    def fn(cache, other, position, x):
        cache.index_copy_(1, position, x * 2)
        other.index_put_((torch.arange(2)[:, None], position), x + 1)
        return (cache * other).sum(1)

    args = torch.randn(2, 9, 4), torch.randn(2, 9, 4), torch.tensor([7, 3, 0]), torch.randn(2, 3, 4)
    check(backend, fn, args, dynamic=dynamic)


@torch.library.custom_op("harness::transposed_copy", mutates_args=())
def transposed_copy(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


transposed_copy.register_fake(lambda x: x.new_empty(x.shape))


def test_op_that_returns_other_strides_than_it_promised(backend):
    def fn(x):
        y = transposed_copy(x * 2)
        return y[1:] @ y.t(), y + 1

    x = torch.randint(-9, 9, (5, 7)).float()
    activity = watch(torch.compile(fn, backend=backend), x)
    torch.testing.assert_close(activity.result, fn(x))
    assert activity.kernels


KEPT = []


@torch.library.custom_op("harness::keep", mutates_args=())
def keep(x: torch.Tensor) -> torch.Tensor:
    KEPT.append(x)
    return x.sum()


keep.register_fake(lambda x: x.new_empty(()))


@pytest.mark.usefixtures("cumsum_in_aten")
def test_tensor_that_an_op_keeps_is_never_written_again(backend):
    compiled = torch.compile(lambda x: ((y := x * 2) + keep(y)).cumsum(0) * 3, backend=backend)
    KEPT.clear()
    assert all(watch(compiled, torch.full((4,), n)).kernels for n in (1.0, 5.0))
    assert [x.tolist() for x in KEPT[-2:]] == [[2] * 4, [10] * 4]


IN_PLACE = {
    "masked_fill": lambda x, y: x.masked_fill_(y > 0, 1),
    "tril": lambda x, y: x.tril_(),
    "copysign": lambda x, y: x.copysign_(y),
    "floor_division": lambda x, y: x.div_(y, rounding_mode="floor"),
    "cumprod": lambda x, y: x.cumprod_(1),
    "scatter_add": lambda x, y: x.scatter_add_(1, (y > 0).long(), y),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", IN_PLACE)
def test_update_in_place_keeps_a_permuted_tensors_strides(backend, name, dynamic):
    def fn(x, y):
        z = x.mT * 2
        IN_PLACE[name](z, y)
        return z, z + 1

    x, y = torch.randn(4, 5, requires_grad=not dynamic), torch.randn(5, 4)
    activity = watch(torch.compile(fn, backend=backend, dynamic=dynamic), x, y)
    assert activity.kernels
    torch.testing.assert_close(activity.result, fn(x, y), check_stride=True)
    if x.requires_grad:
        torch.testing.assert_close(*(torch.autograd.grad(r[1].sum(), x) for r in (activity.result, fn(x, y))))


def test_returned_view_of_an_updated_input_that_starts_inside_its_storage(backend):
    def fn(x):
        return x.chunk(2)[-1].cumsum_(0), x + 1

    compiled = torch.compile(fn, backend=backend, dynamic=True)
    activity = watch(compiled, torch.arange(14.0).view(7, 2)[:, 1])
    assert activity.result[0].tolist() == [9, 20, 33]
    assert activity.kernels


def test_returned_diagonal_of_a_result_shares_its_memory(backend):
    def fn(x):
        y = torch.stack([x, x]) / 3
        return y.unfold(0, 2, 1).diagonal(0, 2, 0).chunk(2, 1)[-1], y

    check(backend, fn, (torch.randn(2),))
