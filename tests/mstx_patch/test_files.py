"""The trace files: streaming, rotation, a failing disk, and Perfetto's reading of them."""

import errno
import gzip
import json
import os
import shutil
import threading

import pytest

from mstx_patch import annotate, apply_mstx_patch, mark, range_end, range_start
from mstx_patch._record import writer as _writer
from mstx_patch._record.recorder import recorder
from tests.harness.processes import run_python

from .perfetto_engine import COMPLAINTS, SLICES, query
from .support import FIXTURES, cli, counts, events, ranges, summary, train, wait_until


@pytest.fixture
def quick_flush(monkeypatch):
    monkeypatch.setattr(_writer, "FLUSH_SECONDS", 0.01)


def on_disk(trace):
    return b"".join(file.read_bytes() for file in trace.glob("*.json"))


def record(name, times=1):
    for _ in range(times):
        with annotate(name):
            pass


def record_awkward_job(trace):
    """With each kind of event, and ranges that overlap without nesting."""

    def generate():
        with annotate("generator"):
            yield

    with apply_mstx_patch(trace):
        first, second = range_start("first"), range_start('"second" 训', domain="mine")
        next(generator := generate())
        with annotate("epoch"):
            train(3)
            list(generator)
            range_end(first)
        mark("instant")
        range_end(second)
        record("last")
    (file,) = trace.iterdir()
    return file.read_bytes()


def drawn(trace_events):
    """Name, start and duration in nanoseconds of all that Perfetto should show."""
    shown = [event for event in trace_events if event["ph"] in "Xbi"]
    return sorted((event["name"], round(event["ts"] * 1e3), round(event["dur"] * 1e3)) for event in shown)


def parsed_by_perfetto(data):
    slices, complaints = query(data, SLICES, COMPLAINTS)
    assert complaints == []
    return sorted((row["name"], row["ts"], row["dur"]) for row in slices)


def assert_same_slices(found, expected):
    assert [name for name, _, _ in found] == [name for name, _, _ in expected]
    # Perfetto rounds each time through a double.
    assert all(abs(a[1] - b[1]) <= 8 and abs(a[2] - b[2]) <= 8 for a, b in zip(found, expected, strict=True))


@pytest.mark.tools
def test_perfetto_reads_every_range_of_a_whole_trace(trace):
    data = record_awkward_job(trace)
    assert_same_slices(parsed_by_perfetto(data), drawn(events(trace)))
    assert {"step", "generator", "epoch", "first", "last"} <= counts(trace).keys()


@pytest.mark.tools
def test_perfetto_reads_a_trace_cut_inside_an_event(trace):
    data = record_awkward_job(trace)
    cut = data[: data.index(b'"name":"last"') + 20]
    survivors = json.loads(cut[: cut.rindex(b",\n")] + b"]")
    assert_same_slices(parsed_by_perfetto(cut), drawn(survivors))
    assert len(drawn(survivors)) >= 19


@pytest.mark.tools
def test_perfetto_shows_a_merge_as_one_process_for_each_rank(tmp_path):
    output = tmp_path / "merged.json.gz"
    assert cli("merge", FIXTURES / "trace-v1", "-o", output).status == 0
    steps = """select process.name as process, thread.name as thread, count(*) as steps from slice
        join thread_track on track_id = thread_track.id join thread using (utid) join process using (upid)
        where slice.name = 'step' group by upid order by process.name"""
    found, slices, complaints = query(output.read_bytes(), steps, SLICES, COMPLAINTS)
    assert [(row["process"][:6], row["thread"], row["steps"]) for row in found] == [
        ("rank 0", "steps", 6),
        ("rank 1", "steps", 6),
    ]
    assert len(slices) == len(drawn(json.loads(gzip.decompress(output.read_bytes()))))
    assert complaints == []


def test_a_running_jobs_trace_can_be_read_and_names_a_range_that_hangs(trace, quick_flush, monkeypatch):
    monkeypatch.setattr(_writer, "LONG_OPEN_NS", 0)
    with apply_mstx_patch(trace):
        train(2)
        with annotate("outer"), annotate("hanging"):
            wait_until(lambda: b'"hanging"' in on_disk(trace) and b'"step":1' in on_disk(trace))
            result = summary(trace)
    assert result["phases"]["step"]["count"] == 2
    assert "is unfinished" in result["notes"][0]
    assert result["notes"][1] == "Still open at the end on rank 0: outer > hanging."
    assert summary(trace)["notes"] == []


