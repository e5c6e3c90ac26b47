"""Charts as SVG, with no script. Hovering shows a mark's figures."""

import html
import math
from collections.abc import Iterator

from .._analyse.series import Group
from .content import printable

WIDTH = 960
_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 220, 64, 12, 22, 24
_PLOT_WIDTH, _PLOT_HEIGHT = WIDTH - _LEFT - _RIGHT, _HEIGHT - _TOP - _BOTTOM
_ROW = 24

Colours = dict[str, str]


def escape(text: str) -> str:
    return html.escape(printable(text))


def svg(label: str, height: int, marks: list[str]) -> str:
    return (
        f'<svg role="img" aria-label="{escape(label)}" viewBox="0 0 {WIDTH} {height}">{"".join(marks)}</svg>'
    )


def _text(x: float, y: float, words: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _box(x: float, y: float, width: float, height: float, colour: str, tip: str = "") -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}" fill="{colour}"'
    return f"<rect {place}><title>{escape(tip)}</title></rect>" if tip else f"<rect {place}/>"


def _ticks(top: float) -> list[float]:
    """From zero to at least `top`, in a few round steps."""
    top = top if top > 0 else 1
    unit = 10.0 ** math.floor(math.log10(top / 4))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * 5 >= top)
    return [step * index for index in range(math.ceil(top / step) + 1)]


class _Plot:
    """Steps from left to right."""

    def __init__(self, first: int, last: int, top: float, unit: str) -> None:
        self._first, self._steps, self._ticks, self._unit = first, max(last + 1 - first, 1), _ticks(top), unit

    def x(self, step: float) -> float:
        return _LEFT + _PLOT_WIDTH * (step - self._first) / self._steps

    def y(self, value: float) -> float:
        return _TOP + _PLOT_HEIGHT * (1 - value / self._ticks[-1])

    def axes(self) -> Iterator[str]:
        yield _text(_LEFT - 6, 11, self._unit, "end")
        for tick in self._ticks:
            yield f'<path class="grid" d="M{_LEFT} {self.y(tick):.1f}h{_PLOT_WIDTH}"/>'
            yield _text(_LEFT - 6, self.y(tick) + 4, f"{tick:g}", "end")
        every = max(int(_ticks(self._steps)[1]), 1)
        for step in range(-(-self._first // every) * every, self._first + self._steps, every):
            yield _text(min(self.x(step + 0.5), WIDTH - 40), _HEIGHT - 6, f"step {step}", "middle")


def _title(group: Group) -> str:
    return f"step {group.first}" if group.first == group.last else f"steps {group.first} to {group.last}"


def step_times(label: str, groups: list[Group], top: float, colours: Colours) -> str:
    """Stacked bars. Where a bar is the mean of several steps, a dash marks the longest."""
    plot = _Plot(groups[0].first, groups[-1].last, top, "ms")
    marks = list(plot.axes())
    for group in groups:
        left = plot.x(group.first)
        width, level = max((plot.x(group.last + 1) - left) * 0.88, 0.5), 0.0
        for name, colour in colours.items():
            if time := group.milliseconds.get(name):
                level += time
                tip = f"{_title(group)}: {name} {time:.3f} ms"
                marks.append(_box(left, plot.y(level), width, plot.y(0) - plot.y(time), colour, tip))
        if group.first != group.last:
            tip = f"{_title(group)}: the longest took {group.longest_ms:.3f} ms"
            marks.append(_box(left, plot.y(group.longest_ms) - 1, width, 2, "currentColor", tip))
    return svg(label, _HEIGHT, marks)


def side_by_side(ranks: dict[int, dict[str, float]], colours: Colours) -> str:
    """A bar for each rank, of its mean step."""
    longest = max(sum(times.values()) for times in ranks.values()) or 1
    marks = []
    for row, (rank, times) in enumerate(ranks.items()):
        left, y = float(_LEFT), row * _ROW
        marks.append(_text(_LEFT - 6, y + 14, f"rank {rank}", "end"))
        for name, colour in colours.items():
            if time := times.get(name):
                width = (_PLOT_WIDTH - 80) * time / longest
                marks.append(_box(left, y, width, _ROW - 5, colour, f"rank {rank}: {name} {time:.3f} ms"))
                left += width
        marks.append(_text(left + 6, y + 14, f"{sum(times.values()):.1f} ms", "start"))
    return svg("Ranks side by side", len(ranks) * _ROW, marks)


def memory(place: str, ranks: dict[str, list[Group]], colours: Colours) -> str:
    """A line for each rank."""
    groups = [group for each in ranks.values() for group in each]
    top = max(group.megabytes[place] for group in groups)
    plot = _Plot(min(group.first for group in groups), max(group.last for group in groups), top, "MB")
    marks = list(plot.axes())
    for name, own in ranks.items():
        points = [(plot.x((each.first + each.last + 1) / 2), plot.y(each.megabytes[place])) for each in own]
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
        marks.append(f'<polyline points="{line}" stroke="{colours[name]}"/>')
        for (x, y), each in zip(points, own, strict=True):
            tip = f"{name}, {_title(each)}: {each.megabytes[place]:.1f} MB"
            marks.append(_box(x - 1.5, y - 1.5, 3, 3, colours[name], tip))
    return svg(f"{place.capitalize()} memory", _HEIGHT, marks)
