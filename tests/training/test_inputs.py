import json
import logging
import resource

import pytest
from PIL import Image

from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.ofrecord import DatasetChangedError
from oneflow_face.data.datasets.open import find_source, open_images
from oneflow_face.data.datasets.stage import stage
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, UserError
from oneflow_face.prepare.as_parts import as_parts
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.make_pairs import make_pairs
from oneflow_face.training.init.inputs import open_inputs
from tests.data.samples import numbered, write_parts, write_people, write_rec
from tests.training.faults import before_each_step
from tests.training.tiny import TINY, assert_same_state, saved_steps, train_here, write_faces

STORED = {"use_synthetic_data": False, "num_classes": None, "num_image": None, "val_targets": []}


@pytest.fixture
def few_descriptors(monkeypatch):
    """Two parts may be open at a time."""
    monkeypatch.setattr(resource, "getrlimit", lambda _: (8, 8))


@pytest.fixture
def converted(tmp_path):
    """Converts the same images again, in the order that a seed gives."""
    rec = write_rec(tmp_path / "rec", [(k % 3, b"image %02d" % k) for k in range(24)])

    def again(seed, num_parts=4):
        convert([rec], tmp_path / "data", seed=seed, num_parts=num_parts, overwrite=True)
        return open_images(tmp_path / "data")

    return again


def everything(dataset):
    return [dataset.image(row) for row in range(len(dataset))]


def test_a_reader_keeps_its_data_when_it_is_converted_and_staged_again(converted, tmp_path):
    expected, dataset = everything(converted(0)), converted(0)
    staged = stage(dataset, tmp_path / "ram")
    assert everything(stage(converted(1), tmp_path / "ram")) != expected
    assert everything(dataset) == everything(staged) == expected


@pytest.mark.parametrize("num_parts", [4, 1])
def test_new_parts_are_never_read_through_an_old_index(converted, few_descriptors, num_parts):
    dataset = converted(0)
    converted(1, num_parts)
    with pytest.raises(DatasetChangedError, match=r"part-00003.*converted, staged"):
        dataset.image(23)


def test_a_part_that_is_written_over_in_place_is_noticed(converted):
    dataset = converted(0)
    dataset.parts[0].write_bytes(dataset.parts[1].read_bytes())
    with pytest.raises(DatasetChangedError, match="has changed"):
        dataset.image(0)


def test_new_parts_are_never_staged_with_an_old_index(converted, tmp_path):
    dataset = converted(0)
    converted(1)
    with pytest.raises(DatasetChangedError, match="while it was staged"):
        stage(dataset, tmp_path / "ram")


def test_a_job_that_loses_its_data_saves_and_says_why(tmp_path, few_descriptors):
    faces, data = write_faces(tmp_path / "faces", 4, 4), tmp_path / "data"
    job = STORED | {"ofrecord_path": str(data), "num_epoch": 2, "decode_threads": 1}

    def convert_again(batch):
        if batch.step == 1:
            convert([faces], data, num_parts=8, seed=1, overwrite=True)

    convert([faces], data, num_parts=8)
    with before_each_step(convert_again), pytest.raises(JobError, match="converted, staged"):
        train_here(tmp_path / "run", **job)
    assert saved_steps(tmp_path / "run")[-1] < 8
    convert([faces], data, num_parts=8, overwrite=True)
    train_here(tmp_path / "run", **job, resume=True)
    train_here(tmp_path / "unbroken", **job)
    assert_same_state(tmp_path / "run", tmp_path / "unbroken", 8)


@pytest.mark.parametrize(("label", "num_classes"), [(0, None), (0, 5000), (7, None), (7, 5000)])
def test_one_label_is_refused(tmp_path, label, num_classes):
    data = write_parts(tmp_path / "data", [[(label, image) for _, image in numbered(8)]])
    settings = Settings(**TINY, ofrecord_path=str(data), num_classes=num_classes)
    with pytest.raises(UserError, match=f"has label {label}. Training needs two"):
        open_inputs(settings, RankContext())


