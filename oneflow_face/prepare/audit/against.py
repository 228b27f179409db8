"""The sets that a source is held against, as images of people, whatever form they come in."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import find_source, is_dataset
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.pairs import Pairs, is_pair_list, listed_pairs, packed_pairs
from oneflow_face.data.formats.ijb import is_ijb, read_faces
from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set
from oneflow_face.data.formats.tinyface import testing_set
from oneflow_face.data.images.file import read_image_file
from oneflow_face.errors import UserError
from oneflow_face.prepare.audit.checksums import file_hash
from oneflow_face.prepare.audit.components import component_labels


def open_against(path: Path, options: SourceOptions) -> Images:
    """Open a set with the source's `options`, as far as they can be meant for it.

    The source may be laid out differently. So a list's paths start wherever its images are, at
    `--root` or beside it, and a column or depth is used only if the set cannot do without.
    """
    if not path.exists():
        raise UserError(f"--against {path} does not exist. Give a dataset, or a set of pairs.")
    options = replace(options, landmarks=None)
    opened, errors = [], []
    for root in dict.fromkeys([options.root if _is_list(path) else None, None]):
        try:
            opened.append(_open_decided(path, replace(options, root=root)))
        except UserError as error:
            errors.append(error)
    if not opened:
        raise errors[0]
    if len({file_hash(images, 0) for images in opened}) > 1:
        raise UserError(
            f"--against {path} lists images that lie both in --root {options.root} and beside the "
            "list, and they differ. Move the list, or write whole paths in it."
        )
    return opened[0]


def options_taken(path: Path, options: SourceOptions) -> set[str]:
    """The fields of `options` that can have an effect on this set."""
    taken = {"max_missing"}
    if _is_list(path) or (is_dataset(path) and not is_ijb(path)):
        source = find_source(path, options)
        taken.update(source.reader.takes(source.path))
    return taken - {"landmarks"}


def _is_list(path: Path) -> bool:
    return not (is_dataset(path) or is_pair_set(path) or is_image_name(path.name))


def _open_decided(path: Path, options: SourceOptions) -> Images:
    try:
        return _open(path, replace(options, label_column=None, person_depth=None))
    except UserError:
        if not (options.label_column or options.person_depth):
            raise
    return _open(path, options)


def _open(path: Path, options: SourceOptions) -> Images:
    """Where a set does not say who is who, a template or a chain of matching pairs is a person."""
    if is_ijb(path):
        ijb = read_faces(path)
        files = [ijb.image_folder / name for name in ijb.names]
        faces = _Grouped(
            path, ijb.names.tolist(), ijb.templates, lambda row: read_image_file(files[row])
        )
        faces.landmarks = ijb.landmarks
        return faces
    if is_pair_set(path):
        return _people_of(packed_pairs(read_pair_set(path), path))
    if is_image_name(path.name) or (path.is_dir() and (_is_flat(path) or testing_set(path))):
        loose = find_source(path, options, labelled=False).open()
        names = [loose.name(row) for row in range(len(loose))]
        return _Grouped(path, names, np.arange(len(loose)), loose.image)
    source = find_source(path, options)
    if not is_dataset(path) and is_pair_list(path):
        root = Path(options.root).expanduser() if options.root else None
        return _people_of(listed_pairs(path, root))
    return source.open()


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


def _people_of(pairs: Pairs) -> Images:
    images = pairs.images
    if images.knows_people:
        return images
    kept = np.unique(pairs.originals).tolist()
    people = component_labels(pairs.originals[pairs.rows[pairs.same]], len(images))[kept]
    names = list(map(images.name, kept))
    return _Grouped(images.path, names, people, lambda row: images.image(kept[row]))
