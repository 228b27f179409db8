"""An audit from end to end: open, scan, examine, write."""

import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.files import FolderImages
from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import check_options, find_source
from oneflow_face.data.images.file import ImageError
from oneflow_face.errors import UserError
from oneflow_face.inference.detector import open_detector, report_faces, with_detector
from oneflow_face.inference.model import open_model
from oneflow_face.prepare.audit.against import open_against
from oneflow_face.prepare.audit.examine import exact_copies, examine
from oneflow_face.prepare.audit.findings import KINDS, Finding, Found, write_findings
from oneflow_face.prepare.audit.quality import junk_scores, ruins
from oneflow_face.prepare.audit.review import write_review
from oneflow_face.prepare.audit.scan import NO_MODEL, probes, scan
from oneflow_face.prepare.audit.store import NO_FACE, SEVERAL_FACES, Store
from oneflow_face.ranks.context import RankContext
from oneflow_face.system import atomic
from oneflow_face.system.lock import locked
from oneflow_face.weights.open import choose_model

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
    bgr: bool = False
    device: str = "auto"
    batch_size: int = 64
    landmarks: str | None = None
    root: str | None = None
    label_column: str | None = None
    source_prefix: str = "part-"
    overwrite: bool = False

    def __post_init__(self) -> None:
        for name in ("model", "detector", "landmarks"):
            if getattr(self, name) == "":  # As from a script's variable that is not set.
                raise UserError(f"--{name} is empty. Fill it in, or leave it out.")
        needs = {"--against": self.against, "--threshold": self.thresholds}
        for flag, value in (needs | {"--network": self.network, "--bgr": self.bgr}).items():
            if value and not self.model:
                raise UserError(f"{flag} needs a model. Add --model, or leave it out.")
        if "overlap" in self.thresholds and not self.against:
            raise UserError("--threshold overlap needs a set to overlap with. Add --against.")

    @property
    def folder(self) -> Path:
        return Path(self.out).expanduser()


def audit(request: Request, spread: Spread | None = None) -> dict[str, Any]:
    """Write the findings and their page, and return their counts and thresholds."""
    out = request.folder
    _check_out(request)
    if request.model:
        # Once, as a run that is still training may save between two ranks' looks.
        request = replace(request, model=str(choose_model(request.model).path))
    work = _Work(request)
    (out / CACHE).mkdir(parents=True, exist_ok=True)

    def busy() -> None:
        raise UserError(f"another audit is writing to {out}. Wait for it, or choose another OUT.")

    with locked(out / CACHE, busy):
        work.prepare()
        if spread:
            checksums = [store.checksum for store in work.stores]
            scanned = spread({"request": asdict(request), "checksums": checksums})["scanned"]
        else:
            scanned = work.scan(RankContext())
        found = work.examine()
        _check_results(request)  # Hours may have passed, with the last findings open in an editor.
        with atomic.replacing(out / FINDINGS) as temporary:
            write_findings(temporary, found, work.sets)
        write_review(out / REVIEW, found, work.sets, work.stores, request.model or "")
        atomic.write_text(out / CACHE / "written", " ".join(_digests(out).values()))
    return {
        "findings": str(out / FINDINGS),
        "review": str(out / REVIEW),
        "images": len(work.stores[0]),
        "people": len(work.stores[0].labels),
        "scanned": scanned,
        "counts": {each.kind: len(each.findings) for each in found},
        "thresholds": {each.kind: each.threshold for each in found if each.threshold is not None},
        **(_count_faces(work.stores[0]) if request.detector else {}),
    }


def scan_job(_settings: object, context: RankContext, arguments: dict[str, Any]) -> dict[str, Any]:
    work = _Work(Request(**arguments["request"]), context.local_rank)
    if [store.checksum for store in work.stores] != arguments["checksums"]:
        raise UserError("images were added or removed while the audit started. Run it again.")
    return {"scanned": sum(context.group.share(work.scan(context)))}


class _Work:
    """The model, and a store for the source and for each set that it is held against."""

    def __init__(self, request: Request, local_rank: int = 0) -> None:
        self._request, place = request, (request.device, local_rank)
        self._detector = open_detector(request.detector, *place) if request.detector else None
        self._model = NO_MODEL
        if request.model:
            self._model = open_model(request.model, request.network, *place, bgr=request.bgr)
        others = [open_against(Path(path).expanduser()) for path in request.against]
        self.sets = [with_detector(each, self._detector) for each in (_source(request), *others)]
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
            if store is not self.stores[0] and (lost := np.count_nonzero(~store.sound)):
                log.warning(
                    f"{lost:,} images of {images.path} are unreadable or show no face, and are "
                    "not compared."
                )
        images, store = self.sets[0], self.stores[0]
        if self._model is NO_MODEL:
            found = [exact_copies(store)]
        else:
            junk = junk_scores(store, *ruins(images, store, self._model))
            found = examine(store, junk, self.stores[1:], self._request.thresholds)
        unusable = [
            Finding(1, store.label(at), int(store.rows[at]), note=_why_not(images, store, at))
            for at in np.flatnonzero(~store.sound).tolist()
        ]
        if unusable:
            quality = found.pop() if found[-1].kind == KINDS[-1] else Found(KINDS[-1], [])
            found.append(replace(quality, findings=unusable + quality.findings))
        return found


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


def _source(request: Request) -> Images:
    root = Path(request.root) if request.root else None
    source = find_source(
        request.source,
        source_prefix=request.source_prefix,
        root=root,
        label_column=request.label_column,
        landmarks=request.landmarks,
    )
    check_options([source], source.options)
    if source.reader is FolderImages and request.folder.resolve().is_relative_to(
        source.path.resolve()
    ):
        raise UserError(f"{request.out} lies in {source.path}. Choose an OUT outside the source.")
    for path in request.against:
        if Path(path).expanduser().resolve() in {
            source.path.resolve(),
            Path(request.source).resolve(),
        }:
            raise UserError(f"--against {path} is the source itself. Give a set to test on.")
    return source.open()


def _check_out(request: Request) -> None:
    if request.folder.exists() and not request.folder.is_dir():
        raise UserError(f"{request.out} is a file, and OUT is a folder. Choose another name.")
    _check_results(request)


def _check_results(request: Request) -> None:
    """Results that are as an audit left them can be replaced. An edited one is the user's work."""
    ours: list[str] = []
    with suppress(OSError):
        ours = (request.folder / CACHE / "written").read_text(encoding="utf-8").split()
    for path, digest in _digests(request.folder).items():
        if digest not in ours and not request.overwrite:
            raise UserError(
                f"{path} was edited, or no audit wrote it. Move it away, or add --overwrite."
            )


def _digests(out: Path) -> dict[Path, str]:
    results = (path for path in (out / FINDINGS, out / REVIEW) if path.exists())
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in results}
