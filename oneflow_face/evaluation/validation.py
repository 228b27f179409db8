"""Finding, opening and scoring evaluation sets, for a training run or for `eval`."""

import difflib
from collections.abc import Sequence
from pathlib import Path

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.formats.ijb import is_ijb
from oneflow_face.errors import UserError
from oneflow_face.evaluation.classification import is_labelled, open_labelled
from oneflow_face.evaluation.ijb import open_ijb
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Score
from oneflow_face.evaluation.verification import open_verification


def open_validation(
    settings: ValidationSettings,
    default_folder: Path | None,
    image_size: int,
    num_classes: int | None = None,
    fars: Sequence[float] | None = None,
) -> list[EvaluationSet]:
    """The sets that `val_targets` names, checked so that scoring them later does not fail."""

    def open_set(name: str, path: Path) -> EvaluationSet:
        if is_ijb(path):
            return open_ijb(name, path, fars)
        if is_labelled(path):
            return open_labelled(name, path, num_classes)
        return open_verification(name, path, image_size, settings.nrof_folds, fars)

    return [open_set(name, path) for name, path in find_sets(settings, default_folder).items()]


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


def _find(target: str, folder: Path | None) -> Path:
    in_folder = [folder / f"{target}.bin", folder / target] if folder else []
    for path in [*in_folder, Path(target).expanduser(), Path(f"{target}.bin").expanduser()]:
        if target and path.exists():
            return path.resolve() if path.name in ("", "..") else path.absolute()
    if folder is None:
        raise UserError(f"there is no set at {target}. Give its path, or set `val_dataset_dir`.")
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
        advice = "Give its path, set `val_dataset_dir`, or make one with `pairs`."
    raise UserError(f"there is no set {target!r} in {folder}, and no such path. {advice}")
