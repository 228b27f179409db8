"""What each rank of `eval` does. The run that a model came from gives its sets and its head."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.json_file import read_saved
from oneflow_face.config.losses import loss_named
from oneflow_face.config.settings import LaunchSettings, ValidationSettings
from oneflow_face.data.datasets.class_names import labelled_for
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.loader.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.evaluation.classification import LabelledSet
from oneflow_face.evaluation.groups import Groups, GroupTable
from oneflow_face.evaluation.interface import AGAINST, EvalModel, EvaluationSet, SetOptions
from oneflow_face.evaluation.request import SEARCHES, Request
from oneflow_face.evaluation.results import make_result, write_outputs
from oneflow_face.evaluation.validation import Kind, find_sets, kind_of, open_set
from oneflow_face.inference.detector import DetectedImages, Detector, open_detector, report_faces
from oneflow_face.inference.model import Model, open_model
from oneflow_face.ranks.context import RankContext
from oneflow_face.system.console import Advance, progress
from oneflow_face.weights import run_files
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest, read_manifest, read_rows
from oneflow_face.weights.open import Chosen, checkpoint_of, choose_model

log = logging.getLogger(__name__)


class EvalSettings(LaunchSettings, ValidationSettings):
    """The sections that `eval` reads."""


@dataclass(frozen=True)
class _Opened:
    """A model, with its head if a set needs one."""

    model: Model
    head: tuple[Path, Manifest] | None
    option: str = ""

    def on_rank(self, context: RankContext, batch_size: int, advance: Advance) -> EvalModel:
        def embed(images: np.ndarray) -> np.ndarray:
            advance(len(images) * context.size)  # This rank's progress stands for that of all.
            return self.model.embed(images)

        model = EvalModel(embed, context, self.model.image_size, batch_size, option=self.option)
        if not self.head:
            return model
        normalised = loss_named(self.head[1].settings["loss"]).normalised
        centres = partial(_read_centres, *self.head, context)
        return replace(model, centres=centres, normalised=normalised)

    def labelled(self, each: EvaluationSet) -> EvaluationSet:
        """The set, with this head's class ids if it has any."""
        if not (self.head and isinstance(each, LabelledSet)):
            return each
        return replace(each, dataset=labelled_for(*self.head, each.dataset))


@dataclass(frozen=True)
class _Task:
    """A set, as each of the compared models sees it."""

    views: list[EvaluationSet]
    groups: Groups | None
    """Unless the set counts its groups itself."""
    detected: list[DetectedImages]


