"""Finding, opening and scoring evaluation sets, for a training run or for `eval`."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.datasets.fetch import local_source
from oneflow_face.data.datasets.options import pointing_to_convert
from oneflow_face.data.formats.containers.series import is_present
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Score, SetOptions
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.system.bucket import Bucket
from oneflow_face.system.urls import is_url


def open_validation(
    settings: ValidationSettings,
    default_folder: Path | None,
    image_size: int,
    num_classes: int | None = None,
) -> list[EvaluationSet]:
    """Open the sets that `val_targets` names, and refuse now whatever would fail when scored."""
    options = SetOptions(image_size=image_size, num_classes=num_classes, folds=settings.nrof_folds)
    with pointing_to_convert():
        return [
            protocol_of(path, val_protocol=settings.val_protocol).open(name, path, options)
            for name, path in find_sets(settings, default_folder).items()
        ]


def score_sets(sets: Sequence[EvaluationSet], model: EvalModel) -> dict[str, Score]:
    """All ranks call this together. Rank 0 gets the scores by name; the others get none."""
    scores = {each.name: each.score(model) for each in sets}
    return {name: score for name, score in scores.items() if score is not None}


def find_sets(settings: ValidationSettings, default_folder: Path | None) -> dict[str, Path]:
    """Return each target's path by name. Sets whose names would clash are named as typed."""
    given = settings.val_dataset_dir
    folder = Path(given).expanduser() if given else default_folder
    paths = {_find(target, folder): target for target in settings.val_targets}
    names = [path.stem if path.is_file() else path.name for path in paths]
    return {
        name if names.count(name) == 1 else target: path
        for name, (path, target) in zip(names, paths.items(), strict=True)
    }


def set_in(folder: Path, name: str) -> Path | None:
    """Return the set of this name in a folder, if there is one. One at a URL is fetched."""
    if is_url(folder) and not Path(name).is_absolute():
        bucket = Bucket(folder)
        names = (
            each for each in (f"{name}.bin", name) if bucket.entry(each) or bucket.listing(each)
        )
        return next((local_source(f"{bucket}/{each}") for each in names), None)
    return next(
        (path for path in (folder / f"{name}.bin", folder / name) if is_present(path)), None
    )


def _find(target: str, folder: Path | None) -> Path:
    given = local_source(target)
    in_folder = None if folder is None or given.is_absolute() else set_in(folder, target)
    for path in [in_folder, given, Path(f"{target}.bin").expanduser()]:
        if target and path and is_present(path):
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
