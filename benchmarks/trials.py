"""Short training runs on two small real sets, for the scripts that compare settings.

A trial either tunes or tests. One that tunes trains without a quarter of the training set's people,
and is scored on those. One that tests trains on all of them, and is scored on the test set.
"""

import argparse
import hashlib
import json
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import oneflow_face
from oneflow_face.config.load import load_settings
from oneflow_face.config.settings import Settings, ValidationSettings
from oneflow_face.data.datasets.open import find_source
from oneflow_face.distributed.context import RankContext
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.evaluation.validation import open_validation, score_sets
from oneflow_face.inference.model import open_model
from oneflow_face.launch.rank import set_up_rank_memory
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.training.job import train
from oneflow_face.weights.source import ModelSource

SEEDS = (0, 1, 2)
RATES = [float(f"{digit}e{power}") for power in range(-5, 5) for digit in (1, 3)]
SCORED_IMAGES_EACH = 4
"""More would let the few people with many photos decide the score."""

COMMON = {
    "network": "slim",
    "image_size": 32,
    "embedding_size": 128,
    "loss": "cosface",
    "loss_s": 16,
    "batch_size": 128,
    "lr_schedule": "polynomial",
    "graph": False,
    "num_threads": 1,
    "decode_threads": 1,
}
OF_SET: dict[str, dict[str, Any]] = {
    "faces": {"aug_level": 3, "aug_strength": 0.4, "max_random_scale": 1.2},
    "omniglot": {"mirror": False},
}


class Result(NamedTuple):
    accuracy: float
    seconds: float
    """The CPU time of the training, with its decoding."""


@dataclass(frozen=True)
class Trial:
    data: str
    settings: dict[str, Any]
    tunes: bool = True

    def with_settings(self, **settings: Any) -> "Trial":
        return replace(self, settings=self.settings | settings)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work", type=Path, help="Finished trials are kept here.")
    parser.add_argument("--faces", type=Path, help="A dataset with the pair set lfw_dev.")
    parser.add_argument("--omniglot", type=Path, help="A folder with train/ and test/.")
    parser.add_argument("--workers", type=int, default=2, help="Trials at once, a core each.")


class Trials:
    """Runs trials side by side, and never repeats one that WORK already holds."""

    def __init__(self, arguments: argparse.Namespace, run: Callable[..., Result]) -> None:
        self.work, self._run = arguments.work.absolute(), run
        self.sets = [name for name in OF_SET if getattr(arguments, name)]
        (self.work / "trials").mkdir(parents=True, exist_ok=True)
        for name in self.sets:
            if not (self.work / name).exists():
                _prepare(name, getattr(arguments, name), self.work / name)
        self._pool = ProcessPoolExecutor(arguments.workers, get_context("spawn"), _set_up_worker)

    def results(self, trials: Iterable[Trial]) -> list[Result]:
        started = [self._pool.submit(_recall, self._run, self.work, trial) for trial in trials]
        return [each.result() for each in started]

    def best_rate(self, at: Callable[[float], Trial], first: float) -> float:
        """Climb from `first`, to a rate that beats both of its neighbours."""
        while True:
            place = RATES.index(first)
            near = [first, RATES[place - 1], RATES[place + 1]]
            results = self.results(map(at, near))
            best = near[int(np.argmax([each.accuracy for each in results]))]
            if best == first:
                return best
            first = best


def described(results: Sequence[Result]) -> str:
    """Give the mean accuracy, each seed's, and the median time."""
    accuracies, seconds = np.transpose(results)
    each = ", ".join(f"{accuracy:.3f}" for accuracy in accuracies)
    return f"{accuracies.mean():.3f} ({each}) in {np.median(seconds):.1f} s"


