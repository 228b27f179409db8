"""Line charts as inline SVG. They are drawn inside training, where matplotlib is too slow."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape

# The plotting area inside a view box of 400 by 220.
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 384, 10, 182
_COLOURS = 6
_MOST_DOTS = 30

Point = tuple[float, float]


def short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:g}{suffix}"
    return f"{value:g}"


def percent(value: float) -> str:
    return f"{100 * value:g}%"


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    label: Callable[[float], str] = short

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def axis_over(
    low: float, high: float, label: Callable[[float], str] = short, *, exact: bool = False
) -> Axis:
    """An axis with round ticks, widened to the outer ones unless it is `exact`."""
    if high - low < 1e-12:
        high = low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    ticks = [i * gap for i in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
    if exact:
        return Axis(low, high, [tick for tick in ticks if low <= tick <= high], label)
    return Axis(ticks[0], ticks[-1], ticks, label)


@dataclass(frozen=True)
class Trace:
    points: Sequence[Point]
    name: str = ""
    filled: bool = False
    dots: bool = False


def chart(
    title: str,
    traces: Sequence[Trace],
    x: Axis,
    y: Axis,
    x_name: str,
    mark: tuple[float, str] | None = None,
) -> str:
    """A figure. `mark` is a named place on the x axis."""
    shapes = [_grid(x, y), _text((_LEFT + _RIGHT) / 2, _BOTTOM + 33, x_name)]
    shapes += [_trace(trace, i % _COLOURS, x, y) for i, trace in enumerate(traces)]
    keys = [
        f'<span class="key c{i % _COLOURS}">{escape(trace.name)}</span>'
        for i, trace in enumerate(traces)
        if trace.name
    ]
    if mark:
        shapes.append(f'<path class="mark" d="M{_across(x, mark[0]):.1f} {_TOP}V{_BOTTOM}"/>')
        keys.append(f'<span class="key dashed">{escape(mark[1])}</span>')
    return (
        f"<figure><figcaption><h3>{escape(title)}</h3>{''.join(keys)}</figcaption>"
        f'<svg viewBox="0 0 400 220" role="img" aria-label="{escape(title)}">'
        f"{''.join(shapes)}</svg></figure>"
    )


def _across(x: Axis, value: float) -> float:
    return _LEFT + (_RIGHT - _LEFT) * x.share(value)


def _down(y: Axis, value: float) -> float:
    return _BOTTOM - (_BOTTOM - _TOP) * y.share(value)


def _text(across: float, down: float, text: str, anchor: str = "middle") -> str:
    return f'<text x="{across:.1f}" y="{down:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _grid(x: Axis, y: Axis) -> str:
    rules = "".join(f"M{_LEFT} {_down(y, tick):.1f}H{_RIGHT}" for tick in y.ticks)
    rules += "".join(f"M{_across(x, tick):.1f} {_BOTTOM}v4" for tick in x.ticks)
    labels = [_text(_LEFT - 7, _down(y, tick) + 4, y.label(tick), "end") for tick in y.ticks]
    labels += [_text(_across(x, tick), _BOTTOM + 17, x.label(tick)) for tick in x.ticks]
    return f'<path class="rule" d="{rules}"/>{"".join(labels)}'


def _trace(trace: Trace, colour: int, x: Axis, y: Axis) -> str:
    places = [(_across(x, a), _down(y, b)) for a, b in trace.points]
    line = " ".join(f"{a:.1f},{b:.1f}" for a, b in places)
    shapes = [f'<polyline points="{line}"/>']
    if trace.filled:
        floor = f"{places[-1][0]:.1f},{_BOTTOM} {places[0][0]:.1f},{_BOTTOM}"
        shapes.insert(0, f'<polygon points="{line} {floor}"/>')
    if len(places) == 1 or (trace.dots and len(places) <= _MOST_DOTS):
        shapes += [
            f'<circle cx="{a:.1f}" cy="{b:.1f}" r="3">'
            f"<title>{point[0]:,.0f}: {escape(y.label(point[1]))}</title></circle>"
            for (a, b), point in zip(places, trace.points, strict=True)
        ]
    return f'<g class="c{colour}">{"".join(shapes)}</g>'
