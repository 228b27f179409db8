"""`trackers.json`: which run in MLflow and in Weights & Biases the jobs of a run folder report to.

The id is ours and not a server's, so it is stored before the first step even if a server is down.
"""

import uuid
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.system import atomic
from oneflow_face.system.text import read_text
from oneflow_face.training.reporting.interface import Run
from oneflow_face.training.reporting.metrics import Line, read_lines
from oneflow_face.weights.run_files import TRACKERS

_MOST_BYTES = 2**16


class Record(BaseModel):
    """The file's content, as the latest job left it."""

    format_version: Literal[1]
    id: str = Field(pattern=r"^[0-9a-f]{32}$")
    outputs: list[str]
    """`output` as it was given, and a local one also as an absolute path."""
    mlflow_uri: str | None
    wandb_project: str | None
    wandb_entity: str | None


@dataclass(frozen=True)
class TrackedRun:
    id: str
    name: str
    history: list[Line]
    """The lines of `metrics.jsonl` up to the step from which this job goes on."""
    abandoned: list[Line]
    """The lines that the last job wrote after that step. This job takes those steps again."""
    replaced_id: str | None
    """The id of an earlier run in the same output, which will never go on."""
    is_in_wandb: bool
    """True if the last job reported to the same run in Weights & Biases."""


def read_record(folder: Path) -> Record | None:
    path = folder / TRACKERS
    if not path.exists():
        return None
    try:
        return Record.model_validate_json(read_text(path, _MOST_BYTES))
    except ValidationError:
        raise UserError(
            f"{path} is damaged, or this version of oneflow-face did not write it. Restore it, "
            "or move it away to begin another run in the trackers."
        ) from None


def begin_tracked_run(run: Run) -> TrackedRun | None:
    """Continue the folder's tracked run, or begin another. Return None if no tracker needs one.

    Call this before `MetricsFile` drops the abandoned steps.
    """
    settings = run.settings
    is_tracked = settings.mlflow_uri or settings.wandb_project
    if not is_tracked and not (run.folder / TRACKERS).exists():
        return None
    outputs, last = _outputs(settings, run.folder), read_record(run.folder)
    if last and not set(outputs) & set(last.outputs):  # The run was copied or moved here.
        last = None
    lines = list(read_lines(run.folder)) if run.start_step else []
    # `overwrite=True resume=OTHER` starts at a later step too, but has removed the metrics.
    is_new = not run.start_step or (settings.overwrite and not lines)
    continued = None if is_new else last
    if continued and not is_tracked:
        return None
    record = Record(
        format_version=1,
        id=continued.id if continued else uuid.uuid4().hex,
        outputs=outputs,
        mlflow_uri=settings.mlflow_uri,
        wandb_project=settings.wandb_project,
        wandb_entity=settings.wandb_entity,
    )
    atomic.write_text(run.folder / TRACKERS, record.model_dump_json(indent=2) + "\n")
    if not is_tracked:
        return None
    return TrackedRun(
        id=record.id,
        name=PurePosixPath(outputs[0]).name.strip(".") or run.folder.resolve().name,
        history=[line for line in lines if line["step"] <= run.start_step],
        abandoned=[line for line in lines if line["step"] > run.start_step],
        replaced_id=last.id if last and is_new else None,
        is_in_wandb=continued is not None and _place_in_wandb(continued) == _place_in_wandb(record),
    )


def _outputs(settings: Settings, folder: Path) -> list[str]:
    """List the names of the run's output. A URL's local mirror differs between machines."""
    output = (settings.output or str(folder)).rstrip("/")
    return [output] if "://" in output else [output, str(folder.resolve())]


def _place_in_wandb(record: Record) -> tuple[str | None, str | None]:
    return record.wandb_entity, record.wandb_project
