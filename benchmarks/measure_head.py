"""Time what could grow with the classes: drawing rows, first centres, saving and resuming.

    python benchmarks/measure_head.py FOLDER [CLASSES]

The head is bf16 with `rowwise`, on one CPU rank. FOLDER should be on the disk that runs use. Saves
take turns with a plain write of as many bytes, in the smallest files and in those of the largest
heads. Reads start from a cold cache.
"""

import os
import resource
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import numpy as np

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard, sample_rows
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.select import open_engine
from oneflow_face.launch.rank import set_up_rank_memory
from oneflow_face.system.checksum import xxh128
from oneflow_face.system.store import Folder
from oneflow_face.training import saving
from oneflow_face.training.init import resume
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.training.saving import Saver, row_bytes
from oneflow_face.weights.checkpoint import Manifest, read_manifest

BLOCK_BYTES = 32 << 20
ROUNDS = 3


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def time_draws() -> None:
    for classes, rate in ((12_500_000, 0.1), (12_500_000, 0.01), (125_000_000, 0.001)):
        shard, labels = Shard(0, classes), np.random.default_rng(0).integers(classes, size=1024)
        taken = median(seconds(sample_rows, shard, labels, rate, 0, step) for step in range(15))
        print(f"draw {shard.budget(rate):,} of {classes:,} rows: {1000 * taken:.1f} ms")


@contextmanager
def speed(name: str, size: int) -> Iterator[None]:
    started, busy = time.perf_counter(), time.process_time()
    yield
    taken, busy = time.perf_counter() - started, time.process_time() - busy
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{name}: {size / taken / 1e6:,.0f} MB/s, {taken:.2f} s, {busy:.2f} s of CPU, "
        f"peak {peak:,.0f} MiB"
    )


def evict(folder: Path) -> None:
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write_plainly(path: Path, size: int) -> None:
    """Write one file from one buffer, and sync it once."""
    block = np.random.default_rng(0).integers(256, size=BLOCK_BYTES, dtype=np.uint8).data
    with path.open("wb", buffering=0) as file:
        for first in range(0, size, BLOCK_BYTES):
            file.write(block[: size - first])
        os.fsync(file.fileno())


def read_plainly(path: Path) -> None:
    block = bytearray(BLOCK_BYTES)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def time_head(folder: Path, classes: int) -> None:
    settings = Settings(
        network="y1",
        net_blocks=(1, 1, 1, 1),
        image_size=32,
        device="cpu",
        graph=False,
        sample_rate=0.01,
        head_storage="bf16",
        head_optimizer="rowwise",
        checkpoint_memory_mb=0,
    )
    spec, context, shard = spec_from_settings(settings), RankContext(), Shard(0, classes)
    size = classes * row_bytes(settings)
    with speed("opening the engine", size):
        engine = open_engine(settings, spec, context, shard, classes)
    with speed("first centres", size):
        for first, centres in initial_centres(shard, settings.embedding_size, 0):
            engine.load_rows(first, {"centres": centres})
    state = Manifest(
        step=1, position=0, num_classes=classes, model=spec, fingerprint="", settings={}
    )
    run, plain = RunFolder(folder / "run", ""), folder / "plain" / "file"
    saver = Saver(settings, engine, context, Folder(run.path), run)
    plain.parent.mkdir()
    saved, taken = run.checkpoint(1), defaultdict(list)
    for _ in range(ROUNDS):
        for name, file_size in (("32 MiB files", 32 << 20), ("512 MiB files", 512 << 20)):
            taken["plain write"].append(seconds(write_plainly, plain, size))
            evict(plain.parent)
            taken["plain read"].append(seconds(read_plainly, plain))
            plain.unlink()
            saving.SMALLEST_FILE = file_size
            taken[f"save in {name}"].append(seconds(saver.save, state))
            evict(saved)
            arguments = saved, read_manifest(saved), engine, shard, context
            taken[f"resume from {name}"].append(seconds(resume.load, *arguments))
            run.remove(saved)
    block = np.zeros(BLOCK_BYTES, np.uint8) + 1
    taken["checksum alone"] = [seconds(xxh128, [block.data] * (size // BLOCK_BYTES))]
    for name, times in sorted(taken.items()):
        low, middle, high = (size / each / 1e6 for each in (max(times), median(times), min(times)))
        print(f"{name}: {middle:,.0f} MB/s ({low:,.0f} to {high:,.0f})")


if __name__ == "__main__":
    set_up_rank_memory()
    time_draws()
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as scratch:
        time_head(Path(scratch), int(sys.argv[2]) if sys.argv[2:] else 1_000_000)
