"""Caches, quantized weights and generation."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import dvm_fusion
from dvm_fusion._loader import LoadedPlan
from tests.harness.compilers import assert_same_bits, assert_same_call, check, copied, threads, watch
from tests.harness.contractions import check_steps, randn, steps_of
from tests.harness.models import VOCABULARY, build_model

pytestmark = pytest.mark.usefixtures("our_contractions")

# ---- Caches


def by_slice(cache, new, at, start):
    cache[1, :, start : start + new.size(1)] = new


def by_select(cache, new, at, start):
    cache[0, :, start] = new[:, 0].double()


def layer_by_layer(cache, new, at, start):
    for layer in range(2):
        cache[layer].index_copy_(1, at, new)
        new = new + cache[layer, :, :1]


def from_itself(cache, new, at, start):
    cache[0, :, start + 1 : start + 3] = cache[0, :, start : start + 2]


UPDATES = {
    "index_copy": lambda cache, new, at, start: cache.index_copy_(2, at, new.expand(2, -1, -1, -1)),
    "index_put": lambda cache, new, at, start: cache.__setitem__((..., at - 40, slice(None)), new),
    "a place for each row": lambda cache, new, at, start: cache[0].index_put_((torch.arange(3), at), new[0]),
    **{update.__name__: update for update in (by_slice, by_select, layer_by_layer, from_itself)},
}


@pytest.mark.parametrize("name", UPDATES)
@pytest.mark.parametrize("dynamic", [False, True])
def test_update_writes_only_its_part_of_the_cache(backend, name, dynamic):
    def fn(cache, new, at, start):
        before = cache[0, 0, 5] * 2
        UPDATES[name](cache, new, at, start)
        return before, cache[:, 0, 5] + 1

    cache, new = randn((2, 3, 40, 8), (3, 3, 8))
    calls = [(cache, new, torch.tensor(at), at[0]) for at in ([5, 6, 7], [4, 39, 5])]
    check(backend, fn, *calls, dynamic=dynamic)
    written = [kernel.bytes_moved for kernel in dvm_fusion.explain(fn, *calls[0]).kernels]
    assert max(written) < cache.nbytes / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool, torch.float64])
@pytest.mark.parametrize("shape", [(), (70,)])
def test_last_of_two_updates_of_a_place_stays(backend, dtype, shape):
    def fn(cache, at, new):
        cache.index_copy_(0, at, new)

    compiled, cache = torch.compile(fn, backend=backend), torch.zeros(9, *shape, dtype=dtype)
    at, new = torch.arange(9000) % 8, torch.randint(3, (9000, *shape)).to(dtype)
    compiled(cache, at, new)
    assert_same_bits(cache, torch.cat([new[-8:], torch.zeros_like(new[:1])]))
    assert not watch(compiled, cache, at, new).aten


@pytest.mark.parametrize("bad", [[9], [-1], [9, 9]])
def test_update_past_the_cache_writes_nothing(backend, bad):
    compiled = torch.compile(lambda c, at, new: c.index_copy_(0, at, new).sum(), backend=backend)
    cache = torch.zeros(9, 40)
    with pytest.raises(IndexError, match=f"index {bad[0]} is out of range"):
        compiled(cache, torch.tensor(bad), torch.ones(len(bad), 40))
    assert not cache.any()


def test_contraction_reads_an_input_before_its_update(backend):
    def through_a_view(x, w):
        y = x @ w.t()
        w[:2] = 0
        return y.relu()

    def in_an_epilogue(x, w):
        w.add_(x @ w.t())

    def through_padding(x, w):
        new = x * 2
        y = F.conv1d(F.pad(w, (2, 0)), x[:, :, None])
        w.copy_(new)
        return y

    args = [torch.randint(-2, 3, (300, 300)).float() for _ in range(2)]
    for fn in (through_a_view, in_an_epilogue, through_padding):
        compiled = torch.compile(fn, backend=backend)
        assert_same_call(compiled, fn, lambda: copied(args), zeros=False)
        assert watch(compiled, *copied(args)).contractions


def test_update_is_checked(backend, tmp_path):
    def fn(cache, at, new):
        cache[1].index_copy_(0, at, new * 2)

    args = torch.randn(2, 9, 8), torch.tensor([3]), torch.randn(1, 8)
    compiled = torch.compile(fn, backend=backend, options={"check": tmp_path})
    assert_same_call(compiled, fn, lambda: copied(args))
    assert "index_copy_" in watch(compiled, *args).aten  # the reference


@pytest.mark.parametrize("group", [1, 3, 4])
@pytest.mark.parametrize("hidden", [None, -math.inf, torch.finfo().min])
def test_attention_reads_only_the_filled_part(backend, group, hidden):
    def fn(q, k, v, lengths):
        mask = torch.arange(k.size(2)) < lengths.view(-1, 1, 1, 1)
        mask = mask if hidden is None else torch.where(mask, 0, hidden)
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q, k, v = randn((3, 2 * group, 1, 24), *[(3, 2, 90, 24)] * 2)
    lengths = torch.tensor([1, 37, 90])
    expected = fn(q, k, v, lengths)
    for row, length in enumerate(lengths):
        k[row, :, length:] = v[row, :, length:] = math.nan
    activity = watch(torch.compile(fn, backend=backend), q, k, v, lengths)
    torch.testing.assert_close(activity.result, expected)
    assert activity.contractions == ["dvm::attention"]


# ---- Quantized weights


@pytest.mark.parametrize("rows", [1, 3, 7, 150])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights_are_read_as_they_are(backend, rows, dtype):
    def fn(x, gate, up, scale):
        return F.linear(x, gate.to(x.dtype)) * scale + x @ up.t().to(x.dtype)

    x, weights = torch.zeros(rows, 203, dtype=dtype), torch.randint(-128, 128, (2, 77, 203), dtype=torch.int8)
    x.scatter_(1, torch.randint(203, (rows, 1)), 1)  # so that no sum is rounded
    args = x, *(each.clone() for each in weights), torch.full((77,), 0.5, dtype=dtype)
    compiled = torch.compile(fn, backend=backend)
    assert_same_call(compiled, fn, lambda: copied(args), zeros=False)
    steps = steps_of(compiled, *args)
    assert steps["matmul"] and not steps["alone"] and not watch(compiled, *args).aten


def in_groups(codes, scales):
    """Groups of 16 are too small for the matmul to read, so a prologue makes these weights."""
    return (codes.view(len(codes), -1, 16).float() * scales[..., None]).flatten(1)


WEIGHTS = {
    "groups": (1, in_groups),
    "int4 in halves": (2, lambda w, scales: in_groups(torch.cat([w & 15, w >> 4], 1) - 8, scales)),
    "int4 side by side": (
        2,
        lambda w, scales: in_groups(torch.stack([w & 15, w >> 4], 2).flatten(1), scales),
    ),
}


@pytest.mark.parametrize("name", WEIGHTS)
@pytest.mark.parametrize(("rows", "depth"), [(1, 576), (6, 2816), (200, 1280)])
def test_weights_with_group_scales_are_never_whole(backend, name, rows, depth):
    per_byte, weights_of = WEIGHTS[name]

    def fn(x, gate, up, scales):
        return F.linear(x, weights_of(gate, scales)), F.linear(x, weights_of(up, scales + 1))

    codes = [torch.randint(-128, 128, (330, depth // per_byte), dtype=torch.int8) for _ in range(2)]
    x, scales = torch.randint(-2, 3, (rows, depth)).float(), torch.randint(1, 4, (330, depth // 16)) / 4
    check_steps(backend, fn, x, *codes, scales, matmul=2, inside=2)


# ---- Generation


def generator(name):
    torch.manual_seed(0)
    if name == "llama":
        return build_model("llama", initializer_range=0.2).eval()
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config).eval()


def generate(model, batch, length, **settings):
    """The first prompt is padded on the left."""
    torch.manual_seed(length)
    ids, mask = torch.randint(3, VOCABULARY, (batch, length)), torch.ones(batch, length, dtype=torch.int64)
    mask[0, :2] = 0
    settings |= {"max_new_tokens": 5, "min_new_tokens": 5, "pad_token_id": 0, "use_cache": True}
    done = model.generate(
        ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **settings
    )
    return done.sequences, done.logits


def compile_for_generate(model, backend, cache, search="greedy"):
    """The settings for `generate`, which by itself compiles only with a static cache and without beams."""
    if cache == "dynamic" or search == "beams":
        model.compile(backend=backend)
        return {"cache_implementation": cache}
    config = hf.CompileConfig(backend=backend)
    config._compile_all_devices = True
    return {"cache_implementation": cache, "compile_config": config}


SEARCHES = {"greedy": {}, "sampling": {"do_sample": True, "top_k": 20}, "beams": {"num_beams": 3}}


@pytest.mark.parametrize(
    "search", ["greedy", *(pytest.param(s, marks=pytest.mark.slow) for s in [*SEARCHES][1:])]
)
@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_generate(backend, name, cache, search):
    model = generator(name)
    expected = generate(model, 2, 7, **SEARCHES[search])
    settings = compile_for_generate(model, backend, cache, search) | SEARCHES[search]
    torch.testing.assert_close(generate(model, 2, 7, **settings), expected, rtol=1e-4, atol=1e-4)
    activity = watch(generate, model, 2, 7, **settings)
    assert activity.contractions.count("dvm::attention") >= 8 and activity.kernels


@pytest.mark.slow
@pytest.mark.parametrize("cache", ["static", "dynamic"])
def test_new_lengths_and_batches_build_nothing(backend, cache, monkeypatch):
    model, shapes = generator("llama"), [(3, 7), (4, 11), (2, 30), (7, 9), (5, 4)]
    expected = [generate(model, *shape) for shape in shapes]
    settings, built, load = compile_for_generate(model, backend, cache), [], LoadedPlan.__init__
    monkeypatch.setattr(LoadedPlan, "__init__", lambda *args: built.append(load(*args)))
    counts = []
    for shape, want in zip(shapes, expected, strict=True):
        torch.testing.assert_close(generate(model, *shape, **settings), want, rtol=1e-4, atol=1e-4)
        counts.append(len(built))
    assert 0 < counts[1] == counts[-1]


@torch.no_grad()
def test_decode_step_calls_no_operator_of_torchs(backend):
    model, ids = generator("llama"), torch.arange(3, 12)[None]
    caches = [hf.StaticCache(model.config, max_cache_len=20) for _ in range(2)]
    for cache in caches:
        model(ids, past_key_values=cache, use_cache=True)

    def step(token, cache):
        return model(token, past_key_values=cache, use_cache=True).logits

    compiled = torch.compile(step, backend=backend, fullgraph=True)
    for token in ids[:, :3].split(1, 1):
        activity = watch(compiled, token.clone(), caches[0])
        torch.testing.assert_close(activity.result, step(token, caches[1]), rtol=1e-4, atol=1e-4)
    assert not activity.aten and activity.contractions.count("dvm::attention") == 2


# ---- Threads


def layers(x, weights, table, at):
    for number, weight in enumerate(weights):
        x = F.linear(x, weight).tanh()
        x = x.cumsum(-1) / 64 if number == 5 else x
    return x + table[at]


@pytest.fixture
def two_threads():
    with threads(2):
        yield


@pytest.mark.usefixtures("cumsum_in_aten")
def test_threads_that_stay_together_give_the_same_bits_and_errors(backend, two_threads):
    compiled = torch.compile(layers, backend=backend)
    x, table, *weights = randn((40, 256), (5, 256), *[(256, 256)] * 12)
    first, *later = (compiled(x, weights, table, torch.tensor([1])) for _ in range(30))
    with pytest.raises(IndexError, match="index 5 is out of range"):
        compiled(x, weights, table, torch.tensor([5]))
    assert_same_bits([*later, compiled(x, weights, table, torch.tensor([1]))], [first] * 30)
    assert steps_of(compiled, x, weights, table, torch.tensor([1]))["matmul"] == 12


@pytest.mark.usefixtures("cumsum_in_aten")
def test_callers_at_once_each_with_its_own_shapes(backend, two_threads):
    compiled = torch.compile(layers, backend=backend, dynamic=True)
    table, *weights = randn((5, 256), *[(256, 256)] * 12)
    calls = [
        (x, weights, table, torch.tensor([1])) for x in randn(*((rows, 256) for rows in range(2, 90, 7)))
    ]
    alone = [compiled(*args) for args in calls]
    with ThreadPoolExecutor(4) as pool:
        assert_same_bits(list(pool.map(lambda args: compiled(*args), calls * 8)), alone * 8)
    assert steps_of(compiled, *calls[0])["matmul"] == 12
