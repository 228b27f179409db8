"""Finding, opening and scoring evaluation sets, for a training run or for `eval`."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from pathlib import Path

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.datasets.files import FolderImages
from oneflow_face.data.datasets.open import find_source, is_dataset, open_images
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions, pointing_to_convert
from oneflow_face.data.datasets.pairs import is_pair_list, listed_pairs, packed_pairs
from oneflow_face.data.formats.ijb import is_ijb
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Score, SetOptions
from oneflow_face.evaluation.protocols.all_pairs import open_all_pairs
from oneflow_face.evaluation.protocols.classification import open_labelled
from oneflow_face.evaluation.protocols.identification import (
    is_tinyface,
    open_identification,
    open_tinyface,
)
from oneflow_face.evaluation.protocols.ijb import open_ijb, open_ijb_search
from oneflow_face.evaluation.protocols.ten_fold import open_verification

_PICKLE = re.compile(rb"\x80[\x02-\x05]|\(\(l|\(lp|[(\]]\]?q")


class Kind(Enum):
    """How a set is scored, in the words that a message uses."""

    PAIR_SET = "a pair set"
    NAMED_PAIR_SET = "a pair set with its images' paths"
    PAIR_LIST = "a list of pairs"
    ALL_PAIRS = "scored on all pairs"
    TOP_1 = "scored by top-1"
    IJB = "IJB's 1:1 protocol"
    SEARCH = "searched for in a gallery"
    IJB_SEARCH = "IJB's 1:N protocol"
    TINYFACE = "TinyFace"


def kind_of(
    path: Path,
    protocol: str = "auto",
    gallery: Path | None = None,
    reading: SourceOptions = DEFAULT_OPTIONS,
) -> Kind:
    kind = _kind_alone(path, protocol, reading)
    if gallery is None:
        return kind
    if kind is Kind.IJB and path.samefile(gallery):
        return Kind.IJB_SEARCH
    for each, its in ((path, kind), (gallery, _kind_alone(gallery, protocol, reading))):
        if its not in (Kind.ALL_PAIRS, Kind.TOP_1):
            raise UserError(
                f"--gallery needs labelled images on both sides, and {each} is {its.value}. "
                "TinyFace needs no --gallery, and IJB's is the IJB folder itself."
            )
    return Kind.SEARCH


def _kind_alone(path: Path, protocol: str, reading: SourceOptions) -> Kind:
    if is_ijb(path):
        return Kind.IJB
    if is_tinyface(path):
        return Kind.TINYFACE
    if is_pair_set(path) or (not is_dataset(path) and _is_packed_pairs(path)):
        return Kind.NAMED_PAIR_SET if paths_file(path).is_file() else Kind.PAIR_SET
    reader = find_source(path, reading).reader
    if not is_dataset(path):
        return Kind.PAIR_LIST if is_pair_list(path) else Kind.ALL_PAIRS
    return Kind.ALL_PAIRS if reader is FolderImages or protocol == "all-pairs" else Kind.TOP_1


def _is_packed_pairs(file: Path) -> bool:
    """One part of validation records, or a `.bin` under another name."""
    with file.open("rb") as opened:
        is_part = file.name.startswith("part-") and is_pair_set(file.parent)
        return is_part or bool(_PICKLE.match(opened.read(3)))


def open_validation(
    settings: ValidationSettings,
    default_folder: Path | None,
    image_size: int,
    num_classes: int | None = None,
    fars: Sequence[float] | None = None,
) -> list[EvaluationSet]:
    """The sets that `val_targets` names, checked so that scoring them later does not fail."""
    options, protocol = SetOptions(fars), settings.val_protocol
    with pointing_to_convert():
        return [
            open_set(
                name, path, kind_of(path, protocol), settings, image_size, num_classes, options
            )
            for name, path in find_sets(settings, default_folder).items()
        ]


def open_set(
    name: str,
    path: Path,
    kind: Kind,
    settings: ValidationSettings,
    image_size: int,
    num_classes: int | None,
    options: SetOptions,
) -> EvaluationSet:
    folds, reading = settings.nrof_folds, options.reading
    options = replace(options, image_size=image_size)
    match kind:
        case Kind.PAIR_SET | Kind.NAMED_PAIR_SET:
            pairs = packed_pairs(read_pair_set(path), path)
            # Only we store paths beside a set, and whole photos only when asked to.
            pairs.images.meant_whole = kind is Kind.NAMED_PAIR_SET
            return open_verification(name, pairs, image_size, folds, options)
        case Kind.PAIR_LIST:
            root = Path(reading.root).expanduser() if reading.root else None
            pairs = listed_pairs(path, root).balanced(folds)
            return open_verification(name, pairs, image_size, folds, options)
        case Kind.ALL_PAIRS:
            return open_all_pairs(name, open_images(path, reading), options)
        case Kind.TOP_1:
            return open_labelled(name, open_images(path, reading), num_classes, options)
        case Kind.IJB:
            return open_ijb(name, path, options.fars)
        case Kind.SEARCH:
            assert options.gallery is not None
            return open_identification(name, path, options.gallery, options)
        case Kind.IJB_SEARCH:
            return open_ijb_search(name, path, options)
        case Kind.TINYFACE:
            return open_tinyface(name, path, options)


def score_sets(sets: Sequence[EvaluationSet], model: EvalModel) -> dict[str, Score]:
    """All ranks call this together. Rank 0 gets the scores by name; the others get none."""
    scores = {each.name: each.score(model) for each in sets}
    return {name: score for name, score in scores.items() if score is not None}


def find_sets(settings: ValidationSettings, default_folder: Path | None) -> dict[str, Path]:
    """Each target's name and path. Sets whose names would clash go by what was typed."""
    given = settings.val_dataset_dir
    folder = Path(given).expanduser() if given else default_folder
    paths = {_find(target, folder): target for target in settings.val_targets}
    names = [path.stem if path.is_file() else path.name for path in paths]
    return {
        name if names.count(name) == 1 else target: path
        for name, (path, target) in zip(names, paths.items(), strict=True)
    }


def set_in(folder: Path, name: str) -> Path | None:
    """What a set's name stands for in a folder, if anything."""
    return next((path for path in (folder / f"{name}.bin", folder / name) if path.exists()), None)


def _find(target: str, folder: Path | None) -> Path:
    given = Path(target).expanduser()
    in_folder = None if folder is None or given.is_absolute() else set_in(folder, target)
    for path in [in_folder, given, Path(f"{target}.bin").expanduser()]:
        if target and path and path.exists():
            return path.resolve() if path.name in ("", "..") else path.absolute()
    if folder is None:
        raise UserError(
            f"there is no set at {target}. Give its path, or in a config `val_dataset_dir`."
        )
    names = sorted(
        path.stem if path.is_file() else path.name
        for path in folder.glob("[!._]*")
        if path.suffix == ".bin" or (path.is_dir() and path.name != "train")
    )
    if nearest := difflib.get_close_matches(target, names, n=1):
        advice = f"Did you mean {nearest[0]!r}?"
    elif names:
        advice = f"It has {', '.join(names[:20])}."
    else:
        advice = "Give its path, or in a config `val_dataset_dir`; or make one with `pairs`."
    raise UserError(f"there is no set {target!r} in {folder}, and no such path. {advice}")
