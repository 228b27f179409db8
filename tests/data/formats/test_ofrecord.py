import struct
import subprocess
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneflow_face.data.formats.ofrecord import samples as ofrecord_samples
from oneflow_face.data.formats.ofrecord.records import encode_record, read_records
from oneflow_face.data.formats.ofrecord.samples import frame_samples
from oneflow_face.errors import UserError
from tests.data.samples import (
    damaged,
    feature,
    field,
    framed,
    image_feature,
    label_feature,
    numbered,
    of_record,
)

IMAGE = image_feature(b"pixels")
SAMPLES = st.lists(
    st.tuples(
        st.integers(0, 2**31 - 2) | st.integers(0, 200),
        (st.integers(0, 140) | st.integers(16360, 16390)).map(lambda size: b"\x80" * size),
    ),
    min_size=1,
    max_size=8,
)


@pytest.fixture(scope="module")
def part(tmp_path_factory):
    return tmp_path_factory.mktemp("ofrecord") / "part-0"


def scan(path, data):
    path.write_bytes(data)
    rows = (row for block in ofrecord_samples.scan_part(path) for row in zip(*block, strict=True))
    return [(label, data[offset : offset + length]) for offset, length, label in rows]


def test_a_record_has_the_bytes_that_oneflow_writes():
    assert encode_record({"encoded": b"\xff\xd8", "label": 5}) == bytes.fromhex(
        "2300000000000000 0A110A07656E636F646564 12060A040A02FFD8 0A0E0A056C6162656C 120522030A0105"
    )


def test_any_features_survive_a_round_trip(part):
    features = {"a": [b"x", b""], "issame": [1], "big": [-(2**40)], "f": [0.5, 2.0]}
    record = encode_record(features)
    part.write_bytes(record * 2)
    assert list(read_records(part)) == [(0, features), (len(record), features)]


@given(SAMPLES)
def test_framing_many_records_agrees_with_protobuf(samples):
    labels, images = zip(*samples, strict=True)
    pieces, starts = frame_samples(images, np.array(labels))
    data = b"".join(pieces)
    assert data == b"".join(encode_record({"encoded": i, "label": n}) for n, i in samples)
    assert [data[at : at + len(i)] for at, i in zip(starts, images, strict=True)] == list(images)


@given(SAMPLES, st.integers(8, 40000))
def test_usual_records_need_no_protobuf_wherever_blocks_end(part, samples, block):
    data = b"".join(
        framed(label_feature(label, 0x2A), image_feature(image))
        if at % 2
        else of_record(label, image)
        for at, (label, image) in enumerate(samples)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ofrecord_samples, "_BLOCK_BYTES", block)
        patch.delattr(ofrecord_samples, "decode_message")
        assert scan(part, data) == samples


@pytest.mark.parametrize(
    "features",
    [
        [IMAGE, feature(b"label", 0x22, b"\x08\x07")],
        [IMAGE, feature(b"label", 0x12, field(0x0A, struct.pack("<f", 7)))],
        [IMAGE, feature(b"label", 0x12, b"\x0d" + struct.pack("<f", 7))],
        [IMAGE, feature(b"label", 0x1A, field(0x0A, struct.pack("<d", 7)))],
        [IMAGE, feature(b"label", 0x0A, field(0x0A, b"\x07"))],
        [IMAGE, feature(b"label", 0x22, field(0x0A, b"") + field(0x0A, b"\x07"))],
        [feature(b"name", 0x0A, field(0x0A, b"ann")), IMAGE, label_feature(7)],
        [IMAGE, label_feature(7), b"\x78\x01"],
        [image_feature(b"old"), label_feature(1), IMAGE, label_feature(7)],
    ],
    ids=["unpacked", "float", "one float", "double", "byte", "runs", "extra", "unknown", "twice"],
)
def test_records_of_other_writers_are_read(part, features):
    data = of_record(1, b"a") + framed(*features) + of_record(2, b"b")
    assert scan(part, data) == [(1, b"a"), (7, b"pixels"), (2, b"b")]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (of_record(1, b"abc")[:-2], "cut short"),
        (b"\x01\x00", "ends inside"),
        (struct.pack("<q", 2**60) + b"abc", "claims 1152921504606846976 bytes"),
        (bytes(8), "claims 0 bytes"),
        (framed(b"\xff\xff\xff"), "not a valid"),
        (of_record(-1, b"abc"), "label is -1"),
        (of_record(2**31 - 1, b"abc"), "label is 2147483647"),
        (framed(IMAGE, feature(b"label", 0x12, b"\x0d" + struct.pack("<f", 2.5))), "is 2.5"),
        (framed(IMAGE, feature(b"label", 0x22, field(0x0A, b"\x01\x02"))), "2 in `label`"),
        (framed(IMAGE, feature(b"issame", 0x22, b"\x08\x01")), "validation set"),
        (framed(label_feature(1)), "no `encoded`"),
    ],
)
def test_a_bad_record_is_named_by_file_and_offset(part, record, message):
    good = of_record(0, b"fine")
    with pytest.raises(UserError, match=f"part-0, offset {len(good)}: .*{message}"):
        scan(part, good + record)


@settings(max_examples=200)
@given(
    st.none() | st.integers(0, 999),
    st.lists(st.tuples(st.integers(0, 999), st.binary(min_size=1, max_size=3)), max_size=2),
)
def test_damage_gives_what_protobuf_reads_or_a_clear_error(part, cut, edits):
    data = damaged(b"".join(of_record(*sample) for sample in numbered(6)), cut, edits)
    encode_record({})  # Protobuf's own imports are not the reader's memory.
    tracemalloc.start()
    try:
        found = scan(part, data)
    except UserError as error:
        found = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20
    if isinstance(found, str):
        assert "part-0, offset" in found
    else:
        assert found == [(f["label"][0], f["encoded"][0]) for _, f in read_records(part)]


def test_oneflow_reads_our_parts(oneflow_python, tmp_path):
    images = [b"abcd", b"efgh", b"ijkl"]
    (tmp_path / "part-0").write_bytes(b"".join(frame_samples(images, np.array([0, 300, 70000]))[0]))
    script = """if True:
        import sys, oneflow as flow
        batch = flow.nn.OFRecordReader(sys.argv[1], batch_size=3, data_part_num=1)()
        labels = flow.nn.OFRecordRawDecoder("label", shape=(), dtype=flow.int32)(batch)
        images = flow.nn.OFRecordRawDecoder("encoded", shape=(4,), dtype=flow.int8)(batch)
        print(labels.tolist(), images.numpy().tobytes())
    """
    done = subprocess.run([oneflow_python, "-c", script, tmp_path], capture_output=True, text=True)
    assert "[0, 300, 70000] b'abcdefghijkl'" in done.stdout, done.stderr
