"""A program for each feature of torch.compile. The keys of FEATURES are the rows of docs/features.md.

A program takes the function that compiles, and returns one that runs a step on so many rows.
"""

import contextlib
import functools
from collections import defaultdict

import torch
import torch.nn.functional as F
from torch import func, nn
from torch._higher_order_ops import associative_scan, scan
from torch._higher_order_ops.map import map as map_rows
from torch.autograd import forward_ad
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from .compilers import tensors_in

FEATURES, ON_RANKS = defaultdict(list), defaultdict(list)
WIDTH = 40


def program(feature, table=FEATURES):
    return lambda make: table[feature].append(make) or make


def arguments(rows, requires_grad=True):
    torch.manual_seed(rows)
    return [torch.randn(shape, requires_grad=requires_grad) for shape in ((rows, WIDTH), (WIDTH,))]


def with_gradients(results, inputs, **settings):
    outputs = [each for each in torch.utils._pytree.tree_leaves(results) if each.requires_grad]
    weights = [torch.randn(each.shape, dtype=each.dtype) for each in outputs]
    return results, torch.autograd.grad(outputs, inputs, weights, materialize_grads=True, **settings)


def function(feature, *, gradients=True, around=contextlib.nullcontext):
    """For a function of a matrix and a vector."""

    def register(fn):
        @program(feature)
        @functools.wraps(fn)
        def make(compile):
            compiled = compile(fn)

            def step(rows):
                with around():
                    results = compiled(*(inputs := arguments(rows, gradients)))
                return with_gradients(results, inputs) if gradients else results

            return step

        return fn

    return register


def block(x, w):
    return (x * w).sin() + x.mean(-1, keepdim=True)


@function("`cond`")
def cond(x, w):
    branches = lambda x: block(x, w), lambda x: (x + w).softmax(-1)
    return torch.cond(x.sum() > 0, *branches, (x,)) * torch.cond(x.sum() < 0, *branches, (x * 2,))


@function("`cond`")
def nested_cond_on_a_size(x, w):
    def inner(x):
        return torch.cond(w.sum() > 0, torch.sin, torch.cos, (x * w,))

    return torch.cond(x.square().sum() > x.size(0), inner, lambda x: x - w, (x,)).exp()


@function("`while_loop`")
def while_loop(x, w):
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, block(x, w)), (torch.tensor(0), x))[1]


@function("`scan` and `map`")
def scan_rows(x, w):
    def step(state, row):
        return (state * w + row).tanh(), state * row

    return scan(step, w.cos(), x)


@function("`scan` and `map`")
def map_over_rows(x, w):
    return map_rows(block, x, w) * 2


@function("`associative_scan`", gradients=False)
def scan_in_a_tree(x, w):
    return associative_scan(
        lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]),
        (x[:, :5].sigmoid(), (x * w)[:, :5]),
        1,
        combine_mode="generic",
    )


region = torch.compiler.nested_compile_region(block)


@function("`nested_compile_region`")
def repeated_region(x, w):
    for _ in range(3):
        x = region(x, w) + x
    return x


@function("Activation checkpointing")
def checkpointed(x, w):
    return checkpoint(block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False)


def save_sines(_, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.sin.default else CheckpointPolicy.PREFER_RECOMPUTE
    )


selective = functools.partial(create_selective_checkpoint_contexts, save_sines)


@function("Activation checkpointing")
def selectively_checkpointed(x, w):
    return checkpoint(lambda x: block(x, w).square(), x, use_reentrant=False, context_fn=selective)


def attend(compile, rows, *, requires_grad=False, learns_bias=False, **settings):
    torch.manual_seed(rows)
    q, k, v = (torch.randn(2, 2, rows, 16, requires_grad=requires_grad) for _ in range(3))
    bias, mask = torch.randn(2, requires_grad=learns_bias), create_block_mask(causal, 1, 1, rows, rows, "cpu")
    result = compile(q, k, v, lambda score, b, h, i, j: score + bias[h] * (j - i), mask, **settings)
    return (
        with_gradients(result, [q, k, v] if requires_grad else [bias])
        if requires_grad or learns_bias
        else result
    )


def causal(b, h, i, j):
    return i >= j


def flex(q, k, v, score_mod, mask, **settings):
    return flex_attention(q, k, v, score_mod, mask, **settings)


@program("`flex_attention`")
def flex_inference(compile):
    return functools.partial(attend, compile(flex))


@program("Gradients of what a `score_mod` captures")
def flex_learning_a_bias(compile):
    return functools.partial(attend, compile(flex), learns_bias=True)


