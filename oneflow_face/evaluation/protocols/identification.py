"""1:N identification: each probe image is searched for in a gallery of images."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from hashlib import blake2b
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import UndecidedError
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.arrays import all_gather_rows
from oneflow_face.evaluation.checksum import by_person, checksum_of, image_digests
from oneflow_face.evaluation.features import Extractor, check_left_out
from oneflow_face.evaluation.interface import (
    PAIR_OPTIONS,
    EvalModel,
    EvaluationSet,
    Protocol,
    SetOptions,
)
from oneflow_face.evaluation.searches import (
    DEFAULT_FPIRS,
    Block,
    IdentificationScore,
    search_gallery,
)
from oneflow_face.evaluation.stats.groups import Groups
from oneflow_face.inference.embed import unit

log = logging.getLogger(__name__)

_DIGESTS_KEPT = 1 << 16


class SearchImages(Images):
    """The probes and then the gallery. People without a probe all share one further label."""

    kind = "search"

    def __init__(self, probes: Images, gallery: Images, gallery_people: np.ndarray) -> None:
        self.probes, self.gallery, self.path = probes, gallery, probes.path
        people = np.where(gallery_people < 0, probes.num_classes, gallery_people)
        self.labels, self.names = np.concatenate([probes.labels, people]), probes.names
        self.load_threads = probes.load_threads

    def image(self, row: int) -> bytes:
        images, row = self._source(row)
        return images.image(row)

    def load(self, row: int, out: np.ndarray) -> bool:
        images, row = self._source(row)
        return images.load(row, out)

    def landmarks_of(self, row: int) -> np.ndarray | None:
        images, row = self._source(row)
        return images.landmarks_of(row)

    def locate(self, row: int) -> str:
        images, row = self._source(row)
        return images.locate(row)

    def name(self, row: int) -> str:
        images, row = self._source(row)
        return images.name(row)

    def _source(self, row: int) -> tuple[Images, int]:
        count = len(self.probes)
        return (self.probes, row) if row < count else (self.gallery, row - count)


class _Copies:
    """Finds the mates that are their probe's very file, which any model would rank first."""

    def __init__(self, images: Images) -> None:
        self.count = 0
        self._digest = lru_cache(_DIGESTS_KEPT)(
            lambda row: blake2b(images.image(row), digest_size=8).digest()
        )

    def __call__(self, probes: np.ndarray, mates: np.ndarray) -> np.ndarray:
        rows, places = np.unique(np.concatenate([probes, mates]), return_inverse=True)
        digests = np.frombuffer(b"".join(map(self._digest, rows.tolist())), np.uint64)[places]
        equal = digests[: len(probes)] == digests[len(probes) :]
        self.count += int(equal.sum())
        return equal


@dataclass(frozen=True, kw_only=True)
class IdentificationSet(EvaluationSet):
    images: SearchImages
    published: bool = False
    """A published protocol is scored as it is, whatever its images' sizes and copies."""

    @cached_property
    def groups(self) -> Groups | None:
        return self.options.groups.of(self.images.probes) if self.options.groups else None

    def checksum(self, context: RankContext) -> str:
        digests, probes = image_digests(self.images, context), len(self.images.probes)
        marked = (bytes([row < probes]) + digest for row, digest in enumerate(digests))
        return checksum_of(by_person(marked, self.images.labels))

    def score(self, model: EvalModel) -> IdentificationScore | None:
        images, context, count = self.images, model.context, len(self.images.probes)
        probing, enrolling = Extractor(model), Extractor(model.enrolling)
        own = list(self._blocks(probing, model.own_range(count)))
        rows = all_gather_rows(context.group, (loaded for loaded, _ in own))
        features = all_gather_rows(context.group, (block for _, block in own))
        del own
        left_out = probing.left_out(self.name, scaling=not self.published)
        if not len(rows):
            raise UserError(f"{self.name}: no probe can be used: {left_out[0]}.")
        check_left_out(self.name, left_out, count, self.options.reading)
        health = probing.health(self.name)

        share, copies = model.own_range(len(images.gallery)), _Copies(images)
        gallery = self._blocks(enrolling, range(count + share.start, count + share.stop))
        searches = search_gallery(
            probes=(rows, features),
            gallery=gallery,
            people=images.labels,
            group=context.group,
            beat=context.beat,
            copies=None if self.published else copies,
            device=model.device,
        )
        not_enrolled = enrolling.left_out(f"{self.name}'s gallery", scaling=not self.published)
        check_left_out(
            f"{self.name}'s gallery", not_enrolled, len(images.gallery), self.options.reading
        )
        copied = context.group.all_reduce_object(copies.count, sum)
        if context.group.broadcast_object(not searches.enrolled.any()):
            raise UserError(
                f"{self.name}: no probe's person has another usable image in "
                f"{images.gallery.path}. Enrol other pictures than those of the probes."
            )
        if context.rank:
            return None
        if copied and not model.repeats:
            log.warning(
                f"{self.name}: the gallery has a probe's own file {copied:,} times. "
                "No probe is matched with its own file."
            )
        return IdentificationScore(
            searches=searches,
            images=images,
            gallery=len(images.gallery) - len(not_enrolled),
            fpirs=self.options.fpirs or (() if self.published else DEFAULT_FPIRS),
            health=health,
            left_out=[*left_out.values(), *not_enrolled.values()],
        )

    def _blocks(self, extractor: Extractor, rows: range) -> Iterator[Block]:
        for loaded, features in extractor.readable(self.images, rows):
            yield np.array(loaded), unit(features, np.float32)


