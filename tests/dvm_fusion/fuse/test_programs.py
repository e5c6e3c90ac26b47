"""Python that torch.compile would break at, guard on or get wrong."""

import copy
import ctypes
import functools
import io
import pickle
import traceback

import hypothesis
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import dvm_fusion
from tests.harness import programs
from tests.harness.compilers import assert_same_call, copied, fused, watch
from tests.harness.processes import run_python


def check(fn, *args):
    """The first call finds out what each function does, and the second repeats it."""
    ours, args = fused(fn), args or (torch.randn(6, 40),)

    for _ in range(2):
        assert_same_call(ours, fn, lambda: copied(args), roundings=4)
    activity = watch(ours, *copied(args))
    assert activity.kernels
    assert {type(x) for x in torch.utils._pytree.tree_leaves(activity.result) if torch.is_tensor(x)} == {
        torch.Tensor
    }
    return activity


@hypothesis.settings(programs.SETTINGS, max_examples=60, derandomize=True)
@hypothesis.given(hypothesis.strategies.randoms(use_true_random=False))
def test_random_programs_at_several_sizes(rng):
    programs.check_program(programs.random_program(rng, unfused=True, resized=True), "fuse")


def through_pointer(y):
    return torch.tensor(list((ctypes.c_float * y.numel()).from_address(y.data_ptr()))).view(y.shape)


