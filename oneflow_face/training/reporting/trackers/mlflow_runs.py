"""Recording a run on an MLflow server: its settings and its figures, and never an artifact."""

import json
import os
import re
import socket
import time
from urllib.parse import urlsplit

# The client reads these as it is imported. Our thread repeats failed calls, and says that it does.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_DISABLE_AGENT_HINT", "true")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException
from mlflow.utils.credentials import get_default_host_creds
from mlflow.utils.rest_utils import http_request

import oneflow_face
from oneflow_face.config.secrets import MLFLOW_LOGIN_ADVICE
from oneflow_face.config.section import Mark
from oneflow_face.errors import UserError
from oneflow_face.training.reporting.interface import Outcome, Run
from oneflow_face.training.reporting.metrics import Series, series_of
from oneflow_face.training.reporting.redact import public_settings
from oneflow_face.training.reporting.trackers.tracked_run import TrackedRun

ID_TAG = "oneflow_face.id"
CHANGED_TAG = "oneflow_face.changed_settings"
CHECK_SECONDS = 5
_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "failed": "FAILED"}
_WRONG_TLS = r"CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|record layer failure"
# These three are the server's limits.
_MOST_POINTS_AT_ONCE = 1000
_LONGEST_NAME = 250
_LONGEST_VALUE = 5000


def check_server(uri: str, experiment: str) -> None:
    """Refuse an address that is shown to be wrong. Silence or a server's error may only be down."""
    try:
        socket.getaddrinfo(urlsplit(uri).hostname, None)
    except socket.gaierror as error:
        # Behind a proxy, only the proxy resolves names.
        is_proxied = any(name.lower().endswith("_proxy") for name in os.environ)
        if error.errno == socket.EAI_NONAME and not is_proxied:
            raise UserError(f"mlflow_uri={uri} names no known host. Check its spelling.") from None
    try:
        reply = http_request(
            get_default_host_creds(uri),
            "/api/2.0/mlflow/experiments/get-by-name",
            "GET",
            params={"experiment_name": experiment},
            max_retries=0,
            timeout=CHECK_SECONDS,
            raise_on_status=False,
        )
    except MlflowException as error:
        if found := re.search(_WRONG_TLS, str(error)):
            raise UserError(
                f"mlflow_uri={uri} has no TLS that can be trusted ({found[0]}). Check the scheme, "
                "or set MLFLOW_TRACKING_SERVER_CERT_PATH."
            ) from None
        return
    if reply.status_code >= 500 or reply.status_code in (408, 429):
        return
    if reply.status_code in (401, 403):
        raise UserError(
            f"mlflow_uri={uri} refuses this job (HTTP {reply.status_code}). Check the address and "
            f"the login. {MLFLOW_LOGIN_ADVICE}"
        )
    if not re.search(r'"experiment_id"|"RESOURCE_DOES_NOT_EXIST"', reply.text):
        raise UserError(
            f"mlflow_uri={uri} answers, but not as MLflow does (HTTP {reply.status_code}). Give "
            "the address of the server's front page."
        )
    if reply.json().get("experiment", {}).get("lifecycle_stage") == "deleted":
        raise UserError(
            f"the experiment {experiment!r} on {uri} is deleted. Restore it, or choose another "
            "mlflow_experiment."
        )


class MlflowRun:
    """Finds the run by its id tag, or creates it, and sends only the points that it lacks."""

    def __init__(self, run: Run, tracked: TrackedRun) -> None:
        self._client = client = MlflowClient(run.settings.mlflow_uri)
        name = run.settings.mlflow_experiment
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        if tracked.replaced_id:
            query = f"tags.`{ID_TAG}` = '{tracked.replaced_id}' and attributes.status = 'RUNNING'"
            for killed in client.search_runs([experiment], query):
                client.set_terminated(killed.info.run_id, "FAILED")
        if found := client.search_runs([experiment], f"tags.`{ID_TAG}` = '{tracked.id}'"):
            stored = found[0]
            client.update_run(stored.info.run_id, status="RUNNING")
        else:
            stored = client.create_run(experiment, tags={ID_TAG: tracked.id}, run_name=tracked.name)
        self._id = stored.info.run_id
        self._store_settings(run, stored.data.params)
        self._start_step = run.start_step
        self._last_steps = {each.key: each.step for each in stored.data.to_proto().metrics}
        self._abandoned = {key: set(points) for key, points in series_of(tracked.abandoned).items()}
        self._unsent: list[Metric] = []

    def write(self, series: Series) -> None:
        # A point keeps its time when a call is repeated, and so the server stores it only once.
        now = int(1000 * time.time())
        for name, points in series.items():
            key = metric_key(name)
            self._unsent += [
                Metric(key, value, now, step)
                for step, value in points
                if step > self._last_steps.get(key, -1) or self._differs(name, step, value)
            ]
        series.clear()
        while self._unsent:
            self._client.log_batch(self._id, self._unsent[:_MOST_POINTS_AT_ONCE], synchronous=True)
            del self._unsent[:_MOST_POINTS_AT_ONCE]

    def finish(self, outcome: Outcome, result: float | None) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome])

    def _differs(self, name: str, step: int, value: float) -> bool:
        """Return whether a step that is taken again gave another value than the first time."""
        return step > self._start_step and (step, value) not in self._abandoned.get(name, ())

    def _store_settings(self, run: Run, stored: dict[str, str]) -> None:
        """Store the settings as parameters. Those are fixed, so a tag holds later changes."""
        texts = {
            key: (value if isinstance(value, str) else json.dumps(value))[:_LONGEST_VALUE]
            for key, value in public_settings(run.settings).items()
        }
        changed = {
            key: text
            for key, text in texts.items()
            if stored.get(key, text) != text and key not in run.settings.marked(Mark.ONE_START)
        }
        self._client.log_batch(
            self._id,
            params=[Param(key, text) for key, text in texts.items() if key not in stored],
            tags=[
                RunTag("oneflow_face.version", oneflow_face.__version__),
                RunTag(CHANGED_TAG, json.dumps(changed)[:_LONGEST_VALUE]),
            ],
            synchronous=True,
        )


def metric_key(name: str) -> str:
    """Respell a figure's name as a plain relative path, as one odd name would fail a whole call."""
    parts = re.sub(r"[^\w./ -]", "_", name[-_LONGEST_NAME:]).split("/")
    return "/".join(re.sub(r"^\.", "_", part) for part in parts if part)
