"""Jobs that have no optimizer."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn

from mstx_patch import apply_mstx_patch
from mstx_patch._observe import slots
from tests.harness.models import build_model

from .support import cli, counts, make_loader, make_model, ranges, summary, train
from .written import span, write


def test_each_call_of_the_root_is_a_step_and_a_loss_is_no_root(trace):
    with apply_mstx_patch(trace):
        model, loss = make_model(), nn.MSELoss()
        for (inputs,) in make_loader(300):
            loss(model(nn.ReLU()(inputs)), torch.ones(2, 1))
        assert vars(nn.Module)["_compiled_call_impl"] is None
    assert counts(trace) == {"step": 300, "forward": 300, "dataloader": 302}
    assert [step["args"]["step"] for step in ranges(trace, "step")] == list(range(300))
    result = summary(trace)
    assert (result["steps_end_with"], result["devices"]) == ("call", ["cpu"])
    assert "evaluation" not in result["phases"]
    assert "_compiled_call_impl" not in vars(model)


def test_an_optimizer_left_from_training_before_the_patch_changes_nothing(trace):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    train(2, model, optimizer)
    with apply_mstx_patch(trace), torch.no_grad():
        for _ in range(3):
            model(torch.ones(4))
    assert counts(trace) == {"step": 3, "forward": 3}


def test_a_window_counts_calls(trace):
    model = make_model()
    with apply_mstx_patch(trace, steps=(2, 4)):
        for _ in range(6):
            model(torch.ones(4))
    assert [step["args"]["step"] for step in ranges(trace, "step")] == [2, 3]


def test_a_model_that_replaces_the_first_takes_over(trace):
    with apply_mstx_patch(trace):
        for _ in range(2):
            model = make_model()
            for _ in range(300):
                model(torch.ones(4))
    assert counts(trace) == {"forward": 600, "step": 599}


def test_the_whole_takes_over_at_once_from_a_part_but_only_if_it_is_called(trace):
    model, inputs = make_model(), torch.ones(4)
    with apply_mstx_patch(trace):
        model[0](inputs)
        torch.compile(lambda x: x + 1, backend="eager")(inputs)
        model[0](inputs)
        model(inputs)
        model(inputs)
    assert counts(trace)["step"] == 4


def test_a_servers_threads_all_count(trace):
    model = make_model()
    with apply_mstx_patch(trace), ThreadPoolExecutor(3) as pool:
        list(pool.map(model, [torch.ones(4)] * 60))
    assert summary(trace)["phases"]["forward"]["count"] == 60


def test_a_thread_that_calls_a_model_while_another_is_finding_it(trace, monkeypatch):
    model, attach, calls = make_model(), slots.attach, [torch.ones(4)]

    def attach_late(*args):
        if calls:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(model, calls.pop()).result()
        attach(*args)

    monkeypatch.setattr(slots, "attach", attach_late)
    with apply_mstx_patch(trace):
        model(torch.ones(4))
    assert counts(trace)["forward"] == 2


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("how", ["wrapped", "in place"])
def test_a_compiled_model_is_found_and_compiled_once(trace, how, warm):
    graphs = []

    class Net(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs).sin()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    model = Net(4, 4)
    if how == "wrapped":
        model = torch.compile(model, backend=backend, fullgraph=True)
    else:
        model.compile(backend=backend, fullgraph=True)
    if warm:
        model(torch.ones(4))
    with apply_mstx_patch(trace):
        for _ in range(3):
            model(torch.ones(4))
    model(torch.ones(4))
    assert (counts(trace)["step"], len(graphs)) == (3, 1)


def t5():
    config = transformers.T5Config(
        vocab_size=50, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0
    )
    return transformers.T5ForConditionalGeneration(config)


def gpt2():
    return build_model("gpt2", layers=1, width=16)


@pytest.mark.parametrize(
    ("build", "options"), [(gpt2, {}), (gpt2, {"num_beams": 2, "return_dict_in_generate": True}), (t5, {})]
)
def test_generate_gives_its_tokens_and_their_times(trace, build, options):
    model = build().eval()
    model.register_forward_pre_hook(lambda *_: time.sleep(0.003))
    prompt = torch.ones(2, 7, dtype=torch.long)
    with apply_mstx_patch(trace):
        for _ in range(3):
            model.generate(input_ids=prompt, max_new_tokens=5, min_new_tokens=5, **options)
    assert (counts(trace)["generate"], counts(trace)["step"]) == (3, 15)
    generation = summary(trace)["generation"]
    assert (generation["count"], generation["tokens"]) == (3, 30)
    assert generation["first_token"]["p50_ms"] >= 3 and generation["later_token"]["p50_ms"] >= 3
    for whole, first_step in zip(ranges(trace, "generate"), ranges(trace, "step")[::5], strict=True):
        second_call = next(
            each for each in ranges(trace, "forward") if each["ts"] > first_step["ts"] + first_step["dur"]
        )
        assert whole["ts"] + whole["args"]["first_token"] < second_call["ts"]


def test_a_generate_of_ones_own_counts_and_one_that_makes_no_tokens_is_only_a_range(trace):
    with apply_mstx_patch(trace):

        class Speaker(nn.Embedding):
            def generate(self, idx, new):
                for _ in range(new):
                    idx = torch.cat([idx, self(idx)[:, -1].argmax(-1, keepdim=True)], 1)
                return idx

        class Painter(nn.Linear):
            def generate(self):
                return self(torch.ones(2))

        Speaker(4, 4).generate(torch.zeros(3, 2, dtype=torch.long), 6)
        Painter(2, 2).generate()
    assert counts(trace)["generate"] == 2
    assert [summary(trace)["generation"][name] for name in ("count", "tokens")] == [1, 18]


def generations(prompt_ms):
    """Twenty calls that each make 11 tokens for 2 prompts, at 10 ms for each after the first."""
    events, clock = [], 0
    for call in range(20):
        args = {"sequences": 2, "length": 11, "first_token": prompt_ms * 1e3}
        events.append(span("generate", clock, prompt_ms + 100, args=args))
        for token, length in enumerate([prompt_ms] + [10] * 10):
            events.append(span("forward", clock, length))
            events.append(span("step", clock, length, tid=2, args={"step": 11 * call + token, "call": True}))
            clock += length
    return events


def test_the_figures_for_generate_and_that_reading_a_prompt_is_no_stall(trace):
    write(trace, generations(400))
    result = summary(trace)
    assert result["generation"] == {
        "count": 20,
        "tokens": 440,
        "first_token": {"p50_ms": 400, "p99_ms": 400},
        "later_token": {"p50_ms": 10, "p99_ms": 10},
        "tokens_per_second": pytest.approx(44),
    }
    assert result["verdicts"] == []
    text = " ".join(cli("summary", trace).out.split())
    assert "time to the first token 400.000" in text and "44.0 tokens a second" in text


def test_a_baseline_from_before_calls_were_steps_still_serves(tmp_path):
    write(tmp_path / "old", [span("serve", 0, 100, "default")])
    write(tmp_path / "new", [*generations(10), span("serve", 0, 200, "default")])
    done = cli("compare", tmp_path / "old", tmp_path / "new", "--phase", "serve")
    assert done.status == 1 and "Slower by more than 10%: serve p50." in done.out
