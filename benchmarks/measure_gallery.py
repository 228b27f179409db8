"""Time and peak memory of a 1:N search, on synthetic embeddings that arrive as a model's would.

python benchmarks/measure_gallery.py [--gallery 1000000] [--probes 1000]
"""

import argparse
import resource
import time
from collections.abc import Iterator

import numpy as np

from oneflow_face.distributed.group import Group
from oneflow_face.evaluation.searches import Block, search_gallery
from oneflow_face.inference.embed import unit

WIDTH, BATCH = 512, 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gallery", type=int, default=1_000_000)
    parser.add_argument("--probes", type=int, default=1000)
    options = parser.parse_args()
    count, entries, random = options.probes, options.gallery, np.random.default_rng(0)

    def noise(rows: int) -> np.ndarray:
        return unit(random.random((rows, WIDTH), np.float32) - 0.5, np.float32)

    probes, people = noise(count), np.append(np.arange(count), np.full(entries, count))
    people[count + random.choice(entries, count, replace=False)] = np.arange(count)
    making = 0.0

    def gallery() -> Iterator[Block]:
        nonlocal making
        for start in range(count, len(people), BATCH):
            began, rows = time.process_time(), np.arange(start, min(start + BATCH, len(people)))
            features, mates = noise(len(rows)), people[rows] < count
            features[mates] += 0.25 * probes[people[rows[mates]]]
            block = rows, unit(features, np.float32)
            making += time.process_time() - began
            yield block

    began = time.process_time()
    found = search_gallery((np.arange(count), probes), gallery(), people, Group(), lambda: None)
    seconds = time.process_time() - began - making
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{count:,} probes in {entries:,} entries: {seconds:.1f} CPU-seconds, "
        f"peak {peak:.0f} MiB, rank-1 {np.mean(found.ranks == 1):.3f}"
    )


if __name__ == "__main__":
    main()
