"""RecordIO files, exchanged with the real MXNet 1.9.1."""

import struct

import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.recordio.records import MAGIC, write_dataset

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def needs_mxnet(there):
    if not there("import importlib.util as u; print(int(bool(u.find_spec('mxnet'))))"):
        pytest.skip("no MXNet; run ./run.sh setup-oneflow --with-mxnet")


@pytest.fixture
def awkward(samples, tmp_path):
    """The first image holds the magic number at an aligned offset, so it is stored in pieces."""
    label, image = samples[0]
    comment = b"\xff\xfe" + struct.pack(">H", 10) + b"  " + struct.pack("<I", MAGIC) + b"  "
    image = image[:2] + comment + image[2:]
    (tmp_path / "faces" / "0" / "00.jpg").write_bytes(image)
    return [(label, image), *samples[1:]]


@pytest.mark.parametrize("label", ["float(number // 3)", "[number // 3, 1]"])
def test_we_read_what_mxnet_wrote(there, awkward, program, tmp_path, label):
    there(f"""
        from pathlib import Path
        from mxnet.recordio import IRHeader, MXIndexedRecordIO, pack
        Path("theirs").mkdir()
        file = MXIndexedRecordIO("theirs/train.idx", "theirs/train.rec", "w")
        for number, path in enumerate(sorted(Path("faces").glob("*/*.jpg"))):
            file.write_idx(number + 1, pack(IRHeader(0, {label}, number, 0), path.read_bytes()))
        file.write_idx(0, pack(IRHeader(0, [13, 17], 0, 0), b""))
        for identity in range(4):
            keys = [1 + 3 * identity, 4 + 3 * identity]
            file.write_idx(13 + identity, pack(IRHeader(0, keys, 0, 0), b""))
        file.close()
    """)
    program("convert", tmp_path / "theirs", tmp_path / "parts")
    dataset = open_images(tmp_path / "parts")
    found = [(label, bytes(dataset.image(i))) for i, label in enumerate(dataset.labels)]
    assert sorted(found) == sorted(awkward)


def test_mxnet_reads_what_we_wrote(there, awkward, tmp_path):
    write_dataset(tmp_path / "ours", awkward)
    images, identities = there("""
        import json
        from mxnet.recordio import MXIndexedRecordIO, unpack
        file = MXIndexedRecordIO("ours/train.idx", "ours/train.rec", "r")
        end, last = map(int, unpack(file.read_idx(0))[0].label)
        images = [unpack(file.read_idx(key)) for key in range(1, end)]
        identities = [unpack(file.read_idx(key))[0].label.tolist() for key in range(end, last)]
        print(json.dumps([[(header.label, data.hex()) for header, data in images], identities]))
    """)
    assert [(label, bytes.fromhex(data)) for label, data in images] == awkward
    assert identities == [[1, 4], [4, 7], [7, 10], [10, 13]]