@program("Other gradients of `flex_attention`, and its `max_scores`")
def flex_with_maxima(compile):
    return functools.partial(attend, compile(flex), return_aux=AuxRequest(max_scores=True))


@program("Other gradients of `flex_attention`, and its `max_scores`")
def flex_training(compile):
    return functools.partial(attend, compile(flex), requires_grad=True)


@function("`torch.func` transforms")
def vmap_of_grad(x, w):
    return func.vmap(func.grad(lambda w, row: block(row, w).square().sum()), (None, 0))(w, x)


@function("`torch.func` transforms")
def vjp_and_jvp(x, w):
    y, pull_back = func.vjp(block, x, w)
    return pull_back(y), func.jvp(lambda x: block(x, w), (x,), (x.cos(),))


@function("`torch.func` transforms", gradients=False)
def jacobians(x, w):
    scaled = lambda w: (x * w).tanh().sum(0)  # noqa: E731
    return func.jacrev(scaled)(w), func.jacfwd(scaled)(w), func.hessian(lambda w: scaled(w).sum())(w)


norm = nn.LayerNorm(WIDTH)


@function("`torch.func` transforms")
def functional_call(x, w):
    return func.functional_call(norm, {"weight": w, "bias": -w}, (x,))


@function("Dual tensors made inside", gradients=False)
def dual_inside(x, w):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(block(forward_ad.make_dual(x, x.cos()), w)))


@program("Dual tensors as arguments")
def dual_argument(compile):
    """The first calls have none, and their graphs must not be taken for the later ones."""
    compiled = compile(block)
    for requires_grad in (False, True):
        compiled(*arguments(33, requires_grad))

    def step(rows):
        (x, w), (y, v) = arguments(rows), arguments(rows, False)
        with forward_ad.dual_level():
            results = compiled(forward_ad.make_dual(x, x.cos()), w), compiled(y, forward_ad.make_dual(v, -v))
            results = [tuple(forward_ad.unpack_dual(each)) for each in results]
        return with_gradients(results, [x, w])

    return step


class Rounding(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        ctx.mark_non_differentiable(signs := x > 0)
        return (x * w).round(), signs

    @staticmethod
    def backward(ctx, grad, _):
        x, w = ctx.saved_tensors
        return grad * w * (x.abs() < 1), (grad * x).sum(0)


@function("Custom autograd functions")
def straight_through(x, w):
    y, signs = Rounding.apply(x, w)
    return y.sin() * signs


@torch.library.custom_op("features::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, grad: 3 * ctx.saved_tensors[0].square() * grad,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@torch.library.custom_op("features::accumulate", mutates_args=("total",))
def accumulate(total: torch.Tensor, x: torch.Tensor) -> None:
    total.add_(x)


@function("Custom operators, mutating ones too")
def custom_op(x, w):
    return cube(x * w).tanh()


@function("Custom operators, mutating ones too")
def mutating_custom_op(x, w):
    total = x.detach().cos()
    before = total + w
    accumulate(total[1:], x.detach()[:-1])
    return before + total * x


@program("Custom operators, mutating ones too")
def custom_op_on_an_input(compile):
    @compile
    def fn(total, x, w):
        before = total.sin()
        accumulate(total, x * w)
        return before + total

    return lambda rows: (fn(total := torch.ones(rows, WIDTH), *arguments(rows, False)), total)


@program("Jagged tensors")
def jagged(compile):
    compiled = compile(lambda x, w: F.silu(x * w) + F.layer_norm(x, (WIDTH,), w))

    def step(rows):
        x, w = arguments(rows)
        nested = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 3, rows]))
        return with_gradients(compiled(nested, w).values(), [x, w])

    return step


@program("Wrapper subclasses, such as torchao's")
def wrapper_subclass(compile):
    compiled = compile(block)

    def step(rows):
        x, w = arguments(rows, False)
        result = compiled(pair := TwoTensor(x, x + 1).requires_grad_(), w)
        (gradient,) = torch.autograd.grad(result, pair, TwoTensor(x.cos(), x.sin()))
        return result.a, result.b, gradient.a, gradient.b

    return step


def capturing():
    return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)


@function("Sizes that depend on data", around=capturing)
def masked_rows(x, w):
    return block(x[(x[:, 0] > 0).nonzero()[:, 0]], w).sum(0)


@function("Sizes that depend on data", around=capturing)
def counted_rows(x, w):
    count = (x[:, 0] > 0).sum().item()
    return x[:count].exp() * w + torch.arange(count)[:, None], (x * count).tanh()


