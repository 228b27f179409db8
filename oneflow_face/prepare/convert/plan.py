"""What `convert` is asked for, and so which images go into which split, under which label."""

import hashlib
import logging
import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images, count_labels, positions_in
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.system.console import progress

log = logging.getLogger(__name__)

Shares = tuple[float, float, float]

_CHUNK_BYTES = 4 << 20
_CHUNK_ROWS = 8192
_PATHS_AT_ONCE = 1 << 20
_ONLY_FOR_PARTS = ("num_parts", "suffix_length", "shuffle", "split_by")


@dataclass(frozen=True)
class ConvertOptions:
    """docs/datasets.md explains each, and the command checks their ranges."""

    to: str = "ofrecord"
    num_parts: int | None = None
    suffix_length: int = 5
    shuffle: bool = True
    seed: int = 0
    image_size: int | None = None
    reading: SourceOptions = DEFAULT_OPTIONS
    min_images: int = 1
    renumber: bool = False
    split: str | Sequence[float] | None = None
    split_by: str = "identity"
    overwrite: bool = False
    detector: str | Path | None = None
    fixes: Path | None = None

    def __post_init__(self) -> None:
        if not self.shares and self.split_by != "identity":
            raise UserError("--split-by needs shares too. Add --split 0.9,0.05,0.05 or the like.")
        for name in _ONLY_FOR_PARTS:
            if self.to != "ofrecord" and getattr(self, name) != getattr(ConvertOptions, name):
                flag = "--no-shuffle" if name == "shuffle" else "--" + name.replace("_", "-")
                raise UserError(f"{flag} is for OFRecord. Drop it, or drop --to {self.to}.")

    @property
    def shares(self) -> Shares | None:
        """Training, validation and test, from two or three numbers that add up to 1 or 100."""
        if (split := self.split) is None:
            return None
        try:
            shares = [
                float(share) for share in (split.split(",") if isinstance(split, str) else split)
            ]
        except ValueError:
            shares = []
        total = sum(shares)
        adds_up = any(math.isclose(total, whole, rel_tol=1e-3) for whole in (1, 100))
        if not (len(shares) in (2, 3) and adds_up and shares[0] > 0 and min(shares) >= 0):
            raise UserError(
                f"--split {split} is not shares for training, validation and test. "
                "Give two or three numbers that add up to 1, such as 0.9,0.05,0.05."
            )
        train, val, test = [share / total for share in (*shares, 0)][:3]
        return train, val, test


class MergedSources:
    """Rows run through the sources in order. A person is one label of one source."""

    def __init__(self, sources: Sequence[Images]) -> None:
        self.sources = sources
        self._first_rows = np.array([0, *accumulate(map(len, sources))])
        used = [count_labels(source.labels)[0] for source in sources]
        self._first_people = np.array([0, *accumulate(map(len, used))])
        self.source_labels = np.concatenate(used)
        """For each person, the label in their source."""
        self.people = np.concatenate(
            [
                positions_in(labels, source.labels) + np.int32(first)
                for source, labels, first in zip(sources, used, self._first_people, strict=False)
            ]
        )
        """For each row, its person."""
        lengths = [source.lengths for source in sources if source.lengths is not None]
        self.lengths = lengths[0] if len(lengths) == 1 else np.concatenate(lengths)

    def read(self, rows: np.ndarray) -> list[bytes]:
        if len(self.sources) == 1:
            return self.sources[0].read(rows)
        owners = np.searchsorted(self._first_rows, rows, side="right") - 1
        images = {
            owner: iter(self.sources[owner].read(rows[owners == owner] - self._first_rows[owner]))
            for owner in np.unique(owners).tolist()
        }
        return [next(images[owner]) for owner in owners.tolist()]

    def chunks(self, rows: np.ndarray) -> Iterator[slice]:
        """Cut `rows` into runs whose images take a few megabytes together."""
        start = 0
        while start < len(rows):
            ends = np.cumsum(self.lengths[rows[start : start + _CHUNK_ROWS]], dtype=np.int64)
            stop = start + max(1, int(np.searchsorted(ends, _CHUNK_BYTES)))
            yield slice(start, stop)
            start = stop

    def locate(self, row: int) -> str:
        owner = int(np.searchsorted(self._first_rows, row, side="right")) - 1
        return self.sources[owner].locate(row - int(self._first_rows[owner]))

    def source_paths(self, rows: np.ndarray, folders: Sequence[Path]) -> Iterator[str]:
        """Each row's file, below the folder that all the sources' `folders` lie in."""
        common = os.path.commonpath([os.path.abspath(folder) for folder in folders])  # noqa: PTH100
        below = [os.path.relpath(folder, common) for folder in folders]
        prefixes = ["" if prefix == "." else prefix for prefix in below]
        for start in range(0, len(rows), _PATHS_AT_ONCE):
            # Stored paths are read by the block, so neighbours are asked for together.
            wanted, places = np.unique(rows[start : start + _PATHS_AT_ONCE], return_inverse=True)
            bounds, found = np.searchsorted(wanted, self._first_rows), list[str]()
            for at, (source, prefix) in enumerate(zip(self.sources, prefixes, strict=True)):
                own = wanted[bounds[at] : bounds[at + 1]] - self._first_rows[at]
                paths = map(source.source_path, own.tolist())
                found += (
                    (path and posixpath.join(prefix, path) for path in paths) if prefix else paths
                )
            yield from map(found.__getitem__, places.tolist())

    def identify(self, people: np.ndarray) -> list[tuple[str, Images]]:
        """Each person's name, or failing that their old label, and their source."""
        owners = np.searchsorted(self._first_people, people, side="right") - 1
        sources = (self.sources[owner] for owner in owners.tolist())
        return [
            (source.names.get(label, str(label)), source)
            for source, label in zip(sources, self.source_labels[people].tolist(), strict=True)
        ]


