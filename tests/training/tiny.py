"""The smallest real training job, and ways to look at what it leaves."""

import json

import numpy as np
import safetensors.numpy

from oneflow_face.config.settings import Settings
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.demo.faces import draw_face
from oneflow_face.distributed.context import RankContext
from oneflow_face.training.job import train

TINY = {
    "network": "y1",
    "net_blocks": [1, 1, 1, 1],
    "image_size": 16,
    "embedding_size": 16,
    "batch_size": 4,
    "graph": False,
    "device": "cpu",
    "precision": "fp32",
    "log_every": 1,
}
SYNTHETIC = TINY | {"use_synthetic_data": True, "num_classes": 11, "num_image": 40}


def train_here(output, **settings):
    return train(Settings(**SYNTHETIC | settings, output=str(output)), RankContext(), {})


def words(settings):
    """As a command line has them."""
    return ["train", "base", *(f"{key}={value}" for key, value in settings.items())]


def write_faces(folder, people, shots, damaged=None):
    """One part. `damaged` maps a record's number to what becomes of its image."""
    (folder / "train").mkdir(parents=True)
    with (folder / "train" / "part-00000").open("wb") as part:
        for record in range(people * shots):
            image = draw_face(*divmod(record, shots), 16)
            image = (damaged or {}).get(record, bytes)(image)
            part.write(encode_record({"encoded": image, "label": record // shots}))
    return str(folder)


def logged(run):
    """The training lines of metrics.jsonl, by step."""
    path = run / "metrics.jsonl"
    whole = path.read_text().split("\n")[:-1] if path.exists() else []
    return {line["step"]: line for line in map(json.loads, whole) if "loss" in line}


def saved_steps(run):
    names = (path.name.removeprefix("step-") for path in run.glob("checkpoints/*"))
    return sorted(int(name) for name in names if name.isdigit())


def saved_arrays(run, step):
    """Everything in a checkpoint, with the head's files joined, read without the package."""
    folder, arrays = run / "checkpoints" / f"step-{step}", {}
    for name in ("backbone", "optimiser"):
        arrays |= safetensors.numpy.load_file(folder / f"{name}.safetensors")
    paths = sorted(folder.glob("head-*"), key=lambda path: int(path.name.split("-")[1]))
    head = [safetensors.numpy.load_file(path) for path in paths]
    return arrays | {name: np.concatenate([rows[name] for rows in head]) for name in head[0]}


def assert_same_state(run, other, step):
    ours, theirs = saved_arrays(run, step), saved_arrays(other, step)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []
