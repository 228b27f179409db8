"""A file's stored thresholds, as `export` and `inspect` print them."""

from collections.abc import Mapping, Sequence
from typing import Any

from oneflow_face.cli.output import table


def describe_thresholds(points: Sequence[Mapping[str, Any]], has_mean_face: bool) -> str:
    rows = [("FAR", "Cosine above", "TAR", "FAR on other people", "TAR on other people")]
    rows += [
        (
            f"{point['far']:g}",
            f"{point['threshold']:.4f}",
            f"{point['tar']:.4f}",
            " to ".join(f"{end:.2g}" for end in point["far_interval"]),
            " to ".join(f"{end:.4f}" for end in point["tar_interval"]),
        )
        for point in points
    ]
    heading = "Thresholds for one view, with the 95% range of each rate on a new set of this size:"
    caveat = "They hold for people, cameras and crops like the set's."
    if has_mean_face:
        caveat += (
            " Its crop may be off `landmark_template`, so the file keeps its blurred mean face, by "
            "which --detector crops alike."
        )
    return f"{heading}\n{table(rows, indent=2)}\n{caveat}"
