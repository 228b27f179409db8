"""The demo: draw faces as a .rec set, convert it, train on it and verify the model."""

import logging
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.load import load_settings
from oneflow_face.data.datasets.pairing import draw_pairs
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.data.formats.recordio import records as recordio
from oneflow_face.demo.faces import draw_face
from oneflow_face.engines.select import check_engine
from oneflow_face.launch.launcher import run_job
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.training.job import train

log = logging.getLogger(__name__)

PAIR_SET = "unseen"
_PEOPLE, _SHOTS = 300, 12
_UNSEEN_PEOPLE, _UNSEEN_SHOTS, _PAIRS = 100, 4, 600


def run_demo(parent: Path, overrides: Sequence[str]) -> dict[str, Any]:
    """Run the demo in a new numbered folder under `parent`, and return the job's result."""
    folder = next(path for n in count(1) if not (path := parent / str(n)).exists())
    paths = [f"ofrecord_path={folder / 'data'}", f"output={folder / 'run'}"]
    settings = load_settings("demo", [*paths, *overrides])
    check_engine(settings)
    folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=folder) as rec:
        log.info("Drawing %d faces of %d people, as an MXNet .rec set.", _PEOPLE * _SHOTS, _PEOPLE)
        _draw_rec_set(Path(rec), settings.image_size)
        log.info("Converting it to OFRecord parts in %s.", folder / "data")
        convert([Path(rec)], folder / "data", num_parts=4)
    return run_job(train, settings, {"baseline": True})


def _draw_rec_set(folder: Path, size: int) -> None:
    people = np.repeat(np.arange(_PEOPLE), _SHOTS).tolist()
    faces = ((person, draw_face(person, shot, size)) for shot, person in enumerate(people))
    recordio.write_dataset(folder, faces, size)

    unseen = np.repeat(np.arange(_UNSEEN_PEOPLE), _UNSEEN_SHOTS)
    images = [
        draw_face(_PEOPLE + person, shot, size) for shot, person in enumerate(unseen.tolist())
    ]
    first, second, same = draw_pairs(unseen, _PAIRS, folds=10, seed=0)
    paired = np.column_stack([first, second]).ravel()
    write_bin(folder / f"{PAIR_SET}.bin", [images[image] for image in paired], same)
