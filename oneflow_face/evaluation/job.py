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
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import Source, check_options, find_source
from oneflow_face.data.formats.containers.series import is_container
from oneflow_face.data.formats.dataset_folder import NAME_MAP
from oneflow_face.data.formats.source_paths import paths_file
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.errors import UserError
from oneflow_face.evaluation.features import checked, remembering
from oneflow_face.evaluation.gate import Gate, judge
from oneflow_face.evaluation.interface import EvalModel, EvaluationSet, Protocol, SetOptions
from oneflow_face.evaluation.protocols.all_pairs import ALL_PAIRS
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.evaluation.report.page import write_report
from oneflow_face.evaluation.report.plot import plot_roc
from oneflow_face.evaluation.report.scores import write_scores
from oneflow_face.evaluation.report.text import describe
from oneflow_face.evaluation.request import Request
from oneflow_face.evaluation.results import Comparison, Measured, Result
from oneflow_face.evaluation.stats.groups import Groups, GroupTable
from oneflow_face.evaluation.validation import find_sets, set_in
from oneflow_face.inference.detector import DetectedImages, Detector, open_detector, report_faces
from oneflow_face.inference.framing import framed_for
from oneflow_face.inference.model import Model, open_model
from oneflow_face.inference.tile_device import HOST, TileDevice, open_tile_device
from oneflow_face.system.console import Advance, progress
from oneflow_face.system.local_copy import local_file
from oneflow_face.system.urls import is_url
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
from oneflow_face.weights.source import OTHER_MODEL_OPTIONS, ModelSource

log = logging.getLogger(__name__)

_AGAINST = "--against"


class EvalSettings(LaunchSettings, ValidationSettings):
    """The sections that `eval` reads."""


@dataclass(frozen=True)
class _FoundSets:
    paths: dict[str, Path]
    gallery: Path | None
    val_protocol: str
    are_the_runs_own: bool
    """Whether the model's run had all of these sets as its `val_targets`."""


@dataclass(frozen=True)
class _Opened:
    """A model that has been opened. It has its head's checkpoint if a set needs the centres."""

    path: Path
    model: Model
    head: tuple[Path, Manifest] | None
    option: str = ""

    def on_rank(
        self,
        context: RankContext,
        batch_size: int,
        advance: Advance,
        device: TileDevice,
        gated: bool,
    ) -> EvalModel:
        one_pass = self.option == _AGAINST and not gated
        network = self.model.embed if one_pass else remembering(self.model.embed)
        # This rank's progress stands for that of all.
        embed = checked(network, lambda count: advance(count * context.size))
        model = EvalModel(
            embed, context, self.model.image_size, batch_size, option=self.option, device=device
        )
        if not self.head:
            return model
        checkpoint, manifest = self.head
        centres = partial(_read_centres, checkpoint, manifest, context)
        normalised = loss_named(manifest.settings["loss"]).normalised
        return replace(model, centres=centres, normalised=normalised)


@dataclass(frozen=True)
class _Task:
    protocol: Protocol
    views: list[EvaluationSet]
    """The set as each of the compared models sees it, with its own crop and class ids."""
    groups: Groups | None
    detected: list[DetectedImages]

    @property
    def has_thresholds(self) -> bool:
        return "--threshold" in self.protocol.options


