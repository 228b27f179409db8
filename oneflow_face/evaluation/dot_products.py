"""Thresholds for the dot products of raw embeddings, which `embed` and `load_model` give."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.stats import rates
from oneflow_face.evaluation.stats.figures import Figure
from oneflow_face.evaluation.stats.trials import Trials


@dataclass(frozen=True, eq=False, kw_only=True)
class DotProductScore(Score):
    trials: Trials
    """The dot products divided by `scale`, so that they lie between -1 and 1 as cosines do."""
    scale: float
    cosine_points: rates.Points
    """The same pairs' points by cosine. A FAR that has none there gets none here."""

    @cached_property
    def points(self) -> rates.Points:
        def point_at(far: float) -> rates.OperatingPoint:
            point = self.trials.point_at(far)
            return replace(point, threshold=point.threshold * self.scale)

        return {
            far: point if isinstance(point, str) else point_at(far)
            for far, point in self.cosine_points.items()
        }

    @cached_property
    def threshold(self) -> float | None:
        """The threshold with the fewest errors, if the pairs are listed and so are balanced."""
        if not (listing := self.trials.listing):
            return None
        return rates.fewest_errors(listing.cosines, listing.same) * self.scale

    @property
    def headline(self) -> float:
        return 1 - self.trials.equal_error_rate()

    def summary(self) -> dict[str, float]:
        best = {} if self.threshold is None else {"threshold": self.threshold}
        return best | rates.summarise_points(self.points)

    def details(self) -> dict[str, Any]:
        return {**self.summary(), "operating_points": rates.tabulate_points(self.points)}

    def figures(self) -> list[Figure]:
        return self.trials.tar_figures(self.points)

    def sizes(self) -> list[str]:
        return []

    def facts(self) -> list[tuple[str, str]]:
        if self.threshold is None:
            return []
        return [("Fewest errors", f"at {self.name_threshold(self.threshold)}")]

    @property
    def names_people(self) -> bool:
        return self.trials.names_people

    def name_threshold(self, threshold: float) -> str:
        return f"dot product {threshold:.4g}"
