"""Open the sets of `--against` as images of people, whatever form they come in."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.images import Images
from oneflow_face.data.datasets.open import find_source, is_dataset
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.pairs import Pairs
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.formats.containers.series import is_container
from oneflow_face.data.formats.ijb import IjbFaces, read_faces
from oneflow_face.data.formats.image_folder import is_image_name
from oneflow_face.data.images.file import read_image_file
from oneflow_face.errors import UserError
from oneflow_face.evaluation.protocols.ijb import IJB
from oneflow_face.evaluation.protocols.registry import protocol_of
from oneflow_face.prepare.audit.checksums import file_hash
from oneflow_face.prepare.audit.components import component_labels


def open_against(path: Path, options: SourceOptions) -> Images:
    """Open a set with those of the source's `options` that can be meant for it.

    The set may be laid out differently from the source. So a list's paths start wherever its images
    are found: at `--root`, or beside the list.
    """
    if not path.exists():
        raise UserError(f"--against {path} does not exist. Give a dataset, or a set of pairs.")
    options = replace(options, landmarks=None)
    opened, errors = [], []
    tries_root = options.root and "root" in options_taken(path, options)
    for root in (options.root, None) if tries_root else (None,):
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
    """List the fields of `options` that can have an effect on this set."""
    taken = {"max_missing"}
    if not is_image_name(path.name):
        protocol = protocol_of(path, reading=options)
        taken.update(protocol.source_options)
        if protocol.labelled:
            source = find_source(path, options)
            taken.update(source.reader.takes(source.path))
    return taken - {"landmarks"}


def _open_decided(path: Path, options: SourceOptions) -> Images:
    """Use the source's label column and person depth only if the set cannot be read without."""
    try:
        return _open(path, replace(options, label_column=None, person_depth=None))
    except UserError:
        if not (options.label_column or options.person_depth):
            raise
    return _open(path, options)


def _open(path: Path, options: SourceOptions) -> Images:
    """Open a set as images of people. In a set that names nobody, each image is a person."""
    if not is_image_name(path.name):
        protocol = protocol_of(path, reading=options)
        if protocol is IJB:
            faces = read_faces(path)
            return _grouped(_IjbImages(path, faces), faces.templates)
        if protocol.read_pairs:
            return _people_of(protocol.read_pairs(path, options))
        if protocol.labelled and not _is_flat(path):
            return find_source(path, options).open()
    loose = find_source(path, options, labelled=False).open()
    return _grouped(loose, np.arange(len(loose)))


class _IjbImages(Images):
    def __init__(self, path: Path, faces: IjbFaces) -> None:
        self.path, self._faces = path, faces
        self.labels, self.landmarks = faces.templates, faces.landmarks

    def image(self, row: int) -> bytes:
        return read_image_file(self._faces.image_folder / self.name(row))

    def name(self, row: int) -> str:
        return str(self._faces.names[row])


def _grouped(images: Images, groups: np.ndarray) -> Images:
    """Make each group of images a person, who goes by the name of the group's first image."""
    view = ImagesView(images)
    _, firsts, view.labels = np.unique(groups, return_index=True, return_inverse=True)
    view.names = dict(enumerate(map(images.name, firsts.tolist())))
    return view


def _is_flat(folder: Path) -> bool:
    """Say whether a path is a folder of images, with no dataset or folders of people in it."""
    names = [path.name for path in folder.glob("[!.]*")]
    others = (folder / name for name in names if not (is_image_name(name) or is_container(name)))
    return any(map(is_image_name, names)) and not any(map(is_dataset, others))


def _people_of(pairs: Pairs) -> Images:
    """Where the images' paths do not show who is who, matching pairs link them into people."""
    if pairs.images.knows_people:
        return pairs.images
    people = component_labels(pairs.originals[pairs.rows[pairs.same]], len(pairs.images))
    distinct = np.unique(pairs.originals)
    return _grouped(ImagesView(pairs.images, distinct), people[distinct])
