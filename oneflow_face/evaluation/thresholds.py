"""The thresholds that an exported file stores, measured on one view of each image.

A stored threshold is used on other people than it was chosen on. So each of its rates has a
prediction interval: the range in which that rate would be measured on a new set of the same size.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.settings import ValidationSettings
from oneflow_face.data.datasets.open import Source, find_source
from oneflow_face.data.datasets.options import DEFAULT_OPTIONS, SourceOptions
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.evaluation.features import checked
from oneflow_face.evaluation.interface import EvalModel, Protocol, SetOptions
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.evaluation.stats.intervals import MIN_PEOPLE
from oneflow_face.evaluation.stats.trials import Trials
from oneflow_face.evaluation.validation import find_sets
from oneflow_face.inference.detector import Detector, with_detector
from oneflow_face.inference.model import Model
from oneflow_face.system.console import progress

FALSE_ACCEPTS = 5
"""A FAR is supported if it allows this many, even when two people count as only one pair."""
_FARS = tuple(float(f"1e-{power}") for power in range(12, 0, -1))
_BATCH_SIZE = 64


@dataclass(frozen=True)
class ThresholdSet:
    name: str
    path: Path
    protocol: Protocol
    reading: SourceOptions

    @property
    def sources(self) -> list[Source]:
        """The sources for `check_options`. The set also uses `protocol.source_options`."""
        return [find_source(self.path, self.reading)] if self.protocol.labelled else []


def find_threshold_set(target: str, reading: SourceOptions = DEFAULT_OPTIONS) -> ThresholdSet:
    """Find a set and refuse the wrong kind. This is quick, so it can come before an export."""
    ((name, path),) = find_sets(ValidationSettings.checked({"val_targets": [target]}), None).items()
    protocol = protocol_of(path, reading=reading, val_protocol="all-pairs")
    if not (protocol.labelled or protocol.read_pairs):
        raise UserError(
            f"{path} is {protocol.description}, whose thresholds are not those of one image "
            "against one other. Give a pair set, a list of pairs, or images labelled by person."
        )
    return ThresholdSet(name, path, protocol, reading)


def measure_thresholds(
    model: Model, found: ThresholdSet, detector: Detector | None = None
) -> dict[str, Any]:
    """Return the set's facts and its `thresholds`, as JSON values without a path or a name."""
    options = SetOptions(
        image_size=model.image_size,
        folds=1,
        reading=found.reading,
        detect=(lambda images: with_detector(images, detector)) if detector else None,
    )
    opened, context = found.protocol.open(found.name, found.path, options), RankContext()
    checksum = opened.checksum(context)
    with progress("Measuring thresholds", opened.image_count) as advance:
        embed = checked(model.embed, advance)
        score = opened.score(EvalModel(embed, context, model.image_size, _BATCH_SIZE, mirror=False))
    assert score is not None
    assert score.scored_pairs is not None
    if not score.health.is_sound:
        raise UserError(
            f"the model's embeddings of {found.path} have collapsed or diverged, so no threshold "
            "would hold. `eval` says more. Train it again, or leave out --thresholds-from."
        )
    trials = score.scored_pairs.trials
    if not (thresholds := thresholds_of(trials)):
        raise UserError(
            f"{found.path} is too small for a threshold. Even FAR {_FARS[-1]:g} needs matching "
            f"pairs of {MIN_PEOPLE} people, and {FALSE_ACCEPTS / _FARS[-1]:.0f} different couples "
            f"of people among the non-matching pairs, where it has "
            f"{trials.non_matches.sample.independent:,.0f}. Give a set with more people."
        )
    return {
        "checksum": checksum,
        "people": len(np.unique(opened.images.labels)) if trials.names_people else None,
        "matches": trials.matches.count,
        "non_matches": trials.non_matches.count,
        "left_out": len(score.left_out),
        "thresholds": thresholds,
    }


def thresholds_of(trials: Trials) -> list[dict[str, Any]]:
    """Give the threshold of each supported FAR, by rising FAR. A pair is accepted above it."""
    same, different = trials.matches, trials.non_matches
    thresholds = []
    for far in _FARS:
        if round(far * different.sample.independent, 6) < FALSE_ACCEPTS:
            continue
        point = trials.point_at(far)
        far_interval = different.sample.predict(different.cosines > point.threshold, point.far)
        tar_interval = same.sample.predict(same.cosines > point.threshold, point.tar)
        if far_interval and tar_interval:
            thresholds.append(
                {
                    "far": far,
                    "threshold": point.threshold,
                    "tar": point.tar,
                    "far_interval": list(far_interval),
                    "tar_interval": list(tar_interval),
                }
            )
    return thresholds
