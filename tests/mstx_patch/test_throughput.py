"""FLOPs, samples, tokens and padding."""

import contextlib
import copy
import json
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from mstx_patch import _session, apply_mstx_patch
from mstx_patch._inspect import flops
from mstx_patch._inspect.inspection import Turn
from tests.harness.models import build_model, make_batch

from .support import cli, events, make_model, printed, summary, train, wait_until
from .written import loop, reading, span, steps_of, write

pytestmark = pytest.mark.usefixtures("one_thread")


def throughput(trace):
    return summary(trace)["throughput"]


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def convnet():
    layers = [
        nn.Conv2d(3, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.Dropout(),
        nn.ConvTranspose2d(4, 4, 2, groups=2),
    ]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(100, 3)), lambda model: model(
        torch.randn(2, 3, 9, 9)
    ).sum()


def llama():
    model = build_model("llama", layers=1, width=16).train()
    model.set_attn_implementation("eager")
    return model, lambda model: model(**make_batch("llama")).loss


@pytest.mark.parametrize("build", [convnet, llama])
def test_a_steps_flops_are_torchs_count_and_no_bit_of_the_job_changes(trace, build, capfd):
    def job(recording):
        torch.manual_seed(0)
        model, loss = build()
        optimizer = torch.optim.AdamW(model.parameters())
        with recording():
            for _ in range(4):
                for _ in range(2):
                    loss(model).backward()
                optimizer.step()
                optimizer.zero_grad()
        return model.state_dict(), torch.get_rng_state()

    torch.testing.assert_close(
        job(lambda: apply_mstx_patch(trace)), job(contextlib.nullcontext), rtol=0, atol=0
    )
    model, loss = build()
    assert throughput(trace)["flops_per_step"] == 2 * counted(lambda: loss(model).backward()) > 0
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("training", [False, True])
def test_attention_counts_on_the_cpu_too_even_on_the_fast_path(trace, training):
    torch.manual_seed(0)
    model, inputs = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), torch.randn(2, 8, 16)
    plain = copy.deepcopy(model)
    with sdpa_kernel(SDPBackend.MATH):
        expected = counted(lambda: plain(inputs).sum().backward() if training else plain(inputs))
    optimizer = torch.optim.SGD(model.train(training).parameters())
    with apply_mstx_patch(trace), torch.set_grad_enabled(training):
        for _ in range(3):
            outputs = model(inputs)
            if training:
                outputs.sum().backward()
                optimizer.step()
    # The fused backward computes the scores again.
    assert throughput(trace)["flops_per_step"] == expected + training * 2 * 2 * 8 * 8 * 16


def test_an_lstm_counts_whether_or_not_it_is_fused(tmp_path):
    model, found = nn.LSTM(16, 8), []
    for fused in (False, True):
        with apply_mstx_patch(tmp_path / str(fused)), torch.backends.mkldnn.flags(fused), torch.no_grad():
            for _ in range(3):
                model(torch.ones(5, 2, 16))
        found.append(throughput(tmp_path / str(fused))["flops_per_step"])
    assert found == [2 * 5 * 2 * 32 * (16 + 8)] * 2


@pytest.mark.parametrize("unusual", ["evaluation", "fork", "compile"])
def test_an_unusual_step_is_not_the_one_that_is_counted(trace, unusual):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters())
    expected = counted(lambda: make_model()(torch.ones(2, 4)).sum().backward())
    with apply_mstx_patch(trace):
        for step in range(4):
            if step == 1 and unusual == "evaluation":
                with torch.no_grad():
                    model.eval()(torch.ones(50, 4))
            if step == 1 and unusual == "fork":
                list(
                    DataLoader(torch.ones(2, 4, 4), num_workers=1, collate_fn=lambda each: each[0] @ each[0])
                )
            if step == 1 and unusual == "compile":
                torch.compile(lambda x: x @ x, backend="aot_eager")(torch.ones(4, 4))
            model.train()(torch.ones(2, 4)).sum().backward()
            optimizer.step()
    result = throughput(trace)
    assert (result["flops_per_step"], result["flops_leave_out_compiled_kernels"]) == (
        expected,
        unusual == "compile",
    )
    assert ("The step that was counted has at least" in printed("summary", trace)) == (unusual == "compile")


