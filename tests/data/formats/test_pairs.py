import fractions
import pickle
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from oneflow_face.data.formats.ofrecord.records import encode_record, read_records
from oneflow_face.data.formats.pairs import is_pair_set, read_pair_set, write_bin, write_records
from oneflow_face.errors import UserError

IMAGES = [bytes([0xFF, 0xD8, index, 10, 39, 92]) * (1 + 20 * index) for index in range(7)] + [b""]
SAME = [True, False, False, True]

IMAGE_FORMS = {
    "bytes": bytes,
    "bytearray": bytearray,
    "flat": lambda image: np.frombuffer(image, np.uint8).copy(),
    "read-only": lambda image: np.frombuffer(image, np.uint8),
    "column": lambda image: np.frombuffer(image, np.uint8).reshape(-1, 1).copy(),
}
FLAG_FORMS = {
    "bools": SAME,
    "ints": [int(flag) for flag in SAME],
    "scalars": list(np.array(SAME)),
    "array": np.array(SAME),
}


def read(path, data):
    path.write_bytes(data)
    pairs = read_pair_set(path)
    assert all(type(image) is bytes for image in pairs.images)
    return list(pairs.images), pairs.same.tolist()


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("form", IMAGE_FORMS)
def test_every_python_3_dialect_gives_the_same_pairs(tmp_path, protocol, form):
    for flags in FLAG_FORMS.values():
        data = pickle.dumps(([*map(IMAGE_FORMS[form], IMAGES)], flags), protocol)
        assert read(tmp_path / "a.bin", data) == (IMAGES, SAME)


def python_2_string(data):
    return b"T" + struct.pack("<i", len(data)) + data


def python_2_array(data):
    return (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01M" + struct.pack("<H", len(data)) + b"K\x01\x86"
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb"
        b"\x89" + python_2_string(data) + b"tb"
    )


def python_2_text(data):
    return b"S" + repr(data)[1:].encode() + b"\n"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("item", [python_2_string, python_2_array, python_2_text])
def test_python_2_strings_and_arrays_give_the_same_pairs(tmp_path, item):
    data = b"\x80\x02]q\x01(" + b"".join(map(item, IMAGES)) + b"e](\x88\x89\x89\x88e\x86."
    assert [bytes(image) for image in pickle.loads(data, encoding="bytes")[0]] == IMAGES
    assert read(tmp_path / "a.bin", data) == (IMAGES, SAME)


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ((IMAGES[:7], SAME), "7 images, an odd number"),
        ((IMAGES, SAME[:3]), "8 images, but flags for 3 pairs"),
        (([], []), "no pairs"),
        ((IMAGES, [0, 1, 2, 1]), "flags"),
        ((["a.jpg"] * 8, SAME), "image 0 is str"),
        (([np.zeros(3)] * 8, SAME), "neither uint8 nor bool"),
        ({"images": IMAGES}, r"does not hold \(images, flags\)"),
        ((IMAGES, fractions.Fraction(1, 2)), "fractions.Fraction"),
    ],
)
def test_other_content_is_refused_with_the_reason(tmp_path, content, reason):
    with pytest.raises(UserError, match=rf"a\.bin.*{reason}"):
        read(tmp_path / "a.bin", pickle.dumps(content))


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"<html>Not found</html>",
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 60) + b".",
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 32) + b".",
        b"\x80\x04\x95" + struct.pack("<Q", 1 << 40) + b"].",
        b"\x80\x02]r\xff\xff\xff\x7f.",
        b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
    ],
)
def test_a_false_length_is_refused_before_memory_is_taken(tmp_path, data):
    tracemalloc.start()
    with pytest.raises(UserError, match="not a whole pickle"):
        read(tmp_path / "a.bin", data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20


@settings(max_examples=300)
@given(
    st.sampled_from(list(IMAGE_FORMS)),
    st.integers(0, 5),
    st.lists(st.tuples(st.integers(0, 999), st.integers(0, 255)), max_size=3),
    st.none() | st.integers(0, 999),
)
def test_a_cut_or_corrupt_bin_gives_pairs_or_a_clear_error_in_little_memory(
    tmp_path_factory, form, protocol, changes, cut
):
    data = bytearray(pickle.dumps(([IMAGE_FORMS[form](b"\xff\xd8")] * 2, [np.True_]), protocol))
    for position, value in changes:
        data[position % len(data)] = value
    path = tmp_path_factory.getbasetemp() / "corrupt.bin"
    tracemalloc.start()
    try:
        images, same = read(path, data if cut is None else data[: cut % len(data)])
        outcome = len(images) == 2 * len(same)
    except UserError as error:
        outcome = str(path) in str(error)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert outcome
    assert peak < 2 << 20


def test_a_written_bin_is_what_other_trainers_unpickle(tmp_path):
    write_bin(tmp_path / "a.bin", IMAGES, np.array(SAME))
    images, same = pickle.loads((tmp_path / "a.bin").read_bytes())
    assert (images, same) == (IMAGES, SAME)
    assert type(same[0]) is bool


def test_validation_records_hold_an_image_each_with_the_flag_of_its_pair(tmp_path):
    write_records(tmp_path / "lfw", IMAGES, SAME)
    records = [features for _, features in read_records(tmp_path / "lfw" / "part-0")]
    assert records[6] == records[7] | {"encoded": [IMAGES[6]]}
    assert [features["issame"] for features in records] == [[1]] * 2 + [[0]] * 4 + [[1]] * 2
    pairs = read_pair_set(tmp_path / "lfw")
    assert (pairs.name, pairs.images, pairs.same.tolist()) == ("lfw", IMAGES, SAME)
    assert is_pair_set(tmp_path / "lfw")


def test_labelled_parts_are_no_pair_set(tmp_path):
    (tmp_path / "part-0").write_bytes(encode_record({"encoded": b"x", "label": 1}))
    assert not is_pair_set(tmp_path)
    with pytest.raises(UserError, match=r"part-0, offset 0.*issame"):
        read_pair_set(tmp_path)
