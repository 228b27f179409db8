"""Describe whatever a path holds: a dataset, a pair set, a checkpoint, a run or a model."""

from pathlib import Path
from typing import Any

from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.files import LooseImages
from oneflow_face.data.datasets.open import check_options, find_source
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.pairs import is_pair_set
from oneflow_face.errors import UserError
from oneflow_face.prepare.inspect.datasets import describe_dataset, describe_pairs
from oneflow_face.prepare.inspect.models import (
    describe_checkpoint,
    describe_model,
    describe_onnx,
    describe_run,
)
from oneflow_face.system.destination import check_destination, check_not_input
from oneflow_face.system.urls import as_url, is_url
from oneflow_face.weights.fetch import holds_model
from oneflow_face.weights.open import is_onnx, kind_of, resolve_path


def inspect(
    path: Path,
    *,
    verify: bool = False,
    sheet: Path | None = None,
    overwrite: bool = False,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> dict[str, Any]:
    """Return the facts. `kind`, `images` and `classes` are always among them, though maybe None."""
    is_remote_data = is_url(path) and not holds_model(as_url(path))
    path, source = local_source(path, reading) if is_remote_data else resolve_path(path), None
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
        return describe_dataset(images, verify, sheet)
    if not kind:
        return describe_pairs(path, verify, sheet)
    if sheet:
        raise UserError(f"{path} holds no images to draw. Drop --sheet, or give a dataset.")
    describers = {"model": describe_model, "checkpoint": describe_checkpoint, "run": describe_run}
    return (describe_onnx if is_onnx(path) else describers[kind])(path, verify)
