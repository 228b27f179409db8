"""Which names are one person, and which folder of a path names the person."""

import logging
import re
import unicodedata
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from oneflow_face.data.datasets.options import SourceOptions, UndecidedError
from oneflow_face.data.formats.image_folder import natural_order
from oneflow_face.errors import UserError

log = logging.getLogger(__name__)

_SPLIT_FOLDER = re.compile(r"^(train(ing)?|val(id|idation)?|dev|test|gallery|probe)/", re.I)


def is_number(name: str) -> bool:
    return name.isascii() and name.isdigit()


def name_key(name: str) -> str:
    """Map names that may be one person's to one key.

    Examples are Ann Lee and ann_lee, 007 and 7, and train/ann and val/ann.
    """
    name = _SPLIT_FOLDER.sub("", name)
    if is_number(name):
        return name.lstrip("0")
    return " ".join(unicodedata.normalize("NFKD", name).casefold().split()).replace("_", " ")


def number_people(
    spellings: Iterable[str], where: Path, options: SourceOptions
) -> tuple[np.ndarray, dict[int, str]]:
    """Return a label for each spelling, counting in their order, and each label's name.

    Composed and decomposed accents are one name. `shared_names` decides for other near names.
    """
    labels: dict[str, int] = {}
    by_key: dict[str, str] = {}
    found = []
    for spelling in spellings:
        name = unicodedata.normalize("NFC", spelling)
        first = by_key.setdefault(name_key(name), name)
        if first != name and not options.shared_names and options.labelled:
            raise UndecidedError(
                f"{where} has both {first!r} and {name!r}. Add --shared-names merge if such names "
                "are one person, or --shared-names apart if they are two."
            )
        person = first if options.shared_names == "merge" else name
        found.append(labels.setdefault(person, len(labels)))
    return np.array(found, np.int32), dict(enumerate(labels))


def label_by_folder(
    paths: Iterable[str], where: Path, options: SourceOptions
) -> tuple[np.ndarray, dict[int, str]]:
    """Return each path's label and each label's name, which is the path down to `person_depth`."""
    depth, numbers, found = options.person_depth or 1, dict[str, int](), array("i")
    for path in paths:
        *folders, _ = path.lstrip("/").split("/")
        if len(folders) < depth:
            raise UserError(
                f"{where} has {path}, which is in no person's folder at --person-depth {depth}. "
                "Correct its path."
            )
        found.append(numbers.setdefault("/".join(folders[:depth]), len(numbers)))
    spellings = natural_order(numbers)
    labels, names = number_people(spellings, where, options)
    return labels[np.argsort([numbers[each] for each in spellings])][np.asarray(found)], names


def check_depth(paths: Sequence[str], where: Path, options: SourceOptions) -> None:
    """Refuse to guess which folder is the person, if subfolders could be people of their own.

    They could if most `paths` have a subfolder, or if a top folder holds only several subfolders.
    """
    split = [path.lstrip("/").split("/") for path in paths]
    nested = [parts for parts in split if len(parts) > 2]
    if options.person_depth or not nested:
        return
    with_own_images = {parts[0] for parts in split if len(parts) == 2}
    subfolders = Counter(top for top, _ in {(parts[0], parts[1]) for parts in nested})
    groups = [each for each in nested if subfolders[each[0]] > 1 and each[0] not in with_own_images]
    example = "/".join((groups or nested)[0])
    if groups or 2 * len(nested) > len(paths):
        *folders, _ = example.split("/")
        choices = (
            f"--person-depth {depth} if it is {'/'.join(folders[:depth])!r}"
            for depth in range(1, len(folders) + 1)
        )
        raise UndecidedError(
            f"Images of {where} lie two or more folders deep, like {example}, so it is not "
            f"clear which folder is the person. Add {', or '.join(choices)}."
        )
    log.info("%s: images in subfolders, like %s, count as the top folder's.", where, example)
