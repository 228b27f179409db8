"""An audit from end to end: open, scan, examine, write."""

import hashlib
import logging
import shlex
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.files import FolderImages
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import Source, check_options, find_source
from oneflow_face.data.datasets.options import SourceOptions, flag
from oneflow_face.data.datasets.whole_photos import check_cropped
from oneflow_face.data.images.file import ImageError
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import open_detector, report_faces, with_detector
from oneflow_face.inference.model import open_model
from oneflow_face.inference.tile_device import open_tile_device
from oneflow_face.prepare.audit.against import open_against, options_taken
from oneflow_face.prepare.audit.examine import exact_copies, examine
from oneflow_face.prepare.audit.findings import KINDS, Finding, Found, write_findings
from oneflow_face.prepare.audit.quality import junk_scores, ruins
from oneflow_face.prepare.audit.review import write_review
from oneflow_face.prepare.audit.scan import NO_MODEL, probes, scan, scanned_hash
from oneflow_face.prepare.audit.store import NO_FACE, SEVERAL_FACES, Store
from oneflow_face.system import atomic
from oneflow_face.system.destination import (
    check_destination,
    check_not_input,
    check_output_folder,
    create_folder,
    local_path,
    restrict,
)
from oneflow_face.system.lock import locked
from oneflow_face.weights.open import choose_model
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

FINDINGS, REVIEW, CACHE = "findings.csv", "review.html", "audit-cache"

Spread = Callable[[dict[str, Any]], dict[str, Any]]
"""Runs `scan_job` with these arguments on several ranks."""


@dataclass(frozen=True)
class Request:
    """docs/audit.md explains each. All are JSON values, as they travel to the ranks."""

    source: str
    out: str
    model: str | None = None
    against: Sequence[str] = ()
    thresholds: Mapping[str, float] = field(default_factory=dict)
    detector: str | None = None
    network: str | None = None
    bgr: bool | None = None
    device: str = "auto"
    batch_size: int = 64
    reading: Mapping[str, Any] = field(default_factory=dict)
    """The `SourceOptions` that were given."""
    merge_aliases: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "detector"):
            if getattr(self, name) == "":  # As from a script's variable that is not set.
                raise UserError(f"--{name} is empty. Fill it in, or leave it out.")
        needs_model = {
            "--against": self.against,
            "--threshold": self.thresholds,
            "--merge-aliases": self.merge_aliases,
            "--network": self.network,
            "--bgr": self.bgr,
            "--rgb": self.bgr is False,
        }
        for option, value in needs_model.items():
            if value and not self.model:
                raise UserError(f"{option} needs a model. Add --model, or leave it out.")
        if "overlap" in self.thresholds and not self.against:
            raise UserError("--threshold overlap needs a set to overlap with. Add --against.")

    @property
    def model_source(self) -> ModelSource | None:
        return ModelSource(Path(self.model), self.network, self.bgr) if self.model else None

    @property
    def folder(self) -> Path:
        return local_path(self.out)

    @property
    def options(self) -> SourceOptions:
        return SourceOptions(**self.reading)


def audit(request: Request, spread: Spread | None = None) -> dict[str, Any]:
    """Write the findings and their page, and return their counts and thresholds."""
    out = request.folder
    _check_out(request)
    if request.model:
        # Once, as a run that is still training may save between two ranks' looks.
        request = replace(request, model=str(choose_model(request.model).path))
    work = _Work(request)
    create_folder(out / CACHE)  # It is private, as embeddings and signatures show faces.

    def busy() -> None:
        raise UserError(f"another audit is writing to {out}. Wait for it, or choose another OUT.")

    with locked(out / CACHE, busy):
        work.prepare()
        restrict(out / CACHE)
        if spread:
            checksums = [store.checksum for store in work.stores]
            scanned = spread({"request": asdict(request), "checksums": checksums})["scanned"]
        else:
            scanned = work.scan(RankContext())
        found = work.examine()
        _write_results(request, work, found)
    return {
        "findings": str(out / FINDINGS),
        "review": str(out / REVIEW),
        "convert": _convert_command(request, work.source),
        "images": len(work.stores[0]),
        "people": len(work.stores[0].labels),
        "scanned": scanned,
        "counts": {each.kind: len(each.findings) for each in found},
        "thresholds": {each.kind: each.threshold for each in found if each.threshold is not None},
        "for_review": {each.kind: sum(one.for_review for one in each.findings) for each in found},
        "doubts": {each.kind: each.doubt for each in found if each.doubt},
        **(_count_faces(work.stores[0]) if request.detector else {}),
    }


