"""The flame graph: phases, beneath them their models and modules, and beneath those the lines."""

import os
import zlib
from collections.abc import Iterator

from .._analyse.hotspots import Hotspot, by_line, grouped, time_in
from .._analyse.tree import Branch, module_tree
from .charts import WIDTH, Colours, escape, svg

_ROW = 20
_NARROWEST = 1.5
_LETTER = 7.0
_PHASE_COLOUR = "#9a9a9a"
_LINE_COLOUR = "#e3e3e3"


class _Flame:
    def __init__(self, whole: float) -> None:
        self.rows = 0
        self._whole = whole

    def _width(self, rows: list[Hotspot]) -> float:
        return WIDTH * time_in(rows) / self._whole

    def frame(
        self, x: float, depth: int, rows: list[Hotspot], label: str, tip: str, colour: str
    ) -> Iterator[str]:
        if (width := self._width(rows)) < _NARROWEST:
            return
        self.rows = max(self.rows, depth + 1)
        room = int((width - 6) / _LETTER)
        label = label if len(label) <= room else label[: room - 1] + "…" if room > 2 else ""
        # An inner svg cuts off a label whose letters are wider than we reckoned.
        yield (
            f'<svg x="{x:.2f}" y="{depth * _ROW}" width="{width - 0.5:.2f}" height="{_ROW - 1}" '
            f'class="frame"><title>{escape(tip)}: {time_in(rows) / self._whole:.1%}</title>'
            f'<rect width="100%" height="100%" fill="{colour}"/>'
            f'<text x="3" y="14">{escape(label)}</text></svg>'
        )

    def beneath(self, x: float, depth: int, branches: list[Branch], own: list[Hotspot]) -> Iterator[str]:
        for branch in branches:
            label = branch.label if branch.label == branch.kind else f"{branch.label} ({branch.kind})"
            # Modules of one class have one colour.
            colour = f"hsl({15 + zlib.crc32(branch.kind.encode(errors='replace')) % 40} 85% 72%)"
            yield from self.frame(x, depth, branch.rows, label, f"{branch.name} ({branch.kind})", colour)
            yield from self.beneath(x, depth + 1, branch.children, branch.own)
            x += self._width(branch.rows)
        for line, rows in by_line(own).items():
            label = f"{os.path.basename(line.file)}:{line.line} {line.function}"
            yield from self.frame(x, depth, rows, label, str(line), _LINE_COLOUR)
            x += self._width(rows)

    def phases(self, hotspots: list[Hotspot], colours: Colours) -> Iterator[str]:
        x = 0.0
        for phase, rows in grouped(hotspots, lambda row: row.phase).items():
            # Mixed with white, so that dark letters can be read on every phase's colour.
            colour = f"color-mix(in srgb, {colours.get(phase, _PHASE_COLOUR)} 55%, white)"
            yield from self.frame(x, 0, rows, phase, phase, colour)
            yield from self.beneath(x, 1, module_tree(rows), [row for row in rows if row.module is None])
            x += self._width(rows)


def flame_graph(hotspots: list[Hotspot], colours: Colours) -> str:
    flame = _Flame(time_in(hotspots))
    marks = list(flame.phases(hotspots, colours))
    return svg("Flame graph", flame.rows * _ROW, marks)