@dataclass(frozen=True)
class SplitPlan:
    rows: dict[str, np.ndarray]
    """The merged rows in each split."""
    people: np.ndarray
    """Those who are trained on, in the order of their labels."""
    images: np.ndarray
    """How many training images each of them has."""
    labels: np.ndarray
    """The label of each person of the sources, or -1."""
    renumbered: bool
    skipped: list[Skipped]


def make_plan(merged: MergedSources, options: ConvertOptions) -> SplitPlan:
    rows, skipped = _usable_rows(merged, options.min_images)
    splits = {"train": rows}
    if shares := options.shares:
        digests, by_identity = _digests(merged, rows), options.split_by == "identity"
        if by_identity:
            chosen = _split_people(merged.people[rows], shares, options.seed)
        else:
            chosen = _split_images(merged.people[rows], digests, shares, options.seed)
        # Pairs are drawn within a set of people, so there a copy on the same side is a fault too.
        originals = _originals(digests, chosen)
        kept = originals == np.arange(len(rows)) if by_identity else chosen[originals] == chosen
        kept |= chosen == 0
        skipped += _report_copies(merged, rows[~kept], rows[originals[~kept]])
        splits = {name: rows[kept & (chosen == at)] for at, name in enumerate(SPLITS) if shares[at]}
        if empty := next((name for name, held in splits.items() if not len(held)), None):
            raise UserError(
                f"Every image held out for {empty} is a copy of one in another split. "
                "Remove the copies from the source."
            )
    people, images = count_labels(merged.people[splits["train"]])
    renumbered = (
        options.renumber
        or len(merged.sources) > 1
        or not merged.sources[0].numbered
        or len(people) < len(merged.source_labels)
    )
    labels = np.full(len(merged.source_labels), -1, np.int32)
    labels[people] = np.arange(len(people)) if renumbered else merged.source_labels
    if (rows_needed := int(labels.max()) + 1) > len(people):
        log.warning(
            "The labels run to %d, but only %d are in use, so the head would have %d idle rows. "
            "Add --renumber to close the gaps.",
            *(rows_needed - 1, len(people), rows_needed - len(people)),
        )
    return SplitPlan(splits, people, images, labels, renumbered, skipped)


def _usable_rows(merged: MergedSources, min_images: int) -> tuple[np.ndarray, list[Skipped]]:
    skipped = [entry for source in merged.sources for entry in source.skipped]
    for source in merged.sources:
        empty = np.flatnonzero(source.lengths == 0).tolist()
        skipped += [Skipped(source.locate(row), "the image is empty") for row in empty]
    usable = merged.lengths > 0
    if not usable.any():
        example = f" ({skipped[-1].where}: {skipped[-1].reason})" if skipped else ""
        raise UserError(f"None of the images can be read{example}. Check the source.")
    if min_images > 1:
        counts = np.bincount(merged.people[usable], minlength=len(merged.source_labels))
        if counts.max() < min_images:
            raise UserError(
                f"Nobody has {min_images} images; the most is {counts.max()}. Lower --min-images."
            )
        few = np.flatnonzero(counts < min_images)
        skipped += [
            Skipped(f"{source.path}: {name}", f"a person with {count} of {min_images} images")
            for (name, source), count in zip(merged.identify(few), counts[few], strict=True)
        ]
        usable &= (counts >= min_images)[merged.people]
    return np.flatnonzero(usable), skipped


