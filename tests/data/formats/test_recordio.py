import struct
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.recordio import records as recordio
from oneflow_face.errors import UserError
from tests.data.samples import MAGIC, damaged, numbered, rec_record

M = MAGIC.hex()
IMAGES = st.lists(st.sampled_from([MAGIC, b"a", b"abcd", bytes(4)]), min_size=1).map(b"".join)


@pytest.fixture(scope="module")
def rec(tmp_path_factory):
    return tmp_path_factory.mktemp("recordio") / "faces.rec"


def read(path, data):
    path.write_bytes(data)
    source = open_images(path)
    return [(source.labels[row], source.image(row)) for row in range(len(source))]


@pytest.mark.parametrize(
    ("payload", "on_disk"),
    [
        (b"abcde", f"{M} 05000000 61626364 65000000"),
        (b"abcd" + MAGIC + b"ef", f"{M} 04000020 61626364 {M} 02000060 65660000"),
        (MAGIC * 2, f"{M} 00000020 {M} 00000040 {M} 00000060"),
        (b"a" + MAGIC + b"b", f"{M} 06000000 610A23D7 CE620000"),
    ],
)
def test_records_have_the_bytes_that_mxnet_writes(rec, payload, on_disk):
    assert recordio.encode_record(payload) == bytes.fromhex(on_disk)
    size = rec.write_bytes(bytes.fromhex(on_disk))
    with rec.open("rb") as file:
        assert recordio.read_record(file, 0) == (payload, size)


@given(st.lists(st.tuples(st.integers(0, 2**24), IMAGES), min_size=1), st.integers(4, 600))
def test_the_magic_number_in_images_and_block_ends_do_no_harm(rec, samples, block):
    cut = b"".join(recordio.encode_record(recordio.pack(0, *sample)) for sample in samples)
    uncut = b"".join(rec_record([label, 1], image) for label, image in samples)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recordio, "_BLOCK_BYTES", block)
        assert read(rec, cut) == read(rec, uncut) == samples


def test_a_dataset_is_written_in_insightfaces_layout(tmp_path):
    recordio.write_dataset(tmp_path, [(0, b"a"), (0, b"b"), (1, b"c")])
    lines = (line.split("\t") for line in (tmp_path / "train.idx").read_text().splitlines())
    with (tmp_path / "train.rec").open("rb") as file:
        payloads = {int(key): recordio.read_record(file, int(at))[0] for key, at in lines}
    assert [payloads[key][24:] for key in (1, 2, 3)] == [b"a", b"b", b"c"]
    ranges = [struct.unpack("<2f", payloads[key][24:]) for key in (0, 4, 5)]
    assert ranges == [(4, 6), (1, 3), (3, 4)]
    assert (tmp_path / "property").read_text() == "2,112,112\n"


def test_a_label_that_float32_would_round_is_not_written(tmp_path):
    with pytest.raises(UserError, match="16,777,217"):
        recordio.write_dataset(tmp_path, [(2**24 + 1, b"a")])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (rec_record(1, b"abcdefgh")[:-3], "cut short"),
        (MAGIC, "ends inside"),
        (MAGIC + struct.pack("<I", 2**29 - 1), "over the limit"),
        (MAGIC + struct.pack("<I", 3 << 29), "where a record should start"),
        (bytes(40), "where a record should start"),
        (recordio.encode_record(b"short"), "shorter than its header"),
        (rec_record(-1, b"a"), "label is -1"),
        (rec_record([2.5, 0], b"a"), "label is 2.5"),
        (rec_record(float("nan"), b"a"), "label is nan"),
    ],
)
def test_a_bad_record_is_named_by_file_and_offset(rec, record, message):
    with pytest.raises(UserError, match=f"faces.rec, offset 36: .*{message}"):
        read(rec, rec_record(0, b"fine") + record)


@settings(max_examples=200)
@example(None, [(6, b"\xf0")])  # The first record claims 15 MiB, which is within the limit.
@given(
    st.none() | st.integers(0, 999),
    st.lists(
        st.tuples(st.integers(0, 999), st.binary(min_size=1, max_size=4) | st.just(MAGIC)),
        max_size=2,
    ),
)
def test_damage_gives_what_the_record_reader_reads_or_a_clear_error(rec, cut, edits):
    data = damaged(b"".join(rec_record(*sample) for sample in numbered(6)), cut, edits)
    read(rec, rec_record(0, b"fine"))  # What is imported on first use is not the reader's memory.
    tracemalloc.start()
    try:
        found = read(rec, data)
    except UserError as error:
        found = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20
    if isinstance(found, str):
        assert "faces.rec" in found
        return
    expected, offset = [], 0
    with rec.open("rb") as file:
        while offset < len(data):
            count, label, image, offset = recordio.read_sample(file, offset)
            expected += [(label, image)] if image or not count else []
    assert found == expected