def test_rotation_keeps_the_newest_events_within_the_limit(trace):
    (trace / "notes").mkdir(parents=True)
    (trace / "rank0-other-1-0000.json").write_text("[]")
    with apply_mstx_patch(trace, max_mb=1):
        for index in range(30_000):
            record(str(index))
    assert 0.8e6 < sum(file.stat().st_size for file in trace.glob("*.json")) <= 1e6 + len("[]")
    kept = [int(event["name"]) for event in ranges(trace)]
    assert kept == list(range(kept[0], 30_000))
    assert (trace / "rank0-other-1-0000.json").exists()
    assert "oldest files of rank 0 are gone" in summary(trace)["notes"][1]


def test_threads_lose_nothing_while_the_writer_drains_the_buffer(trace):
    threads = [threading.Thread(target=record, args=(f"thread {index}", 10_000)) for index in range(4)]
    with apply_mstx_patch(trace):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert counts(trace) == {f"thread {index}": 10_000 for index in range(4)}


def test_a_full_disk_costs_some_events_and_recording_recovers(trace, quick_flush, monkeypatch, faults):
    def write_half(file, data):
        os.write(file, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    with apply_mstx_patch(trace):
        record("before")
        wait_until(lambda: b'"before"' in on_disk(trace))
        with monkeypatch.context() as full:
            full.setattr(_writer, "_write_all", write_half)
            record("lost", 10)
            wait_until(faults)
        record("after")
    result = summary(trace)
    assert result["phases"]["before"]["count"] == result["phases"]["after"]["count"] == 1
    assert "events were dropped" in result["notes"][0]
    assert len(faults()) == 1 and "No space left" in faults()[0]


def test_a_disk_that_hangs_holds_up_neither_the_job_nor_its_memory(trace, monkeypatch):
    write_all, hung, released = _writer._write_all, threading.Event(), threading.Event()
    monkeypatch.setattr(_writer, "YIELD_AT_EVENTS", 1500)
    monkeypatch.setattr(_writer, "MAX_BUFFERED_EVENTS", 2000)
    monkeypatch.setattr(
        _writer, "_write_all", lambda *args: (hung.set(), released.wait(60), write_all(*args))
    )
    with apply_mstx_patch(trace):
        assert hung.wait(60)
        record("range", 5000)
        assert len(recorder.events) <= 2000 * _writer.ITEMS_PER_EVENT
        released.set()
    dropped = int(summary(trace)["notes"][0].split()[0])
    assert 3000 <= dropped < 3100
    assert counts(trace)["range"] >= 5000 - dropped


def test_recording_goes_on_when_the_folder_is_deleted(trace, quick_flush):
    with apply_mstx_patch(trace):
        record("before")
        wait_until(lambda: b'"before"' in on_disk(trace))
        shutil.rmtree(trace, ignore_errors=True)
        record("after")
    assert counts(trace) == {"after": 1}


def test_the_file_is_named_for_the_rank(trace, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "8")
    with apply_mstx_patch(trace):
        record("range")
    assert [file.name[:6] for file in trace.iterdir()] == ["rank3-"]
    assert summary(trace)["notes"] == ["Only 1 of the job's 8 ranks have a trace here."]


MANY_RANGES = """
import json, os, sys
from mstx_patch import annotate, apply_mstx_patch

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

samples, count = [], int(sys.argv[2])
with apply_mstx_patch(sys.argv[1], max_mb=8):
    for part in range(20):
        for index in range(count // 20):
            with annotate("constant" if index % 10 else f"unique {part} {index}"):
                pass
        samples.append(resident())
print(json.dumps(samples))
"""


@pytest.mark.parametrize("count", [10**6, pytest.param(10**7, marks=pytest.mark.slow)])
def test_memory_is_flat_and_size_is_bounded(trace, count):
    samples = json.loads(run_python("-c", MANY_RANGES, trace, count).stdout)
    # Keeping the second half's ranges would take 50 MB for each million in all.
    assert min(samples[-5:]) - max(samples[:10]) < 10e6
    assert 6e6 < sum(file.stat().st_size for file in trace.iterdir()) <= 8e6
    assert not any("dropped" in note for note in summary(trace)["notes"])
    assert ranges(trace)[-10]["name"] == f"unique 19 {count // 20 - 10}"
