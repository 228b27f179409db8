"""What each rank of `eval` does. The run that a model came from gives its sets and its head."""

import logging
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
from oneflow_face.data.datasets.open import Source, check_options, find_source
from oneflow_face.data.formats.dataset_folder import NAME_MAP
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import AGAINST, EvalModel, EvaluationSet, SetOptions
from oneflow_face.evaluation.protocols.classification import LabelledSet
from oneflow_face.evaluation.request import SEARCHES, Request
from oneflow_face.evaluation.results import make_result, write_outputs
from oneflow_face.evaluation.stats.groups import Groups, GroupTable
from oneflow_face.evaluation.validation import Kind, find_sets, kind_of, open_set, set_in
from oneflow_face.inference.detector import DetectedImages, Detector, open_detector, report_faces
from oneflow_face.inference.embed import finite
from oneflow_face.inference.model import Model, open_model
from oneflow_face.inference.tile_device import HOST, TileDevice, open_tile_device
from oneflow_face.system.console import Advance, progress
from oneflow_face.weights import run_files
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest, read_manifest, read_rows
from oneflow_face.weights.open import (
    Chosen,
    checkpoint_of,
    choose_model,
    model_files,
    records_colours,
)

log = logging.getLogger(__name__)

_LABELLED = {Kind.ALL_PAIRS, Kind.TOP_1, Kind.SEARCH}
"""The sets that are sources of labelled images."""
_TILED = {Kind.ALL_PAIRS, Kind.TOP_1, *SEARCHES}


class EvalSettings(LaunchSettings, ValidationSettings):
    """The sections that `eval` reads."""


@dataclass(frozen=True)
class _Opened:
    """A model, with its head if a set needs one."""

    path: Path
    model: Model
    head: tuple[Path, Manifest] | None
    option: str = ""

    def on_rank(
        self, context: RankContext, batch_size: int, advance: Advance, device: TileDevice
    ) -> EvalModel:
        def embed(images: np.ndarray) -> np.ndarray:
            advance(len(images) * context.size)  # This rank's progress stands for that of all.
            embeddings = self.model.embed(images)
            with np.errstate(over="ignore"):
                finite(np.linalg.norm(embeddings, axis=1))
            return embeddings

        model = EvalModel(
            embed, context, self.model.image_size, batch_size, option=self.option, device=device
        )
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
    images: Images | None
    """Unless they are parts, which are scored by top-1."""


