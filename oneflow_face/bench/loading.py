"""The loader alone, beside a loop that only decodes."""

import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image
from simplejpeg import decode_jpeg, encode_jpeg

from oneflow_face.bench.timing import Clock, Turn, peak_host_bytes, summarise
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.images.decode import ImageError, decode_into
from oneflow_face.data.loader.draw import open_draw
from oneflow_face.data.loader.loader import Loader, batches_ahead, decode_threads
from oneflow_face.data.loader.training_data import StoredImages, TrainingData
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.select import held_shard
from oneflow_face.errors import UserError
from oneflow_face.system.atomic import writing_to
from oneflow_face.training.init.inputs import open_training_data, open_training_set

_IMAGES_PER_THREAD = 2048  # A timing needs this many to hide how a pool starts and drains.
_SAMPLES = 512
_DRAWN_CLASSES = 1000
_RAM_DISK = "/dev/shm"

_PARTS, _IMAGES_PER_PART, _DISTINCT = 4, 1024, 128
# Each octave has its cells across the image, and a contrast. As in a photo, fine detail is faint.
_OCTAVES = ((3, 50), (8, 25), (24, 10), (64, 4))


def time_loading(settings: Settings, clock: Clock) -> dict[str, Any]:
    threads = decode_threads(settings)
    batches = threads * max(_IMAGES_PER_THREAD // settings.rank_batch, 4)
    with _images(settings) as (dataset, training_data, source), ThreadPoolExecutor(threads) as pool:
        samples = _samples(dataset, settings.image_size)
        turns = {
            "loader": _loader_turn(settings, training_data, clock.context, batches),
            "bare": _bare_turn(settings, samples, pool, batches),
        }
        warm_up = sum(clock.warm_up(turn) for turn in turns.values())
        timings = clock.interleave(turns)
    return summarise(timings["loader"], settings.global_batch) | {
        "num_classes": training_data.num_classes,
        "source": source,
        "image_bytes": round(float(np.mean([len(sample) for sample in samples]))),
        "threads": threads,
        "steps_per_timing": batches,
        "warm_up_s": warm_up,
        "peak_memory_mb": max(clock.context.group.all_gather_object(peak_host_bytes())) / 2**20,
        "memory": "host",
        "bare_decode": summarise(timings["bare"], settings.global_batch),
        "bare_decode_share": median(timings["bare"]) / median(timings["loader"]),
    }


@contextmanager
def _images(settings: Settings) -> Iterator[tuple[OFRecordImages, TrainingData, str]]:
    if settings.ofrecord_path and (dataset := open_training_set(settings)):
        yield dataset, open_training_data(settings, dataset), str(dataset.parts[0].parent)
        return
    parent = _RAM_DISK if os.access(_RAM_DISK, os.W_OK) else tempfile.gettempdir()
    classes = settings.num_classes or _DRAWN_CLASSES
    with tempfile.TemporaryDirectory(prefix="oneflow-face-", dir=parent) as folder:
        with writing_to(parent):
            write_parts(Path(folder), settings.image_size, classes)
        dataset = OFRecordImages(Path(folder))
        images = StoredImages(dataset, classes, draw=open_draw(settings, dataset))
        yield dataset, images, f"drawn JPEGs in {parent}"


def _samples(dataset: OFRecordImages, side: int) -> list[bytes]:
    """Pick readable images from all over the dataset."""
    samples, out = [], np.empty((side, side, 3), np.uint8)
    for position in np.linspace(0, len(dataset) - 1, _SAMPLES, dtype=np.int64).tolist():
        with suppress(ImageError):
            decode_into(dataset.image(position), out)
            samples.append(bytes(dataset.image(position)))
    if not samples:
        raise UserError(f"no readable image found in {dataset.root}. Run `inspect --verify` on it.")
    return samples


def _loader_turn(
    settings: Settings, training_data: TrainingData, context: RankContext, batches: int
) -> Turn:
    """Time a new loader in each turn, as an old one would have prefetched while it waited."""
    shard, ahead = held_shard(settings, training_data.num_classes, context), batches_ahead(settings)
    steps = itertools.count(0, batches + 2 * ahead)

    def turn() -> float:
        step = next(steps)
        started = time.perf_counter()
        with closing(
            Loader(
                settings,
                training_data,
                shard,
                context.rank,
                step=step,
                position=step * settings.global_batch,
            )
        ) as loader:
            for _ in range(batches):
                next(loader)
            return (time.perf_counter() - started) / batches

    return turn


def _bare_turn(
    settings: Settings, samples: list[bytes], pool: ThreadPoolExecutor, batches: int
) -> Turn:
    threads, shape = decode_threads(settings), (settings.image_size, settings.image_size, 3)
    decode = _barest_decoder(samples, shape)

    def work(count: int) -> None:
        out = np.empty(shape, np.uint8)
        for sample in itertools.islice(itertools.cycle(samples), count):
            decode(sample, out)

    def turn() -> float:
        # Decode one untimed batch, while the last loader's threads finish theirs.
        list(pool.map(work, [settings.rank_batch] * threads))
        started = time.perf_counter()
        list(pool.map(work, [batches // threads * settings.rank_batch] * threads))
        return (time.perf_counter() - started) / batches

    return turn


def _barest_decoder(
    samples: list[bytes], shape: tuple[int, ...]
) -> Callable[[bytes, np.ndarray], object]:
    with suppress(ValueError):
        if all(decode_jpeg(sample).shape == shape for sample in samples):
            return lambda sample, out: decode_jpeg(sample, buffer=out)
    return decode_into


def draw_jpegs(count: int, side: int, seed: int = 0) -> list[bytes]:
    random = np.random.default_rng(seed)
    return [encode_jpeg(_draw(random, side), 95, colorsubsampling="420") for _ in range(count)]


def write_parts(folder: Path, side: int, num_classes: int) -> None:
    jpegs, random = draw_jpegs(_DISTINCT, side), np.random.default_rng(0)
    for part in range(_PARTS):
        labels = random.integers(num_classes, size=_IMAGES_PER_PART).tolist()
        with (folder / f"part-{part:05d}").open("wb") as file:
            for place, label in enumerate(labels):
                file.write(encode_record({"encoded": jpegs[place % _DISTINCT], "label": label}))


def _draw(random: np.random.Generator, side: int) -> np.ndarray:
    pixels = np.full((side, side, 3), 128.0)
    for cells, contrast in _OCTAVES:
        shades = random.normal(size=(cells, cells, 1)) + 0.3 * random.normal(size=(cells, cells, 3))
        coarse = Image.fromarray((128 + contrast * shades).clip(0, 255).astype(np.uint8))
        pixels += np.asarray(coarse.resize((side, side), Image.Resampling.BICUBIC)) - 128.0
    return pixels.clip(0, 255).astype(np.uint8)