def saved(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@torch.jit.script
def scripted(y: torch.Tensor) -> torch.Tensor:
    return y.cumsum(0).sort(0).values + int(y.sum())


@torch.library.custom_op("fuse_tests::negated", mutates_args=())
def negated(y: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(-y.numpy())


@dvm_fusion.kernel()
def doubled(k):
    x = k.load([6, 40], dvm_fusion.float32)
    k.store(k.add(x, x))


class Tagged(torch.Tensor):
    pass


READERS = {
    "a branch": lambda y: y + 1 if y.sum() > 0 else y - 1,
    "item": lambda y: y * y[0, 0].item(),
    "tolist": lambda y: torch.tensor(y.tolist()),
    "tolist of .data": lambda y: torch.tensor(y.data.tolist()),
    "a view of .data": lambda y: y.data[1:] + 1,
    "numpy": lambda y: torch.tensor(y.t().numpy()),
    "asarray": lambda y: torch.tensor(np.asarray(y) + np.sin(y.numpy())),
    "data_ptr": through_pointer,
    "storage": lambda y: torch.empty(0).set_(y.untyped_storage()),
    "dlpack": lambda y: torch.tensor(np.from_dlpack(y)),
    "repr": lambda y: torch.tensor(list(f"{y!r} {y[0, 0]:.3f}".encode())).float(),
    "a list of scalars": lambda y: torch.tensor([y[0, 0], y[1, 1]]) + torch.Tensor([y[2, 2], y[3, 3]]),
    "an index from values": lambda y: y[[y[:, 0].argmax(), y[:, 1].argmax()], :][: y[:, 2].argmax() % 2 + 1],
    "tensor_split": lambda y: torch.tensor_split(y, y[:, :1].argmax(0))[1] + 1,
    "deepcopy": copy.deepcopy,
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
    "save": saved,
    "script": scripted,
    "a custom op": negated,
    "a kernel of the builder": doubled,
    "torch.compile": torch.compile(lambda y: y.sin() + 1, backend="dvm"),
    "vmap": torch.vmap(lambda row: row * row.sum()),
    "grad": torch.func.grad(lambda y: y.sin().sum()),
    "jvp": lambda y: torch.func.jvp(torch.sin, (y,), (y * 2,))[1],
    "cond": lambda y: torch.cond(y.sum() > 0, lambda z: z + 1, lambda z: z - 1, (y,)),
    "a subclass": lambda y: (y.as_subclass(Tagged) + 1).as_subclass(torch.Tensor),
    "a parameter": lambda y: nn.Parameter(y, requires_grad=False) + 1,
    "another dtype's view": lambda y: y.view(torch.int32) & 255,
    "as_strided": lambda y: y.as_strided((3, 3), (1, 2), 5) + 1,
    "sparse": lambda y: y.relu().to_sparse().mul(2).to_dense(),
    "complex": lambda y: torch.view_as_complex(y.view(6, 20, 2)).conj().imag + 1,
    "nonzero": lambda y: y[y > 0] + 1,
    "iterating": lambda y: torch.stack([row + number for number, row in enumerate(y)]),
}


@pytest.mark.parametrize("name", READERS)
def test_nothing_reads_a_value_before_it_is_computed(name):
    check(lambda x: READERS[name](x * 2) * 2)


def test_a_compiled_function_is_still_compiled_afterwards():
    compiled, x = torch.compile(lambda y: y.sin() + 1, backend="dvm"), torch.randn(9)
    for _ in range(2):
        fused(lambda x: compiled(x * 2))(x)
        assert watch(compiled, x).kernels == ["dvm_sin_add"]


def test_dynamo_may_be_imported_only_by_the_function():
    code = """
import sys, torch, dvm_fusion
x = torch.ones(9)
step = dvm_fusion.fuse(lambda: torch.nn.Linear(9, 9)(x * 2).relu().sum().backward())
assert dvm_fusion.explain(step).kernels
assert "torch._dynamo" not in sys.modules
fn = dvm_fusion.fuse(lambda: torch.compile(lambda y: y + 1, backend="dvm", fullgraph=True)(x * 2))
assert fn().sum() == 27
"""
    run_python("-c", code, timeout=900)


def test_a_backward_that_was_compiled():
    x = torch.randn(6, 40, requires_grad=True)
    y = torch.compile(lambda x: (x.sin() @ x.t()).sort()[0].tanh(), backend="dvm")(x)

    def fn():
        return torch.autograd.grad((y * 2).sum(), x, retain_graph=True)

    torch.testing.assert_close(fused(fn)(), fn())


@pytest.mark.slow
def test_an_extension_that_reads_memory(tmp_path):
    """In a process of its own, since recording stays slower once such an extension is loaded."""
    code = f"""
import functools, torch, dvm_fusion
from torch.utils.cpp_extension import load_inline
source = "float first(at::Tensor x) {{ return *(x * 2).data_ptr<float>() + *x.const_data_ptr<float>(); }}"

@functools.cache
def reader():
    return load_inline("reader", source, functions="first", build_directory={str(tmp_path)!r})

def program(x):
    early = x + 2
    return x + (reader().first(early) + reader().first(x - 1))

fn, x = dvm_fusion.fuse(program), torch.ones(9)
for _ in range(2):  # the first call loads the extension
    assert fn(x).tolist() == [10] * 9
assert len(dvm_fusion.explain(fn, x).kernels) == 3
"""
    run_python("-c", code, timeout=900)


@pytest.mark.slow
def test_a_step_under_ddp_with_workers_that_load_its_data(tmp_path):
    code = f"""
import copy, torch, dvm_fusion
from tests.harness.compilers import watch
torch.distributed.init_process_group("gloo", init_method="file://{tmp_path}/store", rank=0, world_size=1)
data, first = torch.randn(96, 64), torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU())

def train():
    model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(first))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for x in torch.utils.data.DataLoader(data, 32, num_workers=1, collate_fn=lambda b: torch.stack(b) * 2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return list(model.parameters())

activity = watch(dvm_fusion.fuse(train))
torch.testing.assert_close(activity.result, train())
assert activity.contractions == ["dvm::matmul"] * 6, (activity.contractions, activity.kernels)
"""
    run_python("-c", code, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_it_steps_aside_for_torch_compile():
    fn, x = fused(lambda y: y.sin() + 1), torch.randn(9)
    activity = watch(torch.compile(fn, backend="dvm", fullgraph=True), x)
    torch.testing.assert_close(activity.result, x.sin() + 1)
    assert activity.kernels


def views_see_updates(x):
    y = x * 2
    row, flat = y[1], y.view(-1)
    early = row + 0.5
    flat.add_(1)
    y.mul_(3)
    y[2:, ::2] -= row[::2]
    return early, row + 1, flat, y


def updates_its_input(x):
    before = x + 1
    x.mul_(2).data.add_(1)
    x.t()[3].zero_()
    return before, x.t() + 1, x.sub_(x)


def changes_sizes(x):
    y, other = x * 2, x.clone()
    first = other + 1
    y.t_().unsqueeze_(0)
    other.resize_(3, 7)
    other.data = other * 3
    return first, y + 1, other + 1, torch.add(other, 1, out=y.resize_(0)) + 1


def replaces_data(x):
    y = x + 1
    x.data = torch.ones(6, 40)
    return y, x + 1


def draws(x):
    torch.manual_seed(0)
    y = F.dropout(x * 2, 0.3) + torch.randn_like(x * 3)
    torch.rand(3)
    return y * torch.rand(6, 1), torch.multinomial(y.softmax(-1), 2)


def switches_modes(x):
    with torch.autocast("cpu"):
        half = F.linear(x, x).relu()
    with torch.inference_mode():
        y = F.linear(x, x + 1).t().relu_()
    with torch.device("meta"):
        assert torch.ones(3, 4).is_meta
    torch.set_default_dtype(torch.float64)
    try:
        wide = torch.ones(3, 4)
    finally:
        torch.set_default_dtype(torch.float32)
    assert y.is_inference()
    return half, F.linear(x, x).relu(), y + 1, wide, torch.ones(3, 4)


def uses_a_tensor_twice(x):
    y = x + 1
    return x * x, x * y, y * x, F.linear(x, x), F.linear(x, y), x * 1, x * 1.0, x * True, x * 0.0, x * -0.0


def detaches_in_place(x):
    weight = torch.ones(40, requires_grad=True)
    results = [x * weight for _ in range(3)]
    with torch.no_grad():
        assert not any(y.detach_().requires_grad for y in results)
    return results


def nests(x):
    return dvm_fusion.fuse(lambda y: y.sin())(x * 2) + 1


@pytest.mark.parametrize(
    "fn",
    [
        views_see_updates,
        updates_its_input,
        changes_sizes,
        replaces_data,
        draws,
        switches_modes,
        uses_a_tensor_twice,
        detaches_in_place,
        nests,
    ],
)
def test_program(fn):
    check(fn)


def test_updates_in_place_stay_in_one_kernel():
    activity = check(lambda x: F.relu((x * 2).view(-1).add_(1), inplace=True).mul_(3))
    assert activity.kernels == ["dvm_mul_add_relu"]


def test_arguments_that_share_memory():
    def fn(x, y):
        before = y + 1
        return before, x.add_(1) + 1, y + 1

    base, eager = torch.arange(12.0), torch.arange(12.0)
    torch.testing.assert_close(fused(fn)(base[:8], base[4:]), fn(eager[:8], eager[4:]))
    torch.testing.assert_close(base, eager)


@pytest.mark.parametrize("make", [torch.Tensor, nn.Parameter])
@pytest.mark.parametrize("how", ["from_numpy", "earlier", "inside", "pointer"])
def test_a_write_through_numpy_cannot_reach_a_deferred_op(how, make):
    array = np.ones(64, np.float32)
    x = make(torch.from_numpy(array) if how == "from_numpy" else torch.ones(64))
    array = x.detach().numpy() if how == "earlier" else array

    @torch.no_grad()
    def fn():
        pointer = how == "pointer" and (ctypes.c_float * 64).from_address(x.data_ptr())
        first = x * 2
        (pointer or (x.detach().numpy() if how == "inside" else array))[0] = 5
        second = x * 2
        (pointer or (x.detach().numpy() if how == "inside" else array))[0] = 7
        return first[0] + 1, second[0] + 1

    activity = watch(fused(fn))
    assert activity.result == (3, 11)
    assert activity.kernels


def test_a_pointer_that_is_kept_from_an_earlier_call():
    x = torch.ones(64)
    array = functools.cache(lambda: (ctypes.c_float * 64).from_address(x.data_ptr()))

    @fused
    def fn():
        array()
        doubled = x * 2
        array()[0] += 1
        return doubled

    activities = [watch(fn) for _ in range(3)]
    assert [activity.result[0] for activity in activities] == [2, 4, 6]
    assert activities[-1].kernels


def test_weights_mapped_from_safetensors_are_deferred(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"w": torch.ones(8, 64), "b": torch.ones(8)}, tmp_path / "weights")
    loaded = load_file(tmp_path / "weights")
    w, b = nn.Parameter(loaded.pop("w")), loaded.pop("b")
    assert not w.untyped_storage().resizable()
    with torch.no_grad():
        report = dvm_fusion.explain(dvm_fusion.fuse(lambda x: (x * w).sum(1) * b + 1), torch.ones(64))
    assert (len(report.kernels), report.breaks) == (1, ())


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda y: y + torch.ones(7), RuntimeError),
        (lambda y: y.view(7), RuntimeError),
        (lambda y: F.embedding(y.abs().long() + 6, y), IndexError),
        (lambda y: y.int() // (y * 0).int(), RuntimeError),
        (lambda y: y.int().add_(y), RuntimeError),
        (lambda y: y[:1].expand(6, 40).add_(1), RuntimeError),
        (lambda y: torch.linalg.cholesky(-y @ y.t()), torch.linalg.LinAlgError),
    ],
)
def test_an_error_is_eagers_and_is_raised_at_the_users_line(fail, error):
    kept, x = [], torch.randn(6, 40)

    def fn(x):
        kept.append(x * 2)
        try:
            fail(kept[-1])
        except error:
            kept.append(x * 3)
        fail(kept[-1])

    with pytest.raises(error) as eager:
        fn(x)
    with pytest.raises(error) as ours:
        fused(fn)(x)
    assert str(ours.value) == str(eager.value)
    lines = [frame.lineno for frame in traceback.extract_tb(ours.tb) if frame.filename == __file__]
    assert lines[-1] == fail.__code__.co_firstlineno
    torch.testing.assert_close(kept[2:], kept[:2])
    assert {type(each) for each in kept} == {torch.Tensor}