def _split_people(people: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    """For each image 0, 1 or 2, the same for all of a person's. Pairs need two people a set."""
    present = np.flatnonzero(np.bincount(people))
    val, test = (max(2, round(share * len(present))) if share else 0 for share in shares[1:])
    if len(present) - val - test < 2:
        raise UserError(
            f"Holding out {val + test} of {len(present)} people leaves fewer than two to train "
            "on. Hold out a smaller share, or use --split-by image."
        )
    drawn = np.random.default_rng([seed, 1]).permutation(present)
    splits = np.zeros(present[-1] + 1, np.int8)
    splits[drawn[:val]], splits[drawn[val : val + test]] = 1, 2
    return splits[people]


def _split_images(people: np.ndarray, digests: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    """For each row 0, 1 or 2. Everyone gives about the same share, and keeps a training image."""
    # With the person mixed in, only one person's copies count as the same image.
    originals = _originals(digests ^ people.astype(np.uint64), people)
    distinct = np.flatnonzero(originals == np.arange(len(people)))
    splits = np.zeros(len(people), np.int8)
    splits[distinct] = _split_evenly(people[distinct], shares, seed)
    return splits[originals]


def _split_evenly(people: np.ndarray, shares: Shares, seed: int) -> np.ndarray:
    random = np.random.default_rng([seed, 1])
    order = random.permutation(len(people))
    order = order[np.argsort(people[order], kind="stable")]
    counts, owner = np.bincount(people), people[order]
    nth = np.arange(len(order)) - (np.cumsum(counts) - counts)[owner]
    val, test = (max(1, round(share * len(people))) if share else 0 for share in shares[1:])
    if val + test > (spare := np.count_nonzero(nth)):
        raise UserError(
            f"The split holds out {val + test} images, but only {spare} can be spared if everyone "
            "keeps one for training. Hold out a smaller share, or set --min-images."
        )
    # A person's images are spread evenly over (0, 1), and the highest overall are held out.
    place = np.where(nth > 0, (nth + random.random(len(counts))[owner]) / counts[owner], -1)
    held = np.sort(np.argsort(-place, kind="stable")[: val + test])
    to_test = np.diff(np.arange(len(held) + 1) * test // max(len(held), 1))
    splits = np.zeros(len(people), np.int8)
    splits[order[held]] = 1 + to_test
    return splits


def _digests(merged: MergedSources, rows: np.ndarray) -> np.ndarray:
    """64 bits of each image's hash. A chance collision would cost one held-out image."""
    digests = bytearray()
    with progress("Looking for copies", len(rows)) as advance:
        for chunk in merged.chunks(rows):
            images = merged.read(rows[chunk])
            digests += b"".join(hashlib.sha256(image).digest()[:8] for image in images)
            advance(len(images))
    return np.frombuffer(digests, "<u8")


def _originals(digests: np.ndarray, precedence: np.ndarray) -> np.ndarray:
    """For each position, the one with its digest that is lowest in `precedence`, then first."""
    order = np.argsort(precedence, kind="stable")
    distinct, firsts = np.unique(digests[order], return_index=True)
    return order[firsts][np.searchsorted(distinct, digests)]


def _report_copies(merged: MergedSources, rows: np.ndarray, originals: np.ndarray) -> list[Skipped]:
    if len(rows):
        log.warning(
            f"{len(rows):,} held-out images are byte-identical copies of others, and are left out."
        )
    if strays := np.count_nonzero(merged.people[rows] != merged.people[originals]):
        log.warning(
            f"{strays:,} of those copies are filed under another person than the original. If two "
            "labels are one person, merge them: otherwise the scores mislead."
        )
    return [
        Skipped(merged.locate(row), f"held out, but a copy of {merged.locate(original)}")
        for row, original in zip(rows.tolist(), originals.tolist(), strict=True)
    ]
