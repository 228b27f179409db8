import logging
import os
import socket
from pathlib import Path

import numpy as np
import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.pairs import packed_pairs
from oneflow_face.data.formats.pairs import PairSet
from oneflow_face.demo.faces import draw_face
from oneflow_face.evaluation.protocols.ten_fold import VerificationScore
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.training.reporting.fanout import open_reporters
from oneflow_face.training.reporting.interface import Progress, Run

# The trackers' clients read these as they are imported, and MLflow's server inherits them.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", WANDB_ERROR_REPORTING="false")


@pytest.fixture
def port():
    """A loopback port that refuses connections, and that no other program is given."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "run").mkdir()
    return tmp_path / "run"


@pytest.fixture
def start(folder):
    """Open the reporters of a run of 100 steps in `folder`."""
    opened = []

    def start(start_step=0, last_step=100, folder=folder, **settings):
        opened.append(open_reporters(Run(Settings(**settings), folder, start_step, last_step, 50)))
        return opened[-1]

    yield start
    for reporter in opened:
        reporter.close("stopped")


@pytest.fixture
def at():
    """The progress at a step, where the loss is 100 / step."""

    def at(step, **changes):
        usual = {"loss": 100 / step, "lr": 0.1, "images_per_s": 256.0, "data_wait": 0.01}
        return Progress(step=step, epoch=step / 50, **(usual | {"skipped": 0} | changes))

    return at


@pytest.fixture(scope="session")
def score():
    """40 pairs, of which pair 4 (same) and pair 7 (different) are judged wrongly."""
    same = np.arange(40) % 2 == 0
    cosines = np.where(same, 0.7, 0.0) + np.linspace(0, 0.1, 40)
    cosines[4], cosines[7] = -0.2, 0.95
    images = [draw_face(index, 0, 96) for index in range(80)]
    pairs = PairSet("faces", images, same)
    return VerificationScore(
        pairs=packed_pairs(pairs, Path("faces")), cosines=cosines, health=Health(10.0, 0.9, 0)
    )


@pytest.fixture
def messages(monkeypatch):
    """The package's log records."""
    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logger = logging.getLogger("oneflow_face")
    monkeypatch.setattr(logger, "handlers", [handler])
    level = logger.level
    logger.setLevel(logging.DEBUG)
    yield records
    logger.setLevel(level)


@pytest.fixture
def warned(messages):
    return lambda: [each.getMessage() for each in messages if each.levelno >= logging.WARNING]
