import json
import pickle

import numpy as np
import pytest

from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.formats.ofrecord.records import encode_record
from oneflow_face.data.formats.pairs import read_pair_set
from oneflow_face.data.images.decode import decode
from oneflow_face.data.images.normalise import encode
from oneflow_face.errors import UserError
from oneflow_face.prepare.make_pairs import make_pairs
from tests.data.samples import write_rec


def face(person, number, side=112):
    """The grey level says who it is."""
    return encode(np.full((side, side, 3), 40 * person + 4 * number, np.uint8))


@pytest.fixture
def people(tmp_path):
    for person in range(5):
        (tmp_path / "people" / f"p {person}").mkdir(parents=True)
        for number in range(4):
            (tmp_path / "people" / f"p {person}" / f"{number}.JPG").write_bytes(
                face(person, number)
            )
    return tmp_path / "people"


@pytest.fixture
def matches_first(people):
    lines = [f"p {k % 5}/0.JPG,p {k % 5}/{1 + k // 5}.JPG,1" for k in range(10)]
    lines += [f"p {k % 5}/0.JPG,p {(k + 1) % 5}/{k // 5}.JPG,0" for k in range(10)]
    (people / "pairs.csv").write_text("\n".join(lines))
    return people / "pairs.csv"


def assert_true_and_balanced(path):
    pairs = read_pair_set(path)
    who = np.array([(decode(image)[50, 50, 0] + 2) // 40 for image in pairs.images])
    assert np.array_equal(pairs.same, who[0::2] == who[1::2])
    assert (pairs.same.reshape(10, -1).mean(axis=1) == 0.5).all()


def test_folders_give_balanced_folds_from_a_seed_with_their_bytes_unchanged(people, tmp_path):
    made = {name: tmp_path / f"{name}.bin" for name in "abc"}
    for path, seed in zip(made.values(), (0, 0, 1), strict=True):
        assert make_pairs(people, path, seed=seed).pairs == 60
    assert_true_and_balanced(made["a"])
    assert made["a"].read_bytes() == made["b"].read_bytes() != made["c"].read_bytes()
    assert face(2, 1) in pickle.loads(made["a"].read_bytes())[0]


def test_the_command_reports_what_it_resized_and_left_out(people, tmp_path, program):
    (people / "p 0" / "0.JPG").write_bytes(face(0, 0, side=150))
    (people / "p 1" / "cut.jpg").write_bytes(face(1, 0)[:-60])
    (people / "notes.txt").touch()
    done = program("pairs", people, tmp_path / "a.bin", "--json")
    result = json.loads(done.stdout)
    assert (result["pairs"], result["resized"], len(result["skipped"])) == (60, 1, 2)
    assert all(text in done.stderr for text in ("to fit 112x112", "cut.jpg", "notes.txt"))
    assert_true_and_balanced(tmp_path / "a.bin")


def test_labelled_parts_give_pairs_from_a_bounded_choice_of_images(tmp_path, monkeypatch):
    monkeypatch.setattr("oneflow_face.prepare.make_pairs._CANDIDATES", 400)
    faces = [face(k % 5, k // 5 % 4) for k in range(20)]
    records = [encode_record({"encoded": faces[k % 20], "label": k % 5}) for k in range(500)]
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "part-0").write_bytes(b"".join(records))
    assert make_pairs(tmp_path / "parts", tmp_path / "a.bin").pairs == 60
    assert_true_and_balanced(tmp_path / "a.bin")


def test_a_list_with_all_matches_first_is_dealt_into_balanced_folds(matches_first, tmp_path):
    assert make_pairs(matches_first, tmp_path / "a.bin").reordered
    assert_true_and_balanced(tmp_path / "a.bin")


def test_a_pair_set_keeps_its_order_through_validation_records_unless_asked(
    matches_first, tmp_path
):
    make_pairs(matches_first, tmp_path / "a.bin", balance=False)
    assert read_pair_set(tmp_path / "a.bin").same.tolist() == [True] * 10 + [False] * 10
    make_pairs(tmp_path / "a.bin", tmp_path / "records")
    make_pairs(tmp_path / "records", tmp_path / "b.bin")
    assert (tmp_path / "b.bin").read_bytes() == (tmp_path / "a.bin").read_bytes()
    make_pairs(tmp_path / "records", tmp_path / "c.bin", balance=True)
    assert_true_and_balanced(tmp_path / "c.bin")


def test_a_broken_image_in_a_list_is_an_error_and_nothing_is_written(matches_first, tmp_path):
    (matches_first.parent / "p 2" / "1.JPG").write_bytes(b"")
    with pytest.raises(UserError, match=r"line 3: .*1\.JPG: the image is empty"):
        make_pairs(matches_first, tmp_path / "a.bin")
    assert not (tmp_path / "a.bin").exists()


@pytest.mark.parametrize("name", ["a.bin", "records"])
def test_only_a_pair_set_is_replaced_and_only_when_asked(people, tmp_path, name):
    make_pairs(people, tmp_path / name)
    with pytest.raises(UserError, match="--overwrite"):
        make_pairs(people, tmp_path / name)
    make_pairs(people, tmp_path / name, count=20, overwrite=True)
    assert len(read_pair_set(tmp_path / name).same) == 20
    with pytest.raises(UserError, match="something other than a pair set"):
        make_pairs(tmp_path / name, people, overwrite=True)


def test_an_option_that_would_do_nothing_is_refused(matches_first, tmp_path):
    with pytest.raises(UserError, match="--count has no effect"):
        make_pairs(matches_first, tmp_path / "a.bin", count=20)


@pytest.mark.parametrize("name", ["rec", "rec/train.rec"])
def test_recordio_gives_pairs(tmp_path, name):
    write_rec(tmp_path / "rec", [(k // 4, face(k // 4, k % 4)) for k in range(20)])
    assert make_pairs(tmp_path / name, tmp_path / "a.bin").pairs == 60
    assert_true_and_balanced(tmp_path / "a.bin")


def test_no_copy_is_paired_with_itself_whoever_it_is_filed_under(people, tmp_path):
    (people / "p 0" / "copy.jpg").write_bytes(face(0, 1))
    (people / "p 1" / "padded.jpg").write_bytes(face(1, 1) + b"metadata")
    (people / "p 4" / "stray.jpg").write_bytes(face(2, 1))
    report = make_pairs(people, tmp_path / "a.bin")
    assert (report.pairs, sum("a copy of" in line for line in report.skipped)) == (60, 3)
    greys = np.array([decode(i)[0, 0, 0] for i in read_pair_set(tmp_path / "a.bin").images])
    assert (greys[::2] != greys[1::2]).all()


def test_a_list_that_pairs_copies_is_followed_with_a_warning(matches_first, tmp_path, messages):
    (matches_first.parent / "p 0" / "1.JPG").write_bytes(face(0, 0))
    assert make_pairs(matches_first, tmp_path / "a.bin").pairs == 20
    assert "hold the same image twice" in messages.text


def test_a_label_column_draws_pairs_from_a_list_of_images(people, tmp_path):
    rows = [f"p {k // 4}/{k % 4}.JPG,{k % 2},{k // 4}" for k in range(20)]
    (tmp_path / "all.csv").write_text("\n".join(rows))
    make_pairs(
        tmp_path / "all.csv",
        tmp_path / "a.bin",
        reading=SourceOptions(root=people, label_column="3"),
    )
    assert_true_and_balanced(tmp_path / "a.bin")