@pytest.mark.parametrize("registered", ["before", "during the count"])
def test_the_jobs_own_execution_trace_is_whole(trace, tmp_path, registered):
    model, observer = make_model(), torch.profiler.ExecutionTraceObserver()
    optimizer = torch.optim.SGD(model.parameters())
    if registered == "before":
        observer.register_callback(str(tmp_path / "theirs.json"))
    with apply_mstx_patch(trace):
        train(1, model, optimizer)
        if registered != "before":
            observer.register_callback(str(tmp_path / "theirs.json"))
        train(1, model, optimizer)
        observer.start()
        train(3, model, optimizer)
        observer.unregister_callback()
    names = [node["name"] for node in json.loads((tmp_path / "theirs.json").read_text())["nodes"]]
    assert names.count("aten::addmm") == 6 and throughput(trace)["flops_per_step"] is None


def test_a_thread_that_overtakes_the_counted_step_spoils_neither_the_count_nor_the_trace(trace):
    model = make_model()
    with apply_mstx_patch(trace), torch.no_grad(), ThreadPoolExecutor(1) as pool:
        model(torch.ones(4))
        # Its step ended before this thread's did, but its turn comes after.
        late = Turn(time.perf_counter_ns() - 10**9, 2, recorded=True, trains=False)
        pool.submit(_session._session._steps.inspector.between_steps, late).result()
        for _ in range(3):
            model(torch.ones(4))
    assert throughput(trace)["flops_per_step"] == 2 * (4 * 8 + 8)


def test_a_step_that_never_ends_does_not_fill_the_disk(trace, monkeypatch):
    monkeypatch.setattr(flops, "MAX_BYTES", 100_000)
    model, removed = make_model(), []
    optimizer, remove = torch.optim.SGD(model.parameters()), flops._profiler._remove_execution_trace_observer
    monkeypatch.setattr(flops._profiler, "_remove_execution_trace_observer", lambda: removed.append(remove()))
    with apply_mstx_patch(trace):
        train(1, model, optimizer)
        wait_until(lambda: [torch.ones(1) for _ in range(100)] and removed)
        train(3, model, optimizer)
    assert throughput(trace)["flops_per_step"] is None


def test_rates_leave_out_the_examined_step_and_follow_the_size_of_the_batches(trace):
    steps = loop(12, forward=lambda index: 504 if index == 1 else 4)
    (start, length), batches = steps_of(steps)[1], []
    for index, (at, _) in enumerate(steps_of(steps)):
        batches.append(reading("batch", at + 1, model="Net", shape=[4, 50 if index == 1 else 25], ids=True))
    count = {"count": 4e9, "step": 1, "ts": start * 1e3, "dur": length * 1e3, "compiled": False}
    write(trace, [*steps, *batches, reading("examined", start, length)], status={"flops": count})
    assert summary(trace)["steady_steps"] == {"count": 10, "p50_ms": 10, "mean_ms": 10}
    said = printed("summary", trace, "--peak-tflops", "0.8")
    assert "400 samples and 10,000 tokens a second. The step that was counted has 4 GFLOP, " in said
    assert "the job does 200 GFLOP/s: 25.0% of the peak of 800 GFLOP/s." in said


@pytest.mark.parametrize("peak", ["0", "nan", "313e12", "fast"])
def test_a_bad_peak_is_refused(trace, peak):
    done = cli("summary", trace, "--peak-tflops", peak)
    assert done.status == 2 and "is not a number of TFLOP/s" in done.err