def test_an_interrupt_while_planning_loses_no_value(monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("dvm_fusion._entry.eager.plans.plan_graph", interrupt)
    kept, x = [], torch.ones(9)
    with pytest.raises(KeyboardInterrupt):
        fused(lambda: kept.append(x.add_(1) * 2))()
    assert (x.tolist(), kept[0].tolist()) == ([2] * 9, [4] * 9)


class Reading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := x.exp())
        return y

    @staticmethod
    def backward(ctx, grad):
        return torch.tensor(ctx.saved_tensors[0].tolist()) * torch.from_numpy(grad.numpy())


def with_hooks(x):
    torch.manual_seed(0)
    seen, x = [], x.detach().requires_grad_()
    y = checkpoint(lambda z: F.dropout(z.sin(), 0.2), x * 2, use_reentrant=False)
    y.retain_grad()
    y.register_hook(lambda grad: seen.append(torch.tensor(grad.tolist())) or grad * 2)
    (first,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    (Reading.apply(y * 0.5) * first).sum().backward()
    return x.grad, y.grad, *seen


def test_autograd_with_hooks_checkpoints_and_a_second_order():
    check(with_hooks)


def test_autograd_still_notices_an_update_of_a_saved_tensor():
    def fn(x):
        y = x.exp()
        with torch.no_grad():
            y.view(-1).add_(1)
        y.sum().backward()

    ours = fused(fn)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            ours(torch.ones(3, 4, requires_grad=True))


def test_other_modes_see_every_operator():
    from torch.utils.flop_counter import FlopCounterMode

    def count(fn, x):
        with FlopCounterMode(display=False) as counter:
            result = fn(x)
        return counter.get_total_flops(), result

    def fn(x):
        return F.linear(x, x) + 1

    x = torch.randn(6, 40)
    want = count(fn, x * 2)
    torch.testing.assert_close(count(fused(fn), x * 2), want)
    torch.testing.assert_close(fused(lambda x: (fn(x * 2), count(fn, x * 2))[1])(x), want)
