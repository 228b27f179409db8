"""The 1:1 and 1:N protocols of IJB-B and IJB-C.

A template's feature is a weighted sum of its faces' features, so each face's feature is added as it
comes and is never held. Each rank takes whole templates.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.pairing import check_kinds
from oneflow_face.data.formats.ijb import (
    IjbFaces,
    IjbPairs,
    IjbSearchLists,
    is_ijb,
    read_faces,
    read_pairs,
    read_search_lists,
)
from oneflow_face.data.images.align import align
from oneflow_face.data.images.decode import ImageError, decode
from oneflow_face.data.images.file import read_image_file
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.errors import UserError
from oneflow_face.evaluation.arrays import gather_rows
from oneflow_face.evaluation.checksum import checksum_of, image_digests
from oneflow_face.evaluation.features import Extractor
from oneflow_face.evaluation.interface import (
    PAIR_OPTIONS,
    EvalModel,
    EvaluationSet,
    Protocol,
    Score,
    SetOptions,
)
from oneflow_face.evaluation.scored_pairs import ScoredPairs
from oneflow_face.evaluation.searches import (
    DEFAULT_FPIRS,
    IdentificationScore,
    Searches,
    search_gallery,
)
from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.health import Health
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.inference.embed import unit

DEFAULT_FARS = (1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)
_QUOTED = "tar_at_far_0.0001"
_PAIRS_AT_ONCE = 256
"""The features of this many pairs stay in the CPU's cache."""


class Templates(Images):
    """Each row is a template, and is shown as the template's first face."""

    kind = "ijb"

    def __init__(self, faces: IjbFaces, people: np.ndarray) -> None:
        self.path, self.labels, self._faces = faces.folder, people, faces
        self._firsts = np.unique(faces.templates, return_index=True)[1]

    def load(self, row: int, out: np.ndarray) -> bool:
        _load(self._faces, self._firsts[row], out)
        return False

    def name(self, row: int) -> str:
        return f"{self._faces.template_ids[row]}/{self._faces.names[self._firsts[row]]}"

    @cached_property
    def names(self) -> Mapping[int, str]:
        """People go by their subject ids in the 1:N lists, or else by their first template's id."""
        people, firsts = np.unique(self.labels, return_index=True)
        listed = all(path.is_file() for path in self._faces.search_lists)
        ids = read_search_lists(self._faces).subjects if listed else self._faces.template_ids
        return dict(zip(people.tolist(), map(str, ids[firsts]), strict=True))


class _FaceFiles(Images):
    def __init__(self, faces: IjbFaces) -> None:
        self.path, self.labels, self.landmarks = faces.folder, faces.templates, faces.landmarks
        self._faces = faces

    def image(self, row: int) -> bytes:
        return read_image_file(self._faces.image_folder / self._faces.names[row])