def scan_job(_settings: object, context: RankContext, arguments: dict[str, Any]) -> dict[str, Any]:
    work = _Work(Request(**arguments["request"]), context.local_rank)
    if [store.checksum for store in work.stores] != arguments["checksums"]:
        raise UserError("images were added or removed while the audit started. Run it again.")
    return {"scanned": sum(context.group.all_gather_object(work.scan(context)))}


class _Work:
    """The model, and a store for the source and for each set that it is held against."""

    def __init__(self, request: Request, local_rank: int = 0) -> None:
        self._request, place = request, (request.device, local_rank)
        self._detector = open_detector(request.detector, *place) if request.detector else None
        self._model = NO_MODEL
        if request.model_source:
            self._model = open_model(request.model_source, request.device, local_rank)
        self.source = find_source(request.source, request.options)
        opened = _open_sets(request, self.source)
        if request.model and not request.detector:
            for images in opened:
                check_cropped(images, self._model.image_size, request.options)
        self.sets = [with_detector(each, self._detector) for each in opened]
        self.stores = [
            Store(request.folder / CACHE / str(number), images.labels, self._model.embedding_size)
            for number, images in enumerate(self.sets)
        ]

    def prepare(self) -> None:
        facts = {
            "size": self._model.image_size,
            "detector": self._detector and self._detector.digest,
        }
        seen = probes(self._model)
        for images, store in zip(self.sets, self.stores, strict=True):
            if store.prepare(facts, seen):
                log.info("The model, the detector or %s has changed: starting anew.", images.path)

    def scan(self, context: RankContext) -> int:
        return sum(
            scan(images, store, self._model, self._request.batch_size, context)
            for images, store in zip(self.sets, self.stores, strict=True)
        )

    def examine(self) -> list[Found]:
        for images, store in zip(self.sets, self.stores, strict=True):
            if not store.sound.any():
                example = f"{images.locate(int(store.rows[0]))}: {_why_not(images, store, 0)}"
                raise UserError(f"no image of {images.path} can be used ({example}). Check it.")
            if store is not self.stores[0]:
                _check_compared(images, store, self._request.options.max_missing)
        images, store = self.sets[0], self.stores[0]
        if self._model is NO_MODEL:
            found = [exact_copies(store)]
        else:
            request, device = self._request, open_tile_device(self._request.device)
            found = examine(
                store,
                junk_scores(store, *ruins(images, store, self._model), device=device),
                against=self.stores[1:],
                chosen=request.thresholds,
                merge_aliases=request.merge_aliases,
                device=device,
            )
        unusable = [
            Finding(1, store.label(at), int(store.rows[at]), note=_why_not(images, store, at))
            for at in np.flatnonzero(~store.sound).tolist()
        ]
        if unusable:
            quality = found.pop() if found[-1].kind == KINDS[-1] else Found(KINDS[-1], [])
            found.append(replace(quality, findings=unusable + quality.findings))
        return found