def on_images(work: Path, trial: Trial, output: Path) -> Result:
    """Train on one thread. The accuracy is lfw_dev's, or else one minus the equal error rate."""
    folder = work / trial.data
    settings = COMMON | OF_SET[trial.data] | trial.settings
    settings |= {
        "ofrecord_path": str(folder / ("rest" if trial.tunes else "all")),
        "output": str(output),
        "overwrite": True,
        "warmup_epoch": settings.get("warmup_epoch", settings["num_epoch"] / 10),
        "checkpoint_every_epochs": settings["num_epoch"],
    }
    config = output.with_suffix(".config.json")
    config.write_text(json.dumps(settings))
    start = time.process_time()
    train(load_settings(config, {}), RankContext(), {})
    seconds = time.process_time() - start
    if trial.data == "faces" and not trial.tunes:
        accuracy = _ten_fold_accuracy(
            output, folder / "all" / "lfw_dev.bin", settings["image_size"]
        )
    else:
        scored = folder / ("held_out" if trial.tunes else "test")
        accuracy = 1 - equal_error_rate(output, scored, mirror=settings.get("mirror", True))
    shutil.rmtree(output)
    config.unlink()
    return Result(accuracy, seconds)


def equal_error_rate(model: Path, people: Path, mirror: bool) -> float:
    """Score every pair of the images in a folder of people."""
    embeddings, names = oneflow_face.load_model(model, device="cpu").embed_folder(
        people, mirror=mirror, normalise=True
    )
    labels = np.unique([Path(name).parent.name for name in names], return_inverse=True)[1]
    upper = np.triu(np.ones((len(names), len(names)), bool), 1)
    cosines, same = (embeddings @ embeddings.T)[upper], (labels[:, None] == labels)[upper]
    genuine, impostors = np.sort(cosines[same]), np.sort(cosines[~same])
    rejected = np.arange(len(genuine)) / len(genuine)
    accepted = 1 - np.searchsorted(impostors, genuine) / len(impostors)
    return float(np.maximum(rejected, accepted).min())


def _ten_fold_accuracy(model: Path, pairs: Path, size: int) -> float:
    sets = open_validation(ValidationSettings(val_targets=(str(pairs),)), None, size)
    embed = open_model(ModelSource(model), "cpu").embed
    return score_sets(sets, EvalModel(embed, RankContext(), size, 64))[pairs.stem].headline


def _recall(run: Callable[..., Result], work: Path, trial: Trial) -> Result:
    key = json.dumps([trial.data, trial.tunes, trial.settings], sort_keys=True)
    path = work / "trials" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        result = run(work, trial, path.with_suffix(""))
        path.with_suffix(".new").write_text(json.dumps({"trial": key, "result": result}))
        path.with_suffix(".new").replace(path)
    return Result(*json.loads(path.read_text())["result"])


def _set_up_worker() -> None:
    set_up_rank_memory()
    torch.set_num_threads(1)
    # What a first run would load is no part of any trial's time.
    with tempfile.TemporaryDirectory() as folder:
        first = {"use_synthetic_data": True, "num_classes": 2, "total_steps": 1, "output": folder}
        train(Settings(**COMMON, **first), RankContext(), {})


def _prepare(name: str, source: Path, folder: Path) -> None:
    """Write the training set as `all`, its people as `rest` and `held_out`, and the test set."""
    partial = folder.with_suffix(".new")
    shutil.rmtree(partial, ignore_errors=True)
    training, size = source if name == "faces" else source / "train", COMMON["image_size"]
    convert([training], partial / "all", image_size=size)
    people = np.unique(find_source(partial / "all").open().labels)
    held_out = np.random.default_rng(0).choice(people, len(people) // 4, replace=False)
    _write_people(partial / "all", partial / "held_out", held_out, SCORED_IMAGES_EACH)
    _write_people(partial / "all", partial / "people", np.setdiff1d(people, held_out))
    convert([partial / "people"], partial / "rest", image_size=size)
    if name == "omniglot":
        convert([source / "test"], partial / "all_test", image_size=size)
        people = np.unique(find_source(partial / "all_test").open().labels)
        _write_people(partial / "all_test", partial / "test", people, 2 * SCORED_IMAGES_EACH)
    partial.rename(folder)


def _write_people(source: Path, folder: Path, people: np.ndarray, most: int | None = None) -> None:
    images = find_source(source).open()
    for person in people:
        (folder / str(person)).mkdir(parents=True)
        for row in np.flatnonzero(images.labels == person)[:most]:
            (folder / str(person) / f"{row}.jpg").write_bytes(images.image(row))
