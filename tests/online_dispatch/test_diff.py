import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from online_dispatch import check, watch
from online_dispatch._intercept.compiled import COMPILES_UNDER_MODES
from online_dispatch._present.diff import align
from tests.online_dispatch.devices import OTHER_ROUNDING, aten, scaled
from tests.online_dispatch.saved import SAMPLES
from tests.online_dispatch.test_compiled import rewriting
from tests.online_dispatch.training import make_trainer


def record(checked, out, kernels=None, extra=lambda step: None, **options):
    _, step = make_trainer("gpt2", layers=1)
    return checked(lambda: [(extra(number), step()) for number in range(2)], kernels, out, **options).folder


def test_runs_that_only_round_differently_agree(checked, cli):
    status, printed = cli("diff", record(checked, "a"), record(checked, "b", OTHER_ROUNDING))
    assert status == 0 and "The runs agree" in printed, printed


def test_it_finds_where_values_part_although_the_sequences_differ(checked, cli):
    calls = []

    def wrong_in_step_1(op, *args):
        calls.append(op)
        return op(*args) * (1.01 if len(calls) > 1 else 1)

    a = record(checked, "a", extra=lambda step: torch.ones(3).cos())
    b = record(checked, "b", {aten.tanh: wrong_in_step_1}, extra=lambda step: torch.eye(2).sin().sum())
    status, printed = cli("diff", a, b)
    first = printed.split("The values part at the first of these:\n")[1].splitlines()
    assert status == 1 and "10 in one run only" in printed
    assert (
        "aten.tanh.default in GPT2LMHeadModel.transformer.h.0.mlp.act (rank 0, step 1, forward)" in first[0]
    )
    assert "fails only in B" in first[1] and "only in A, #0: aten.ones.default" in printed


def test_runs_part_on_different_data_with_no_failure(checked, cli):
    x = torch.rand(9)
    a, b = (checked(lambda: x.exp().mul(scale).sin(), out=str(scale)).folder for scale in (1, 1.01))  # noqa: B023
    status, printed = cli("diff", a, b, "--limit", 1)
    assert status == 1 and "A #1, B #1: aten.mul.Tensor" in printed and "and 1 more" in printed
    assert cli("diff", a, b, "--rtol", 0.1)[0] == 0


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(0, 599), st.sampled_from([-1, -3, 1, 2, 200])), max_size=5))
def test_alignment_loses_no_call_and_pairs_nearly_all_of_a_repeating_run(edits):
    ours = [f"op{index % 150}" for index in range(600)]
    theirs = list(ours)
    for position, change in edits:
        theirs[position : position + max(-change, 0)] = ["new"] * max(change, 0)
    pairs = list(align(iter(ours), iter(theirs), str))
    assert [a for a, _ in pairs if a] == ours and [b for _, b in pairs if b] == theirs
    assert all(a == b for a, b in pairs if a and b)
    assert sum(bool(a and b) for a, b in pairs) == len(theirs) - theirs.count("new")


def mixtral(checked, dtype, kernels=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.MixtralConfig(vocab_size=99, num_hidden_layers=2, num_local_experts=4, **sizes)
    model, ids = hf.MixtralForCausalLM(config).to(dtype), torch.randint(99, (2, 8))
    # No token is near a tie between experts, which each dtype would break its own way.
    for name, parameter in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "gate.weight")):
            parameter.data[:, 0] = 0.1 if "embed" in name else torch.arange(4) / 4
    return checked(lambda: model(input_ids=ids, labels=ids).loss.backward(), kernels, str(dtype)).folder


def test_float32_against_bfloat16_is_held_to_bfloat16s_bound(checked, cli):
    single = mixtral(checked, torch.float32)
    for kernels, expected in ((None, 0), ({aten.silu: scaled(1.2)}, 1)):
        half = mixtral(checked, torch.bfloat16, kernels)
        for flags in ([], ["--by-module"]):
            status, printed = cli("diff", single, half, *flags)
            assert status == expected, printed


def test_a_near_tie_is_pointed_out(checked, cli):
    x = torch.tensor([0.5, 1.0, 1.001])
    a, b = (checked(side.argmax, out=str(side.dtype)).folder for side in (x, x.bfloat16()))
    assert "near tie" in cli("diff", a, b)[1]


