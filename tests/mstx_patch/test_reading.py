"""`merge` and `compare`, the stored formats, and files that are not as we wrote them."""

import gzip
import json

import pytest

from mstx_patch._analyse import reader

from .support import FIXTURES, cli, summary, verdicts
from .written import loop, span, write


def test_a_stored_version_1_trace_still_gives_its_stored_summary():
    stored = json.loads((FIXTURES / "summary-v1.json").read_text())
    result = summary(FIXTURES / "trace-v1")
    assert {name: result[name] for name in stored} == stored
    assert verdicts(FIXTURES / "trace-v1") == [("slow_rank", [1])]


def test_so_does_one_with_memory_samples_compiles_closures_evaluation_and_generation():
    stored = json.loads((FIXTURES / "summary-v1-additions.json").read_text())
    result = summary(FIXTURES / "trace-v1-additions")
    assert {name: result[name] for name in stored} == stored


def test_and_one_with_modules_batches_flops_cores_and_device_times():
    stored = json.loads((FIXTURES / "summary-v1-code.json").read_text())
    result = summary(FIXTURES / "trace-v1-code")
    assert {name: result[name] for name in stored} == stored
    assert result["device"] and result["throughput"]["flops_per_step"] and result["code"]["modules"]
    assert (
        cli(
            "compare", "--threshold", "0", FIXTURES / "summary-v1-code.json", FIXTURES / "trace-v1-code"
        ).status
        == 0
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"shape":[', '"shape":["x",'),
        ('"marks":[', '"marks":[1,'),
        ('"cores":"0x', '"cores":"zz'),
        ('"weights":', '"weights":-1,"was":'),
        ('"count":', '"count":NaN,"was":'),
    ],
)
def test_a_damaged_reading_is_named(trace, old, new):
    (stored,) = (FIXTURES / "trace-v1-code").iterdir()
    trace.mkdir()
    (trace / stored.name).write_text(stored.read_text().replace(old, new))
    done = cli("summary", trace)
    assert done.status == 2 and f"{stored.name} is damaged" in done.err


@pytest.mark.parametrize("block", [300, 333, 1000])
@pytest.mark.parametrize("indent", [None, 1])
def test_a_trace_reads_the_same_wherever_its_blocks_end(trace, monkeypatch, block, indent):
    path = write(trace, [*loop(), span("},\n[", 0, 1, "default")])
    expected = summary(trace)
    if indent:
        path.write_text(json.dumps(json.loads(path.read_text()), indent=indent))
    monkeypatch.setattr(reader, "MAX_EVENT_LENGTH", block + 100)
    assert summary(trace) == expected
    text = path.read_text()
    broken = text.rindex('"backward"')
    path.write_text(text[:broken] + "?" + text[broken:])
    line = text.count("\n", 0, broken) + 1
    assert f"is damaged at line {line}:" in cli("summary", trace).err


def test_a_stored_version_1_summary_is_still_a_baseline():
    done = cli("compare", "--json", "--threshold", "0", FIXTURES / "summary-v1.json", FIXTURES / "trace-v1")
    stored = json.loads((FIXTURES / "comparison-v1.json").read_text())
    assert (done.status, json.loads(done.out)) == (0, stored | {"changes": []})


def test_a_stored_version_1_merge_is_still_known_for_one(trace):
    write(trace, loop())
    (trace / "merged.json").write_bytes((FIXTURES / "merged-v1.json").read_bytes())
    assert summary(trace)["notes"] == []
    assert cli("merge", trace).status == 0


def test_a_trace_cut_at_any_byte_gives_the_events_before_the_cut(trace):
    path = write(trace, [span("a]", index, 1, "default") for index in range(3)])
    whole = path.read_bytes()
    ends = [index + 1 for index in range(len(whole)) if whole[: index + 1].endswith(b'"dur": 1000.0}')]
    for length in range(whole.index(b"}}") + 2, len(whole) + 1):
        path.write_bytes(whole[:length])
        found = summary(trace)["phases"].get("a]", {"count": 0})["count"]
        assert found == sum(end <= length for end in ends), length


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text)).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode()[:-3] + b"\0" * 500,
    ],
    ids=["indented", "one line", "windows", "utf-16", "zeros after a crash"],
)
def test_a_trace_that_another_tool_saved_reads_the_same(trace, resave):
    path = write(trace, loop())
    expected = summary(trace)
    path.write_bytes(resave(path.read_text()))
    assert summary(trace) == summary(path) == expected


def test_a_gzipped_trace_reads_the_same_and_is_not_counted_twice(trace):
    path = write(trace, loop())
    expected = summary(trace)
    path.with_suffix(".json.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert summary(trace) == expected
    path.unlink()
    assert summary(trace) == expected


def test_other_files_in_the_folder_are_named_and_left_out(trace):
    write(trace, loop())
    (trace / "config.json").write_text('{"layers": 2}')
    (trace / "empty.json").touch()
    assert summary(trace)["notes"] == ["Not traces, so left out: config.json, empty.json."]


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"version": 1', '"version": 2', "format version 2, and we read up to 1: upgrade"),
        ('"rank": 0, ', "", "the field 'rank' is missing"),
        ('"name": "backward",', '"name" "backward",', "is damaged at line 4"),
        ('"dur": 5000.0', '"dur": "long"', "is damaged"),
        ('"dur": 5000.0', '"dur": NaN', "lasts nan"),
        ('"closed": true', '"closed": true, "closed_at": Infinity', "closed at inf"),
        ('"ts": 0.0, ', "", "the field 'ts' is missing"),
    ],
)
def test_a_damaged_trace_is_named(trace, old, new, complaint):
    path = write(trace, loop())
    path.write_text(path.read_text().replace(old, new, 1))
    done = cli("summary", trace)
    assert done.status == 2 and path.name in done.err and complaint in done.err


