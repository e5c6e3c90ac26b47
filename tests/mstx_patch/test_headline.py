"""The headline is green only when nothing stands out, and `compare` says what changed."""

import json

import pytest

from .support import FIXTURES, cli, printed, summary
from .written import COLLECTIVE, every, loop, reading, sample, span, steps_of, write, write_ranks


def sampled(events, *places):
    """In each step, a sample at each of these offsets, with these arguments."""
    return events + [
        sample(start + at, *args, **more) for start, _ in steps_of(events) for at, args, more in places
    ]


def layers(count=8, **more):
    return [
        (
            0.2 + 0.4 * index,
            (10, "forward", f"layers.{index}"),
            {"weights": 1 / count, "within": "torch.linear"} | more,
        )
        for index in range(count)
    ]


def test_a_job_in_which_nothing_stands_out(trace):
    write(trace, sampled(loop(50), *layers()))
    assert summary(trace)["headline"] == {
        "message": "Most of the time went to backward (50%) and forward (derived) (40%). "
        "The module Net.layers.* takes 40%. "
        "The hottest line takes 40%: train.py:10 in forward, within torch.linear.",
        "stands_out": [],
        "all_clear": True,
    }
    cli("summary", trace, "--html")
    assert 'class="headline clear"' in (trace / "summary.html").read_text()


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (loop(50, optimizer=9), "optimizer takes 50% of a step"),
        (loop(50, wait=20), "gradient_sync takes 67% of a step"),
        (loop(50) + [span("gc", at + 0.2, 3.5) for at, _ in steps_of(loop(50))], "gc takes 35% of a step"),
        (loop(50) + [span("log", at + 0.2, 3.5, "default") for at, _ in steps_of(loop(50))], "log takes 35%"),
        (
            loop(50) + [span("barrier", at + 0.2, 3.5, COLLECTIVE) for at, _ in steps_of(loop(50))],
            "barrier takes",
        ),
        (
            sampled(
                loop(50),
                *[(1 + at / 9, (at, "forward", ""), {"within": "traceback.extract"}) for at in range(9)],
            ),
            "40% of a step in Python code that is not torch's, such as traceback.extract",
        ),
        (loop(50, backward=60), "backward takes 15 times as long as forward"),
        (
            sampled(loop(50), (1, (12, "forward", ""), {})),
            "One line takes 40% of a step: train.py:12 in forward",
        ),
        (
            sampled(loop(50), (1, (12, "forward", "norm"), {"weights": 0.01})),
            "Net.norm (Norm) has 1% of its model's weights",
        ),
        (
            loop(200, forward=lambda i: 100 + 400 * (i >= 150)),
            "506.0 ms in the last. Its forward grew from 100.0 to 500.0",
        ),
        (loop(idle=lambda i: 900 * (i == 7)), "the usual one takes 10.0 ms, and step 7 took 910.0 ms"),
        (loop(200, backward=lambda i: 5 + every(4, 30)(i)), "Steps are uneven"),
        ([*loop(), reading("padding", 5, padding=6, of=10)], "60% of the tokens are padding"),
        (
            loop() + [sample(at, 9, "upload") for at in range(250, 9300, 50)],
            "9 s after its last range, at train.py:9",
        ),
        (loop(start=90_000), "The job ran for 90 s before its first range"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_no_verdict_names_still_stands_out(trace, events, words):
    write(trace, events)
    result = summary(trace)
    assert result["verdicts"] == [] and not result["headline"]["all_clear"]
    cli("summary", trace, "--html")
    assert words in printed("summary", trace) and "Nothing stands out" not in printed("summary", trace)
    assert 'class="headline clear"' not in (trace / "summary.html").read_text()


@pytest.mark.parametrize(
    "options", [{"status": {"closed": False}}, {"status": {"raised": True}}, {"world_size": 2}], ids=str
)
def test_part_of_a_job_gets_no_all_clear(trace, options):
    write(trace, loop(), **options)
    assert not summary(trace)["headline"]["all_clear"] and "Nothing stands out so far" in printed(
        "summary", trace
    )


def sized(events, length):
    return events + [
        reading("batch", start + 0.15, model="Net", shape=[8, length(index)], ids=True)
        for index, (start, _) in enumerate(steps_of(events))
    ]


def declining(index):
    return 4 + max(1200 - 150 * index, 0)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        pytest.param(loop(100, forward=lambda i: 14 + 1.1 * i), ["slowing_down"], id="from 20 to 130 ms"),
        pytest.param(loop(9000, backward=lambda i: 5 + i / 1000), ["slowing_down"], id="slowly"),
        pytest.param(loop(100, forward=lambda i: 100 + i / 5), [], id="a little"),
        pytest.param(loop(100, forward=lambda i: 4 + 3 * min(i, 30)), [], id="a cache fills"),
        pytest.param(loop(100, forward=lambda i: 4 + 3 * (i % 20)), [], id="within each epoch"),
        pytest.param(sized(loop(100, forward=lambda i: 14 + i), lambda i: 20 + i), [], id="longer inputs"),
        pytest.param(
            sized(loop(100, forward=lambda i: 14 + i), lambda i: 20 + i % 3),
            ["slowing_down"],
            id="like inputs",
        ),
        pytest.param(loop(40, forward=declining), [], id="longest first, of unknown sizes"),
        pytest.param(
            sized(loop(40, forward=lambda i: 4 + every(5, 800)(i)), lambda i: 20 + every(5, 400)(i)),
            [],
            id="long batches",
        ),
        pytest.param(
            sized(loop(40, forward=lambda i: 4 + every(5, 800)(i)), lambda i: 20 + every(5, 10)(i)),
            ["stalled_steps"],
            id="stalls beyond their batches",
        ),
    ],
)
def test_slowing_and_stalls_against_the_size_of_the_batches(trace, events, expected):
    write(trace, events)
    assert [each["kind"] for each in summary(trace)["verdicts"]] == expected


