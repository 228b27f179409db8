"""JPEGs that cost about as much to decode as face crops do."""

from pathlib import Path

import numpy as np
from PIL import Image
from simplejpeg import encode_jpeg

from oneflow_face.data.formats.ofrecord.records import encode_record

_PARTS, _IMAGES_PER_PART, _DISTINCT = 4, 1024, 128
# Cells across the image, and the contrast of each: as in a photo, finer detail is fainter.
_OCTAVES = ((3, 50), (8, 25), (24, 10), (64, 4))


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