@pytest.mark.parametrize("command", [["summary"], ["merge"], ["compare", FIXTURES / "trace-v1"]])
def test_a_folder_without_traces_is_refused(tmp_path, command):
    for path, complaint in [(tmp_path, "holds no trace"), (tmp_path / "absent", "does not exist")]:
        done = cli(*command, path)
        assert done.status == 2 and f"{path} {complaint}" in done.err


def test_merge_aligns_hosts_by_their_clocks_and_keeps_ranks_apart(trace):
    # The same pid on two hosts, which were switched on 5 s apart. Both ranges began at the same instant.
    write(trace, [span("backward", 9000, 1)], rank=0, world_size=2, run="a", started=10, offset_ms=2000)
    write(trace, [span("backward", 4000, 2)], rank=1, world_size=2, run="b", started=10, offset_ms=7000)
    before = summary(trace)
    assert cli("merge", trace).status == 0
    merged = json.loads((trace / "merged.json").read_text())
    titles = {event["pid"]: event["args"]["name"] for event in merged if event["name"] == "process_name"}
    shown = [(titles[event["pid"]], event["ts"], event["dur"]) for event in merged if event["ph"] == "X"]
    assert shown == [("rank 0 (node, pid 1)", 1e6, 1000), ("rank 1 (node, pid 1)", 1e6, 2000)]
    assert summary(trace) == before
    assert "is a merged timeline" in cli("summary", trace / "merged.json").err


def test_merge_joins_rotated_files(trace):
    for segment in (3, 4):
        write(trace, [span("backward", segment, 0.5)], segment=segment)
    cli("merge", trace)
    merged = json.loads((trace / "merged.json").read_text())
    assert [(event["pid"], event["ts"]) for event in merged if event["ph"] == "X"] == [(1, 3000), (1, 4000)]


def test_merge_overwrites_nothing_but_a_merge_and_leaves_nothing_when_it_fails(trace):
    path = write(trace, loop())
    text = path.read_text()
    done = cli("merge", trace, "-o", path)
    assert (done.status, path.read_text()) == (2, text) and "is not an earlier merge" in done.err
    path.write_text(text.replace('"ts": 0.0, ', ""))
    assert cli("merge", trace).status == 2
    assert list(trace.iterdir()) == [path]


@pytest.mark.parametrize(
    ("candidate", "options", "slower"),
    [
        (loop(), [], []),
        (loop(forward=2), [], []),
        (loop(40, forward=4.9), [], []),
        (loop(warm_up=900), [], []),
        (loop(forward=5.1), [], ["step p50", "step mean"]),
        (loop(forward=5.1), ["--threshold", "12%"], []),
        (loop(save=lambda index: 50 * (index == 9)), [], ["step mean"]),
        (loop(optimizer=1.2), [], []),
        (loop(optimizer=1.2), ["--phase", "optimizer"], ["optimizer p50"]),
    ],
)
def test_compare_fails_on_a_slowdown_only(tmp_path, candidate, options, slower):
    write(tmp_path / "a", loop())
    write(tmp_path / "b", candidate)
    arguments = ["compare", tmp_path / "a", tmp_path / "b", *options]
    done = cli(*arguments)
    assert (done.status, done.out.count("SLOWER")) == (int(bool(slower)), len(slower))
    assert [
        row["measure"] for row in json.loads(cli(*arguments, "--json").out)["measures"] if row["slower"]
    ] == slower


def test_compare_never_passes_for_want_of_anything_to_compare(tmp_path):
    write(tmp_path / "steps", loop())
    write(tmp_path / "fast", [span("serve", 0, 1, "default")])
    write(tmp_path / "slow", [span("serve", 0, 2, "default")])
    for a, b, options, status, words in [
        ("steps", "fast", [], 2, "has no step after its first"),
        ("fast", "slow", [], 2, "name a range with --phase"),
        ("fast", "slow", ["--phase", "typo"], 2, "no range named 'typo': it has serve"),
        ("fast", "slow", ["--phase", "serve"], 1, "Slower by more than 10%: serve p50."),
        ("steps", "steps", ["--threshold", "nan"], 2, "is not a percentage"),
    ]:
        done = cli("compare", tmp_path / a, tmp_path / b, *options)
        assert done.status == status and words in done.out + done.err


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"format": "other"}, "neither a trace nor"),
        ({"version": 2}, "upgrade mstx-patch"),
        ({"steady_steps": {"p50_ms": float("nan"), "mean_ms": 1}}, "nan is not a time"),
        ({"phases": []}, "is damaged"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, change, complaint):
    baseline = tmp_path / "baseline.json"
    baseline.write_text(json.dumps(summary(FIXTURES / "trace-v1") | change))
    done = cli("compare", baseline, FIXTURES / "trace-v1")
    assert done.status == 2 and complaint in done.err
