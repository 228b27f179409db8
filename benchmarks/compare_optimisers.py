#!/usr/bin/env python3
"""Draw accuracy against training time for SGD, AdamW and Muon, on one slim network.

    benchmarks/compare_optimisers.py WORK --faces data/lfw --omniglot data/omniglot

Each optimiser's rate is tuned once, at the middle length, on people who are held out of the
training set. Every point is then a whole run with its own schedule, for three seeds. The plot goes
to WORK/optimisers.svg. Finished trials are kept in WORK, so an interrupted comparison goes on.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from trials import SEEDS, Trial, Trials, add_arguments, described, on_images


class Optimiser(NamedTuple):
    settings: Callable[[float], dict[str, Any]]
    """Its settings at a rate. The head follows the backbone's rule, as in arcface_torch."""
    first_rate: float


OPTIMISERS = {
    # arcface_torch's: momentum 0.9, a linear decay, and a gradient that is clipped to a norm of 5.
    "SGD": Optimiser(lambda lr: {"optimizer": "sgd", "lr": lr, "clip_grad_norm": 5}, 0.1),
    "AdamW": Optimiser(lambda lr: {"optimizer": "adamw", "lr": lr, "weight_decay": 0.1}, 0.01),
    "Muon": Optimiser(lambda lr: {"optimizer": "muon", "muon_lr": lr, "weight_decay": 0.1}, 0.03),
}
EPOCHS = {"faces": (2, 5, 12), "omniglot": (0.5, 1.25, 3)}
TITLES = {"faces": "LFW: accuracy on lfw_dev", "omniglot": "Omniglot: 1 - equal error rate"}

Curves = dict[str, np.ndarray]
"""For each optimiser, (lengths, seeds, 2): the accuracy and the seconds."""


def measure(trials: Trials, data: str, name: str) -> np.ndarray:
    optimiser, lengths = OPTIMISERS[name], EPOCHS[data]

    def at(rate: float) -> Trial:
        shared = {"num_epoch": lengths[1], "head_optimizer": "same", "refresh_bn": True}
        return Trial(data, shared | optimiser.settings(rate))

    rate = trials.best_rate(at, optimiser.first_rate)
    test = replace(at(rate), tunes=False)
    results = trials.results(
        test.with_settings(num_epoch=epochs, seed=seed) for epochs in lengths for seed in SEEDS
    )
    by_length = np.reshape(results, (len(lengths), len(SEEDS), 2))
    for epochs, of_seeds in zip(lengths, by_length, strict=True):
        print(f"{data} {name} rate={rate:g} epochs={epochs}: {described(of_seeds)}", flush=True)
    return by_length


def draw(sets: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(4.2 * len(sets), 3.2), layout="constrained")
    for place, (data, curves) in enumerate(sets.items(), 1):
        axes = figure.add_subplot(1, len(sets), place, title=TITLES[data])
        for name, results in curves.items():
            accuracies, seconds = results[..., 0], np.median(results[..., 1], axis=1)
            axes.plot(seconds, accuracies.mean(1), marker="o", label=name)
            axes.fill_between(seconds, accuracies.min(1), accuracies.max(1), alpha=0.2)
        axes.set(xlabel="CPU seconds of a whole run", xlim=0)
        axes.grid(alpha=0.3)
        axes.legend(loc="lower right")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    trials = Trials(parser.parse_args(), on_images)
    if not trials.sets:
        parser.error("give --faces, --omniglot or both")
    sets = {
        data: {name: measure(trials, data, name) for name in OPTIMISERS} for data in trials.sets
    }
    draw(sets, trials.work / "optimisers.svg")


if __name__ == "__main__":
    main()