def _open(name: str, probes: Path, options: SetOptions) -> IdentificationSet:
    gallery = options.gallery
    assert gallery is not None
    probing, enrolled = (open_images(path, options.reading) for path in (probes, gallery))
    if (enrolled.labels == enrolled.labels[0]).all():
        raise UserError(f"{gallery} has only one person, so a search cannot go wrong. Enrol more.")
    people = _match_people(probing, enrolled, options.reading.shared_names)
    images = SearchImages(options.prepare(probing), options.prepare(enrolled), people)
    return IdentificationSet(name=name, images=images, options=options)


def _match_people(probes: Images, gallery: Images, shared_names: str | None) -> np.ndarray:
    """Return for each image of the gallery its person's label among the probes, or -1."""
    if probes.path.samefile(gallery.path):
        return gallery.labels
    by_number = not (probes.names and gallery.names)

    def person(names: Mapping[int, str], label: int) -> str:
        name = " ".join(unicodedata.normalize("NFC", names.get(label, str(label))).split())
        return name.lstrip("0") or "0" if by_number and name.isdecimal() else name

    probe_labels = np.unique(probes.labels).tolist()
    probe_names = [person(probes.names, label) for label in probe_labels]
    labels, places = np.unique(gallery.labels, return_inverse=True)
    gallery_names = [person(gallery.names, label) for label in labels.tolist()]
    _check_no_namesakes(probes.path, probe_names, among=gallery_names)
    _check_no_namesakes(gallery.path, gallery_names, among=probe_names)
    wanted = dict(zip(probe_names, probe_labels, strict=True))
    people = np.array([wanted.get(name, -1) for name in gallery_names])
    enrolled = set(people.tolist())
    unmatched = {_loosely(name): name for name, label in wanted.items() if label not in enrolled}
    unmatched.pop("", None)
    for place in np.flatnonzero(people < 0) if unmatched and shared_names != "apart" else ():
        name = gallery_names[place]
        if alike := unmatched.get(_loosely(name)):
            if shared_names is None:
                raise UndecidedError(
                    f"{alike!r} in {probes.path} and {name!r} in {gallery.path} are spelt almost "
                    "alike. Add --shared-names merge if such names are one person, or "
                    "--shared-names apart if they are two."
                )
            people[place] = wanted[alike]
    if people.max() < 0:
        raise UserError(
            f"nobody in {probes.path} is in the gallery {gallery.path}. People are matched by "
            f"name, and those are like {probe_names[0]!r} and {gallery_names[0]!r}. Name them "
            "alike in both."
        )
    if not (probes.names or gallery.names):
        log.info("Neither set names its people, so equal labels count as the same person.")
    return people[places].astype(np.int32)


def _check_no_namesakes(path: Path, names: list[str], among: list[str]) -> None:
    """Refuse a name that several people of one set have, if it is `among` the other set's."""
    shared = {name for name, count in Counter(names).items() if count > 1}
    if name := next(filter(shared.__contains__, among), None):
        raise UserError(
            f"several people of {path} are called {name!r}, so they cannot be matched by name. "
            "Give each their own name in its classes.csv or, if they are one person, convert it "
            "with --shared-names merge."
        )


def _loosely(name: str) -> str:
    """Drop a name's case, punctuation and leading zeros, so that Ann_007 equals ann 7."""
    return re.sub(r"[\W_]|(?<!\d)0+(?=\d)", "", name.casefold())


SEARCH = Protocol(
    description="searched for in a gallery",
    open=_open,
    options=PAIR_OPTIONS | {"--fpir", "--detector"},
    source_options=("max_missing", "shared_names"),
    labelled=True,
    uses_device=True,
)
