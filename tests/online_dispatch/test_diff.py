import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st

from online_dispatch._present.diff import align
from tests.online_dispatch.devices import OTHER_ROUNDING, aten, scaled
from tests.online_dispatch.saved import SAMPLES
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
