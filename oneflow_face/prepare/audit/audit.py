"""Run an audit: open the sets, scan their images, examine the embeddings, and write the results."""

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

from oneflow_face.data.datasets.fetch import local_source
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
from oneflow_face.prepare.audit.quality import embed_degraded, junk_scores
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

RunOnRanks = Callable[[dict[str, Any]], dict[str, Any]]
"""Runs `scan_job` with these arguments on several ranks."""


@dataclass(frozen=True)
class Request:
    """The options of docs/audit.md. All are JSON values, as they are sent to the ranks."""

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


def audit(request: Request, run_on_ranks: RunOnRanks | None = None) -> dict[str, Any]:
    """Write the findings and their page, and return their counts and thresholds."""
    out = request.folder
    _check_out(request)
    if request.model:
        # The file is chosen once, or a run that is still training could give the ranks two models.
        request = replace(request, model=str(choose_model(request.model).path))
    auditor = _Auditor(request)
    create_folder(out / CACHE)  # It is private, as embeddings and signatures show faces.

    def busy() -> None:
        raise UserError(f"another audit is writing to {out}. Wait for it, or choose another OUT.")

    with locked(out / CACHE, busy):
        auditor.prepare()
        restrict(out / CACHE)
        if run_on_ranks:
            checksums = [store.checksum for store in auditor.stores]
            scanned = run_on_ranks({"request": asdict(request), "checksums": checksums})["scanned"]
        else:
            scanned = auditor.scan(RankContext())
        found = auditor.examine()
        _write_results(request, auditor, found)
    return {
        "findings": str(out / FINDINGS),
        "review": str(out / REVIEW),
        "convert": _convert_command(request, auditor.source),
        "images": len(auditor.stores[0]),
        "people": len(auditor.stores[0].labels),
        "scanned": scanned,
        "counts": {each.kind: len(each.findings) for each in found},
        "thresholds": {each.kind: each.threshold for each in found if each.threshold is not None},
        "for_review": {each.kind: sum(one.for_review for one in each.findings) for each in found},
        "doubts": {each.kind: each.doubt for each in found if each.doubt},
        **(_count_faces(auditor.stores[0]) if request.detector else {}),
    }


def scan_job(_settings: object, context: RankContext, arguments: dict[str, Any]) -> dict[str, Any]:
    auditor = _Auditor(Request(**arguments["request"]), context.local_rank)
    if [store.checksum for store in auditor.stores] != arguments["checksums"]:
        raise UserError("images were added or removed while the audit started. Run it again.")
    return {"scanned": sum(context.group.all_gather_object(auditor.scan(context)))}


class _Auditor:
    """Holds the model, and the images and the store of the source and of each `--against` set."""

    def __init__(self, request: Request, local_rank: int = 0) -> None:
        self._request, device = request, request.device
        self._detector = (
            open_detector(request.detector, device, local_rank) if request.detector else None
        )
        self._model = NO_MODEL
        if request.model_source:
            self._model = open_model(request.model_source, device, local_rank)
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
            if not store.usable.any():
                example = f"{images.locate(int(store.rows[0]))}: {_why_unusable(images, store, 0)}"
                raise UserError(f"no image of {images.path} can be used ({example}). Check it.")
            if store is not self.stores[0]:
                _check_compared(images, store, self._request.options.max_missing)
        images, store = self.sets[0], self.stores[0]
        if self._model is NO_MODEL:
            found = [exact_copies(store)]
        else:
            request, device = self._request, open_tile_device(self._request.device)
            degraded, owners = embed_degraded(images, store, self._model)
            found = examine(
                store,
                junk_scores(store, degraded, owners, device=device),
                against=self.stores[1:],
                chosen=request.thresholds,
                merge_aliases=request.merge_aliases,
                device=device,
            )
        unusable = [
            Finding(1, store.label(at), int(store.rows[at]), note=_why_unusable(images, store, at))
            for at in np.flatnonzero(~store.usable).tolist()
        ]
        if unusable:
            quality = found.pop() if found[-1].kind == KINDS[-1] else Found(KINDS[-1], [])
            found.append(replace(quality, findings=unusable + quality.findings))
        return found


def _check_compared(images: Images, store: Store, max_missing: float) -> None:
    """Refuse a test set with too many people who have no usable image, and so cannot be found."""
    lost = np.flatnonzero(~np.logical_or.reduceat(store.usable, store.starts[:-1]))
    if len(lost) > max_missing * len(store.labels):
        place = int(store.starts[lost[0]])
        raise UserError(
            f"{len(lost):,} of the {len(store.labels):,} people in {images.path} have no image "
            f"that can be compared ({images.locate(int(store.rows[place]))}: "
            f"{_why_unusable(images, store, place)}). Repair the set, or raise --max-missing from "
            f"{max_missing:g}."
        )
    if unusable := np.count_nonzero(~store.usable):
        log.info(
            f"{unusable:,} images of {images.path} are unreadable or show no face, which leaves "
            f"{len(lost):,} of its people out of the comparison."
        )


def _count_faces(store: Store) -> dict[str, int]:
    states = store.records["state"]
    return report_faces(int((states == NO_FACE).sum()), int((states == SEVERAL_FACES).sum()))


def _why_unusable(images: Images, store: Store, place: int) -> str:
    if store.records["state"][place] == NO_FACE:
        return "no face was found, or it is too small"
    try:
        images.load(int(store.rows[place]), np.empty((112, 112, 3), np.uint8))
    except (ImageError, OSError) as error:
        return str(error)
    return "it could not be read"


def _open_sets(request: Request, source: Source) -> list[Images]:
    """Open the source, and then the `--against` sets."""
    options, against = request.options, list(map(local_source, request.against))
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
    """Build the command that applies the findings, and reads the source just as the audit did."""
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
    inputs = [
        request.source,
        *request.against,
        request.model,
        request.detector,
        request.options.landmarks,
    ]
    for name in (FINDINGS, REVIEW):
        check_destination(out / name, inputs=inputs, overwrite=True)
    check_not_input(out / CACHE, inputs)
    _unedited_results(request)


def _write_results(request: Request, auditor: _Auditor, found: Sequence[Found]) -> None:
    """Record both files' digests before either appears, so that an interruption harms nothing."""
    out, hash_of = request.folder, partial(scanned_hash, auditor.sets[0], auditor.stores[0])
    with atomic.replacing(out / REVIEW) as review, atomic.replacing(out / FINDINGS) as findings:
        write_findings(findings, found, auditor.sets, hash_of)
        write_review(
            review,
            found,
            auditor.sets,
            auditor.stores,
            findings=findings.read_bytes(),
            findings_path=(out / FINDINGS).absolute(),
            model=request.model or "",
            command=_convert_command(request, auditor.source),
        )
        # Hours may have passed, with the last findings open in an editor.
        digests = [*_unedited_results(request), _digest(findings), _digest(review)]
        atomic.write_text(out / CACHE / "written", " ".join(digests))


def _unedited_results(request: Request) -> list[str]:
    """Return the digests of the results that are as an audit left them, and refuse edited ones."""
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
