"""WebDataset: a tar in which a sample is the neighbouring members with one key, as in `KEY.jpg`."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path
from tarfile import TarInfo
from typing import BinaryIO

from oneflow_face.data.formats.containers.members import Member
from oneflow_face.data.formats.containers.series import numbering
from oneflow_face.data.formats.containers.tar import TarPass, tar_pass
from oneflow_face.data.formats.image_folder import is_hidden, is_image_name
from oneflow_face.data.images.file import MAX_IMAGE_BYTES
from oneflow_face.errors import UserError

CLASS_SUFFIX = "cls"

_PEEKED_MEMBERS = 64
_MAX_LABEL_BYTES = 1024


def is_webdataset(path: Path, label_suffix: str, *, needs_labels: bool) -> bool:
    """Tell a shard from an archive of folders, by its first members.

    A shard has labels beside its images. Where labels are needed, a numbered tar without folders
    also counts, so that its refusal names the labels that it lacks.
    """
    images = []
    with path.open("rb") as file, tar_pass(file) as tar:
        for header in islice(filter(_is_of_a_sample, tar), _PEEKED_MEMBERS):
            if _key_and_suffix(header.name)[1] in (label_suffix, CLASS_SUFFIX):
                return True
            if is_image_name(header.name):
                images.append(header.name)
            elif header.size > MAX_IMAGE_BYTES:  # Passing it could take minutes.
                break
    return bool(needs_labels and images and numbering(path)) and not any(
        "/" in name for name in images
    )


def shard_samples(file: BinaryIO, *, label_suffix: str | None, copy: bool) -> Iterator[Member]:
    """Yield each sample's image, with the text of its label unless `label_suffix` is None."""
    path = Path(file.name)
    with tar_pass(file) as tar:
        named = ((*_key_and_suffix(each.name), each) for each in filter(_is_of_a_sample, tar))
        for key, members in groupby(named, lambda member: member[0]):
            images: dict[str, Member] = {}
            label, suffixes = "", []
            for _, suffix, header in members:
                if suffix in suffixes:
                    raise UserError(f"{path} has {header.name} twice. Write the shard again.")
                suffixes.append(suffix)
                if suffix == label_suffix:
                    label = _read_label(tar, header, path, is_number=suffix == CLASS_SUFFIX)
                elif is_image_name(header.name):
                    images[suffix] = tar.image(header, copy=copy)
            if images and label_suffix and not label:
                raise UserError(
                    f"{path}: the sample {key} has no label in {key}.{label_suffix}, which must "
                    f"lie next to its image. It has .{', .'.join(suffixes)}. Write the shard "
                    "again, or give the labels' suffix with --label-column."
                )
            if images:
                yield _only_image(images, path)._replace(label=label)
            elif label:
                yield Member(f"{key}.{label_suffix}", problem="no image is next to it", label=label)


def _is_of_a_sample(header: TarInfo) -> bool:
    """Leave out the format's own `__metadata__`, and such files as macOS's `._KEY.jpg`."""
    top, name = header.name.partition("/")[0], header.name.rpartition("/")[2]
    is_metadata = top.startswith("__") and (top.endswith("__") or is_hidden(top))
    return not (is_metadata or is_hidden(name))


def _key_and_suffix(name: str) -> tuple[str, str]:
    """Split a name at the first dot after its last slash."""
    folder, slash, file = name.rpartition("/")
    stem, _, suffix = file.partition(".")
    return folder + slash + stem, suffix.lower()


def _read_label(tar: TarPass, header: TarInfo, path: Path, *, is_number: bool) -> str:
    if not header.isreg() or header.size > _MAX_LABEL_BYTES:
        raise UserError(
            f"{path}: {header.name} is no label, as it is a link or has over "
            f"{_MAX_LABEL_BYTES:,} bytes. Write the shard again, or check --label-column."
        )
    label = tar.read(header).decode("utf-8-sig", errors="surrogateescape").strip()
    if label and is_number and not (label.isascii() and label.isdigit()):
        raise UserError(
            f"{path}: {header.name} holds {label[:50]!r}, but a label there is a whole number "
            "from 0. Correct it, or leave the sample out."
        )
    if label.startswith(("{", "[")):
        raise UserError(
            f"{path}: {header.name} holds JSON, whose fields are not read. Write the shard again "
            f"with each label alone in KEY.{CLASS_SUFFIX}."
        )
    return label


def _only_image(images: dict[str, Member], path: Path) -> Member:
    """Return a sample's image. `KEY.jpg` goes before such companions as `KEY.mask.png`."""
    first, *others = [images[each] for each in images if "." not in each] or images.values()
    if others:
        raise UserError(
            f"{path} has both {first.name} and {others[0].name}, so it is not clear which is the "
            "face. Write the shard with one image for each key."
        )
    return first
