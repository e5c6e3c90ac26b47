"""A loaded model gives eager's answers, takes the program's arguments, and names what is wrong with them."""

import collections
import copy
import dataclasses
import inspect
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dvm_fusion
from tests.harness import quantized
from tests.harness.architectures import build
from tests.harness.compilers import assert_same_bits, threads, watch
from tests.harness.contractions import small_cnn
from tests.harness.model_checks import assert_each_close
from tests.harness.models import build_model, make_batch

from .saved import Of, reloaded


@pytest.mark.parametrize(
    "name", ["bert", "resnet", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt2", "llama"))]
)
@torch.no_grad()
def test_models_take_any_batch(path, name):
    def batch(size, length):
        inputs = make_batch(name, batch=size, length=16 if name == "resnet" else length)
        del inputs["labels"]
        return inputs

    model, example = build_model(name).eval(), batch(2, 16)
    axes = {0: Dim.DYNAMIC} | ({} if name == "resnet" else {1: Dim.DYNAMIC})
    loaded = reloaded(path, model, (), example, dict.fromkeys(example, axes))
    for size, length in [(2, 16), (1, 16), (5, 23), (1, 1), (3, 1)]:
        activity = watch(loaded, **(inputs := batch(size, length)))
        assert_each_close(activity.result.logits, model(**inputs).logits)
        assert activity.contractions and not activity.aten
    assert activity.result[0] is activity.result["logits"]


@pytest.mark.parametrize("freezing", [True, False])
def test_any_grad_mode_autocast_threads_and_strides(path, freezing):
    model, x = small_cnn(), torch.randn(3, 3, 30, 31)
    with torch.inference_mode():
        loaded = reloaded(path, model, (x,), dynamic=({0: Dim("batch")},), options={"freezing": freezing})
    assert_each_close(want := loaded(x), model(x))
    for mode in (torch.enable_grad(), torch.inference_mode(), torch.autocast("cpu"), threads(1), threads(5)):
        with mode:
            assert_same_bits(got := loaded(x.to(memory_format=torch.channels_last).requires_grad_()), want)
        assert not got.requires_grad
    with ThreadPoolExecutor(4) as pool:
        assert_each_close([*pool.map(loaded, x[:, None].unbind() * 4)], want[:, None].unbind() * 4)
    assert loaded(x[:0]).shape == (0, 40)


def test_it_keeps_the_weights_that_it_was_saved_with(path):
    model, x = (
        Of(lambda self, x: (x @ self.w, self.w[1:], self.same * 2), w=torch.randn(40, 50).t()),
        torch.randn(8, 50),
    )
    model.register_buffer("same", model.w)
    loaded, want = reloaded(path, model, (x,)), [each.clone() for each in model(x)]
    model.w.zero_()
    for result in loaded(x):
        result.zero_()
    assert_each_close(loaded(x), want)


@pytest.mark.parametrize("name", list(quantized.FORMATS)[::3])
@pytest.mark.parametrize("freezing", [True, False])
def test_quantized_weights(path, name, freezing):
    model, x = quantized.QuantizedLinear(name, 256, 64), torch.randn(2, 256)
    loaded = reloaded(path, model, (x,), dynamic=({0: Dim.DYNAMIC},), options={"freezing": freezing})
    for rows in (1, 40):
        activity = watch(loaded, x := torch.randn(rows, 256))
        assert_each_close(activity.result, model(x))
        assert activity.contractions == ["dvm::matmul"]
    assert path.stat().st_size < 256 * 64 * 4  # they were not widened


Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Box:
    scale: torch.Tensor
    shift: torch.Tensor


torch.export.register_dataclass(Box)


def test_nested_arguments_and_results(path):
    def forward(self, x, pair, box, *, extra, mode):
        y = x.clamp(pair.low, pair.high) * box.scale + box.shift + extra["a"][1]
        return {"y": y, 3: [Pair(y.amin(), None), mode, x.size(0) * 2], "box": Box(y, -math.inf * y)}

    def arguments(rows):
        one = torch.ones(2)
        return (torch.randn(rows, 2), Pair(-one, one / 2), Box(one * 2, one * 3)), {
            "extra": {"a": [one * 4, one * 5]},
            "mode": "fast",
        }

    model = Of(forward)
    shapes = torch.export.ShapesCollection()
    example = arguments(4)
    shapes[example[0][0]] = {0: Dim.DYNAMIC}
    loaded = reloaded(path, model, *example, shapes)
    assert str(inspect.signature(loaded)) == "(x, pair, box, *, extra, mode)"
    (x, pair, box), named = arguments(7)
    want = model(x, pair, box, **named)
    for got in (loaded(x, pair, box, **named), loaded(box=vars(box), x=x, pair=tuple(pair), **named)):
        assert_each_close([got["y"], got[3][0].low, got["box"].scale], [want["y"], want[3][0].low, want["y"]])
        assert (got[3][0].high, *got[3][1:], list(got)) == (None, "fast", 14, ["y", 3, "box"])
        assert torch.equal(got["box"].shift, want["box"].shift)
    with pytest.raises(
        TypeError, match=r"extra\['a'\] must be a list with the items \[0, 1\], not a list with \[0\]"
    ):
        loaded(x, pair, box, extra={"a": [x]}, mode="fast")
    with pytest.raises(ValueError, match="mode must be 'fast', as it was in the export, not 'slow'"):
        loaded(x, pair, box, **named | {"mode": "slow"})
    with pytest.raises(TypeError, match=r"missing a required .*argument: 'mode'"):
        loaded(x, pair, box, extra=named["extra"])


@pytest.fixture(scope="module")
def constrained(tmp_path_factory):
    def forward(self, x, y, z, count):
        return x.sum(1) + y[::2], z.view(-1, 3) * count

    rows = Dim("rows", min=3, max=20)
    dynamic = {0: rows}, {0: 2 * rows}, {0: Dim.DYNAMIC}, Dim.DYNAMIC
    example = torch.ones(4, 5), torch.ones(8), torch.ones(12), 7
    return reloaded(tmp_path_factory.mktemp("saved") / "model.dvm", Of(forward), example, dynamic=dynamic)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"x": torch.ones(3, 5).double()},
            TypeError,
            "x must have the dtype torch.float32, not torch.float64",
        ),
        ({"x": torch.ones(3)}, ValueError, r"x must have 2 dimensions, but has the shape \[3\]"),
        ({"x": torch.ones(3, 6)}, ValueError, r"x.shape\[1\] must be 5, as it was in the export, not 6"),
        ({"y": torch.ones(7)}, ValueError, r"y.shape\[0\] must be 6, to fit x.shape\[0\], not 7"),
        (
            {"x": torch.ones(2, 5), "y": torch.ones(4)},
            ValueError,
            r"for x.shape\[0\] >= 3, but x.shape\[0\] is 2",
        ),
        (
            {"x": torch.ones(21, 5), "y": torch.ones(42)},
            ValueError,
            r"x.shape\[0\] <= 20, but x.shape\[0\] is 21",
        ),
        ({"z": torch.ones(10)}, ValueError, r"z.shape\[0\] % 3\) == 0, but z.shape\[0\] is 10"),
        ({"x": [[1.0]]}, TypeError, "x must be a dense tensor on the CPU, not a list"),
        ({"x": torch.ones(3, 5).numpy()}, TypeError, "not a ndarray"),
        ({"x": torch.ones(3, 5, device="meta")}, TypeError, "tensor on meta"),
        ({"x": torch.ones(3, 5).to_sparse()}, TypeError, "not a torch.sparse_coo tensor"),
        ({"count": 2.0}, TypeError, "count must be an int, not 2.0"),
    ],
)
def test_the_argument_that_fails_is_named(constrained, change, error, message):
    good = {"x": torch.ones(3, 5), "y": torch.arange(6.0), "z": torch.ones(6), "count": 2}
    assert [x.tolist() for x in constrained(**good)] == [[5, 7, 9], [[2] * 3] * 2]
    with pytest.raises(error, match=message):
        constrained(**good | change)