def test_stalls_in_a_row_have_no_period(trace):
    write(trace, loop(40, idle=lambda i: 800 * (20 <= i < 25)))
    (verdict,) = summary(trace)["verdicts"]
    assert (verdict["steps"], verdict["period"]) == ([20, 21, 22, 23, 24], None)


def test_a_rank_that_slows_down_is_named_and_not_the_one_that_waits(trace):
    write_ranks(trace, loop(50, wait=lambda i: i), loop(50, optimizer=lambda i: 0.9 + i))
    found = [each for each in summary(trace)["verdicts"] if each["kind"] == "slowing_down"]
    assert [(each["ranks"], each["phase"]) for each in found] == [([1], "optimizer")]


def changes(tmp_path, before, after):
    """Against a stored summary, which must say the same as its trace."""
    write(tmp_path / "a", before)
    write(tmp_path / "b", after)
    (tmp_path / "a.json").write_text(json.dumps(summary(tmp_path / "a")))
    found = [
        json.loads(cli("compare", "--json", tmp_path / a, tmp_path / "b").out)["changes"]
        for a in ("a", "a.json")
    ]
    assert found[0] == found[1]
    return [(each["phase"], each["module"], each["line"] and each["line"]["line"]) for each in found[0]]


def test_compare_finds_a_new_line_beside_a_hotter_one_that_has_moved(tmp_path):
    def hot(line, **more):
        return [(0.5 + at, (line, "forward", "head"), {"checksum": 111} | more) for at in range(4)]

    new = [(4.5 + at, (10, "forward", "head"), {"checksum": 222, "file": "/ci/train.py"}) for at in range(2)]
    before, after = (
        sampled(loop(50), *hot(10)),
        sampled(loop(50, forward=6), *hot(11, file="/ci/train.py"), *new),
    )
    assert changes(tmp_path, before, after) == [("forward", "Net.head (Head)", 10)]


def test_compare_names_all_layers_if_all_grew_and_each_phase_that_did(tmp_path):
    norms = [(4.2 + index, (30, "norm", f"layers.{index}.norm"), {}) for index in range(8)]
    after = sampled(loop(50, forward=12, optimizer=4), *layers(), *norms)
    assert changes(tmp_path, sampled(loop(50), *layers()), after) == [
        ("forward", "Net.layers.*.norm (Norm)", 30),
        ("optimizer", None, None),
    ]


def test_compare_blames_no_module_for_want_of_samples_and_nothing_if_nothing_is_slower(tmp_path):
    slower = sampled(loop(50, forward=6), (1, (10, "main"), {}), (2, (20, "forward", "head"), {}))
    assert changes(tmp_path, loop(50), slower) == [("forward", None, None)]
    assert changes(tmp_path, slower, loop(50)) == []


def test_compare_names_the_phase_against_a_summary_of_the_first_release(trace):
    write(trace, loop(optimizer=400))
    said = printed("compare", FIXTURES / "summary-v1.json", trace, "--phase", "optimizer")
    assert "optimizer grew from " in said and "The first release timed other work as optimizer" in said
