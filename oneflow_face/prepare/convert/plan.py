"""What `convert` is asked for, and so which images go into which split, under which label."""

import hashlib
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import count_labels
from oneflow_face.data.datasets.missing import check_readable
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.data.formats.dataset_folder import SPLITS
from oneflow_face.data.formats.image_folder import Skipped
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.merge import MergedSources
from oneflow_face.system.console import progress

log = logging.getLogger(__name__)

Shares = tuple[float, float, float]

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
    rows, skipped = _usable_rows(merged, options.min_images, options.reading)
    splits = {"train": rows}
    if shares := options.shares:
        digests, by_identity = _digests(merged, rows), options.split_by == "identity"
        if by_identity:
            chosen = _split_people(merged, rows, digests, shares, options.seed)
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


def _usable_rows(
    merged: MergedSources, min_images: int, reading: SourceOptions
) -> tuple[np.ndarray, list[Skipped]]:
    skipped = [entry for source in merged.sources for entry in source.skipped]
    for source in merged.sources:
        rows = np.flatnonzero(source.lengths == 0).tolist()
        empty = [Skipped(source.locate(row), "the image is empty") for row in rows]
        check_readable(empty, len(source), source.path, reading)
        skipped += empty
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
        present = np.bincount(merged.people, minlength=len(counts)) > 0
        few = np.flatnonzero(present & (counts < min_images))
        skipped += [
            Skipped(f"{source.path}: {name}", f"a person with {count} of {min_images} images")
            for (name, source), count in zip(merged.identify(few), counts[few], strict=True)
        ]
        usable &= (counts >= min_images)[merged.people]
    return np.flatnonzero(usable), skipped


def _split_people(
    merged: MergedSources, rows: np.ndarray, digests: np.ndarray, shares: Shares, seed: int
) -> np.ndarray:
    """For each image 0, 1 or 2, the same for all of one name. Pairs need two people a set."""
    people = merged.namesakes[merged.people[rows]]
    present = np.flatnonzero(np.bincount(people))
    val, test = (max(2, round(share * len(present))) if share else 0 for share in shares[1:])
    if len(present) - val - test < 2:
        raise UserError(
            f"Holding out {val + test} of {len(present)} people leaves fewer than two to train "
            "on. Hold out a smaller share, or use --split-by image."
        )
    drawn = np.random.default_rng([seed, 1]).permutation(present)
    # Two labels with a picture in common may be one person, so they are the last to be held out.
    entangled = np.isin(drawn, people[_is_shared(digests, people)])
    drawn = drawn[np.argsort(entangled, kind="stable")]
    splits = np.zeros(present[-1] + 1, np.int8)
    splits[drawn[:val]], splits[drawn[val : val + test]] = 1, 2
    crossing = _is_shared(digests, splits[people])
    if (aliased := (2 * np.bincount(people, crossing) > np.bincount(people))[people]).any():
        raise UserError(
            "One person would lie on both sides of the split, under two labels: most of their "
            f"images, such as {merged.locate(rows[np.argmax(aliased & crossing)])}, are also filed "
            "under someone else. Find such labels with `oneflow-face audit`, and merge them with "
            "--fixes."
        )
    return splits[people]


def _is_shared(digests: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each position, whether one with its digest has another owner."""
    originals = _originals(digests, owners)
    is_shared = np.zeros(len(digests), bool)
    is_shared[originals[owners[originals] != owners]] = True
    return is_shared[originals]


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
            f"{strays:,} of those copies are filed under another person than the original. "
            "`oneflow-face audit` lists such images."
        )
    return [
        Skipped(merged.locate(row), f"held out, but a copy of {merged.locate(original)}")
        for row, original in zip(rows.tolist(), originals.tolist(), strict=True)
    ]
