"""Small datasets written byte by byte, without the package's own writers."""

import io
import struct

import numpy as np
from PIL import Image

from oneflow_face.data.datasets.open import open_images

MAGIC = bytes.fromhex("0a23d7ce")


def picture(seed, size=(112, 112), mode="RGB", format="JPEG"):
    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size).convert(mode).save(file, format)
    return file.getvalue()


def numbered(count, people=3):
    """(label, image) with distinct stand-ins for images, of several lengths."""
    return [(at % people, b"image %d" % at + b"." * (at % 5)) for at in range(count)]


def rec_record(label, image=b""):
    if isinstance(label, list):
        payload = struct.pack(f"<IfQQ{len(label)}f", len(label), 0, 0, 0, *label) + image
    else:
        payload = struct.pack("<IfQQ", 0, label, 0, 0) + image
    return MAGIC + struct.pack("<I", len(payload)) + payload + bytes(-len(payload) % 4)


def write_rec(folder, samples, keys=None):
    folder.mkdir(parents=True, exist_ok=True)
    records = [rec_record(*sample) for sample in samples]
    offsets = np.cumsum([0, *map(len, records)])[:-1]
    lines = zip(keys or range(len(records)), offsets, strict=True)
    (folder / "train.rec").write_bytes(b"".join(records))
    (folder / "train.idx").write_text("".join(f"{key}\t{offset}\n" for key, offset in lines))
    return folder


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(tag, content):
    return bytes([tag]) + varint(len(content)) + content


def feature(key, kind, values):
    return field(0x0A, field(0x0A, key) + field(0x12, field(kind, values)))


def framed(*features):
    message = b"".join(features)
    return struct.pack("<q", len(message)) + message


def image_feature(image):
    return feature(b"encoded", 0x0A, field(0x0A, image))


def label_feature(label, kind=0x22):
    return feature(b"label", kind, field(0x0A, varint(label)))


def of_record(label, image):
    return framed(image_feature(image), label_feature(label))


def write_parts(folder, parts, name="part-{:05}"):
    folder.mkdir(parents=True, exist_ok=True)
    for number, samples in enumerate(parts):
        (folder / name.format(number)).write_bytes(b"".join(of_record(*s) for s in samples))
    return folder


def write_people(root, counts, size=(112, 112)):
    """A folder per person. Returns each image by its relative path."""
    images = {}
    for name, count in counts.items():
        (root / name).mkdir(parents=True)
        for number in range(count):
            path = f"{name}/{number}.jpg"
            images[path] = picture(len(images), size)
            (root / path).write_bytes(images[path])
    return images


def samples_in(path, **options):
    dataset = open_images(path, **options)
    return [(int(dataset.labels[at]), bytes(dataset.image(at))) for at in range(len(dataset))]


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".index")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def damaged(data, cut, edits):
    result = bytearray(data)
    for at, patch in edits:
        at %= len(result)
        result[at : at + len(patch)] = patch
    return bytes(result if cut is None else result[: cut % len(result)])
