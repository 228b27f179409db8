#!/usr/bin/env python3
"""Compare the head's optimisers, each at its best rate, and chart accuracy against sample_rate.

    benchmarks/compare_heads.py WORK --faces data/lfw    # a dataset with the pair set lfw_dev
    benchmarks/compare_heads.py WORK                     # 100,000 synthetic identities

Finished runs are kept in WORK, so an interrupted comparison goes on.
"""

import argparse
import inspect
import json
import os
import statistics
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

import oneflow_face
from oneflow_face.launch.rank import set_up_rank_memory

Run = Callable[..., float]

RATES = (0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000)
OPTIMISERS = ("same", "plain", "rowwise")
SEEDS = (0, 1, 2)
SAMPLE_RATES = (0.01, 0.03, 0.1, 0.3, 1)
PEOPLE, UNSEEN, IMAGES_EACH, BATCH = 100_000, 4000, 8, 512


def small_cnn(embedding_size: int, image_size: int) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after, stride in (3, 24, 2), (24, 48, 2), (48, 48, 1), (48, 96, 2):
        convolution = nn.Conv2d(before, after, 3, stride, 1, bias=False)
        layers += convolution, nn.BatchNorm2d(after), nn.ReLU()
    return nn.Sequential(
        *layers,
        nn.Flatten(),
        nn.Linear(96 * (image_size // 8) ** 2, embedding_size),
        nn.BatchNorm1d(embedding_size),
    ).to(memory_format=torch.channels_last)


def on_faces(data: Path, work: Path, optimiser: str, lr: float, seed: int) -> float:
    """Train a small network by the recipe of small_faces with SGD, and return its accuracy."""
    os.chdir(Path(__file__).parent)  # Where the ranks find `small_cnn`.
    result = oneflow_face.train(
        "small_faces",
        network="compare_heads:small_cnn",
        image_size=32,
        embedding_size=128,
        optimizer="sgd",
        lr=0.1,
        weight_decay=5e-4,
        batch_size=64,
        device_num_per_node=1,
        graph=False,
        checkpoint_every_epochs=8,
        ofrecord_path=data,
        output=work / "run",
        overwrite=True,
        head_optimizer=optimiser,
        head_lr=lr,
        seed=seed,
    )
    return result["scores"]["lfw_dev"]["accuracy"]


class People:
    """An image is a fixed random network's mix of 24 numbers of identity and 16 of nuisance."""

    def __init__(self) -> None:
        random = torch.Generator().manual_seed(2024)
        self._identities = torch.randn(PEOPLE + UNSEEN, 24, generator=random)
        self._first = torch.randn(40, 96, generator=random) / 40**0.5
        self._second = torch.randn(96, 96, generator=random) * 1.5 / 96**0.5

    def images(self, labels: Tensor) -> Tensor:
        identity = self._identities[labels] + 0.35 * torch.randn(len(labels), 24)
        mixed = torch.cat([identity, 1.5 * torch.randn(len(labels), 16)], 1)
        return ((mixed @ self._first).tanh() @ self._second).tanh()


def on_synthetic(optimiser: str, lr: float, seed: int, sample_rate: float = 0.1) -> float:
    """Train on synthetic identities, and return the TAR at FAR 1e-4 on unseen ones."""
    people = People()
    torch.manual_seed(seed)
    backbone = nn.Sequential(
        nn.Linear(96, 256),
        nn.BatchNorm1d(256),
        nn.ReLU(),
        nn.Linear(256, 32),
        nn.BatchNorm1d(32, affine=False),
    )
    sgd = torch.optim.SGD(backbone.parameters(), 0.1, 0.9, weight_decay=5e-4)
    head = oneflow_face.PartialFC(
        num_classes=PEOPLE,
        embedding_size=32,
        batch_size=BATCH,
        scale=32,
        margins=(1, 0, 0.3),
        sample_rate=sample_rate,
        seed=seed,
        optimizer="sgd" if optimiser == "same" else optimiser,
        graph=True,
    )
    batches = torch.cat([torch.randperm(PEOPLE) for _ in range(IMAGES_EACH)]).split(BATCH)[:-1]
    for step, labels in enumerate(batches):
        left = 1 - step / len(batches)
        sgd.param_groups[0]["lr"] = 0.1 * left
        sgd.zero_grad()
        head(backbone(people.images(labels)), labels).backward()
        sgd.step()
        head.step(lr * left)

    torch.manual_seed(2024)
    unseen = torch.arange(PEOPLE, PEOPLE + UNSEEN)
    with torch.no_grad():
        one, other = (nn.functional.normalize(backbone.eval()(people.images(unseen))) for _ in "ab")
    scores = one @ other.T
    matches = scores.diag().clone()
    accepted = UNSEEN * (UNSEEN - 1) // 10_000
    threshold = scores.fill_diagonal_(-1).flatten().topk(accepted + 1).values[-1]
    return (matches > threshold).float().mean().item()


def remembered(run: Run, path: Path) -> Run:
    """Wrap `run` so that its results are kept in a JSON file, and are not computed twice."""

    def recall(*arguments: object) -> float:
        call = inspect.signature(run).bind(*arguments)
        call.apply_defaults()
        scores = json.loads(path.read_text()) if path.exists() else {}
        if (key := " ".join(map(str, call.args))) not in scores:
            scores[key] = run(*arguments)
            path.with_suffix(".new").write_text(json.dumps(scores, indent=1))
            path.with_suffix(".new").replace(path)
        return scores[key]

    return recall


def best_rate(run: Run, optimiser: str, first: float) -> float:
    """Climb from `first` to a rate that beats both of its neighbours on the first seed."""
    place = RATES.index(first)
    while True:
        near = RATES[max(place - 1, 0) : place + 2]
        best = max(near, key=lambda lr: run(optimiser, lr, SEEDS[0]))
        if best == RATES[place]:
            return best
        place = RATES.index(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("--faces", type=Path)
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    if arguments.faces:
        run = remembered(partial(on_faces, arguments.faces.absolute(), work), work / "faces.json")
    else:
        set_up_rank_memory()
        run = remembered(on_synthetic, work / "synthetic.json")

    first = 0.3 if arguments.faces else 30
    rates = {optimiser: best_rate(run, optimiser, first) for optimiser in OPTIMISERS}
    for optimiser, lr in rates.items():
        scores = [run(optimiser, lr, seed) for seed in SEEDS]
        each = ", ".join(f"{score:.3f}" for score in scores)
        print(f"{optimiser} at head_lr={lr}: {statistics.mean(scores):.3f} ({each})", flush=True)
    if not arguments.faces:
        for optimiser, rate in product(("rowwise", "same"), SAMPLE_RATES):
            score = run(optimiser, rates[optimiser], SEEDS[0], rate)
            print(f"{optimiser} at sample_rate={rate}: {score:.3f}", flush=True)


if __name__ == "__main__":
    main()
