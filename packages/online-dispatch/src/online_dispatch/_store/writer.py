"""Writing a run's files as it goes. docs/online-dispatch-formats.md describes them."""

import itertools
import json
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._records import PASS, Call, Output, Skip, Stack, Stats
from .streams import Stream, as_text, csv_text, is_disk_full

FORMAT = "online-dispatch-run"
VERSION = 1
RECORDS = "calls.jsonl"
WATCH_FORMAT, WATCHED = "online-dispatch-watch", "watch.jsonl"
TABLE = "calls.csv"
PROCESSES = "processes"
RANK_FOLDER = re.compile(r"rank(\d+)(?:-(\d+))?")
_COLUMNS = (
    *("rank", "index", "step", "phase", "op", "module", "source", "device", "inputs", "dump"),
    *("output", "dtype", "shape", "status", "kind", "reason"),
    *("ratio", "cosine", "max_abs_error", "max_rel_error", "max_ulps"),
    *("device_max", "device_min", "device_mean", "reference_max", "reference_min", "reference_mean"),
    "format_version",
)
_MAX_STACKS = 1 << 13
_TABLE_BATCH = 64
_NO_ERRORS = '"ratio":0,"cosine":1,"max_abs_error":0,"max_rel_error":0,"max_ulps":0'

_encode = json.JSONEncoder(separators=(",", ":")).encode


def _figures(*values: float | None) -> list[str]:
    # Ten digits would round float64's extremes, the usual attention mask, up to infinity.
    return [
        "null"
        if value is None
        else "0"
        if not value
        else f"{value:.10g}"
        if abs(value) < 1e308
        else repr(value)
        for value in values
    ]


def _stats_text(stats: Stats) -> tuple[str, str]:
    high, low, mean, norm = _figures(stats.max, stats.min, stats.mean, stats.norm)
    as_json = f'{{"max":{high},"min":{low},"mean":{mean},"norm":{norm},"nan":{stats.nan},"inf":{stats.inf}}}'
    return as_json, f"{high},{low},{mean}"


def _figures_text(out: Output) -> tuple[str, str]:
    """As members of a JSON object, and as CSV cells."""
    device = _stats_text(out.device)
    if out.reference is out.device and out.max_abs_error == 0 == out.ratio:  # Over half of all outputs.
        return (
            f'{_NO_ERRORS},"device":{device[0]},"reference":{device[0]}',
            f"0,1,0,0,0,{device[1]},{device[1]}".replace("null", ""),
        )
    reference = _stats_text(out.reference)
    errors = _figures(out.ratio, out.cosine, out.max_abs_error, out.max_rel_error, out.max_ulps)
    ratio, cosine, absolute, relative, ulps = errors
    return (
        f'"ratio":{ratio},"cosine":{cosine},"max_abs_error":{absolute},"max_rel_error":{relative},'
        f'"max_ulps":{ulps},"device":{device[0]},"reference":{reference[0]}',
        f"{','.join(errors)},{device[1]},{reference[1]}".replace("null", ""),
    )


def _words_text(*keys: str) -> Callable[..., tuple[str, str]]:
    """The same for these keys' values, which recur at every step and so are escaped only once."""

    @lru_cache(maxsize=4096)
    def text(*values: Any) -> tuple[str, str]:
        cells = [list(value) if isinstance(value, tuple) else as_text(value or "") for value in values]
        return _encode(dict(zip(keys, values, strict=True)))[1:-1], csv_text([cells]).removesuffix("\r\n")

    return text


_call_text = _words_text("phase", "op", "module", "source", "device", "inputs", "dump")
_output_text = _words_text("name", "dtype", "shape", "status", "kind", "reason")
_module_text = _words_text("module", "phase")
_result_text = _words_text("name", "dtype", "shape")


def new_rank_folder(out_dir: Path, rank: int) -> Path:
    """`rank0`, or `rank0-2` and so on: an earlier run is never overwritten."""
    folder = out_dir / f"rank{rank}"
    try:
        out_dir.mkdir(parents=True, exist_ok=True)
        matches = filter(None, (RANK_FOLDER.fullmatch(path.name) for path in out_dir.iterdir()))
        latest = max((int(match[2] or 1) for match in matches if int(match[1]) == rank), default=0)
        for attempt in itertools.count(latest + 1):
            folder = out_dir / (f"rank{rank}" if attempt == 1 else f"rank{rank}-{attempt}")
            try:
                folder.mkdir()
                break
            except FileExistsError:
                continue
    except OSError as error:
        if not is_disk_full(error):
            raise InputError(f"cannot write results to {out_dir}: {error.strerror}") from None
    return folder


