"""Line charts, which `figures.html` draws. Matplotlib is too slow to run inside training."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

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
    """Make an axis with round ticks. Unless it is `exact`, it is widened to the outer ticks."""
    if high - low < 1e-12:
        high = low + 1
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * 0.999)
    ticks = [i * gap for i in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
    if exact:
        return Axis(low, high, [tick for tick in ticks if low <= tick <= high], label)
    return Axis(ticks[0], ticks[-1], ticks, label)


def rate_axis(lowest: float) -> Axis:
    """Make an axis for log10 of rates, from the power of ten below `lowest` up to 100%."""
    low = min(-1, math.floor(math.log10(lowest) + 1e-9))

    def label(exponent: float) -> str:
        return percent(10.0**exponent) if exponent >= -4 else f"1e{exponent:.0f}"

    return Axis(low, 0, range(0, low - 1, -1 if low >= -6 else -2), label)


@dataclass(frozen=True)
class Trace:
    points: Sequence[Point]
    name: str = ""
    filled: bool = False
    dots: bool = False


def outline(counts: np.ndarray, edges: np.ndarray, name: str = "") -> Trace:
    """Trace the outline of a histogram, from what `np.histogram` returns."""
    corners = zip(np.repeat(edges, 2)[1:-1], np.repeat(counts, 2), strict=True)
    return Trace(list(corners), name, filled=True)


@dataclass(frozen=True)
class Chart:
    title: str
    traces: Sequence[Trace]
    x: Axis
    y: Axis
    x_name: str
    mark: tuple[float, str] | None = None
    """A named place on the x axis."""

    # The plotting area inside a view box of 400 by 220.
    left, right, top, bottom = 46, 384, 10, 182

    def across(self, value: float) -> str:
        return f"{self.left + (self.right - self.left) * self.x.share(value):.1f}"

    def down(self, value: float) -> str:
        return f"{self.bottom - (self.bottom - self.top) * self.y.share(value):.1f}"

    def line(self, trace: Trace) -> str:
        return " ".join(f"{self.across(x)},{self.down(y)}" for x, y in trace.points)
