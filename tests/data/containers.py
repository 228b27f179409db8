"""Archives, shards and Parquet files, as their own libraries write them."""

import io
import json
import tarfile
import zipfile

import pyarrow
import pyarrow.parquet

from tests.data.samples import picture


def labelled(count, people=3, first=0):
    return [(at % people, picture(at)) for at in range(first, first + count)]


def write_tar(path, files):
    """`files` are (name, bytes), or headers for members without content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    compression = {".gz": "gz", ".tgz": "gz", ".bz2": "bz2", ".xz": "xz"}.get(path.suffix, "")
    with tarfile.open(path, f"w:{compression}") as tar:
        for file in files:
            if isinstance(file, tarfile.TarInfo):
                tar.addfile(file)
            else:
                header = tarfile.TarInfo(file[0])
                header.size = len(file[1])
                tar.addfile(header, io.BytesIO(file[1]))
    if path.suffix == ".zst":
        path.write_bytes(pyarrow.compress(path.read_bytes(), "zstd", asbytes=True))
    return path


def write_archive(path, files):
    if path.suffix != ".zip":
        return write_tar(path, files)
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files:
            archive.writestr(name, data)
    return path


def members_of(samples, first=0):
    return [
        member
        for at, (label, image) in enumerate(samples, first)
        for member in ((f"{at:06}.cls", b"%d" % label), (f"{at:06}.jpg", image))
    ]


def write_shards(folder, samples, each=4, suffix=".tar"):
    for first in range(0, len(samples), each):
        path = folder / f"faces-{first // each:04}{suffix}"
        write_tar(path, members_of(samples[first : first + each], first))
    return folder


def write_parquet(path, columns, names=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)
    return path


def columns_of(samples):
    return {
        "image": [{"bytes": image, "path": None} for _, image in samples],
        "label": [label for label, _ in samples],
    }
