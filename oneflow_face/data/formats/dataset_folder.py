"""What lies beside a dataset's parts: how it was made, each label's name, what was left out."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

from oneflow_face.data.formats.csv_escaping import escaped, unescaped
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.data.formats.lists.table import parse_number, plain_heading, read_rows
from oneflow_face.errors import UserError
from oneflow_face.system import atomic

MANIFEST = "dataset.json"
NAME_MAP = "classes.csv"
SKIPPED = "skipped.csv"
SUCCESS = "_SUCCESS"
SPLITS = ("train", "val", "test")

_FORMAT = "oneflow-face dataset"
_VERSION = 1
_MAX_BYTES = 16 << 20

_NAME_MAP_COLUMNS = ["label", "name", "source", "images"]
# In order of preference, where a header has several.
_LABEL_HEADINGS = ("label", "labelid", "classid", "class", "id", "index")
_NAME_HEADINGS = ("name", "classname", "labelname", "personname", "person", "identity")
_HEADER_ROWS = 5


def write_manifest(root: Path, facts: dict[str, Any]) -> None:
    manifest = {"format": _FORMAT, "version": _VERSION, **facts}
    atomic.write_text(root / MANIFEST, json.dumps(manifest, indent=2) + "\n")


def read_dataset_manifest(root: Path) -> dict[str, Any]:
    """Return the manifest, which is empty for a folder that another program wrote."""
    try:
        with (root / MANIFEST).open("rb") as file:
            manifest = json.loads(file.read(_MAX_BYTES))
    except (OSError, ValueError, RecursionError):
        return {}
    if not isinstance(manifest, dict) or manifest.get("format") != _FORMAT:
        return {}
    if manifest.get("version") != _VERSION:
        raise UserError(
            f"{root / MANIFEST} has version {manifest.get('version')}, and this release reads "
            f"version {_VERSION}. Upgrade oneflow-face, or convert the dataset again."
        )
    splits, files = manifest.get("splits", {}), manifest.get("files", [])
    if not (isinstance(splits, dict) and all(map(_is_counts, splits.values()))):
        raise _wrong_field(root, "splits", splits, '{"train": {"images": 100, "parts": 1}}')
    if not (isinstance(files, list) and all(isinstance(name, str) for name in files)):
        raise _wrong_field(root, "files", files, '["classes.csv", "train"]')
    if not isinstance(checksums := manifest.get("checksums", {}), dict):
        raise _wrong_field(root, "checksums", checksums, '{"train/part-00000": "99aa06d3..."}')
    return manifest


def _is_counts(split: object) -> bool:
    return isinstance(split, dict) and all(type(count) in (int, float) for count in split.values())


def _wrong_field(root: Path, key: str, value: object, example: str) -> UserError:
    return UserError(
        f'{root / MANIFEST}: "{key}" is {json.dumps(value):.100}, and should be like {example}. '
        "Correct it, or remove the file: the dataset can be read without it."
    )


def write_name_map(path: Path, rows: Iterable[tuple[int, str, str, int]]) -> None:
    write_table(path, _NAME_MAP_COLUMNS, rows)


def read_name_map(path: Path) -> dict[int, str] | None:
    """Return each label's name, or None if the file is some other table."""
    rows = read_rows(path)
    for count, (line, cells) in enumerate(islice(rows, _HEADER_ROWS)):
        headings = list(map(plain_heading, cells))
        labels = [headings.index(word) for word in _LABEL_HEADINGS if word in headings]
        people = [headings.index(word) for word in _NAME_HEADINGS if word in headings]
        if labels and people:
            break
        if count == 0 and [parse_number(cell) is None for cell in cells] == [False, True]:
            labels, people, rows = [0], [1], chain([(line, cells)], rows)  # It has no header.
            break
    else:
        return None
    names: dict[int, str] = {}
    for line, cells in rows:
        label = parse_number(cells[labels[0]]) if len(cells) > max(labels[0], people[0]) else None
        if label is None or label % 1 != 0 or not cells[people[0]]:
            raise UserError(f"{path}, line {line}: expected a label and a name. Correct that line.")
        name = unescaped(cells[people[0]])
        if (earlier := names.setdefault(int(label), name)) != name:
            raise UserError(
                f"{path}, line {line}: label {int(label)} is {name!r}, but was {earlier!r} before. "
                "Remove one of the two lines."
            )
    return names


def read_label_sources(path: Path) -> Iterator[tuple[int, str]]:
    """Yield each label with its cell under `source`. A missing table or column yields nothing."""
    rows = read_rows(path) if path.is_file() else iter(())
    for _, cells in islice(rows, _HEADER_ROWS):
        headings = list(map(plain_heading, cells))
        labels = [headings.index(word) for word in _LABEL_HEADINGS if word in headings]
        if labels and "source" in headings:
            first, second = labels[0], headings.index("source")
            break
    else:
        return
    for _, cells in rows:
        label = parse_number(cells[first]) if len(cells) > max(first, second) else None
        if label is not None and label % 1 == 0 and cells[second]:
            yield int(label), unescaped(cells[second])


def read_dataset_names(path: Path) -> dict[int, str]:
    """Read a dataset's own table, if it has one. Names that cannot be read are never ignored."""
    names = read_name_map(path) if path.is_file() else {}
    if names is None:
        raise UserError(
            f"{path} has no columns headed `label` and `name`. Give it that header, or rename the "
            "file if it does not name this dataset's labels."
        )
    return names


def read_source_names(folder: Path, source: Path) -> dict[int, str]:
    """Read the table beside a source, unless it belongs to parts that were converted into there."""
    written = read_dataset_manifest(folder).get("files", [])
    is_its_own = source.name in written or NAME_MAP not in written
    return read_dataset_names(folder / NAME_MAP) if is_its_own else {}


def write_skipped(path: Path, skipped: Iterable[Skipped]) -> None:
    write_table(path, Skipped._fields, skipped)


def write_table(path: Path, header: Sequence[str], rows: Iterable[Sequence[str | float]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(map(_as_text, row) for row in rows)


def _as_text(cell: str | float) -> str | float:
    return cell if isinstance(cell, int | float) else escaped(cell)