def test_a_size_that_is_only_given_as_a_multiple(path):
    model = Of(lambda self, x: x[1:].view(-1, 4).sum(1))
    loaded = reloaded(path, model, (torch.ones(13),), dynamic=({0: 4 * Dim("n", min=2) + 1},))
    assert loaded(torch.ones(21)).tolist() == [4] * 5
    with pytest.raises(ValueError, match=r"x.shape\[0\] must be 4\*n \+ 1 for a whole n, not 20"):
        loaded(torch.ones(20))


def test_control_flow_and_sizes_that_depend_on_data(path):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() * self.w, lambda x: x.cos() + 1, (x,))
        return y, x[x > 0].sort().values * 2, F.interpolate(y[None, None], scale_factor=1.5, mode="linear")

    model = Of(forward, w=torch.tensor(3.0))
    loaded = reloaded(path, model, (torch.randn(8),), dynamic=({0: Dim.DYNAMIC},))
    for x in (torch.randn(9) + 1, torch.randn(30) - 1, -torch.ones(4)):
        torch.testing.assert_close(loaded(x), model(x))


def test_the_results_of_an_operator_keep_their_names(path):
    got = reloaded(path, Of(lambda self, x: (x * 2).topk(2)), (torch.ones(3),))(torch.tensor([1.0, 3, 2]))
    assert (got.values.tolist(), got.indices.tolist(), len(got)) == ([6, 4], [1, 2], 2)