def test_by_module_where_the_ops_differ(checked, cli):
    def record_with(out, attention, kernels=None):
        _, step = make_trainer("llama", layers=2, attn_implementation=attention)
        return checked(step, kernels, out, skip_ops="silu*").folder

    fused, plain = record_with("a", "sdpa"), record_with("b", "eager")
    status, printed = cli("diff", fused, plain)
    assert status == 1 and "--by-module" in printed
    status, printed = cli("diff", fused, plain, "--by-module")
    assert status == 0 and "of which 0 differ; 0 in one run only" in printed, printed
    for kernels, place in (
        ({aten.silu: scaled(1.01)}, "layers.0.mlp.act_fn (rank 0, step 0, forward)"),
        ({aten.silu_backward: scaled(1.01)}, "layers.1.mlp.gate_proj (rank 0, step 0, backward)"),
    ):
        status, printed = cli("diff", fused, record_with("c", "eager", kernels), "--by-module")
        assert status == 1 and place in printed.split("first of these:\n")[1].splitlines()[0], printed
    status, printed = cli("diff", fused, SAMPLES / "run-v1", "--by-module")
    assert status == 2 and "has no modules' results" in printed


def small_job(
    decay=0.01, order=0, seed=0, dropout=0.0, rate=lambda step: 1e-3, labels=1, backend=None, steps=3
):
    data = torch.utils.data.TensorDataset(torch.arange(96.0).view(24, 4).sin(), torch.ones(24, 1) * labels)
    loader = torch.utils.data.DataLoader(
        data, 4, shuffle=True, generator=torch.Generator().manual_seed(order)
    )
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        torch.nn.Linear(4, 8), torch.nn.SiLU(), torch.nn.Dropout(dropout), torch.nn.Linear(8, 1)
    )
    model.api_key = "hunter2"
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    call = torch.compile(model, backend=backend) if backend else model
    for step, (x, y) in zip(range(steps), loader, strict=False):
        optimizer.param_groups[0].update(lr=rate(step), token="hunter2")
        torch.nn.functional.mse_loss(call(x), y).backward()
        optimizer.step()


CAUSES = {
    "weight decay": ({"decay": 0.1}, "optimizer 1, group 0.weight_decay: 0.01 in A and 0.1 in B"),
    "a schedule": (
        {"rate": lambda step: 1e-3 / (1 + step // 2)},
        "optimizer 1, group 0.lr: 0.001 in A and 0.0005 in B, from step 2",
    ),
    "data order": ({"order": 1}, "the batch, input[0] of Sequential: other values"),
    "labels": ({"labels": 2}, "the batch, input[1] of mse_loss"),
    "weights": ({"seed": 1}, "the first weights of Sequential.0.weight: other values"),
    "dropout": ({"dropout": 0.5}, "module Sequential.2.p: 0.0 in A and 0.5 in B"),
}


@pytest.mark.parametrize("tool", [check, watch])
@pytest.mark.parametrize("case", CAUSES)
def test_it_leads_with_what_differs(cli, tmp_path, tool, case):
    options, words = CAUSES[case]
    for name, changes in (("a", {}), ("b", options)):
        with tool(tmp_path / name, quiet=True):
            small_job(**changes)
    status, printed = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 1 and "The runs agree" not in printed and "e+18" not in printed, printed
    assert printed.partition("given different work:\n  ")[2].startswith(words), printed


@pytest.mark.parametrize("tool", [check, watch])
def test_another_set_up_is_shown_but_is_no_difference_and_no_secret_is_recorded(
    cli, tmp_path, monkeypatch, tool
):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    for name in "ab":
        monkeypatch.setenv("HCCL_DETERMINISTIC", str(name == "a"))
        with tool(tmp_path / name, quiet=True):
            small_job()
    status, printed = cli("diff", tmp_path / "a", tmp_path / "b")
    assert status == 0 and "variable HCCL_DETERMINISTIC: True in A and False in B" in printed, printed
    assert not [file for file in tmp_path.glob("*/rank0/*") if b"hunter2" in file.read_bytes()]


def test_a_longer_run_was_not_given_different_work(cli, tmp_path):
    for steps in (2, 4):
        with watch(tmp_path / str(steps), quiet=True):
            small_job(steps=steps, rate=lambda step: 1e-3 * step)
    assert cli("diff", tmp_path / "2", tmp_path / "4")[0] == 0


@pytest.mark.skipif(not COMPILES_UNDER_MODES, reason="this torch runs checked steps uncompiled")
def test_a_compiled_run_against_an_eager_one(checked, cli):
    eager = checked(small_job, out="eager").folder
    try:
        for flags in ([], ["--by-module"]):
            status, printed = cli(
                "diff", eager, checked(lambda: small_job(backend="aot_eager")).folder, *flags
            )
            assert status == 0 and "6 module results aligned" in printed, printed
        wrong = checked(
            lambda: small_job(backend=rewriting(torch.nn.functional.silu, torch.nn.functional.relu))
        )
    finally:
        torch._dynamo.reset()
    status, printed = cli("diff", eager, wrong.folder)
    assert (
        status == 1 and " in Sequential.1 (rank 0, step 0" in printed.partition("fail:\n")[2].splitlines()[0]
    )
