"""Whole models under a compiler, against eager."""

import copy

import torch

from .compilers import speed_up, tensors_in, watch
from .models import build_model, make_batch

SIZES = [(2, 16), (3, 24), (5, 19)]  # the second makes the graph dynamic, and the third reuses it
# Whatever is not one of these counts as a pointwise or reduction op that should have been fused.
NEITHER_POINTWISE_NOR_REDUCTION = ("mm.", "attention", "draw_dropout_mask")


def assert_mostly_fused(fused, left_to_aten):
    missed = [op for op in left_to_aten if not any(word in op for word in NEITHER_POINTWISE_NOR_REDUCTION)]
    assert fused / (fused + len(missed)) >= 0.95, missed


def assert_each_close(got, want, tolerance=2e-5, nearby=tuple, exact=None):
    """Each tensor on its own scale. One that is only rounding noise, like a key bias's gradient, stays so.

    `nearby()` gives eager's results for weights that are one rounding away, and so as right as `want`.
    A tensor is also right if it is nearer to `exact()`'s than eager's is.
    """

    def flat(results):
        return [tensor.double() for tensor in tensors_in(results) if tensor.numel()]

    def distance(tensor, results, number):
        return (tensor - flat(results)[number]).abs().max().item()

    got, want = flat(got), flat(want)
    noise = tolerance / 100 * max(tensor.abs().max().item() for tensor in want)
    for number, (ours, eager) in enumerate(zip(got, want, strict=True)):
        scale = eager.abs().max().item()
        allowed = tolerance * scale if scale > noise else noise
        if (ours - eager).abs().max() > allowed:
            allowed += max((distance(eager, each, number) for each in nearby()), default=0)
            # Far from eager's, it has drawn other random numbers.
            if exact and distance(ours, exact(), number) <= distance(eager, exact(), number) < scale / 1000:
                continue
        torch.testing.assert_close(
            ours, eager, rtol=0, atol=allowed, msg=lambda text, n=number: f"tensor {n}: {text}"
        )


def check_forward_and_backward(name, backend, sizes=SIZES):
    model = build_model(name, layers=1).eval()
    compiled = speed_up(model, backend)

    def run(forward, batch):
        output = forward(**batch)
        return (output.loss, output.logits), torch.autograd.grad(output.loss, list(model.parameters()))

    for size, length in sizes:
        batch = make_batch(name, batch=size, length=length)
        for got, want in zip(run(compiled, batch), run(model, batch), strict=True):
            assert_each_close(got, want)
    # A backward that starts outside `fuse` runs in eager.
    assert len(watch(run, compiled, batch).kernels) >= (5 if backend == "fuse" else 10)


def check_training(name, backend):
    """Seeded steps in train mode, with dropout, batch statistics and a compiled optimizer."""
    ours = build_model(name, layers=1)
    outcomes = []
    for model, wrap in (
        (copy.deepcopy(ours), lambda f: f),
        (ours, lambda f: speed_up(f, backend)),
    ):
        # A large eps keeps Adam from blowing a gradient that is only noise up to a full step.
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3)
        forward, update = wrap(model), wrap(optimizer.step)
        torch.manual_seed(1)
        losses = []
        for step in range(3):
            optimizer.zero_grad()
            losses.append(forward(**make_batch(name, seed=step)).loss)
            losses[-1].backward()
            activity = watch(update) if step == 2 else update()
        outcomes.append((losses, list(model.state_dict().values()), torch.rand(2)))
    for got, want in zip(*outcomes, strict=True):
        assert_each_close(got, want, 1e-4)  # Adam multiplies a small gradient's error by lr / eps
    assert activity.kernels
    assert not activity.aten


def generates_the_same_tokens(backend):
    import transformers as hf

    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(name)
    prompt = hf.AutoTokenizer.from_pretrained(name)("A compiler is a program that", return_tensors="pt")
    settings = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    expected = model.generate(**prompt, **settings)
    model.forward = speed_up(model.forward, backend)
    assert torch.equal(model.generate(**prompt, **settings), expected)
    assert len(watch(model.generate, **prompt, **settings).kernels) > 20 * model.config.n_layer
