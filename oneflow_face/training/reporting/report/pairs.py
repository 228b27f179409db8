"""The section on one pair set: ROC, histograms of cosines, and the hardest pairs as pictures."""

from dataclasses import dataclass

import numpy as np

from oneflow_face.data.images.decode import decode_into
from oneflow_face.evaluation.charts import roc_chart
from oneflow_face.evaluation.protocols.ten_fold import VerificationScore
from oneflow_face.pages.charts import Chart, axis_over, outline
from oneflow_face.pages.page import THUMBNAIL, thumbnail

HARDEST = 3
_BINS = 40


@dataclass(frozen=True)
class PairSection:
    caption: str
    charts: list[Chart]
    hardest: dict[str, list[tuple[int, float, list[str]]]]
    """Under each heading: a pair's number, its cosine, and its two pictures."""


def pair_section(step: int, score: VerificationScore) -> PairSection:
    rising = np.argsort(score.cosines, kind="stable")
    same = score.pairs.same[rising]
    groups = {
        "Same person, lowest cosines": rising[same],
        "Different people, highest cosines": rising[~same][::-1],
    }
    hardest = {
        heading: [(pair, score.cosines[pair], _thumbnails(score, pair)) for pair in pairs[:HARDEST]]
        for heading, pairs in groups.items()
    }
    roc = roc_chart({"true accepts": score.roc()}, int((~same).sum()))
    return PairSection(f"step {step:,}: {score}", [roc, _histograms(score)], hardest)


def _histograms(score: VerificationScore) -> Chart:
    cosines, same, threshold = score.cosines, score.pairs.same, score.threshold
    x = axis_over(min(cosines.min(), threshold, 0.95), 1)
    traces = [
        outline(*np.histogram(cosines[kind], _BINS, (x.low, x.high)), name)
        for name, kind in (("same", same), ("different", ~same))
    ]
    y = axis_over(0, max(5, *(count for trace in traces for _, count in trace.points)))
    return Chart("Pairs", traces, x, y, "cosine", (threshold, "threshold"))


def _thumbnails(score: VerificationScore, pair: int) -> list[str]:
    pixels, pictures = np.empty((THUMBNAIL, THUMBNAIL, 3), np.uint8), []
    for index in (2 * pair, 2 * pair + 1):
        decode_into(score.pairs.images[index], pixels)
        pictures.append(thumbnail(pixels))
    return pictures