def test_an_operator_checks_its_values_as_in_eager(path):
    loaded = reloaded(path, Of(lambda self, x: torch.linalg.inv(x * 2) + 1), (torch.eye(2),))
    assert loaded(torch.eye(2)).tolist() == [[1.5, 1], [1, 1.5]]
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        loaded(torch.ones(2, 2))


@pytest.mark.parametrize("cpu_matmul", [True, False])
def test_mixture_of_experts(path, cpu_matmul):
    model, batch = build("mixtral")
    arguments = {"input_ids": batch["input_ids"], "use_cache": False}
    loaded = reloaded(path, model.eval(), (), arguments, options={"cpu_matmul": cpu_matmul})
    activity = watch(lambda: loaded(**arguments))
    assert_each_close([activity.result.logits], [model(**arguments).logits.detach()])
    assert any("grouped" in name for name in activity.contractions) == cpu_matmul


def test_saving_and_the_programs_own_decomposing_do_not_disturb_each_other(path):
    """Torch remembers which operators are composite, and we keep some of those whole."""
    model = nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=1.5, mode="bilinear"))
    x, composites = torch.randn(2, 16, 5, 6), set(torch.export.default_decompositions())
    assert torch.ops.aten.upsample_nearest2d.default in composites
    torch.testing.assert_close(reloaded(path, model, (x,))(x), model(x))
    assert set(torch.export.default_decompositions()) == composites


def test_arguments_are_updated_in_place(path):
    loaded = reloaded(path, Of(lambda self, x, y: x.add_(y).sum()), (torch.ones(3, 4), torch.ones(3, 4)))
    for x in (torch.ones(3, 4), torch.ones(4, 3).t(), torch.ones(3, 8)[:, ::2]):
        assert loaded(x, torch.ones(3, 4)) == 24 and (x == 2).all()
    with pytest.raises(ValueError, match="shares memory with another"):
        loaded(x, x)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(32, 96)
        self.register_buffer("cache", torch.zeros(2, 1, 2, 5000, 16), persistent=False)
        self.register_buffer("length", torch.tensor(1))

    def forward(self, x):
        q, k, v = self.project(x).view(1, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
        places = self.length + torch.arange(x.size(0))
        self.cache.index_copy_(3, places, torch.stack([k, v]))
        self.length += x.size(0)
        return F.scaled_dot_product_attention(
            q, *self.cache, torch.arange(5000) <= places[:, None]
        ), self.length


@torch.no_grad()
def test_each_caller_holds_a_state(path):
    model = Decoder()
    loaded = reloaded(path, model, (torch.randn(3, 32),), dynamic=({0: Dim.DYNAMIC},))
    assert path.stat().st_size < model.cache.nbytes / 10  # an empty cache is not stored

    def converse(call, seed):
        generator = torch.Generator().manual_seed(seed)
        return [
            [y.clone() for y in call(torch.randn(rows, 32, generator=generator))] for rows in (5, 1, 1, 2)
        ]

    with torch.inference_mode():
        states = [loaded.new_state() for _ in range(3)]
    with ThreadPoolExecutor(4) as pool:
        got = [*pool.map(converse, [*states, loaded], range(4))]
    assert_each_close(got, [converse(copy.deepcopy(model), seed) for seed in range(4)])
    assert states[0].buffers["length"] == 10 and loaded.new_state().buffers["length"] == 1
    states[0].reset()
    assert_same_bits(converse(states[0], 1), got[1])
    activity = watch(states[1], torch.randn(1, 32))
    assert "dvm::attention" in activity.contractions and not activity.aten


def test_what_a_file_cannot_hold_is_refused_by_name_and_line(path):
    @torch.library.custom_op("saved_models::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def forward(self, x):
        return double(x)

    double.register_fake(torch.empty_like)
    with pytest.raises(
        ValueError, match=r"calls saved_models.double.default at .*\.py:\d+, which is not one of torch's"
    ):
        reloaded(path, Of(forward), (torch.ones(3),))
    with pytest.raises(ValueError, match=r"on meta.*only dense tensors on the CPU"):
        reloaded(path, Of(lambda self, x: x * 2), (torch.ones(3, device="meta"),))
    with pytest.raises(
        TypeError, match=r"takes the result of torch.export.export\(model, args\), not a Linear"
    ):
        dvm_fusion.save(nn.Linear(2, 2), path)
    with pytest.raises(ValueError, match="Did you mean 'freezing'"):
        reloaded(path, nn.Linear(2, 2), (torch.ones(2),), options={"frezing": True})
    assert not [*path.parent.iterdir()]