def new_process_folder(rank_folder: Path, name: str) -> Path:
    """For a process that the job started: its name in multiprocessing, and a number if that is taken."""
    name = "process" if name == "MainProcess" else re.sub(r"[^\w-]", "_", name)[:100]
    for attempt in itertools.count(1):
        folder = rank_folder / PROCESSES / (name if attempt == 1 else f"{name}.{attempt}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        except OSError:
            pass  # The files will say so.
        break
    return folder


class RunWriter:
    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        self.folder = folder
        self._records, self._table = Stream(self.folder / RECORDS), Stream(self.folder / TABLE)
        # By identity: the locator hands out one tuple for each distinct stack.
        self._stacks: dict[int, tuple[int, Stack]] = {}
        self._rows: list[str] = []
        self._write({"type": "run", "format": FORMAT, "version": VERSION, **header})
        self._table.write_rows([_COLUMNS])

    @property
    def error(self) -> OSError | None:
        return self._records.error or self._table.error

    def write_call(self, call: Call, is_final: bool) -> None:
        """Unless the verdict is final, the table's rows wait for `write_reach`."""
        if len(self._stacks) >= _MAX_STACKS:
            self._stacks.clear()
        call_json, outputs, rows = self._texts(call)
        status = call.status
        rare = f'"replaced":true,"reaches":{_encode(call.reaches)},' if call.replaced else ""
        rare += '"self_checked":true,' * call.self_checked
        self._records.write(
            f'{{"type":"call","index":{call.index},"rank":{call.rank},"step":{call.step},"status":"{status}",'
            f'{call_json},"layouts":"{call.layouts}",{rare}"stack":{self._stack_id(call.stack)},'
            f'"forward_stack":{self._stack_id(call.forward_stack)},"outputs":[{outputs}]}}\n'
        )
        if is_final:
            self._rows.append(rows)
            if status != PASS or len(self._rows) >= _TABLE_BATCH:
                self._write_table()

    def write_reach(self, call: Call, *, is_final: bool) -> None:
        self._write({"type": "reach", "index": call.index, "reaches": call.reaches})
        if is_final:
            self._rows.append(self._texts(call)[2])
            self._write_table()

    def _texts(self, call: Call) -> tuple[str, str, str]:
        """The call's words and its outputs as JSON, and its rows of the table."""
        dump = call.dump and Path(call.dump).relative_to(self.folder).as_posix()
        # Put together by hand, at a third of the cost of the json and csv modules.
        call_json, call_csv = _call_text(
            call.phase, call.op, call.module, str(call.source or ""), call.device, call.inputs, dump
        )
        outputs, rows = [], ""
        for out in call.outputs:
            words = _output_text(out.name, out.dtype, out.shape, out.status, out.kind, out.reason)
            figures = _figures_text(out)
            error_map = f',"error_map":{_encode(out.error_map)}' if out.error_map else ""
            outputs.append(f"{{{words[0]},{figures[0]}{error_map}}}")
            rows += f"{call.rank},{call.index},{call.step},{call_csv},{words[1]},{figures[1]},{VERSION}\r\n"
        return call_json, ",".join(outputs), rows

    def write_module(self, module: str, step: int, phase: str, outputs: list[Output]) -> None:
        texts = [
            f'{{{_result_text(out.name, out.dtype, out.shape)[0]},"device":{_stats_text(out.device)[0]}}}'
            for out in outputs
        ]
        words = _module_text(module, phase)[0]
        self._records.write(f'{{"type":"module","step":{step},{words},"outputs":[{",".join(texts)}]}}\n')

    def _write_table(self) -> None:
        self._table.write("".join(self._rows))
        self._rows.clear()

    def write_settings(self, step: int, settings: dict[str, Any]) -> None:
        self._write({"type": "settings", "step": step, "values": settings})

    def write_skip(self, skip: Skip) -> None:
        self._write({"type": "skip", **vars(skip)})

    def close(self, skips: Iterable[Skip], notes: list[str], steps: int) -> None:
        for skip in skips:
            self.write_skip(skip)
        self._write({"type": "end", "notes": notes, "steps": steps})
        self._write_table()
        self._records.close()
        self._table.close()

    def _stack_id(self, stack: Stack) -> int | str:
        if not stack:
            return "null"
        if id(stack) not in self._stacks:
            self._stacks[id(stack)] = (len(self._stacks), stack)
            self._write({"type": "stack", "id": len(self._stacks) - 1, "frames": stack})
        return self._stacks[id(stack)][0]

    def _write(self, record: dict[str, Any]) -> None:
        self._records.write(_encode(record) + "\n")
