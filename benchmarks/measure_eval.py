"""Time and memory of scoring all pairs, against the bare matrix product of the same tiles.

    python benchmarks/measure_eval.py 10000 100000

The features are made up: ten images a person, at an equal error rate of a few percent. They are
handed to the protocol in place of a network's, so embedding costs next to nothing. Each size runs
in a process of its own, with the threads that OMP_NUM_THREADS allows.
"""

import argparse
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.distributed.context import RankContext
from oneflow_face.evaluation.interface import EvalModel, SetOptions
from oneflow_face.evaluation.protocols.all_pairs import open_all_pairs
from oneflow_face.inference.tile_device import HOST

TILE = HOST.tile
_IMAGES_EACH = 10


class Numbered(Images):
    """An image is one pixel, which spells its row."""

    def __init__(self, count: int) -> None:
        self.path, self.labels = Path("made up"), np.arange(count) // _IMAGES_EACH

    def load(self, row: int, out: np.ndarray) -> bool:
        out[...] = list(row.to_bytes(3, "little"))
        return False


def timed(work: Callable[[], object]) -> np.ndarray:
    """Wall and CPU seconds."""
    start = time.perf_counter(), time.process_time()
    work()
    return np.subtract((time.perf_counter(), time.process_time()), start)


def measure(count: int, width: int) -> None:
    random, images = np.random.default_rng(0), Numbered(count)
    centres = random.standard_normal((count // _IMAGES_EACH + 1, width), np.float32)
    making, figures = np.zeros(2), {}

    def embed(pixels: np.ndarray) -> np.ndarray:
        start = time.perf_counter(), time.process_time()
        rows = pixels[:, 0, 0] @ np.array([1, 1 << 8, 1 << 16])
        noise = random.standard_normal((len(rows), width), np.float32)
        making[:] += np.subtract((time.perf_counter(), time.process_time()), start)
        return centres[images.labels[rows]] + 3 * noise

    def score() -> None:
        found = open_all_pairs("", images, SetOptions()).score(
            EvalModel(embed, RankContext(), 1, 64)
        )
        assert found is not None
        figures.update(found.details(), intervals=found.figures())

    ours = timed(score) - making
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{count:,} images, {figures['pairs']:,} pairs, EER {figures['eer']:.4f}")
    print(f"  with intervals: {ours[0]:.1f} s ({ours[1]:.1f} of CPU), {peak:.2f} GiB", flush=True)
    features = random.standard_normal((count, width), np.float32)
    buffer = np.empty((TILE, TILE), np.float32)

    def product() -> None:
        for top in range(0, count, TILE):
            for left in range(top, count, TILE):
                first, second = features[top : top + TILE], features[left : left + TILE]
                np.matmul(first, second.T, out=buffer[: len(first), : len(second)])

    print("  the product alone: {:.1f} s ({:.1f} of CPU)".format(*timed(product)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", type=int, nargs="+")
    parser.add_argument("--width", type=int, default=512)
    arguments = parser.parse_args()
    for size in arguments.images:
        with ProcessPoolExecutor(1) as process:
            process.submit(measure, size, arguments.width).result()