def evaluate(
    settings: EvalSettings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Score the model of a `Request` on `val_targets`, or else on the sets of its run."""
    request = Request(**arguments)
    chosen = _choose_together(request.model, context)
    settings, paths, gallery = _find_sets(settings, chosen.path, request)
    kinds = {
        name: kind_of(path, settings.val_protocol, gallery, request.reading)
        for name, path in paths.items()
    }
    request.check(kinds)
    sources = _sources(request, kinds, paths, gallery)
    options = SetOptions(
        threshold=request.threshold,
        groups=GroupTable(Path(request.groups).expanduser()) if request.groups else None,
        reading=request.reading,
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
    models_read = [each.path for each in (*compared, enrolling) if each]
    request.prepare_outputs(_inputs(request, models_read, paths, sources, tasks))
    device = HOST
    if _TILED.intersection(kinds.values()):
        device = open_tile_device(request.device, context.local_rank)

    # Every image is embedded with its mirror image, and for all pairs by the gallery's model too.
    images = sum(
        task.views[0].image_count * (2 if enrolling and kinds[name] is Kind.ALL_PAIRS else 1)
        for name, task in tasks.items()
    )
    results = []
    with progress("Embedding", 2 * images * len(compared)) as advance:
        place = context, settings.val_batch_size, advance, device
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


def _sources(
    request: Request, kinds: Mapping[str, Kind], paths: Mapping[str, Path], gallery: Path | None
) -> list[Source]:
    """Find the sets that are sources of images, and refuse a source option that no set takes."""
    labelled = [path for name, path in paths.items() if kinds[name] in _LABELLED]
    searched = Kind.SEARCH in kinds.values()
    labelled += [gallery] if gallery and searched else []
    sources = [find_source(path, request.reading) for path in labelled]
    used = {
        "max_missing": bool(set(kinds.values()) - {Kind.IJB, Kind.IJB_SEARCH}),
        "root": Kind.PAIR_LIST in kinds.values(),
        "shared_names": searched,
    }
    check_options(sources, request.reading, also_used=[name for name in used if used[name]])
    return sources


def _inputs(
    request: Request,
    models: Sequence[Path],
    paths: Mapping[str, Path],
    sources: Sequence[Source],
    tasks: Mapping[str, _Task],
) -> Iterator[str | Path | None]:
    """Every file that the command reads, and that has a name like one of its results."""
    yield from (request.groups, request.detector, request.reading.landmarks)
    for model in models:
        yield from (*model_files(model), run_files.run_of(model) / NAME_MAP)
    for path in paths.values():
        yield from (path, paths_file(path), *path.glob("meta/*"))  # IJB's lists are in meta/.
    for source in sources:
        tables = (folder / NAME_MAP for folder in (source.folder, source.folder.parent))
        yield from (source.path, *source.sidecars, *tables)
    if request.plot:
        # A list of pairs locates an image by its file. A source names it below its root.
        roots = [Path(request.reading.root or source.folder) for source in sources]
        for images in filter(None, (task.images for task in tasks.values())):
            for row in range(len(images)):
                yield images.locate(row)
                yield from (root / images.name(row) for root in roots)


def _open_models(
    request: Request, chosen: Chosen, context: RankContext, needs_head: bool
) -> tuple[list[_Opened], _Opened | None]:
    """The model and any that it is compared with, and the gallery's."""
    place = request.device, context.local_rank

    def other(option: str, name: str, needs_head: bool) -> _Opened:
        path = _choose_together(name, context).path
        head = _head_of(path) if needs_head else None
        if request.bgr and request.other_bgr is None and not records_colours(path):
            raise UserError(
                f"--bgr is for the first model alone, and {name} does not record its colour order. "
                "Add --other-bgr or --other-rgb."
            )
        try:
            model = open_model(request.other_source(name).at(path), *place)
        except UserError as error:
            raise UserError(f"{option}: {error}") from error
        return _Opened(path, model, head, option)

    head = _head_of(chosen.path) if needs_head else None
    first = open_model(request.model_source.at(chosen.path), *place)
    compared = [_Opened(chosen.path, first, head)]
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

    def detect(images: Images) -> Images:
        assert detector is not None
        detected.append(DetectedImages(images, detector))
        return detected[-1]

    classes = min((each.head[1].num_classes for each in compared if each.head), default=None)
    size = compared[0].model.image_size
    options = replace(options, detect=detect if detector else None)
    opened: Any = open_set(name, path, kind, settings, size, classes, options)
    groups, other = None, opened
    if kind is Kind.ALL_PAIRS:
        other = replace(opened, groups=None)
    elif options.groups and kind not in (Kind.PAIR_SET, Kind.TOP_1):
        groups = options.groups.of(getattr(opened.images, "probes", opened.images))
    views = [each.labelled(view) for each, view in zip(compared, (opened, other), strict=False)]
    return _Task(views, groups, detected, getattr(opened, "images", None))


def _count_faces(detected: list[DetectedImages], context: RankContext) -> dict[str, int]:
    """Over all ranks, of which several may have loaded the same photo."""
    counts = [0, 0]
    for images in detected:
        for at, rows in enumerate((images.no_face, images.several_faces)):
            counts[at] += len(set().union(*context.group.all_gather_object(list(rows))))
    return report_faces(*counts) if detected and context.rank == 0 else {}


def _choose_together(model: str, context: RankContext) -> Chosen:
    """Rank 0 chooses, as a run that is still training may save between two ranks' looks."""
    own = choose_model(model) if context.rank == 0 else None
    path, step = context.group.broadcast_object(own and (str(own.path), own.step))
    return Chosen(Path(path), step)


def _find_sets(
    settings: EvalSettings, model: Path, request: Request
) -> tuple[EvalSettings, dict[str, Path], Path | None]:
    """The settings with the run's protocol, the sets' paths, and the gallery's.

    Where no set is named, those of the model's run are taken.
    """
    try:
        run, saved = _run_of(model)
    except UserError as error:
        if not settings.val_targets:
            raise
        log.warning("%s Until then, sets are found only by their paths.", error)
        run, saved = model, {}
    folders = _validation_folders(run, saved)
    targets = [_locate(name, folders, typed=True) for name in settings.val_targets]
    targets = targets or [_locate(name, folders) for name in saved.get("val_targets", [])]
    if not targets:
        raise UserError(f"{model} has no validation sets of its own. Name a set after the model.")
    protocol = request.protocol or saved.get("val_protocol", "auto")
    settings, gallery = settings.changed(val_targets=targets, val_protocol=protocol), None
    folder = next(iter(folders), None)
    if request.gallery:
        only = settings.changed(val_targets=[_locate(request.gallery, folders, typed=True)])
        (gallery,) = find_sets(only, folder).values()
    return settings, find_sets(settings, folder), gallery


def _validation_folders(run: Path, saved: Mapping[str, Any]) -> list[Path]:
    """The folders that the run's sets may be in."""
    if given := saved.get("val_dataset_dir"):
        root = Path(given).expanduser()
    elif data := saved.get("ofrecord_path"):
        root = _above_training_data(Path(data).expanduser())
    else:
        return []
    # A relative path starts where the run was launched, most likely above its folder.
    places = (base / root for base in [Path(), *run.absolute().parents])
    return [place for place in places if place.is_dir()] or [root]


def _locate(name: str, folders: Sequence[Path], *, typed: bool = False) -> str:
    """A name that `find_sets` takes for the one set that is meant. Two such sets are refused.

    A name that was `typed` may also be a path from the current folder.
    """
    if typed and name.startswith(("./", "../")):
        return str(Path(name).absolute())
    found: dict[Path, Path] = {}
    for folder in [*folders, Path()] if typed else folders:
        if name and (path := set_in(folder, name)):
            found.setdefault(path.resolve(), path.absolute())
    if len(found) > 1:
        first, second, *_ = found.values()
        raise UserError(f"the set {name!r} could be {first} or {second}. Give its whole path.")
    if found and folders and not set_in(folders[0], name):
        return str(next(iter(found.values())))
    return name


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
