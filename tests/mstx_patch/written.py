"""Traces written from a plan, so that their figures are known exactly. Plans are in milliseconds."""

import json

PHASE, COLLECTIVE = "mstx_patch.phase", "mstx_patch.collective"


def span(name, start, duration, category=PHASE, tid=1, **more):
    return {
        "ph": "X",
        "name": name,
        "cat": category,
        "pid": 1,
        "tid": tid,
        "ts": start * 1e3,
        "dur": duration * 1e3,
    } | more


def every(period, time):
    return lambda index: time * (index % period == period - 1)


def loop(
    steps=20, *, idle=0, loader=0.1, forward=4, backward=5, wait=0, optimizer=0.9, save=0, warm_up=0, start=0
):
    """Each time is a number, or a function of the step's index. `warm_up` slows the first batch."""
    events, clock = [], start
    for index in range(steps):
        began = clock
        plan = {
            "idle": idle,
            "dataloader": loader,
            "forward": forward,
            "backward": backward,
            "save_checkpoint": save,
            "optimizer": optimizer,
            "wait": wait,
        }
        plan = {name: value(index) if callable(value) else value for name, value in plan.items()}
        plan["dataloader"] += warm_up * (index == 0)
        waited = plan.pop("wait")
        for name, duration in plan.items():
            if name == "backward" and waited:
                events.append(span("gradient_sync", clock + duration, waited, COLLECTIVE))
                duration += waited
            if duration and name not in ("forward", "idle"):
                events.append(span(name, clock, duration))
            clock += duration
        events.append(span("step", began, clock - began, tid=2, args={"step": index}))
    return events


def memory(events, megabytes):
    """A reading at the end of each of these steps. `megabytes` is a function of the step's index."""
    steps = [event for event in events if event["name"] == "step"]
    sizes = [{"host": 1e6 * megabytes(step["args"]["step"])} for step in steps]
    ends = [(step["ts"] + step["dur"]) / 1e3 for step in steps]
    return [span("memory", end, 0, ph="C", args=size) for end, size in zip(ends, sizes, strict=True)]


def write(
    directory,
    events,
    *,
    rank=0,
    world_size=1,
    run="run",
    started=0,
    offset_ms=0,
    pid=1,
    status=None,
    **header,
):
    header = {
        "format": "mstx-patch-trace",
        "version": 1,
        "run": run,
        "rank": rank,
        "world_size": world_size,
        "host": "node",
        "main_tid": 1,
        "started_unix_ns": started * 10**9,
        "unix_offset_ns": offset_ms * 10**6,
        "segment": 0,
        "forked": False,
        "sync": False,
    } | header
    status = {"device": "cpu", "dropped": 0, "open": [], "closed": True} | (status or {})
    first, last = (
        {"ph": "M", "name": name, "pid": pid, "tid": 1, "args": args}
        for name, args in [("mstx_patch", header), ("mstx_patch_status", status)]
    )
    directory.mkdir(exist_ok=True)
    path = directory / f"rank{rank}-{run}-{pid}-{header['segment']:04}.json"
    path.write_text("[\n" + ",\n".join(map(json.dumps, [first, *events, last])) + "\n]\n")
    return path


def write_ranks(directory, *ranks):
    for rank, events in enumerate(ranks):
        write(directory, events, rank=rank, world_size=len(ranks), run=f"run{rank}")
    return directory


def reading(name, start, duration=0, **args):
    return span(f"mstx_patch_{name}", start, duration, "mstx_patch.reading", ph="M", args=args)


def sample(
    start, line, function="main", path=None, *, weights=0.5, file="train.py", checksum=None, within=None
):
    """`path` is that of a module in the model Net. Each module's class is its name with a capital."""
    module = None
    if path is not None:
        classes = [
            "Net",
            *("Layer" if name.isdecimal() else name.title() for name in path.split(".") if name),
        ]
        module = {"model": "Net", "path": path, "classes": classes, "weights": weights, "stock": False}
    place = {"file": file, "line": line, "function": function, "within": within, "checksum": checksum}
    return reading("sample", start, 1, **place, module=module)


def steps_of(events):
    """The start and the length of each step."""
    return [(event["ts"] / 1e3, event["dur"] / 1e3) for event in events if event["name"] == "step"]


def cores(events, *, waited=0.0, others_ran=0.0, threads=1, cores="0x3", **more):
    """A reading for each step. Times are shares of it, or functions of the step's index."""

    def part(share, index, length):
        return 1e3 * length * (share(index) if callable(share) else share)

    return [
        reading(
            "cores",
            start,
            length,
            threads=threads,
            cores=cores,
            waited=part(waited, index, length),
            others_ran=part(others_ran, index, length),
            **more,
        )
        for index, (start, length) in enumerate(steps_of(events))
    ]
