"""msprobe's folder and its two CSV files: their names, and reading them with or without a header."""

import codecs
import csv
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path

from .._errors import InputError
from .._records import FAIL, PASS, WARN, Call, Output, Stats, flag

RESULT_PREFIX = "accuracy_checking_result_"
DETAILS_PREFIX = "accuracy_checking_details_"
RESULT_COLUMNS = ("API name", "Forward Test Success", "Backward Test Success", "Message")
DETAILS_COLUMNS = (
    *("Npu Name", "Bench Dtype", "NPU Dtype", "Shape", "error_balance", "max_abs_diff", "max_abs_idx"),
    *("max_rel_diff", "max_rel_idx", "eb_thd", "error_thd", "Status", "Message"),
)
_FOLDER = re.compile(r"msprobe_(?:.*_)?rank(\d+)_(\d+)")
_NAME = re.compile(r"(?P<call>(?P<op>\w+)_\d+_output)(?:\.forward\.output\.(?P<position>[\d.]+))?")
_FINDING = re.compile(r"(warn|fail) \(([\w-]+)\): (.*)", re.DOTALL)


def message(output: Output) -> str:
    """The Message cell. It tells a warning from a pass, for which the format has no column."""
    return "" if output.status == PASS else f"{output.status} ({output.kind}): {output.reason}"


def find_runs(path: Path) -> dict[int, Path]:
    """By rank: a CSV file, a folder of results, or the latest such folders inside `path`."""
    if path.is_file() or _tables_in(path):
        match = _FOLDER.fullmatch((path.parent if path.is_file() else path).resolve().name)
        return {int(match[1]) if match else 0: path}
    matches = (_FOLDER.fullmatch(folder.name) for folder in path.iterdir() if _tables_in(folder))
    runs = sorted((int(match[1]), match[2], match[0]) for match in matches if match)
    return {rank: path / name for rank, _, name in runs}


def _tables_in(folder: Path) -> list[Path]:
    """The latest result table, then the latest details table."""
    found = (sorted(folder.glob(f"{prefix}*.csv")) for prefix in (RESULT_PREFIX, DETAILS_PREFIX))
    return [paths[-1] for paths in found if paths]


def read_calls(path: Path, rank: int) -> Iterator[Call]:
    first, *others = (_calls_in(table) for table in ([path] if path.is_file() else _tables_in(path)))
    details = others[0] if others else iter(())
    pending = next(details, None)
    # The result table lists every call. The details have more to say on most, in the same order.
    for index, (name, op, outputs) in enumerate(first):
        if pending and pending[0] == name:
            outputs, pending = pending[2], next(details, None)
        yield Call(index, op, outputs, rank=rank)


def _calls_in(path: Path) -> Iterator[tuple[str, str, list[Output]]]:
    for (name, op), rows in itertools.groupby(_outputs_in(path), key=lambda row: row[:2]):
        yield name, op, [output for _, _, output in rows]


def _rows(path: Path) -> Iterator[tuple[int, list[str], str]]:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig", errors="replace", newline="") as file:
        # A spreadsheet may have saved it with another separator. The first cell never holds one.
        found = re.search(r"(?:_output[\w.]*|name)[\"' ]*([,;\t|])", file.read(1 << 16), re.IGNORECASE)
        file.seek(0)
        reader = csv.reader(file, delimiter=found[1] if found else ",", skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and not cells[0].startswith(("sep=", "#")):
                    yield reader.line_num, cells, reader.dialect.delimiter
        except csv.Error as error:
            raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def _outputs_in(path: Path) -> Iterator[tuple[str, str, Output]]:
    header: list[str] = []
    for line, cells, separator in _rows(path):
        lowered = [cell.lower() for cell in cells]
        if "npu name" in lowered or "api name" in lowered:
            header = lowered
            continue
        columns = RESULT_COLUMNS if ".forward." not in cells[0] else DETAILS_COLUMNS
        row = dict(zip(header or map(str.lower, columns), cells, strict=False))
        try:
            name = _NAME.fullmatch(row.get("npu name") or row.get("api name", ""))
            if not name:
                raise ValueError(f"{cells[0]!r} is not a name such as add_1_output; is this msprobe's CSV?")
            yield name["call"], name["op"], _output(row, name["position"], separator)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None


def _output(row: dict[str, str], position: str | None, separator: str) -> Output:
    def number(column: str) -> float | None:
        text = row.get(column, "")
        try:
            value = float((text if separator == "," else text.replace(",", ".")) or "nan")
        except ValueError:
            raise ValueError(f"{column} is {text!r}, which is not a number") from None
        return value if math.isfinite(value) else None

    success = row.get("status") or row.get("forward test success", "")
    if success.lower() not in ("true", "false"):
        raise ValueError(f"the status is {success!r}, not True or False")
    name = "output" if position is None else f"output[{position}]"
    shape = tuple(map(int, re.findall(r"\d+", row.get("shape", ""))))
    output = Output(name, row.get("npu dtype", "").removeprefix("torch."), shape, Stats(), Stats())
    output.max_abs_error, output.max_rel_error = number("max_abs_diff"), number("max_rel_diff")
    if output.max_abs_error is not None:
        threshold = number("error_thd")
        output.ratio = output.max_abs_error / threshold if threshold else None
    finding = _FINDING.fullmatch(row.get("message", ""))
    if success.lower() == "false":
        kind, reason = finding.group(2, 3) if finding else ("mismatch", row.get("message", ""))
        flag(output, FAIL, kind, reason or "msprobe found it beyond its thresholds")
    elif finding:
        flag(output, WARN, finding[2], finding[3])
    return output