def evaluate(
    settings: EvalSettings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Score the model of a `Request` on `val_targets`, or else on the sets of its run."""
    request = Request(**arguments)
    chosen = _choose_together(request.model, context)
    settings, folder = _with_sets_of_run(settings, chosen.path, request.protocol)
    paths, gallery = find_sets(settings, folder), None
    if request.gallery:
        (gallery,) = find_sets(settings.changed(val_targets=[request.gallery]), folder).values()
    kinds = {name: kind_of(path, settings.val_protocol, gallery) for name, path in paths.items()}
    request.check(kinds, paths, gallery)
    options = SetOptions(
        threshold=request.threshold,
        groups=GroupTable(Path(request.groups).expanduser()) if request.groups else None,
        root=Path(request.root).expanduser() if request.root else None,
        label_column=request.label_column,
        gallery=gallery,
    )
    compared, enrolling = _open_models(request, chosen, context, Kind.TOP_1 in kinds.values())
    detector = None
    if request.detector:
        detector = open_detector(request.detector, request.device, context.local_rank)
    tasks = {}
    for name, kind in kinds.items():
        own = replace(options, fars=request.fpirs if kind in SEARCHES else request.fars)
        tasks[name] = _open_task(name, paths[name], kind, settings, own, compared, detector)

    # Every image is embedded with its mirror image, and for all pairs by the gallery's model too.
    images = sum(
        task.views[0].image_count * (2 if enrolling and kinds[name] is Kind.ALL_PAIRS else 1)
        for name, task in tasks.items()
    )
    results = []
    with progress("Embedding", 2 * images * len(compared)) as advance:
        place = context, settings.val_batch_size, advance
        second = enrolling.on_rank(*place) if enrolling else None
        models = [replace(each.on_rank(*place), gallery=second) for each in compared]
        for name, task in tasks.items():
            scores = [view.score(model) for view, model in zip(task.views, models, strict=True)]
            facts = {"step": chosen.step} | _count_faces(task.detected, context)
            if scores[0]:
                other = scores[1] if request.against else None
                results.append(make_result(name, scores[0], other, request, task.groups, facts))
    if results:
        write_outputs(request, results)
    return {result.name: result.details for result in results}


def _open_models(
    request: Request, chosen: Chosen, context: RankContext, needs_head: bool
) -> tuple[list[_Opened], _Opened | None]:
    """The model and any that it is compared with, and the gallery's."""
    place = request.device, context.local_rank

    def other(option: str, name: str, needs_head: bool) -> _Opened:
        path = _choose_together(name, context).path
        head = _head_of(path) if needs_head else None
        try:
            model = open_model(path, request.other_network, *place, bgr=request.other_bgr)
        except UserError as error:
            message = re.sub(r"--(network|bgr)\b", r"--other-\1", str(error))
            raise UserError(f"{option}: {message}") from error
        return _Opened(model, head, option)

    head = _head_of(chosen.path) if needs_head else None
    compared = [_Opened(open_model(chosen.path, request.network, *place, bgr=request.bgr), head)]
    if request.against:
        compared.append(other(AGAINST, request.against, needs_head))
    if not request.gallery_model:
        return compared, None
    enrolling = other("--gallery-model", request.gallery_model, needs_head=False)
    for each, name in zip(compared, (request.model, request.against), strict=False):
        if each.model.embedding_size != enrolling.model.embedding_size:
            raise UserError(
                f"{name} gives {each.model.embedding_size} numbers for a face, and "
                f"--gallery-model {enrolling.model.embedding_size}, so they cannot be matched. "
                "To compare the two, each by itself, use --against alone."
            )
    return compared, enrolling


def _open_task(
    name: str,
    path: Path,
    kind: Kind,
    settings: EvalSettings,
    options: SetOptions,
    compared: list[_Opened],
    detector: Detector | None,
) -> _Task:
    detected: list[DetectedImages] = []

    def prepare(images: Images) -> Images:
        if detector is None:
            return images
        detected.append(DetectedImages(images, detector))
        return detected[-1]

    classes = min((each.head[1].num_classes for each in compared if each.head), default=None)
    size, options = compared[0].model.image_size, replace(options, prepare=prepare)
    opened: Any = open_set(name, path, kind, settings, size, classes, options)
    groups, other = None, opened
    if kind is Kind.ALL_PAIRS:
        other = replace(opened, groups=None)
    elif options.groups and kind not in (Kind.PAIR_SET, Kind.TOP_1):
        groups = options.groups.of(getattr(opened.images, "probes", opened.images))
    views = [each.labelled(view) for each, view in zip(compared, (opened, other), strict=False)]
    return _Task(views, groups, detected)


def _count_faces(detected: list[DetectedImages], context: RankContext) -> dict[str, int]:
    """Over all ranks, of which several may have loaded the same photo."""
    counts = [0, 0]
    for images in detected:
        for at, rows in enumerate((images.no_face, images.several_faces)):
            counts[at] += len(set().union(*context.group.share(list(rows))))
    return report_faces(*counts) if detected and context.rank == 0 else {}


def _choose_together(model: str, context: RankContext) -> Chosen:
    """Rank 0 chooses, as a run that is still training may save between two ranks' looks."""
    own = choose_model(model) if context.rank == 0 else None
    path, step = context.group.announce(own and (str(own.path), own.step))
    return Chosen(Path(path), step)


def _with_sets_of_run(
    settings: EvalSettings, model: Path, protocol: str | None
) -> tuple[EvalSettings, Path | None]:
    """The settings, with the run's sets and protocol where none are named, and their folder."""
    settings = settings.changed(val_protocol=protocol or "auto")
    try:
        folder, targets = validation_of(model, settings.val_targets)
        protocol = protocol or _run_of(model)[1].get("val_protocol", "auto")
    except UserError as error:
        if not settings.val_targets:
            raise
        log.warning("%s Until then, sets are found only by their paths.", error)
        return settings, None
    if not (settings.val_targets or targets):
        raise UserError(f"{model} has no validation sets of its own. Name a set after the model.")
    return settings.changed(
        val_targets=settings.val_targets or targets, val_protocol=protocol
    ), folder


def validation_of(model: Path, named: Sequence[str] = ()) -> tuple[Path | None, list[str]]:
    """The validation folder and the sets of the run that `model` is, or lies in."""
    run, saved = _run_of(model)
    if given := saved.get("val_dataset_dir"):
        root = Path(given).expanduser()
    elif data := saved.get("ofrecord_path"):
        root = _above_training_data(Path(data).expanduser())
    else:
        return None, saved.get("val_targets", [])
    # A relative path starts where the run was launched, most likely above its folder.
    places = (base / root for base in [Path(), *run.absolute().parents])
    first, *others = [place for place in places if place.is_dir()] or [root]
    other = next((place for place in others if not place.samefile(first)), None)
    only_paths = named and all(Path(name).expanduser().exists() for name in named)
    if other and first == root and not only_paths:
        log.warning(
            f"The run's sets are in {root}, which is taken to be {first.absolute()}. If it was "
            f"{other}, give each set's path."
        )
    return first, saved["val_targets"]


def _run_of(model: Path) -> tuple[Path, dict[str, Any]]:
    """The run folder and its saved settings, which are empty if there is none."""
    for run in [model, *model.absolute().parents][:4]:
        config = run / run_files.CONFIG
        saved = read_saved(config) if config.is_file() else {}
        if "val_targets" in saved:  # Or else it is another program's.
            return run, saved
    return model, {}


def _above_training_data(path: Path) -> Path:
    if path.suffix.lower() == ".rec":
        return path.parent
    while path.name == "train":
        path = path.parent
    return path


def _head_of(model: Path) -> tuple[Path, Manifest]:
    if checkpoint := checkpoint_of(model):
        return checkpoint, read_manifest(checkpoint)
    raise UserError(
        f"top-1 and top-5 need the head's centres, and {model} has none. Give a run folder "
        "or a checkpoint, or score every pair of the images with `--protocol all-pairs`."
    )


def _read_centres(
    checkpoint: Path, manifest: Manifest, context: RankContext
) -> Iterator[tuple[int, np.ndarray]]:
    """This rank's shard, a file at a time."""
    shard = shard_of(manifest.num_classes, context.rank, context.size)
    for first, rows in read_rows(checkpoint, manifest, shard.start, shard.stop):
        yield first, to_float32(rows["centres"])
