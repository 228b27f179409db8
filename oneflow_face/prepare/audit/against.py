"""The sets that a source is held against, as images of people, whatever form they come in."""

from collections.abc import Callable, Hashable, Sequence
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import find_source, is_dataset
from oneflow_face.data.formats.ijb import is_ijb, read_faces
from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.lists.pair_list import read_pair_list
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set
from oneflow_face.data.formats.source_paths import read_paths
from oneflow_face.data.formats.tinyface import testing_set
from oneflow_face.data.images.file import read_image_file
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.chains import chains


def open_against(path: Path) -> Images:
    """Where a set does not say who is who, a template or a chain of matching pairs is a person."""
    if not path.exists():
        raise UserError(f"--against {path} does not exist. Give a dataset, or a set of pairs.")
    if is_ijb(path):
        ijb = read_faces(path)
        files = [ijb.image_folder / name for name in ijb.names]
        faces = _Grouped(path, ijb.names.tolist(), ijb.templates, _reader(files))
        faces.landmarks = ijb.landmarks
        return faces
    if is_pair_set(path):
        pairs = read_pair_set(path)
        stored = read_paths(path, [len(image) for image in pairs.images])
        kept, people = _people_of_pairs(pairs.images, pairs.same.tolist())
        names = [(stored and stored[at]) or f"pair {at // 2}, image {at % 2}" for at in kept]
        return _Grouped(path, names, people, lambda row: pairs.images[kept[row]])
    if is_image_name(path.name) or (path.is_dir() and (_is_flat(path) or testing_set(path))):
        loose = find_source(path, labelled=False).open()
        names = [loose.name(row) for row in range(len(loose))]
        return _Grouped(path, names, np.arange(len(loose)), loose.image)
    if is_dataset(path):
        return find_source(path).open()
    try:
        return _listed_pairs(path)
    except UserError as as_pairs:
        try:
            return find_source(path).open()
        except UserError as as_images:
            raise UserError(f"As pairs: {as_pairs} As labelled images: {as_images}") from None


class _Grouped(Images):
    """A person goes by the name of their first image."""

    def __init__(
        self, path: Path, files: list[str], people: np.ndarray, read: Callable[[int], bytes]
    ) -> None:
        self.path, self._files, self._read = path, files, read
        _, firsts, self.labels = np.unique(people, return_index=True, return_inverse=True)
        self.names = {label: files[row] for label, row in enumerate(firsts.tolist())}

    def image(self, row: int) -> bytes:
        return self._read(row)

    def name(self, row: int) -> str:
        return self._files[row]


def _is_flat(folder: Path) -> bool:
    """Whether it holds images of its own, and no dataset or folders of people."""
    names = [path.name for path in folder.glob("[!.]*")]
    others = (folder / name for name in names if not is_image_name(name))
    return any(map(is_image_name, names)) and not any(map(is_dataset, others))


def _listed_pairs(path: Path) -> Images:
    pairs = read_pair_list(path, path.parent)
    files = [file for pair in pairs for file in (pair.first, pair.second)]
    kept, people = _people_of_pairs(files, [pair.same for pair in pairs])
    files = [files[at] for at in kept]
    return _Grouped(path, ["/".join(file.parts[-2:]) for file in files], people, _reader(files))


def _people_of_pairs(images: Sequence[Hashable], same: list[bool]) -> tuple[list[int], np.ndarray]:
    """Where each distinct image first stands, and its person."""
    firsts: dict[Hashable, int] = {}
    places = [firsts.setdefault(image, at) for at, image in enumerate(images)]
    ends = chains((places[2 * k + 1], places[2 * k]) for k, match in enumerate(same) if match)
    return list(firsts.values()), np.array([ends.get(at, at) for at in firsts.values()])


def _reader(files: list[Path]) -> Callable[[int], bytes]:
    return lambda row: read_image_file(files[row])