def _check_compared(images: Images, store: Store, max_missing: float) -> None:
    """A test person of whom no image can be used would stay in the training set unnoticed."""
    lost = np.flatnonzero(~np.logical_or.reduceat(store.sound, store.starts[:-1]))
    if len(lost) > max_missing * len(store.labels):
        place = int(store.starts[lost[0]])
        raise UserError(
            f"{len(lost):,} of the {len(store.labels):,} people in {images.path} have no image "
            f"that can be compared ({images.locate(int(store.rows[place]))}: "
            f"{_why_not(images, store, place)}). Repair the set, or raise --max-missing from "
            f"{max_missing:g}."
        )
    if unusable := np.count_nonzero(~store.sound):
        log.info(
            f"{unusable:,} images of {images.path} are unreadable or show no face, which leaves "
            f"{len(lost):,} of its people out of the comparison."
        )


def _count_faces(store: Store) -> dict[str, int]:
    states = store.records["state"]
    return report_faces(int((states == NO_FACE).sum()), int((states == SEVERAL_FACES).sum()))


def _why_not(images: Images, store: Store, place: int) -> str:
    if store.records["state"][place] == NO_FACE:
        return "no face was found, or it is too small"
    try:
        images.load(int(store.rows[place]), np.empty((112, 112, 3), np.uint8))
    except (ImageError, OSError) as error:
        return str(error)
    return "it could not be read"


def _open_sets(request: Request, source: Source) -> list[Images]:
    """Open the source, and then the sets that it is held against."""
    options, against = request.options, [Path(path).expanduser() for path in request.against]
    if source.reader is FolderImages:
        check_output_folder(request.out, outside=[source.path])
    for path in against:
        if path.resolve() in {source.path.resolve(), Path(request.source).resolve()}:
            raise UserError(f"--against {path} is the source itself. Give a set to test on.")
    others = [open_against(path, options) for path in against]
    taken = {name for path in against for name in options_taken(path, options)}
    check_options([source], options, also_used=taken)
    return [source.open(), *others]


def _convert_command(request: Request, source: Source) -> str:
    """The command that applies the findings, and reads the source just as the audit did."""
    words = ["oneflow-face", "convert", request.source, "DEST"]
    words += ["--fixes", str(request.folder / FINDINGS)]
    if request.detector:
        words += ["--detector", request.detector]
    taken = {"whole_images", *source.reader.takes(source.path)}
    for name, value in request.reading.items():
        if name in taken:
            words += [flag(name)] if value is True else [flag(name), str(value)]
    return shlex.join(words)


def _check_out(request: Request) -> None:
    out = check_output_folder(request.out)
    inputs = [request.source, *request.against, request.model, request.detector]
    inputs.append(request.reading.get("landmarks"))
    for name in (FINDINGS, REVIEW):
        check_destination(out / name, inputs=inputs, overwrite=True)
    check_not_input(out / CACHE, inputs)
    _unedited_results(request)


def _write_results(request: Request, work: _Work, found: Sequence[Found]) -> None:
    """Record both files' digests before either appears, so that an interruption harms nothing."""
    out, hash_of = request.folder, partial(scanned_hash, work.sets[0], work.stores[0])
    with atomic.replacing(out / REVIEW) as review, atomic.replacing(out / FINDINGS) as findings:
        write_findings(findings, found, work.sets, hash_of)
        write_review(
            review,
            found,
            work.sets,
            work.stores,
            model=request.model or "",
            command=_convert_command(request, work.source),
        )
        # Hours may have passed, with the last findings open in an editor.
        digests = [*_unedited_results(request), _digest(findings), _digest(review)]
        atomic.write_text(out / CACHE / "written", " ".join(digests))


def _unedited_results(request: Request) -> list[str]:
    """Return the digests of the results that are as an audit left them, and refuse any other."""
    ours: list[str] = []
    with suppress(OSError):
        ours = (request.folder / CACHE / "written").read_text(encoding="utf-8").split()
    results = (request.folder / name for name in (FINDINGS, REVIEW))
    digests = {path: _digest(path) for path in results if path.exists()}
    for path, digest in digests.items():
        if digest not in ours and not request.overwrite:
            raise UserError(
                f"{path} was edited, or no audit wrote it. Move it away, or add --overwrite."
            )
    return [digest for digest in digests.values() if digest in ours]


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
