"""TensorBoard's event file, written with TensorBoard's own encoders and no framework."""

import io
import json
import time
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from oneflow_face.system import atomic
from oneflow_face.training.reporting.interface import Outcome, Run
from oneflow_face.training.reporting.metrics import Series
from oneflow_face.training.reporting.redact import public_settings
from oneflow_face.weights.run_files import TENSORBOARD


class EventFile:
    def __init__(self, run: Run) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        self._path = run.folder / TENSORBOARD / f"events.out.tfevents.{time.time():.6f}"
        self._path.parent.mkdir(exist_ok=True)
        self._step = start = run.start_step
        settings = json.dumps(public_settings(run.settings), indent=2, ensure_ascii=False)
        self._append(
            [
                Event(file_version="brain.Event:2"),
                # This hides the steps that an earlier attempt took after the checkpoint.
                Event(step=start and start + 1, session_log=SessionLog(status=SessionLog.START)),
                Event(step=start, summary=_text("settings", settings)),
            ]
        )

    def write(self, series: Series) -> None:
        values: dict[int, list[Any]] = {}
        for name, points in series.items():
            for step, value in points:
                values.setdefault(step, []).append(Summary.Value(tag=name, simple_value=value))
        if values:
            self._append([Event(step=s, summary=Summary(value=values[s])) for s in sorted(values)])
            self._step = max(values)
            series.clear()

    def finish(self, outcome: Outcome, result: float | None) -> None:
        self._append([Event(step=self._step, summary=_text("outcome", outcome))])

    def _append(self, events: list[Any]) -> None:
        data = io.BytesIO()
        records = RecordWriter(data)
        for event in events:
            event.wall_time = time.time()
            records.write(event.SerializeToString())
        with atomic.writing_to(self._path), self._path.open("ab") as file:
            file.write(data.getvalue())


def _text(tag: str, text: str) -> Any:
    # TensorBoard renders Markdown, in which indented lines are plain text.
    return text_pb(tag, "".join(f"    {line}\n" for line in text.splitlines()))
