"""Parquet with a column of images, as Hugging Face's `datasets` writes it or as plain bytes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from oneflow_face.data.formats.containers.members import Member, damaged, missing_pyarrow
from oneflow_face.data.formats.lists.label_column import Column, named_column, person_columns
from oneflow_face.data.images.file import MAX_IMAGE_BYTES, TOO_LARGE
from oneflow_face.errors import UserError, first_line

_IMAGE_COLUMNS = ("image", "img", "jpg")
_BATCH_BYTES = 4 << 20
_BATCH_ROWS = 256


class Layout(NamedTuple):
    """What a file's schema says. All files of one dataset must agree on it."""

    image: str
    label: str | None
    names: list[str]
    """The name of each class number, if the schema has them."""


def read_layout(path: Path, label_column: str | None, *, labelled: bool) -> Layout:
    with path.open("rb") as file, _opened(file) as table:
        schema = table.schema_arrow
    image = _image_column(schema, path)
    try:
        label = _label_column(schema, path, label_column)
    except UserError:
        if labelled or label_column:
            raise
        return Layout(image, None, [])
    return Layout(image, label, _class_names(schema, label, path))


def parquet_rows(file: BinaryIO, *, image: str, label: str | None) -> Iterator[Member]:
    """Yield a member for every row. Its name is the image's original path, or empty."""
    with _opened(file) as table:
        columns = [image, label] if label else [image]
        for group in range(table.num_row_groups):
            facts = table.metadata.row_group(group)
            fitting = _BATCH_BYTES * facts.num_rows // max(facts.total_byte_size, 1)
            rows = min(max(fitting, 1), _BATCH_ROWS)
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                labels = batch[label].to_pylist() if label else [""] * len(batch)
                for member, value in zip(_images(batch[image]), labels, strict=True):
                    is_missing = value is None or value != value  # pandas writes NaN.
                    yield member._replace(label="" if is_missing else str(value).strip())


def _images(column: Any) -> Iterator[Member]:
    files, paths = column, [None] * len(column)
    if column.type.num_fields:
        fields = dict(zip((each.name for each in column.type), column.flatten(), strict=True))
        files, paths = fields["bytes"], fields["path"].to_pylist() if "path" in fields else paths
    for file, path in zip(files, paths, strict=True):
        name = str(path or "").replace("\0", "")
        if not file.is_valid:
            yield Member(name, problem="the row holds no image, and its path is not followed")
        elif (data := file.as_buffer()).size > MAX_IMAGE_BYTES:
            yield Member(name, problem=TOO_LARGE)
        else:
            yield Member(name, data.size, data.to_pybytes())


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Any]:
    try:
        from pyarrow import ArrowException
        from pyarrow.parquet import ParquetFile
    except ImportError:
        raise missing_pyarrow(Path(file.name)) from None
    try:
        # With a buffer, a row group is read page by page, and not whole.
        yield ParquetFile(
            file, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
        )
    except (ArrowException, OSError, ValueError) as error:
        raise damaged(Path(file.name), first_line(error)) from None


def _image_column(schema: Any, path: Path) -> str:
    from pyarrow import types

    def holds_files(kind: Any) -> bool:
        if types.is_struct(kind):
            return any(each.name == "bytes" and holds_files(each.type) for each in kind)
        return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)

    found = [field.name for field in schema if holds_files(field.type)]
    found = [name for name in found if name.lower() in _IMAGE_COLUMNS] or found
    if len(found) != 1:
        raise UserError(
            f"{path} has {len(found) or 'no'} columns of image files among "
            f"{', '.join(schema.names)}. Write it with the files' bytes in one column, `image`."
        )
    return found[0]


def _label_column(schema: Any, path: Path, wanted: str | None) -> str:
    from pyarrow import types

    def holds_labels(kind: Any) -> bool:
        tests = (types.is_integer, types.is_floating, types.is_string, types.is_large_string)
        if types.is_dictionary(kind):
            return holds_labels(kind.value_type)
        return types.is_string_view(kind) or any(test(kind) for test in tests)

    columns = [
        Column(at, field.name, []) for at, field in enumerate(schema) if holds_labels(field.type)
    ]
    found = [named_column(path, columns, wanted)] if wanted else list(person_columns(columns))
    if len(found) != 1 or found[0] is None:
        listed = ", or ".join(map(str, columns)) or "none of its columns"
        raise UserError(
            f"{path}: the label could be {listed}. Say which tells who is in the image with "
            "--label-column. To train, first give that to `oneflow-face convert SOURCE DEST`."
        )
    return found[0].heading


def _class_names(schema: Any, label: str, path: Path) -> list[str]:
    """Read the names of a `ClassLabel`, which `datasets` keeps in the schema's metadata."""
    try:
        described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features") or {}
        return list(map(str, features.get(label, {}).get("names") or ()))
    except (ValueError, AttributeError, TypeError) as error:
        raise damaged(path, f"its class names cannot be read: {error}") from None