@program("Hooks on modules and tensors")
def hooks(compile):
    model = nn.Sequential(nn.LayerNorm(WIDTH), nn.GELU())
    model[0].register_forward_pre_hook(lambda module, args: args[0] * 2)
    model[1].register_forward_hook(lambda module, args, result: result + args[0])
    model[0].weight.register_hook(lambda grad: grad.clamp(-1, 1))

    @compile
    def fn(x, w):
        y = model(x) * w
        y.register_hook(lambda grad: grad * 3)
        return y.sin()

    return lambda rows: with_gradients(fn(*(inputs := arguments(rows))), [*inputs, *model.parameters()])


@program("Hooks on modules and tensors")
def saved_tensor_hooks(compile):
    compiled = compile(block)

    def step(rows):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().numpy().copy(), torch.from_numpy):
            return with_gradients(compiled(*(inputs := arguments(rows))), inputs)

    return step


@program("Autocast")
def autocast_with_an_exact_region(compile):
    """Small integers make the products exact in float32, but not in bfloat16."""

    @compile
    def fn(x, w):
        with torch.autocast("cpu", enabled=False):
            exact = x @ w
        return exact * 2, (x.sign() @ w.sign()).abs()

    def step(rows):
        torch.manual_seed(rows)
        inputs = [torch.randint(-300, 300, (n, WIDTH)).float().requires_grad_() for n in (rows, WIDTH)]
        with (
            torch.autocast("cpu", torch.bfloat16),
            torch._functorch.config.patch(backward_pass_autocast="off"),
        ):
            results = fn(*inputs)
        return results, torch.autograd.grad(results[0], inputs, torch.ones_like(results[0]))

    return step


@program("`retain_graph=True`")
def backward_twice(compile):
    compiled = compile(lambda x, w: F.layer_norm(block(x, w), (WIDTH,), w).tanh())

    def step(rows):
        first = with_gradients(compiled(*(inputs := arguments(rows))), inputs)
        result = compiled(*inputs)
        return first, with_gradients(result, inputs, retain_graph=True), with_gradients(result, inputs)

    return step


@program("A gradient of a gradient")
def double_backward(compile):
    compiled = compile(block)

    def step(rows):
        _, gradients = with_gradients(compiled(*(inputs := arguments(rows))), inputs, create_graph=True)
        return sum(each.sum() for each in gradients).backward()

    return step


@program("Compiled autograd")
def compiled_autograd(compile):
    forward = compile(block)

    def step(rows):
        x, w = arguments(rows)
        loss = (forward(x, w) * w).square().sum()
        is_eager = forward is block
        with contextlib.nullcontext() if is_eager else torch._dynamo.compiled_autograd._enable(compile):
            loss.backward()
        return tensors_in(loss, x.grad, w.grad)

    return step


def mesh():
    return torch.distributed.init_device_mesh("cpu", (torch.distributed.get_world_size(),))


@program("DTensor", ON_RANKS)
def sharded_columns(compile):
    devices = mesh()
    compiled = compile(lambda x, w: block(x, w).redistribute(devices, [Replicate()]).tanh().to_local())

    def step(rows):
        x, w = (distribute_tensor(t, devices, [Shard(t.dim() - 1)]) for t in arguments(rows))
        for each in (x, w):  # torch's tracing recurses without end on a symbolic size of this shard
            torch._dynamo.mark_static(each, each.dim() - 1)
        result, gradients = with_gradients(compiled(x, w), [x, w])
        return result, [each.full_tensor() for each in gradients]

    return step


class Layers(nn.ModuleList):
    """Behind a graph break, such as DDP's, Dynamo starts no graph in a `forward` of torch's own."""

    def forward(self, x):
        for layer in self:
            x = layer(x)
        return x


def layers(hidden=WIDTH):
    torch.manual_seed(0)
    return Layers(Layers([nn.Linear(WIDTH, hidden), nn.GELU(), nn.Linear(hidden, WIDTH)]) for _ in range(3))


def training(model):
    def step(rows):
        model.zero_grad()
        x, _ = arguments(rows + torch.distributed.get_rank())
        (result := model(x)).square().sum().backward()
        return result, [getattr(p.grad, "full_tensor", p.grad.clone)() for p in model.parameters()]

    return step


@program("DDP", ON_RANKS)
def data_parallel(compile):
    """Each layer fills a bucket, so torch cuts the graph there."""
    model = nn.parallel.DistributedDataParallel(layers(hidden=4096), bucket_cap_mb=1)
    return training(compile(model, fullgraph=False))


@program("FSDP2", ON_RANKS)
def fully_sharded(compile):
    model, devices = layers(), mesh()
    for number, layer in enumerate(model):
        model[number] = compile(fully_shard(layer, mesh=devices), fullgraph=False)
    return training(fully_shard(model, mesh=devices))