def evaluate(
    settings: EvalSettings, context: RankContext, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Score the model of a `Request` on `val_targets`, or else on the sets of its run.

    Rank 0 returns each set's JSON under `sets`, and the terminal's tables under `tables`. `passed`
    is false if any set fails the gate.
    """
    request = Request(**arguments)
    chosen = _choose_together(request.model, context)
    found = _find_sets(settings, chosen.path, request)
    protocols = {
        name: protocol_of(
            path, reading=request.reading, val_protocol=found.val_protocol, gallery=found.gallery
        )
        for name, path in found.paths.items()
    }
    request.check(protocols)
    sources = _sources(request, protocols, found)
    groups = GroupTable(local_file(request.groups)) if request.groups else None
    needs_head = any(each.needs_head for each in protocols.values())
    compared, enrolling = _open_models(request, chosen, context, needs_head)
    detectors = _open_detectors(request, compared, enrolling, context)
    heads = [each.head[1] for each in compared if each.head]
    options = SetOptions(
        image_size=compared[0].model.image_size,
        num_classes=min((head.num_classes for head in heads), default=None),
        folds=settings.nrof_folds,
        fars=request.fars,
        fpirs=request.fpirs,
        groups=groups,
        reading=request.reading,
        gallery=found.gallery,
        same_labels=request.same_labels,
        validated_on=heads[0].fingerprint if heads and found.are_the_runs_own else None,
    )
    tasks = [
        _open_task(name, path, protocols[name], options, compared, detectors)
        for name, path in found.paths.items()
    ]
    models_read = [each.path for each in (*compared, enrolling) if each]
    request.prepare_outputs(_inputs(request, models_read, found.paths, sources, tasks))
    uses_device = any(each.uses_device for each in protocols.values())
    device = open_tile_device(request.device, context.local_rank) if uses_device else HOST

    checksums = [task.views[0].checksum(context) for task in tasks]
    gated = request.tolerance is not None

    # Each model embeds an image and its mirror image, and an unmirrored pass adds one view. On all
    # pairs, the gallery's model embeds every image as well.
    views = sum(
        task.views[0].image_count
        * (2 * len(compared) + (2 if gated else task.has_thresholds))
        * (2 if enrolling and task.protocol is ALL_PAIRS else 1)
        for task in tasks
    )
    results, step = [], compared[0].model.step if chosen.step is None else chosen.step
    with progress("Embedding", views) as advance:
        on_rank = partial(
            _Opened.on_rank,
            context=context,
            batch_size=settings.val_batch_size,
            advance=advance,
            device=device,
            gated=gated,
        )
        for task, checksum in zip(tasks, checksums, strict=True):
            gallery = on_rank(enrolling) if enrolling else None
            models = [replace(on_rank(each), gallery=gallery) for each in compared]
            if result := _score(task, models, request, step, checksum):
                results.append(result)
    if results:
        _write_outputs(request, results, protocols)
    return {
        "sets": {result.name: result.to_json() for result in results},
        "tables": [table for result in results for table in describe(result)],
        "passed": all(result.gate.ok for result in results if result.gate),
    }


def _score(
    task: _Task, models: Sequence[EvalModel], request: Request, step: int | None, checksum: str
) -> Result | None:
    """Make every pass over one set. All ranks call this together, and rank 0 gets the result."""

    def measure(which: int, threshold: float | None, **changes: Any) -> Measured | None:
        model = models[which]
        gallery = model.gallery and replace(model.gallery, **changes)
        model = replace(model, gallery=gallery, threshold=threshold, **changes)
        score = task.views[which].score(model)
        return Measured(score, threshold) if score else None

    threshold, gated = request.threshold, request.tolerance is not None
    one_view = partial(measure, mirror=False, repeats=True)
    ours = measure(0, threshold)
    unmirrored = one_view(0, threshold, dot_products=True) if task.has_thresholds or gated else None
    theirs = measure(1, request.other_threshold, repeats=True) if request.against else None
    theirs_unmirrored = one_view(1, None) if gated else None
    face_counts = _count_faces(task.detected, models[0].context)
    if ours is None:
        return None
    groups, pairs = ours.score.groups, ours.score.scored_pairs
    if task.groups and pairs and threshold is not None and not groups:
        groups = pairs.by_group(task.groups, threshold)
    return Result(
        name=task.views[0].name,
        checksum=checksum,
        measured=ours,
        unmirrored=unmirrored if task.has_thresholds else None,
        gate=_gate(unmirrored, theirs_unmirrored, request, task.protocol),
        against=Comparison(request.against, ours, theirs) if request.against and theirs else None,
        groups=groups,
        step=step,
        gallery_model=request.gallery_model,
        face_counts=face_counts,
    )


def _gate(
    ours: Measured | None, theirs: Measured | None, request: Request, protocol: Protocol
) -> Gate | None:
    """Judge the figure that the user named, or else the one that decides between two models."""
    if request.tolerance is None or not (ours and theirs):
        return None
    key = request.named_figure(protocol) or ours.score.deciding_figure or ours.figures[0].key
    gate = judge(ours.score.gated_figure(key), theirs.score.gated_figure(key), request.tolerance)
    if gate.ok and not ours.score.health.is_sound:
        note = "the new model's embeddings have collapsed or diverged"
        return Gate(tolerance=gate.tolerance, figure=key, verdict="cannot tell", note=note)
    return gate


def _write_outputs(
    request: Request, results: Sequence[Result], protocols: Mapping[str, Protocol]
) -> None:
    if request.plot:
        plotted = [each for each in results if "--plot" in protocols[each.name].options]
        plot_roc(Path(request.plot), plotted)
    if request.scores:
        write_scores(Path(request.scores), results)
    if request.report:
        write_report(Path(request.report), request.model, results)
    for path in request.outputs.values():
        log.info("Wrote %s", path)


def _sources(
    request: Request, protocols: Mapping[str, Protocol], found: _FoundSets
) -> list[Source]:
    """Find the sets that are sources of images, and refuse a source option that no set takes."""
    labelled = [path for name, path in found.paths.items() if protocols[name].labelled]
    labelled += [found.gallery] if found.gallery and labelled else []
    sources = [find_source(path, request.reading) for path in labelled]
    used = [name for protocol in protocols.values() for name in protocol.source_options]
    check_options(sources, request.reading, also_used=used)
    return sources


def _inputs(
    request: Request,
    models: Sequence[Path],
    paths: Mapping[str, Path],
    sources: Sequence[Source],
    tasks: Sequence[_Task],
) -> Iterator[str | Path | None]:
    """Yield every file that the command reads and that an output could be named like."""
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
        for images in (task.views[0].images for task in tasks if not task.protocol.needs_head):
            for row in range(len(images)):
                yield images.locate(row)
                yield from (root / images.name(row) for root in roots)


def _open_models(
    request: Request, chosen: Chosen, context: RankContext, needs_head: bool
) -> tuple[list[_Opened], _Opened | None]:
    """Return the model with any that it is compared with, and the gallery's model."""

    def other(option: str, name: str, needs_head: bool) -> _Opened:
        path = _choose_together(name, context).path
        head = _head_of(path) if needs_head else None
        if request.bgr and request.other_bgr is None and not records_colours(path):
            raise UserError(
                f"--bgr is for the first model alone, and {name} does not record its colour order. "
                "Add --other-bgr or --other-rgb."
            )
        source = ModelSource(path, request.other_network, request.other_bgr, OTHER_MODEL_OPTIONS)
        try:
            model = open_model(source, request.device, context.local_rank)
        except UserError as error:
            raise UserError(f"{option}: {error}") from error
        return _Opened(path, model, head, option)

    head = _head_of(chosen.path) if needs_head else None
    source = ModelSource(chosen.path, request.network, request.bgr)
    first = open_model(source, request.device, context.local_rank)
    compared = [_Opened(chosen.path, first, head)]
    if request.against:
        compared.append(other(_AGAINST, request.against, needs_head))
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


def _open_detectors(
    request: Request, compared: list[_Opened], enrolling: _Opened | None, context: RankContext
) -> list[Detector | None]:
    """Return the detector that crops for each of the compared models, as `embed` would."""
    if not request.detector:
        return [None] * len(compared)
    detector = open_detector(request.detector, request.device, context.local_rank)
    detectors = [framed_for(each.model, detector) for each in compared]
    if enrolling:
        crops = [*detectors, framed_for(enrolling.model, detector)]
        if len({each.template.tobytes() for each in crops if each}) > 1:
            raise UserError(
                "with --detector, --gallery-model must take the same crop as the other models, "
                "and their stored thresholds ask for different ones. Export them all with "
                "--thresholds-from the same set, or give aligned faces."
            )
    return detectors


def _open_task(
    name: str,
    path: Path,
    protocol: Protocol,
    options: SetOptions,
    compared: list[_Opened],
    detectors: list[Detector | None],
) -> _Task:
    detected: list[DetectedImages] = []

    def detect(detector: Detector, images: Images) -> Images:
        faces = DetectedImages(images, detector, remember=True)
        if detector is detectors[0]:  # Every crop finds the same faces, which count only once.
            detected.append(faces)
        return faces

    options = replace(options, groups=options.groups if "--groups" in protocol.options else None)
    opened = {
        each: protocol.open(
            name, path, replace(options, detect=partial(detect, each) if each else None)
        )
        for each in dict.fromkeys(detectors)
    }
    views = [
        opened[detector].for_head(*each.head) if each.head else opened[detector]
        for each, detector in zip(compared, detectors, strict=True)
    ]
    return _Task(protocol, views, opened[detectors[0]].groups, detected)


def _count_faces(detected: list[DetectedImages], context: RankContext) -> dict[str, int]:
    """Count the photos with no face or several, each once, although two ranks may load it."""

    def on_all_ranks(rows: set[int]) -> int:
        return len(set().union(*context.group.all_gather_object(list(rows))))

    no_face = sum(on_all_ranks(images.no_face) for images in detected)
    several_faces = sum(on_all_ranks(images.several_faces) for images in detected)
    return report_faces(no_face, several_faces) if detected and context.rank == 0 else {}


def _choose_together(model: str, context: RankContext) -> Chosen:
    """Choose on rank 0 and broadcast, since a run that is training may save a newer checkpoint."""
    own = choose_model(model) if context.rank == 0 else None
    path, step = context.group.broadcast_object(own and (str(own.path), own.step))
    return Chosen(Path(path), step)


def _find_sets(settings: ValidationSettings, model: Path, request: Request) -> _FoundSets:
    """Find the sets that the user named or, if there are none, the sets of the model's run."""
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
    folder, gallery = next(iter(folders), None), None
    if request.gallery:
        only = settings.changed(val_targets=[_locate(request.gallery, folders, typed=True)])
        (gallery,) = find_sets(only, folder).values()
    return _FoundSets(
        paths=find_sets(settings.changed(val_targets=targets), folder),
        gallery=gallery,
        val_protocol=request.protocol or saved.get("val_protocol", "auto"),
        are_the_runs_own=set(settings.val_targets) <= set(saved.get("val_targets", [])),
    )


def _validation_folders(run: Path, saved: Mapping[str, Any]) -> list[Path]:
    """List the folders that the run's sets may be in."""
    if given := saved.get("val_dataset_dir"):
        root = Path(given).expanduser()
    elif data := saved.get("ofrecord_path"):
        root = _above_training_data(Path(data).expanduser())
    else:
        return []
    if is_url(root):
        return [root]
    # A relative path starts where the run was launched, most likely above its folder.
    places = (base / root for base in [Path(), *run.absolute().parents])
    return [place for place in places if place.is_dir()] or [root]


def _locate(name: str, folders: Sequence[Path], *, typed: bool = False) -> str:
    """Return a name by which `find_sets` finds the set, and refuse a name that fits two sets.

    A name that was `typed` may also be a path from the current folder.
    """
    if is_url(name):
        return name
    # A set that is here must not need the store that the run was trained from.
    is_here = typed and any(map(is_url, folders)) and set_in(Path(), name)
    if is_here or (typed and name.startswith(("./", "../"))):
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
    """Return the model's run folder and saved settings. A model without a run has no settings."""
    for run in [model, *model.absolute().parents][:4]:
        config = run / run_files.CONFIG
        saved = read_saved(config) if config.is_file() else {}
        if "val_targets" in saved:  # A config without this key is another program's.
            return run, saved
    return model, {}


def _above_training_data(path: Path) -> Path:
    if path.suffix.lower() == ".rec" or is_container(path.name):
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
    """Yield the centres of this rank's shard, a file at a time."""
    shard = shard_of(manifest.num_classes, context.rank, context.size)
    for first, rows in read_rows(checkpoint, manifest, shard.start, shard.stop):
        yield first, to_float32(rows["centres"])
