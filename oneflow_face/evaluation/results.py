"""Everything that `eval` found on one set, and its JSON."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

from oneflow_face.evaluation.gate import Gate
from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.groups import GroupErrors, groups_json
from oneflow_face.evaluation.stats.intervals import Difference, compare
from oneflow_face.evaluation.stats.trials import Errors, errors_json


@dataclass(frozen=True)
class Measured:
    """One model's score, with its error rates at the user's threshold."""

    score: Score
    threshold: float | None

    @cached_property
    def errors(self) -> Errors | None:
        if self.threshold is None or not (pairs := self.score.scored_pairs):
            return None
        return pairs.trials.errors_at(self.threshold, pairs.rate_names)

    @cached_property
    def figures(self) -> list[Figure]:
        return [*self.score.figures(), *(self.errors or ())]

    @property
    def resampled(self) -> str:
        return "people" if self.score.names_people else "pairs"

    def figure(self, key: str) -> Figure:
        return next(each for each in self.figures if each.key == key)

    def to_json(self) -> dict[str, Any]:
        fields = self.score.details()
        if self.errors:
            fields |= {rate.key: rate.value for rate in self.errors if rate.estimate}
            fields["at_threshold"] = {"threshold": self.threshold, **errors_json(self.errors)}
        intervals = {each.key: each.estimate.interval() for each in self.figures if each.estimate}
        # A protocol puts the notes on its missing figures where its own fields have room for them.
        notes = {each.key: each.remark for each in self.figures if each.estimate or each.counts}
        return fields | {
            "intervals": {key: ends for key, ends in intervals.items() if ends},
            "resampled": self.resampled,
            "notes": fields.get("notes", {}) | {key: note for key, note in notes.items() if note},
        }


@dataclass(frozen=True)
class Comparison:
    model: str
    """The other model, as `--against` named it."""
    ours: Measured
    theirs: Measured

    @cached_property
    def differences(self) -> dict[str, Difference]:
        """The figures that both models have. The first one gives the verdict."""
        theirs = {each.key: each.estimate for each in self.theirs.figures}
        deciding = self.ours.score.deciding_figure
        return {
            each.key: compare(each.key, each.estimate, other)
            for each in sorted(self.ours.figures, key=lambda each: each.key != deciding)
            if each.estimate and (other := theirs.get(each.key))
        }

    @property
    def figure(self) -> str | None:
        return next(iter(self.differences), None)

    @property
    def verdict(self) -> str:
        return self.differences[self.figure]["verdict"] if self.figure else "cannot tell"


@dataclass(frozen=True, kw_only=True)
class Result:
    name: str
    checksum: str
    measured: Measured
    unmirrored: Measured | None = None
    """The same model's cosines without mirror images, as an exported file is used."""
    against: Comparison | None = None
    gate: Gate | None = None
    groups: Sequence[GroupErrors] = ()
    step: int | None = None
    gallery_model: str | None = None
    face_counts: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def dot_products(self) -> Measured | None:
        """The dot products of what `embed` and `load_model` give by default."""
        score = self.unmirrored and self.unmirrored.score.dot_products
        return Measured(score, threshold=None) if score else None

    def to_json(self) -> dict[str, Any]:
        fields = self.measured.to_json()
        fields |= {"checksum": self.checksum, "step": self.step, **self.face_counts}
        if self.unmirrored:
            fields |= _label(mirror=True, normalise=True)
            fields["unmirrored"] = _label(mirror=False, normalise=True) | self.unmirrored.to_json()
        if raw := self.dot_products:
            fields["dot_product"] = _label(mirror=False, normalise=False) | raw.to_json()
        if self.gate:
            fields["gate"] = {"ok": self.gate.ok, **asdict(self.gate)}
        if self.groups:
            fields |= groups_json(self.groups)
        if self.gallery_model:
            fields["gallery_model"] = self.gallery_model
        if against := self.against:
            fields["against"] = {
                "model": against.model,
                "threshold": against.theirs.threshold,
                "figure": against.figure,
                "verdict": against.verdict,
                "figures": against.differences,
            }
        return fields


def _label(*, mirror: bool, normalise: bool) -> dict[str, Any]:
    """Name the options of `embed` to whose dot products a block's thresholds belong."""
    return {"embed_options": {"mirror": mirror, "normalise": normalise}}
