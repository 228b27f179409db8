"""The section on one pair set: ROC, histograms of cosines, and the hardest pairs as pictures."""

import base64
from html import escape

import numpy as np
import simplejpeg

from oneflow_face.data.images.decode import decode_into
from oneflow_face.evaluation.verification import VerificationScore
from oneflow_face.training.reporting.report.charts import Axis, Trace, axis_over, chart, percent

HARDEST = 3
_ROC_POINTS = 200
_BINS = 40
_THUMBNAIL = 96


def pair_section(name: str, step: int, score: VerificationScore) -> str:
    return (
        f"<h2>{escape(name)} <small>step {step:,}: {escape(str(score))}</small></h2>"
        f'<div class="figures">{_roc(score)}{_histograms(score)}{_hardest(score)}</div>'
    )


def _roc(score: VerificationScore) -> str:
    far, tar = score.roc()
    # The axis is log10(FAR), from the power of ten below one false accept.
    lowest = -max(1, int(np.ceil(np.log10((~score.pairs.same).sum()))))
    exponents = np.linspace(lowest, 0, _ROC_POINTS)
    accepted = tar[np.searchsorted(far, 10**exponents, side="right") - 1]
    x = Axis(lowest, 0, range(lowest, 1), lambda exponent: percent(10.0**exponent))
    y = axis_over(min(accepted[0], 0.99), 1, percent)
    trace = Trace(list(zip(exponents, accepted, strict=True)), "true accepts", filled=True)
    return chart("ROC", [trace], x, y, "false accepts")


def _histograms(score: VerificationScore) -> str:
    cosines, same, threshold = score.cosines, score.pairs.same, score.threshold
    x = axis_over(min(cosines.min(), threshold, 0.95), 1)
    traces = []
    for name, kind in (("same", same), ("different", ~same)):
        counts, edges = np.histogram(cosines[kind], _BINS, (x.low, x.high))
        outline = zip(np.repeat(edges, 2)[1:-1], np.repeat(counts, 2), strict=True)
        traces.append(Trace(list(outline), name, filled=True))
    y = axis_over(0, max(5, *(count for trace in traces for _, count in trace.points)))
    return chart("Pairs", traces, x, y, "cosine", (threshold, "threshold"))


def _hardest(score: VerificationScore) -> str:
    rising = np.argsort(score.cosines, kind="stable")
    same = score.pairs.same[rising]
    groups = {
        "Same person, lowest cosines": rising[same],
        "Different people, highest cosines": rising[~same][::-1],
    }
    cells = "".join(
        f"<p>{title}</p>" + "".join(_pair(score, int(pair)) for pair in pairs[:HARDEST])
        for title, pairs in groups.items()
    )
    return f'<figure><h3>Hardest pairs</h3><div class="pairs">{cells}</div></figure>'


def _pair(score: VerificationScore, pair: int) -> str:
    pictures = ""
    # Drawn again at one size, so that no file's bulk or metadata reaches the page.
    pixels = np.empty((_THUMBNAIL, _THUMBNAIL, 3), np.uint8)
    for index in (2 * pair, 2 * pair + 1):
        decode_into(score.pairs.images[index], pixels)
        data = base64.b64encode(simplejpeg.encode_jpeg(pixels, quality=80)).decode()
        pictures += f'<img alt="image {index}" src="data:image/jpeg;base64,{data}">'
    return f'<div title="pair {pair}"><span>{pictures}</span>{score.cosines[pair]:.2f}</div>'
