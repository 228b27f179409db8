"""`metrics.jsonl`: one JSON object a line, for each logging step and each validation."""

import errno
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from oneflow_face.evaluation.interface import Score
from oneflow_face.system import atomic
from oneflow_face.training.reporting.interface import Outcome, Progress, Reporter, Run
from oneflow_face.weights.run_files import METRICS

VERSION = 1

Line = dict[str, Any]
Series = dict[str, list[tuple[int, float]]]
"""Each figure's (step, value) points, by a name such as `train/loss` or `lfw/accuracy`."""


def progress_line(progress: Progress) -> Line:
    line = asdict(progress)
    if progress.teacher_loss is None:
        del line["teacher_loss"]
    return _finite(line)


def validation_lines(
    step: int, scores: Mapping[str, Score], scored: Collection[tuple[int, str]] = ()
) -> list[Line]:
    """Return a line for each set, but none for a (step, set) that is already in `scored`.

    A resumed job may validate its first step again, which must not be recorded twice.
    """
    return [
        _finite({"step": step, "set": name, **score.summary()})
        for name, score in scores.items()
        if (step, name) not in scored
    ]


def figures_of(line: Line) -> dict[str, float]:
    numbers = {key: float(value) for key, value in line.items() if isinstance(value, int | float)}
    return {key: value for key, value in numbers.items() if key not in ("step", "version")}


def series_of(lines: Iterable[Line]) -> Series:
    series: Series = {}
    for line in lines:
        for key, value in figures_of(line).items():
            series.setdefault(f"{line.get('set', 'train')}/{key}", []).append((line["step"], value))
    return series


def _finite(line: Line) -> Line:
    """Replace NaN and infinity with None, because JSON has neither."""
    return {
        key: None if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in line.items()
    }


def read_lines(folder: Path) -> Iterator[Line]:
    """Yield the valid lines of a run's `metrics.jsonl`, if that file exists."""
    path = folder / METRICS
    if not path.exists():
        return
    with path.open("rb") as file:
        for text in file:
            try:
                line = json.loads(text)
            except ValueError:
                continue
            if isinstance(line, dict) and isinstance(line.get("step"), int):
                yield _finite(line)


def _encode(line: Line) -> str:
    return json.dumps({**line, "version": VERSION}, allow_nan=False) + "\n"


class MetricsFile(Reporter):
    """Appends to the file, after dropping the steps that a resumed run will take again."""

    def __init__(self, run: Run) -> None:
        self._path = run.folder / METRICS
        self._unwritten: list[Line] = []
        self.scored: set[tuple[int, str]] = set()
        with atomic.replacing(self._path) as temporary, temporary.open("w") as file:
            for line in read_lines(run.folder) if run.start_step else ():
                if line["step"] <= run.start_step:
                    file.write(_encode(line))
                    if "set" in line:
                        self.scored.add((line["step"], line["set"]))

    def progress(self, progress: Progress) -> None:
        self._append([progress_line(progress)])

    def validation(self, step: int, scores: Mapping[str, Score]) -> None:
        self._append(validation_lines(step, scores, self.scored))

    def close(self, outcome: Outcome) -> None:
        self._append([])
        atomic.sync(self._path)

    def _append(self, lines: list[Line]) -> None:
        """Append the lines. If that fails, as on a full disk, keep them for the next call."""
        self._unwritten += lines
        with atomic.writing_to(self._path), self._path.open("ab", buffering=0) as file:
            end = file.tell()
            data = "".join(map(_encode, self._unwritten)).encode()
            if file.write(data) < len(data):
                # Half a line would spoil the next one too.
                file.truncate(end)
                raise OSError(errno.ENOSPC, "the disk is full")
        self._unwritten = []
