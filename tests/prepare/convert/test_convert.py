import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert import merge
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.system.lock import locked
from tests.data.samples import files_in, numbered, samples_in, write_parts, write_rec

ROOT = Path(__file__).resolve().parents[3]
SIX = sorted(numbered(6))


@pytest.fixture
def rec(tmp_path):
    return write_rec(tmp_path / "rec", sorted(numbered(60)))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "out"


def test_every_layout_written_by_mxnet_converts(shared_data, tmp_path):
    expected = json.loads((shared_data / "rec_layouts" / "expected.json").read_text())
    layouts = list(shared_data.glob("rec_layouts/*/train.rec"))
    assert len(layouts) == 6
    for layout in layouts:
        convert([layout.parent], tmp_path / layout.parent.name)
        found = samples_in(tmp_path / layout.parent.name)
        assert sorted(
            (label, hashlib.sha256(image).hexdigest()) for label, image in found
        ) == sorted((sample["label"], sample["sha256"]) for sample in expected)


@pytest.mark.parametrize(
    ("records", "keys", "metadata"),
    [
        ([*SIX, ([7, 10],), ([1, 3],), ([3, 5],), ([5, 7],)], [*range(1, 7), 0, 7, 8, 9], 4),
        (SIX, range(6), 0),
        (SIX, range(1, 7), 0),
        ([([label, 1], image) for label, image in SIX], range(6), 0),
        ([*SIX, ([2**24 + 3, 2**24 + 4],)], [*range(2**24 - 3, 2**24 + 3), 0], 1),
    ],
    ids=["header", "keys from 0", "keys from 1", "array labels", "rounded header"],
)
def test_images_are_told_from_metadata_by_their_content(tmp_path, out, records, keys, metadata):
    facts = convert([write_rec(tmp_path / "rec", records, keys)], out)
    assert sorted(samples_in(out)) == SIX
    assert (facts["images"], facts["classes"], facts["metadata_records"]) == (6, 3, metadata)


def test_the_shuffle_is_global_and_follows_the_seed(rec, tmp_path, monkeypatch):
    convert([rec], tmp_path / "a", num_parts=4)
    monkeypatch.setattr(merge, "_CHUNK_BYTES", 40)
    convert([rec], tmp_path / "b", num_parts=7)
    convert([rec], tmp_path / "c", seed=1)
    a, b, c = (samples_in(tmp_path / name) for name in "abc")
    assert a == b != c
    assert sorted(a) == sorted(c) == sorted(numbered(60))
    assert {label for label, _ in a[:15]} == {0, 1, 2}
    names = sorted(files_in(tmp_path / "a" / "train"))
    assert names == ["_SUCCESS", *(f"part-0000{number}" for number in range(4))]


def test_short_writes_lose_nothing(rec, out, monkeypatch):
    monkeypatch.setattr(os, "writev", lambda file, pieces: os.write(file, pieces[0]))
    convert([rec], out)
    assert sorted(samples_in(out)) == sorted(numbered(60))


def test_no_part_is_left_empty(tmp_path, out):
    convert([write_rec(tmp_path / "rec", SIX)], out, num_parts=96)
    assert open_images(out).index.counts == [1] * 6


def test_pair_sets_come_along_and_keep_apart(rec, tmp_path, out):
    other = write_parts(tmp_path / "other", [SIX])
    (rec / "lfw.bin").write_bytes(b"first")
    (other / "lfw.bin").write_bytes(b"second")
    assert convert([rec, other], out)["pair_sets"] == ["lfw", "lfw_2"]
    assert [path.read_bytes() for path in sorted(out.glob("*.bin"))] == [b"first", b"second"]


def test_merged_sources_keep_their_labels_apart(tmp_path, out):
    others = [(label, b"other " + image) for label, image in SIX]
    convert([write_rec(tmp_path / "a", SIX), write_parts(tmp_path / "b", [others])], out)
    assert sorted(samples_in(out)) == SIX + [(label + 3, image) for label, image in others]
    assert (out / "classes.csv").read_text().splitlines()[4] == f"3,0,{tmp_path / 'b'},2"


def test_gapped_labels_are_kept_with_an_offer_to_renumber(tmp_path, messages):
    source = write_parts(tmp_path / "in", [[(0, b"a"), (5, b"b"), (2_000_000_000, b"c")]])
    convert([source], tmp_path / "kept", shuffle=False)
    assert samples_in(tmp_path / "kept") == samples_in(source)
    assert "--renumber" in messages.text
    convert([source], tmp_path / "closed", shuffle=False, renumber=True)
    assert samples_in(tmp_path / "closed") == [(0, b"a"), (1, b"b"), (2, b"c")]
    assert "2,2000000000," in open_images(tmp_path / "closed").names_file.read_text()


def test_people_with_few_images_and_empty_records_are_listed(tmp_path, out):
    source = write_rec(tmp_path / "rec", [(0, b"a"), (0, b""), (1, b"b"), (1, b"c")])
    assert convert([source], out, min_images=2)["skipped"] == 2
    assert sorted(samples_in(out)) == [(0, b"b"), (0, b"c")]
    _, empty, few = (out / "skipped.csv").read_text().splitlines()
    assert "offset 36" in empty
    assert "1 of 2 images" in few


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rec: os.truncate(rec / "train.rec", 100), r"train\.rec, offset 88"),
        (lambda rec: os.truncate(rec / "train.rec", 88), "offset 88, .* truncated"),
        (lambda rec: (rec / "train.idx").write_text("0\t0\n1\t52\n"), "offset 52, .* another"),
        (lambda rec: (rec / "train.idx").write_text("0\t0\n1\n"), "line 2"),
    ],
)
def test_a_damaged_download_is_named_and_leaves_nothing(tmp_path, out, damage, message):
    damage(write_rec(tmp_path / "rec", [(0, b"twelve bytes")] * 4))
    with pytest.raises(UserError, match=message):
        convert([tmp_path / "rec"], out)
    assert not out.parent.exists()


