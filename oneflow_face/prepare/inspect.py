"""Describing whatever a path holds: a dataset, a pair set, a checkpoint, a run or a model."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from oneflow_face.data.datasets.files import LooseImages
from oneflow_face.data.datasets.images import Images, count_labels, map_images
from oneflow_face.data.datasets.list_images import ListImages
from oneflow_face.data.datasets.ofrecord import OFRecordImages
from oneflow_face.data.datasets.open import check_options, find_source
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.datasets.recordio import RecordIOImages
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.pairs import PairSet, is_pair_set, read_pair_set
from oneflow_face.data.images.decode import decode, fit, image_shape
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.inference.onnx_embedder import CHECKSUM_KEY, OnnxEmbedder, weights_checksum
from oneflow_face.system import atomic
from oneflow_face.system.destination import check_destination, check_not_input
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.model_file import has_checksum, read_step
from oneflow_face.weights.open import find_model, is_onnx, kind_of, open_weights
from oneflow_face.weights.source import NO_OPTIONS, ModelSource

log = logging.getLogger(__name__)

_NO_CHECKSUM = "No checksum covers %s, so it is only known to be finite."
_SAMPLED_IMAGES = 1000
_SHEET_PEOPLE, _SHEET_IMAGES = 25, 4
_SHEET_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".webp": "WEBP"}
_SIDE, _CAPTION, _GAP = 112, 16, 6
_EXAMPLES = 10
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def inspect(
    path: Path,
    *,
    verify: bool = False,
    sheet: Path | None = None,
    overwrite: bool = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> dict[str, Any]:
    """Facts that always include `kind`, `images` and `classes`, None where they do not apply."""
    path, source = run_files.expand(path), None
    if sheet:
        sheet = check_destination(sheet, inputs=[path], overwrite=overwrite)
    kind = kind_of(path)
    if not (kind or is_pair_set(path)):
        source = find_source(path, reading)
    check_options([source] if source else [], reading)
    if source:
        images = source.open()
        if sheet and isinstance(images, LooseImages):
            check_not_input(sheet, map(images.file, range(len(images))))
        return _describe_dataset(images, verify, sheet)
    if not kind:
        return _describe_pairs(path, verify, sheet)
    if sheet:
        raise UserError(f"{path} holds no images to draw. Drop --sheet, or give a dataset.")
    if is_onnx(path):
        return _describe_onnx(path, verify)
    describe = {"model": _describe_model, "checkpoint": _describe_checkpoint, "run": _describe_run}
    return describe[kind](path, verify)


def _describe_model(path: Path, verify: bool) -> dict[str, Any]:
    chosen = find_model(path)
    spec, weights = open_weights(ModelSource(chosen.path, options=NO_OPTIONS), to_build=False)
    if verify:
        for name, array in weights.items():
            if not abs(array).max(initial=0) < float("inf"):
                raise UserError(f"{path}: {name} is not finite. Use an earlier checkpoint.")
        # A step is known only from a checksum: the file's own, or its checkpoint's.
        if chosen.step is None and not (
            chosen.path.suffix == ".safetensors" and has_checksum(chosen.path)
        ):
            log.warning(_NO_CHECKSUM, chosen.path)
    learned = (array.size for name, array in weights.items() if not name.endswith(_STATISTICS))
    facts = {"kind": "model", "images": None, "classes": None, "parameters": sum(learned)}
    return facts | asdict(spec) | {"step": chosen.step, "verified": verify}


def _describe_onnx(path: Path, verify: bool) -> dict[str, Any]:
    embed = OnnxEmbedder(ModelSource(path), "cpu")
    import onnx  # Opening the file has said how to install it.

    if verify:
        grey = np.full((1, embed.image_size, embed.image_size, 3), 128, np.uint8)
        if not np.isfinite(embed(grey)).all():
            raise UserError(f"{path} gives embeddings that are not finite. Export it again.")
    model = onnx.load(path, load_external_data=False)
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    checksum = metadata.pop(CHECKSUM_KEY, None)
    if verify and checksum is None:
        log.warning(_NO_CHECKSUM, path)
    elif verify and checksum != weights_checksum(model, path.parent):
        raise UserError(f"the weights in {path} have changed since its export. Export it again.")
    return {
        "kind": "model",
        "images": None,
        "classes": None,
        "format": "onnx",
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "parameters": sum(math.prod(tensor.dims) for tensor in model.graph.initializer),
        "network": metadata.pop("network", None),
        "embedding_size": embed.embedding_size,
        "image_size": embed.image_size,
        "metadata": {key: text for key, text in metadata.items() if not key.endswith("_size")},
        "verified": verify,
    }


def _describe_checkpoint(path: Path, verify: bool) -> dict[str, Any]:
    manifest = checkpoint.read_manifest(path)
    for name in manifest.files if verify else ():
        checkpoint.read_file(path, manifest, name)
    return _describe_model(path, verify) | {
        "kind": "checkpoint",
        "classes": manifest.num_classes,
        "step": manifest.step,
        "images_seen": manifest.position,
        "score": manifest.score,
        "val_targets": manifest.settings.get("val_targets", []),
        "bytes": sum(file.size for file in manifest.files.values()),
    }


def _describe_run(path: Path, verify: bool) -> dict[str, Any]:
    saved = run_files.finished_checkpoints(path)
    facts = _describe_checkpoint(saved[0], verify) if saved else _describe_model(path, verify)
    model, best = path / run_files.MODEL, run_files.best_checkpoint(path)
    if saved and model.is_file() and (verify or (read_step(model) or 0) > facts["step"]):
        final = _describe_model(model, verify)
        if (final["step"] or 0) > facts["step"]:  # The last save failed.
            facts = final
    manifests = run_files.readable_manifests(path).items()
    return facts | {
        "kind": "run",
        "checkpoints": [folder.name for folder in saved],
        "scores": {folder.name: each.score for folder, each in manifests if each.score is not None},
        "best": best and best.name,
        "has_model": model.is_file(),
    }


class _PairImages(Images):
    kind = "pair set"

    def __init__(self, path: Path, pairs: PairSet) -> None:
        self.path, self.labels, self._images = path, np.repeat(pairs.same, 2), pairs.images

    def image(self, row: int) -> bytes:
        return bytes(self._images[row])


def _describe_dataset(images: Images, verify: bool, sheet: Path | None) -> dict[str, Any]:
    used, counts = count_labels(images.labels)
    facts = {
        "kind": images.kind,
        "images": len(images),
        "classes": len(used),
        "num_classes": int(used[-1]) + 1,
        "images_per_class": _spread(counts),
        "classes_with_one_image": int(np.count_nonzero(counts == 1)),
        "unused_labels": int(used[-1]) + 1 - len(used),
        "label_gaps": _gaps(used),
    }
    if isinstance(images, RecordIOImages):
        facts["metadata_records"] = images.metadata_records
    if isinstance(images, OFRecordImages):
        facts |= {"parts": len(images.parts), "images_per_part": _spread(images.index.counts)}
    if isinstance(images, ListImages):
        facts["label_column"] = images.label_column
    facts["pair_sets"] = [path.stem for path in images.pair_sets]
    facts["skipped"] = [entry._asdict() for entry in images.skipped]
    if sheet:
        rows = _some_of_each(images.labels, used)
        captions = [f"{label} {images.names.get(label, '')}" for label in images.labels[rows]]
        _draw(sheet, images, rows, captions)
    return facts | _describe_images(images, verify)


def _describe_pairs(path: Path, verify: bool, sheet: Path | None) -> dict[str, Any]:
    pairs = read_pair_set(path)
    images = _PairImages(path, pairs)
    if sheet:
        kinds = (np.flatnonzero(pairs.same == same) for same in (True, False))
        shown = [int(kind[at]) for kind in kinds for at in _evenly(len(kind), _SHEET_PEOPLE)]
        rows = [2 * pair + side for pair in shown for side in (0, 1)]
        captions = [f"{row // 2} {'same' if images.labels[row] else 'different'}" for row in rows]
        _draw(sheet, images, rows, captions)
    facts = {
        "kind": images.kind,
        "images": len(images),
        "classes": None,
        "pairs": len(pairs.same),
        "matching": int(np.count_nonzero(pairs.same)),
    }
    return facts | _describe_images(images, verify)


def _describe_images(images: Images, verify: bool) -> dict[str, Any]:
    """Decode everything, or read the headers of a sample."""

    def measure(row: int, image: bytes) -> tuple[str, int]:
        height, width = decode(image).shape[:2] if verify else image_shape(image)
        return f"{width}x{height}", len(image)

    rows = range(len(images)) if verify else _evenly(len(images), _SAMPLED_IMAGES)
    sizes: Counter[str] = Counter()
    unreadable, total = [], 0
    for result in map_images(images, rows, measure, "Checking images"):
        if isinstance(result, Skipped):
            unreadable.append(result._asdict())
        else:
            sizes[result[0]] += 1
            total += result[1]
    return {
        "images_examined": len(rows),
        "sizes": dict(sizes.most_common(_EXAMPLES)),
        "distinct_sizes": len(sizes),
        "mean_image_bytes": total // max(sizes.total(), 1),
        "verified": verify,
        "unreadable": unreadable,
    }


def _draw(sheet: Path, images: Images, rows: Sequence[int], captions: Sequence[str]) -> None:
    found = map_images(images, rows, lambda row, image: image, "Drawing")
    write_sheet(sheet, [b"" if isinstance(image, Skipped) else image for image in found], captions)


def _some_of_each(labels: np.ndarray, used: np.ndarray) -> list[int]:
    """A few images each of evenly spread people, side by side, so that wrong labels show."""
    people = used[_evenly(len(used), _SHEET_PEOPLE)].tolist()
    return [int(row) for one in people for row in np.flatnonzero(labels == one)[:_SHEET_IMAGES]]


def _evenly(count: int, most: int) -> list[int]:
    return [at * count // min(count, most) for at in range(min(count, most))]


def _spread(counts: Sequence[int] | np.ndarray) -> dict[str, float]:
    return {
        "min": int(np.min(counts)),
        "median": float(np.median(counts)),
        "max": int(np.max(counts)),
    }


def _gaps(used: np.ndarray) -> list[list[int]]:
    """The first few runs of unused labels, as [first, last]."""
    edges = np.append(-1, used)
    wide = np.flatnonzero(np.diff(edges) > 1)[:_EXAMPLES]
    return [[int(edges[at]) + 1, int(edges[at + 1]) - 1] for at in wide]


def write_sheet(path: Path, images: Sequence[bytes], captions: Sequence[str]) -> None:
    """Draw the images as training sees them. One that cannot be read gets a red square."""
    if path.suffix.lower() not in _SHEET_FORMATS:
        raise UserError(
            f"cannot write a sheet as {path}. End its name in {', '.join(_SHEET_FORMATS)}."
        )
    columns = max(1, math.ceil(math.sqrt(len(images))))
    rows = math.ceil(len(images) / columns)
    width, height = _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    for index, (encoded, caption) in enumerate(zip(images, captions, strict=True)):
        row, column = divmod(index, columns)
        sheet.paste(_cell(encoded, caption), (_GAP + column * width, _GAP + row * height))
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic.replacing(path) as temporary:
        sheet.save(temporary, _SHEET_FORMATS[path.suffix.lower()])


def _cell(encoded: bytes, caption: str) -> Image.Image:
    cell = Image.new("RGB", (_SIDE, _SIDE + _CAPTION), "white")
    pen = ImageDraw.Draw(cell)
    try:
        cell.paste(Image.fromarray(fit(decode(encoded), _SIDE)))
    except ImageError:
        pen.rectangle((0, 0, _SIDE - 1, _SIDE - 1), "firebrick")
        pen.text((4, 4), "unreadable", "white")
    # Pillow's built-in font has no other letters, and would draw each as the same box.
    legible = " ".join(caption[:40].split()).encode("ascii", "backslashreplace").decode()
    pen.text((0, _SIDE + 2), legible, "black")
    return cell
