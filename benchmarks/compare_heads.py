#!/usr/bin/env python3
"""Compare the head's rules, each at its default rate and at its best.

    benchmarks/compare_heads.py WORK --faces data/lfw --omniglot data/omniglot

The synthetic task needs no data. Finished trials are kept in WORK, so an interrupted comparison
goes on.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from trials import SEEDS, Result, Trial, Trials, add_arguments, described, on_images

import oneflow_face
from oneflow_face.config.settings import ROWWISE_LR

SAMPLE_RATES = {
    # On the real sets a batch's own classes are over a tenth of all, so 0.1 would equal 0.01.
    ("faces", "sgd"): (0.01, 1),
    ("faces", "muon"): (1,),
    ("omniglot", "sgd"): (0.01, 1),
    ("omniglot", "muon"): (1,),
    ("synthetic", "sgd"): (0.01, 0.1, 1),
}
EPOCHS = {"faces": 6, "omniglot": 1.5}
BACKBONES = {
    "sgd": {"optimizer": "sgd", "lr": 0.1},
    "muon": {"optimizer": "muon", "lr": 0.003, "muon_lr": 0.03, "weight_decay": 0.1},
}
PEOPLE, UNSEEN, IMAGES_EACH, BATCH = 100_000, 4000, 8, 512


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


def on_synthetic(head_optimizer: str, head_lr: float, sample_rate: float, seed: int) -> float:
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
        optimizer="sgd" if head_optimizer == "same" else head_optimizer,
        graph=True,
    )
    batches = torch.cat([torch.randperm(PEOPLE) for _ in range(IMAGES_EACH)]).split(BATCH)[:-1]
    for step, labels in enumerate(batches):
        left = 1 - step / len(batches)
        sgd.param_groups[0]["lr"] = 0.1 * left
        sgd.zero_grad()
        head(backbone(people.images(labels)), labels).backward()
        sgd.step()
        head.step(head_lr * left)

    torch.manual_seed(2024)
    unseen = torch.arange(PEOPLE, PEOPLE + UNSEEN)
    with torch.no_grad():
        one, other = (nn.functional.normalize(backbone.eval()(people.images(unseen))) for _ in "ab")
    scores = one @ other.T
    matches = scores.diag().clone()
    accepted = UNSEEN * (UNSEEN - 1) // 10_000
    threshold = scores.fill_diagonal_(-1).flatten().topk(accepted + 1).values[-1]
    return (matches > threshold).float().mean().item()


def run(work: Path, trial: Trial, output: Path) -> Result:
    if trial.data != "synthetic":
        return on_images(work, trial, output)
    start = time.process_time()
    return Result(on_synthetic(**trial.settings), time.process_time() - start)


def compare(trials: Trials, data: str, backbone: str, sample_rate: float) -> None:
    """Print the score of each rule at its default rate, and at the first seed's best."""
    settings = {"sample_rate": sample_rate, "seed": 0}
    seeds = SEEDS[:1]  # The synthetic task is large, and its seeds differ by only 0.005.
    if data != "synthetic":
        settings |= BACKBONES[backbone] | {"num_epoch": EPOCHS[data]}
        seeds = SEEDS
    for rule, default in ("rowwise", float(ROWWISE_LR)), ("same", BACKBONES[backbone]["lr"]):

        def at(head_lr: float, rule: str = rule) -> Trial:
            return Trial(data, settings | {"head_optimizer": rule, "head_lr": head_lr})

        # There the default is hundreds of times too low, which would be a long climb.
        is_far = data == "synthetic" and rule == "same"
        best = trials.best_rate(at, {0.01: 100, 0.1: 30, 1: 3}[sample_rate] if is_far else default)
        for rate in dict.fromkeys([default, best]):
            results = trials.results(at(rate).with_settings(seed=seed) for seed in seeds)
            roles = " ".join(["default"] * (rate == default) + ["best"] * (rate == best))
            case = f"{data} {backbone} sample_rate={sample_rate} {rule} head_lr={rate:g} ({roles})"
            print(f"{case}: {described(results)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    trials = Trials(parser.parse_args(), run)
    for (data, backbone), sample_rates in SAMPLE_RATES.items():
        if data in (*trials.sets, "synthetic"):
            for sample_rate in sample_rates:
                compare(trials, data, backbone, sample_rate)


if __name__ == "__main__":
    main()