def test_a_property_file_that_disagrees_is_reported_and_loses_no_image(rec, out, messages):
    (rec / "property").write_text("7,112,112")
    assert convert([rec], out)["images"] == 60
    assert "declares 7 classes" in messages.text


def test_a_dataset_is_replaced_only_when_asked_and_then_wholly(rec, out):
    convert([rec], out, num_parts=5, split="0.8,0.2", split_by="image", renumber=True)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(UserError, match="--overwrite"):
        convert([rec], out)
    convert([rec], out, overwrite=True)
    assert sorted(files_in(out)) == [
        "dataset.json",
        "notes.txt",
        "train/_SUCCESS",
        "train/part-00000",
    ]


def test_converting_into_the_sources_folder_leaves_the_source_alone(rec):
    (rec / "lfw.bin").write_bytes(b"pairs")
    before = files_in(rec)
    convert([rec], rec)
    convert([rec], rec, overwrite=True)
    assert before.items() <= files_in(rec).items()
    with pytest.raises(UserError, match="would replace the input"):
        convert([rec], rec, overwrite=True, to="rec")


def test_neither_a_source_nor_a_users_folder_is_ever_replaced(rec, out):
    convert([rec], out)
    with pytest.raises(UserError, match="would replace the input"):
        convert([out], out, overwrite=True)
    (out / "train" / "ann").mkdir()
    with pytest.raises(UserError, match="holds ann"):
        convert([rec], out, overwrite=True)


def test_two_conversions_cannot_share_a_folder(rec, tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match="Another process"):
        convert([rec], tmp_path)


@pytest.mark.parametrize("renames", range(6))
def test_a_conversion_killed_at_any_move_keeps_the_old_dataset(rec, out, renames, monkeypatch):
    convert([rec], out, num_parts=2, renumber=True)
    before, rename, done = files_in(out), Path.rename, []

    def dying_rename(path, target):
        if len(done) == renames:
            raise KeyboardInterrupt
        done.append(rename(path, target))

    # Every rename from here on fails, the clearing up included, as if the process were gone.
    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", dying_rename)
        with pytest.raises(KeyboardInterrupt):
            convert([rec], out, overwrite=True, renumber=True, seed=1)
    assert (out / "train").exists() == (renames == 0)
    with pytest.raises(UserError, match="--overwrite"):
        convert([rec], out)
    assert files_in(out) == before


def test_what_a_killed_conversion_left_does_not_stop_the_next(rec, out):
    write_parts(out / ".converting" / "new" / "train", [SIX])
    with pytest.raises(UserError, match="no shards or parts"):
        open_images(out)
    assert convert([rec], out)["images"] == 60
    assert not (out / ".converting").exists()


@pytest.mark.parametrize(
    "choices",
    [
        {"split": "0.5,0.2"},
        {"split": "nan,1"},
        {"split_by": "image"},
        {"num_parts": 2, "to": "rec"},
        {"min_images": 21},
    ],
)
def test_a_choice_that_cannot_work_is_named(rec, out, choices):
    with pytest.raises(UserError, match="--" + next(iter(choices)).replace("_", "-")):
        convert([rec], out, **choices)


@pytest.mark.parametrize(
    "given",
    [
        {"root": "."},
        {"label_column": "2"},
        {"landmarks": "points.txt"},
        {"person_depth": 1},
        {"source_prefix": "p-"},
    ],
)
def test_an_option_that_no_source_takes_is_refused(rec, out, given):
    with pytest.raises(UserError, match="--" + next(iter(given)).replace("_", "-")):
        convert([rec], out, reading=SourceOptions(**given))


@pytest.mark.parametrize("option", ["--num-parts=0", "--to=tar"])
def test_a_value_out_of_range_is_named(rec, out, option, program):
    assert option.split("=")[0] in program("convert", rec, out, option, status=2).stderr


def test_the_command_prints_json_and_loads_no_heavy_library(rec, out, program):
    done = program("convert", rec, out, "--json", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["images"] == 60
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert not imported & {"torch", "oneflow", "PIL", "google.protobuf"}


def test_the_old_scripts_keep_their_flags_and_names(rec, tmp_path):
    for script, *flags in ([""], ["_shuffled_npart", "--num_part", "2"]):
        path = ROOT / "tools" / "ofrecord_convert" / f"mx_recordio_2_ofrecord{script}.py"
        flags += ["--data_dir", rec, "--output_filepath", tmp_path / f"out{script}"]
        subprocess.run([sys.executable, path, *flags], check=True)
    single, shuffled = open_images(tmp_path / "out"), open_images(tmp_path / "out_shuffled_npart")
    assert [part.name for part in single.parts + shuffled.parts] == [
        "part-0",
        "part-00000",
        "part-00001",
    ]
    assert samples_in(single.root) == sorted(samples_in(shuffled.root)) != samples_in(shuffled.root)


@pytest.mark.parametrize("name", ["classes.csv", "skipped.csv", "dataset.json"])
def test_a_users_file_with_a_datasets_name_outlives_overwrite(rec, out, name):
    out.mkdir(parents=True)
    (out / name).write_text("mine")
    with pytest.raises(UserError, match="no conversion wrote it"):
        convert([rec], out, overwrite=True)
    assert (out / name).read_text() == "mine"
