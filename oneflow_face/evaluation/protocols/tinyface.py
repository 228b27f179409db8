"""TinyFace's 1:N protocol: its probes are searched for among their mates and the distractors."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.files import LooseImages, UnlabelledImages
from oneflow_face.data.formats import tinyface
from oneflow_face.data.formats.image_folder import PathList
from oneflow_face.errors import UserError
from oneflow_face.evaluation.interface import Protocol, SetOptions
from oneflow_face.evaluation.protocols.identification import SEARCH, IdentificationSet, SearchImages


class _TinyFaceImages(LooseImages):
    kind = "tinyface"

    def __init__(self, folder: Path, paths: Sequence[str], people: np.ndarray) -> None:
        self.path = self.folder = folder
        self.paths, self.labels = PathList(), people
        for path in paths:
            self.paths.append(path)


def _open(name: str, path: Path, options: SetOptions) -> IdentificationSet:
    folder = tinyface.testing_set(path) or path
    probes, mates = (tinyface.read_list(folder, role) for role in (tinyface.PROBES, tinyface.MATES))
    if not (folder / tinyface.DISTRACTORS).is_dir():
        raise UserError(f"{folder / tinyface.DISTRACTORS} is missing. Unpack the whole set again.")
    others = UnlabelledImages(folder / tinyface.DISTRACTORS)
    paths = [f"{tinyface.DISTRACTORS}/{others.paths[row]}" for row in range(len(others))]
    known = np.where(np.isin(mates.people, probes.people), mates.people, -1)
    people = np.concatenate([known, np.full(len(paths), -1, np.int32)])
    probing = _TinyFaceImages(folder, probes.paths, probes.people)
    gallery = _TinyFaceImages(folder, mates.paths + paths, people)
    images = SearchImages(options.prepare(probing), options.prepare(gallery), people)
    return IdentificationSet(name=name, images=images, options=options, published=True)


TINYFACE = Protocol(
    description="TinyFace",
    recognises=lambda path, reading: tinyface.testing_set(path) is not None,
    open=_open,
    options=SEARCH.options,
    uses_device=True,
)