@dataclass(frozen=True, eq=False, kw_only=True)
class IjbScore(Score):
    images: Images
    pairs: IjbPairs
    cosines: np.ndarray
    fars: Sequence[float]

    @cached_property
    def scored_pairs(self) -> ScoredPairs:
        first, second, people = self.pairs.first, self.pairs.second, self.images.labels
        trials = Trials.listed(
            self.cosines,
            self.pairs.same,
            rows=(first, second),
            people=(people[first], people[second]),
        )
        return ScoredPairs(trials, self.images)

    @cached_property
    def points(self) -> rates.Points:
        far, tar, thresholds = self.curve
        different = len(self.cosines) - int(self.pairs.same.sum())
        points: dict[float, rates.OperatingPoint | str] = {}
        for target in self.fars:
            # The nearest point may lie above the target. Of two as near, the last has most TAR.
            nearest = len(far) - 1 - np.abs(far[::-1] - target).argmin()
            points[target] = rates.too_small(target, different) or rates.OperatingPoint(
                tar=float(tar[nearest]),
                far=float(far[nearest]),
                threshold=float(min(thresholds[nearest], 1)),
            )
        return points

    @cached_property
    def curve(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return rates.roc_points(self.cosines, self.pairs.same)

    @property
    def headline(self) -> float:
        return self.summary()[self.deciding_figure]

    @property
    def deciding_figure(self) -> str:
        """Papers quote the TAR at FAR 1e-4. A set that is too small for that has its AUC."""
        return _QUOTED if _QUOTED in self.summary() else "auc"

    def summary(self) -> dict[str, float]:
        return {
            **rates.summarise_points(self.points),
            "auc": rates.area_under(far=self.curve[0], tar=self.curve[1]),
            **self.health.summary(),
        }

    def figures(self) -> list[Figure]:
        trials = self.scored_pairs.trials
        auc = replace(trials.auc(), value=self.summary()["auc"])
        return [*trials.tar_figures(self.points), Figure("auc", auc)]

    def sizes(self) -> list[str]:
        return [f"{len(self.images):,} templates", f"{len(self.cosines):,} pairs"]

    def details(self) -> dict[str, Any]:
        return {
            **self.summary(),
            "pairs": len(self.cosines),
            "templates": len(self.images),
            "operating_points": rates.tabulate_points(self.points),
        }

    def __str__(self) -> str:
        summary = self.summary()
        tar = summary.get(_QUOTED)
        start = "" if tar is None else f"TAR {tar:.4f} at FAR 0.0001, "
        return f"{start}AUC {summary['auc']:.4f}, on {len(self.cosines):,} pairs of templates"


@dataclass(frozen=True, kw_only=True)
class _TemplateSet(EvaluationSet):
    faces: IjbFaces

    @property
    def image_count(self) -> int:
        return len(self.faces.names)

    def _checksum_with(self, lists: Sequence[np.ndarray], context: RankContext) -> str:
        """Hash the faces and the protocol's lists. They refer to each other, so order counts."""
        faces = self.faces
        digest = sha256(b"".join(image_digests(_FaceFiles(faces), context)))
        for column in (faces.templates, faces.media, faces.detector_scores, *lists):
            digest.update(sha256(column.astype("<f8").tobytes()).digest())
        return checksum_of([digest.digest()])


@dataclass(frozen=True, kw_only=True)
class IjbSet(_TemplateSet):
    pairs: IjbPairs

    def checksum(self, context: RankContext) -> str:
        return self._checksum_with([self.pairs.first, self.pairs.second, self.pairs.same], context)

    def score(self, model: EvalModel) -> IjbScore | None:
        faces, pairs = self.faces, self.pairs
        enrolled, probes, health = _both_sides(self.name, faces, model, pairs.first, pairs.second)
        if model.context.rank:
            return None
        return IjbScore(
            images=self.images,
            pairs=pairs,
            cosines=_cosines(enrolled, probes, pairs, model.context.beat),
            fars=self.options.fars or DEFAULT_FARS,
            health=health,
        )


@dataclass(frozen=True, kw_only=True)
class IjbSearchSet(_TemplateSet):
    """Each probe searches both galleries. They share nobody, so it is enrolled in only one."""

    lists: IjbSearchLists

    def checksum(self, context: RankContext) -> str:
        lists = self.lists
        return self._checksum_with([lists.subjects, lists.probes, *lists.galleries], context)

    def score(self, model: EvalModel) -> IdentificationScore | None:
        lists, entries = self.lists, np.concatenate(self.lists.galleries)
        enrolled, probes, health = _both_sides(self.name, self.faces, model, entries, lists.probes)
        if model.context.rank:
            return None
        searches = [
            search_gallery(
                probes=(lists.probes, probes[lists.probes]),
                gallery=[(rows, enrolled[rows])],
                people=lists.subjects,
                group=Group(),
                beat=model.context.beat,
                device=model.device,
            )
            for rows in lists.galleries
        ]
        return IdentificationScore(
            searches=Searches.joined(searches),
            images=self.images,
            gallery=len(entries),
            fpirs=self.options.fpirs or DEFAULT_FPIRS,
            health=health,
        )


def _open(name: str, folder: Path, options: SetOptions) -> IjbSet:
    from scipy.sparse import coo_matrix
    from scipy.sparse.csgraph import connected_components

    faces = read_faces(folder)
    pairs, count = read_pairs(faces), len(faces.template_ids)
    check_kinds(pairs.same, 1, str(folder))
    _check_images(faces)
    # Templates that are joined by matching pairs belong to one person.
    ends = pairs.first[pairs.same], pairs.second[pairs.same]
    links = coo_matrix((np.ones(len(ends[0])), ends), (count, count))
    images = Templates(faces, connected_components(links, directed=False)[1])
    return IjbSet(name=name, images=images, options=options, faces=faces, pairs=pairs)


def _open_search(name: str, folder: Path, options: SetOptions) -> IjbSearchSet:
    faces = read_faces(folder)
    lists = read_search_lists(faces)
    enrolled = lists.subjects[np.concatenate(lists.galleries)]
    if not np.isin(lists.subjects[lists.probes], enrolled).any():
        raise UserError(f"no probe of {folder} is in a gallery. Fetch the meta folder again.")
    _check_images(faces)
    # Templates that are in no list share the label after the last subject's.
    people = np.where(lists.subjects < 0, lists.subjects.max() + 1, lists.subjects)
    images = Templates(faces, people)
    return IjbSearchSet(name=name, images=images, options=options, faces=faces, lists=lists)


def _check_images(faces: IjbFaces) -> None:
    # One listing is far quicker than a look at each of half a million files.
    listed = {path.name for path in faces.image_folder.iterdir()}
    unlisted = (faces.image_folder / face for face in faces.names if face not in listed)
    if missing := next((path for path in unlisted if not path.is_file()), None):
        raise UserError(f"{missing} is named in the meta files, but missing. Unpack the set again.")


def _both_sides(
    name: str, faces: IjbFaces, model: EvalModel, enrolled: np.ndarray, probes: np.ndarray
) -> tuple[np.ndarray, np.ndarray, Health]:
    """Return on rank 0 the templates' features for the enrolled side and for the probes' side."""
    if model.gallery is None:
        features, health = _embed(name, faces, model, np.arange(len(faces.template_ids)))
        return features, features, health
    old, _ = _embed(name, faces, model.gallery, np.unique(enrolled))
    return old, *_embed(name, faces, model, np.unique(probes))


def _embed(
    name: str, faces: IjbFaces, model: EvalModel, wanted: np.ndarray
) -> tuple[np.ndarray, Health]:
    """Return on rank 0 a row for every template. Only the `wanted` rows are filled."""
    order = np.argsort(faces.templates, kind="stable")
    order = order[np.isin(faces.templates[order], wanted)]
    # A rank takes the templates that start in its share of the faces.
    starts = np.searchsorted(faces.templates[order], faces.templates[order])
    share, extractor = model.own_range(len(order)), Extractor(model)
    own = order[(share.start <= starts) & (starts < share.stop)]
    pooled = pool(faces, own, extractor.features(own.tolist(), partial(_load, faces)))
    health, gathered = extractor.health(name), gather_rows(model.context.group, pooled)
    if model.context.rank:
        return gathered, health
    features = np.zeros((len(faces.template_ids), gathered.shape[1]), np.float32)
    features[wanted] = gathered
    return features, health


def _load(faces: IjbFaces, face: int, out: np.ndarray) -> None:
    path = faces.image_folder / faces.names[face]
    try:
        out[...] = align(decode(path.read_bytes()), faces.landmarks[face], len(out))
    except (ImageError, OSError) as error:
        raise UserError(f"{path}, in row {face + 1}: {error}. Unpack the set again.") from error


def pool(faces: IjbFaces, rows: np.ndarray, batches: Iterable[np.ndarray]) -> np.ndarray:
    """Pool the features of the faces in `rows`, which come in order, into unit templates.

    A template is the sum, over its media, of the mean of feature times detector score.
    """
    media = np.stack([faces.templates[rows], faces.media[rows]], axis=1)
    _, medium, sizes = np.unique(media, axis=0, return_inverse=True, return_counts=True)
    weights = (faces.detector_scores[rows] / sizes[medium.ravel()]).astype(np.float32)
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


def _cosines(
    enrolled: np.ndarray, probes: np.ndarray, pairs: IjbPairs, beat: Callable[[], None]
) -> np.ndarray:
    cosines = np.empty(len(pairs.same), np.float32)
    for start in range(0, len(cosines), _PAIRS_AT_ONCE):
        some = slice(start, start + _PAIRS_AT_ONCE)
        cosines[some] = np.einsum(
            "ij,ij->i", enrolled[pairs.first[some]], probes[pairs.second[some]]
        )
        beat()
    return cosines


IJB_SEARCH = Protocol(
    description="IJB's 1:N protocol",
    open=_open_search,
    options=PAIR_OPTIONS | {"--fpir"},
    source_options=(),
    uses_device=True,
)
IJB = Protocol(
    description="IJB's 1:1 protocol",
    recognises=lambda path, reading: is_ijb(path),
    open=_open,
    options=PAIR_OPTIONS | {"--plot", "--far"},
    source_options=(),
    own_gallery=IJB_SEARCH,
)
