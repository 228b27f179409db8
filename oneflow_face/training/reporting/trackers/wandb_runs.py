"""Recording a run in Weights & Biases: its settings and its figures, and nothing else."""

import netrc
import os
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

# The client reads this as it is imported.
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

import wandb

from oneflow_face.config.secrets import WANDB_KEY
from oneflow_face.config.settings import TrackerSettings
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.interface import Outcome, Run
from oneflow_face.training.reporting.metrics import Series
from oneflow_face.training.reporting.redact import public_settings, without_secrets
from oneflow_face.training.reporting.trackers.tracked_run import TrackedRun

# W&B drops a row whose own step is not the highest so far, as happens after a resume from an
# earlier checkpoint. So its step only counts rows, and this column is the charts' axis.
STEP = "step"
_EXIT_CODES = {"finished": 0, "failed": 1, "stopped": 255}


def start_client(settings: TrackerSettings) -> None:
    """Start W&B's helper process. Refuse a wrong name or address, and a missing login."""
    # `wandb.login` would write the key to ~/.netrc.
    os.environ.update(settings.wandb_variables())
    try:
        client = wandb.setup(_private_settings(settings)).settings
    except (wandb.Error, ValueError) as error:
        reason = without_secrets(" ".join(str(error).split()), settings.secrets())
        raise UserError(f"Weights & Biases cannot start: {reason}") from None
    if client.mode == "online" and not _has_login(client):
        raise UserError(
            f"wandb_project is set, but there is no login for {client.base_url}. Set {WANDB_KEY}, "
            "or WANDB_MODE=offline."
        )


class WandbRun:
    def __init__(self, run: Run, tracked: TrackedRun) -> None:
        start_client(run.settings)
        try:
            self._run = wandb.init(
                id=tracked.id,
                name=tracked.name,
                dir=os.getenv("WANDB_DIR") or run.folder,
                config=public_settings(run.settings),
                resume="allow",
                reinit="create_new",
                settings=_private_settings(run.settings),
            )
        except Exception:
            wandb.teardown()  # Otherwise the next attempt with this id never reaches the server.
            raise
        self._run.define_metric("*", step_metric=STEP)

    def write(self, series: Series) -> None:
        rows: dict[int, dict[str, float]] = {}
        for name, points in series.items():
            for step, value in points:
                rows.setdefault(step, {STEP: step})[name] = value
        # These calls only queue the rows. The helper process sends them, and repeats what fails.
        for step in sorted(rows):
            self._run.log(rows[step])
        series.clear()

    def finish(self, outcome: Outcome, result: float | None) -> None:
        self._run.summary["outcome"] = outcome
        self._run.finish(exit_code=_EXIT_CODES[outcome])


def _private_settings(settings: TrackerSettings) -> wandb.Settings:
    """Turn off all that the client gathers by itself: code, console, git, packages and host."""
    return wandb.Settings(
        project=settings.wandb_project,
        entity=settings.wandb_entity or os.getenv("WANDB_ENTITY"),
        console="off",
        host="",
        silent=True,
        save_code=False,
        disable_code=True,
        disable_git=True,
        disable_job_creation=True,
        label_disable=True,
        sagemaker_disable=True,
        sync_tensorboard=False,
        x_disable_machine_info=True,
        x_disable_meta=True,
        x_disable_stats=True,
        x_save_requirements=False,
    )


def _has_login(client: wandb.Settings) -> bool:
    """Look where the client will. Without a login it would prompt, from a thread of a rank."""
    if client.api_key or client.identity_token_file:
        return True
    with suppress(OSError, netrc.NetrcParseError):
        logins = netrc.netrc(Path(os.getenv("NETRC") or "~/.netrc").expanduser())
        return bool(logins.authenticators(urlsplit(client.base_url).netloc))
    return False
