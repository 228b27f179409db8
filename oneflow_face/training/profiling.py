"""The window of steps that the profiler traces."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from oneflow_face.engines.interface import Engine


class Profiler:
    """A run that resumes or stops inside the window traces the part that it takes."""

    def __init__(self, engine: Engine, steps: range, run_folder: Path, rank: int) -> None:
        self._engine, self._steps = engine, steps
        self._folder, self._rank = run_folder / "profile", rank
        self._tracing: ExitStack | None = None

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step in self._steps and self._tracing is None:
            path = self._folder / f"steps-{step}-{self._steps[-1]}-rank-{self._rank}.json"
            self._tracing = ExitStack()
            self._tracing.enter_context(self._engine.trace(path))
        yield
        if step + 1 not in self._steps:
            self.close()

    def close(self) -> None:
        if self._tracing is not None:
            self._tracing.close()