def test_a_head_larger_than_the_data_is_logged_with_both_counts(tmp_path, messages):
    messages.set_level(logging.INFO, "oneflow_face")
    job = {"ofrecord_path": write_faces(tmp_path / "faces", 11, 1), "num_classes": 5000}
    train_here(tmp_path / "run", **STORED | job, num_epoch=1)
    assert "11 images of 11 classes, in a head of 5,000" in messages.text
    assert "num_classes is 5,000, but the data has images of 11 classes" in messages.text


@pytest.mark.parametrize(
    "field",
    [
        {"splits": ["train"]},
        {"splits": None},
        {"splits": {"train": 24}},
        {"splits": {"train": {"images": "24"}}},
        {"files": 3},
        {"files": "train"},
        {"files": [["train"]]},
    ],
)
def test_a_wrongly_typed_manifest_is_refused(converted, tmp_path, field):
    path = converted(0).root / "dataset.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | field))
    for use in (lambda: open_images(path.parent), lambda: converted(1)):
        with pytest.raises(UserError, match=rf'dataset\.json: "{next(iter(field))}" is'):
            use()


@pytest.mark.parametrize("name", ["train.rec.1", "train.rec.part", "faces.txt"])
def test_a_stray_large_file_is_refused(tmp_path, name):
    stray = (write_rec(tmp_path / "rec", numbered(6)) / "train.rec").rename(tmp_path / name)
    with stray.open("r+b") as file:
        file.truncate(2 << 30)
    with pytest.raises(UserError, match=name):
        convert([stray], tmp_path / "out")
    with pytest.raises(UserError, match=name):
        make_pairs(stray, tmp_path / "out.bin")


def test_a_lists_converted_copy_follows_the_label_column(tmp_path):
    paths = write_people(tmp_path, {"all": 6}, size=(16, 16))
    rows = [f"{path},{at % 2},{at % 3}" for at, path in enumerate(paths)]
    (tmp_path / "list.csv").write_text("\n".join(rows))
    for column in ("2", "3"):
        source = find_source(tmp_path / "list.csv", label_column=column)
        assert as_parts(source, 16).num_classes == int(column)


@pytest.mark.parametrize("name", ["train.idx", "property"])
def test_a_stray_large_file_beside_recordio_is_refused(tmp_path, name):
    with (write_rec(tmp_path, numbered(6)) / name).open("wb") as file:
        file.truncate(2 << 30)
    with pytest.raises(UserError, match=name):
        open_images(tmp_path)


@pytest.mark.parametrize(
    ("counts", "refused"),
    [
        ({"num_image": 210}, "num_image=200"),
        ({"train_data_part_num": 2}, "train_data_part_num=1"),
        ({"num_image": 201, "train_data_part_num": 2}, None),
        ({"num_image": 100}, None),
    ],
)
def test_another_programs_parts_may_not_fall_short_of_the_config(tmp_path, counts, refused):
    def size(data):
        settings = Settings(**TINY, ofrecord_path=str(data), **counts)
        return len(open_inputs(settings, RankContext()).training_data)

    parts = write_parts(tmp_path / "parts", [[(k % 2, b"image") for k in range(200)]])
    if refused:
        with pytest.raises(UserError, match=f"parts may be missing.*set {refused}"):
            size(parts)
    else:
        assert size(parts) == 200
    convert([parts], tmp_path / "converted", num_parts=1)
    assert size(tmp_path / "converted") == 200


@pytest.mark.parametrize(
    ("folder", "sizes", "option"),
    [
        ("group{0}/person{1}", [(16, 16)], "--person-depth"),
        ("person{0}{1}", [(60, 80), (90, 50)], "--whole-images"),
    ],
)
def test_a_source_that_needs_an_option_points_to_convert(tmp_path, folder, sizes, option):
    for k in range(8):
        path = tmp_path / "photos" / folder.format(k % 2, k // 4) / f"{k}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", sizes[k % len(sizes)], (30 * k, 0, 0)).save(path)
    settings = Settings(**TINY, ofrecord_path=str(tmp_path / "photos"))
    with pytest.raises(UserError, match=f"{option}.*`oneflow-face convert"):
        open_inputs(settings, RankContext())
