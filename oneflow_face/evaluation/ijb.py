"""The 1:1 protocol of IJB-B and IJB-C.

A template's feature is a weighted sum of its faces' features, so those are added as they come and
never held. Each rank takes whole templates.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.pairing import check_kinds
from oneflow_face.data.formats.ijb import IjbProtocol, read_ijb
from oneflow_face.data.images.align import align
from oneflow_face.data.images.decode import ImageError, decode
from oneflow_face.errors import UserError
from oneflow_face.evaluation import metrics
from oneflow_face.evaluation.features import Extractor, Health, gather_rows
from oneflow_face.evaluation.interface import EvalModel
from oneflow_face.inference.embed import unit

DEFAULT_FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_PAIRS_AT_ONCE = 256
"""Few enough that both sides' features stay in the CPU's cache."""


@dataclass(frozen=True, eq=False)
class IjbScore:
    points: metrics.Points
    curve: tuple[np.ndarray, np.ndarray]
    pairs: int
    templates: int
    health: Health

    @property
    def headline(self) -> float:
        """TAR at FAR 1e-4, which papers quote; the AUC of a set that is too small for that."""
        summary = self.summary()
        return summary.get("tar_at_far_0.0001", summary["auc"])

    def roc(self) -> tuple[np.ndarray, np.ndarray]:
        return self.curve

    def summary(self) -> dict[str, float]:
        return {
            **metrics.summarise_points(self.points),
            "auc": metrics.area_under(*self.curve),
            **self.health.summary(),
        }

    def details(self) -> dict[str, Any]:
        return {
            **self.summary(),
            "pairs": self.pairs,
            "templates": self.templates,
            "operating_points": metrics.tabulate_points(self.points),
        }

    def __str__(self) -> str:
        summary = self.summary()
        tar = summary.get("tar_at_far_0.0001")
        start = "" if tar is None else f"TAR {tar:.4f} at FAR 0.0001, "
        return f"{start}AUC {summary['auc']:.4f}, on {self.pairs:,} pairs of templates"


@dataclass(frozen=True)
class IjbSet:
    name: str
    protocol: IjbProtocol
    fars: Sequence[float]

    @property
    def image_count(self) -> int:
        return len(self.protocol.names)

    def score(self, model: EvalModel) -> IjbScore | None:
        extractor = Extractor(model)
        faces = self._faces_of(model)
        pooled = pool(self.protocol, faces, extractor.features(faces.tolist(), self._load))
        health = extractor.health(self.name)
        templates = gather_rows(model.context.group, pooled)
        if model.context.rank:
            return None
        return score_templates(self.protocol, templates, self.fars, health, model.context.beat)

    def _faces_of(self, model: EvalModel) -> np.ndarray:
        """The faces, by template, of the templates that start in this rank's share of faces."""
        order = np.argsort(self.protocol.templates, kind="stable")
        templates = self.protocol.templates[order]
        starts = np.searchsorted(templates, templates)
        share = model.share(len(order))
        return order[(share.start <= starts) & (starts < share.stop)]

    def _load(self, face: int, out: np.ndarray) -> None:
        path = self.protocol.image_folder / self.protocol.names[face]
        try:
            out[...] = align(decode(path.read_bytes()), self.protocol.landmarks[face], len(out))
        except (ImageError, OSError) as error:
            raise UserError(f"{path}, in row {face + 1}: {error}. Unpack the set again.") from error


def open_ijb(name: str, folder: Path, fars: Sequence[float] | None) -> IjbSet:
    protocol = read_ijb(folder)
    check_kinds(protocol.same, 1, str(folder))
    # One listing is far quicker than a look at each of half a million files.
    listed = {path.name for path in protocol.image_folder.iterdir()}
    unlisted = (protocol.image_folder / face for face in protocol.names if face not in listed)
    if missing := next((path for path in unlisted if not path.is_file()), None):
        raise UserError(f"{missing} is named in the meta files, but missing. Unpack the set again.")
    return IjbSet(name, protocol, fars or DEFAULT_FARS)


def pool(protocol: IjbProtocol, faces: np.ndarray, batches: Iterable[np.ndarray]) -> np.ndarray:
    """Unit features of the templates of `faces`, from the features of those faces in order.

    A template is the sum, over its media, of the mean of feature times detector score.
    """
    media = np.stack([protocol.templates[faces], protocol.media[faces]], axis=1)
    _, medium, sizes = np.unique(media, axis=0, return_inverse=True, return_counts=True)
    weights = (protocol.detector_scores[faces] / sizes[medium.ravel()]).astype(np.float32)
    templates, slots = np.unique(media[:, 0], return_inverse=True)
    sums, done = np.empty((0, 0), np.float32), 0
    for features in batches:
        if not done:
            sums = np.zeros((len(templates), features.shape[1]), np.float32)
        batch = slice(done, done + len(features))
        for slot, feature in zip(slots[batch], features * weights[batch, None], strict=True):
            sums[slot] += feature
        done = batch.stop
    return unit(sums, np.float32)


def score_templates(
    protocol: IjbProtocol,
    templates: np.ndarray,
    fars: Sequence[float],
    health: Health,
    beat: Callable[[], None],
) -> IjbScore:
    cosines = np.empty(len(protocol.same), np.float32)
    for start in range(0, len(cosines), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        first, second = templates[protocol.first[some]], templates[protocol.second[some]]
        cosines[some] = np.einsum("ij,ij->i", first, second)
        beat()
    far, tar, thresholds = metrics.roc_points(cosines, protocol.same)
    different = len(cosines) - int(protocol.same.sum())
    points: dict[float, metrics.OperatingPoint | str] = {}
    for target in fars:
        # The nearest point may lie above the target. Of equally near ones, the last has most TAR.
        nearest = len(far) - 1 - np.abs(far[::-1] - target).argmin()
        point = tar[nearest], far[nearest], min(thresholds[nearest], 1)
        too_small = metrics.too_small(target, different)
        points[target] = too_small or metrics.OperatingPoint(*map(float, point))
    return IjbScore(points, (far, tar), len(cosines), len(templates), health)
