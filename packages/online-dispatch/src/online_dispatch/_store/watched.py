"""The file of a watched run. docs/online-dispatch-formats.md describes it."""

import json
import math
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from .._errors import InputError
from .._records import Alarm, StepFigures
from .reader import SavedRank, records_in
from .streams import Stream
from .writer import VERSION, WATCH_FORMAT, WATCHED

TOTALS = ("loss", "gradient", "update")
FIGURES = ("activations", "gradients", "updates")
_ALARM_FIELDS = {item.name for item in fields(Alarm)}
_encode = json.JSONEncoder(separators=(",", ":")).encode


def _text(value: float | None, digits: int = 4) -> str:
    """JSON has neither NaN nor infinity, so those are strings."""
    return "null" if value is None else f"{value:.{digits}g}" if math.isfinite(value) else f'"{value}"'


class WatchWriter:
    def __init__(self, folder: Path, header: dict[str, Any]) -> None:
        self._stream = Stream(folder / WATCHED)
        self._columns: dict[str, int] = {}
        self.write({"type": "run", "format": WATCH_FORMAT, "version": VERSION, **header})

    def write(self, record: dict[str, Any]) -> None:
        self._stream.write(_encode(record) + "\n")

    def write_step(self, step: StepFigures) -> None:
        tables, columns = [getattr(step, name) for name in FIGURES], self._columns
        if new := [
            name for name in dict.fromkeys(name for table in tables for name in table) if name not in columns
        ]:
            columns |= {name: len(columns) + position for position, name in enumerate(new)}
            self.write({"type": "modules", "names": new})
        totals = ",".join(f'"{name}":{_text(getattr(step, name), 7)}' for name in TOTALS)
        rows = ",".join(
            f'"{name}":[{",".join([_text(table.get(column)) for column in columns] if table else ())}]'
            for name, table in zip(FIGURES, tables, strict=True)
        )
        self._stream.write(f'{{"type":"step","step":{step.step},{totals},{rows}}}\n')

    def close(self, steps: int) -> None:
        self.write({"type": "end", "steps": steps})
        self._stream.close()


def steps_of(saved: SavedRank) -> Iterator[StepFigures]:
    columns: list[str] = []
    for record in records_in(saved.path, ("modules", "step")):
        try:
            if record["type"] == "modules":
                columns += map(str, record["names"])
                continue
            step = StepFigures(int(record["step"]))
            for name in TOTALS:
                setattr(step, name, None if record[name] is None else float(record[name]))
            for name in FIGURES:
                pairs = zip(columns, record[name], strict=False)
                setattr(step, name, {column: float(value) for column, value in pairs if value is not None})
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{saved.path}: damaged record ({error!r})") from None
        yield step


def alarms_of(saved: SavedRank) -> list[Alarm]:
    try:
        records = records_in(saved.path, ("alarm",))
        alarms = [Alarm(**{key: record[key] for key in record.keys() & _ALARM_FIELDS}) for record in records]
    except TypeError as error:
        raise InputError(f"{saved.path}: damaged record ({error!r})") from None
    for alarm in alarms:
        alarm.kept = alarm.kept and str(saved.path.parent / alarm.kept)
    return alarms
