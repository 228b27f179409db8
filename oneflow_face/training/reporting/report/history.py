"""A run's curves, in a size that does not grow with the run."""

from dataclasses import dataclass

from oneflow_face.training.reporting.metrics import Line, figures_of

MOST_POINTS = 400


@dataclass
class _Bucket:
    count: int = 0
    steps: float = 0
    values: float = 0


class Curve:
    """Points that are averaged in twos whenever there are too many."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self.span = 1
        """How many reports one point stands for."""
        self.first = self.last = (0, 0.0)
        self.best = (0, -float("inf"))

    def add(self, step: int, value: float) -> None:
        if not self._buckets:
            self.first = step, value
        elif step == self.last[0]:
            return  # A resumed run may score its first step again.
        self.last = step, value
        if value > self.best[1]:
            self.best = self.last
        if not self._buckets or self._buckets[-1].count == self.span:
            if len(self._buckets) == MOST_POINTS:
                self._halve()
            self._buckets.append(_Bucket())
        bucket = self._buckets[-1]
        bucket.count += 1
        bucket.steps += step
        bucket.values += value

    def points(self) -> list[tuple[float, float]]:
        return [(each.steps / each.count, each.values / each.count) for each in self._buckets]

    def _halve(self) -> None:
        self.span *= 2
        self._buckets = [
            _Bucket(self.span, a.steps + b.steps, a.values + b.values)
            for a, b in zip(self._buckets[::2], self._buckets[1::2], strict=True)
        ]


class History:
    """The lines of `metrics.jsonl` as curves."""

    def __init__(self) -> None:
        self.step = 0
        self.training: dict[str, Curve] = {}
        self.validation: dict[str, dict[str, Curve]] = {}

    def add(self, line: Line) -> None:
        self.step = max(self.step, line["step"])
        curves = self.validation.setdefault(line["set"], {}) if "set" in line else self.training
        for key, value in figures_of(line).items():
            if key not in curves:
                curves[key] = Curve()
            curves[key].add(line["step"], value)