def test_a_peak_without_a_count_says_so(trace):
    write(trace, [*loop(), span("gc", 1, 1)])
    assert "The share of the peak is not known" in printed("summary", trace, "--peak-tflops", "1")


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2, 2)

    def forward(self, input_ids, attention_mask=None, src_key_padding_mask=None):
        return self.embedding(input_ids["input_ids"] if isinstance(input_ids, dict) else input_ids).sum()


CALLS = {
    "by keyword": lambda model, ids: model(attention_mask=ids, input_ids=ids),
    "by position": lambda model, ids: model(ids, ids),
    "in a dict": lambda model, ids: model({"attention_mask": ids, "input_ids": ids}),
    "true for padding": lambda model, ids: model(ids, src_key_padding_mask=ids == 0),
    "two views of each batch": lambda model, ids: model(ids, ids) + model(ids, ids),
}


@pytest.mark.parametrize("call", CALLS)
def test_samples_tokens_and_padding(trace, call):
    model, rows = Text(), torch.tensor([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]).repeat(90, 1)
    optimizer = torch.optim.SGD(model.parameters())
    with apply_mstx_patch(trace):
        for index, ids in enumerate(DataLoader(rows, 2)):
            CALLS[call](model, ids).backward()
            if index % 3 == 2:
                optimizer.step()
    result, seconds = throughput(trace), summary(trace)["steady_steps"]["mean_ms"] / 1e3
    assert result["samples_per_second"] == pytest.approx(6 / seconds, rel=1e-3)
    assert result["tokens_per_second"] == pytest.approx(30 / seconds, rel=1e-3)
    assert result["padding_share"] == pytest.approx(0.3)


def test_tracing_and_vmap_do_not_see_us_look_at_a_batch(trace):
    model, ids = Text(), torch.ones(2, 3, dtype=torch.long)
    plain = str(torch.jit.trace(model, (ids, ids)).inlined_graph).count("aten::")
    with apply_mstx_patch(trace), warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        model(ids, ids)
        assert str(torch.jit.trace(model, (ids, ids)).inlined_graph).count("aten::") == plain
        assert torch.vmap(model)(ids[None], ids[None]) == model(ids, ids)


def test_a_model_that_the_counted_step_did_not_call_adds_no_flops(trace):
    steps = loop(11)
    batches = [reading("batch", at + 1, model="UNet", shape=[1, 10]) for at, _ in steps_of(steps)]
    count = {"count": 1e9, "step": 1, "ts": 10e3, "dur": 10e3, "compiled": False}
    write(
        trace, [*steps, *batches, reading("batch", 53, model="VAE", shape=[1, 9000])], status={"flops": count}
    )
    assert throughput(trace)["flops_per_second"] == pytest.approx(1e11)


def test_the_jobs_modes_do_not_see_us_read_a_mask(trace):
    seen, model, ids = [], Text(), torch.ones(2, 3, dtype=torch.long)

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.__name__)
            return operator(*args, **kwargs or {})

    with apply_mstx_patch(trace), torch.no_grad(), Noting():
        model(ids, ids)
    assert seen == ["embedding.default", "sum.default"] and throughput(trace)["padding_share"] == 0


@pytest.mark.parametrize(
    "inputs",
    [
        (),
        ("text",),
        (None, [1]),
        ([torch.ones(3, 2, 2)] * 2,),
        ({},),
        (torch.tensor(1.0),),
        (nn.Parameter(torch.ones(2)),),
    ],
    ids=str,
)
def test_inputs_that_show_no_batch_give_no_rate(trace, inputs):
    model = nn.Linear(1, 1)
    model.forward = lambda *_: None
    with apply_mstx_patch(trace), torch.no_grad():
        for _ in range(4):
            model(*inputs)
    assert throughput(trace)["samples_per_second"] is None
    assert sum(event["name"] == "mstx_patch_batch" for event in events(trace)) == 4
