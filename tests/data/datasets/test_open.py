import json
import os
import zipfile

import numpy as np
import pytest
from PIL import Image

from oneflow_face.bench.plan import counts
from oneflow_face.config.load import load_settings
from oneflow_face.data.datasets import open as sources
from oneflow_face.data.datasets.images import Reader
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.datasets.options import SourceOptions
from oneflow_face.data.datasets.view import ImagesView
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.inspect.inspect import inspect
from oneflow_face.training.init.inputs import open_training_set
from tests.data.samples import files_in, numbered, picture, samples_in, write_people, write_rec


@pytest.fixture
def converted_in_place(tmp_path):
    """21 images in train.rec, and the 15 of them that --min-images kept in parts beside it."""
    people = np.repeat(range(5), [5, 5, 5, 3, 3]).tolist()
    faces = write_rec(tmp_path / "faces", [(who, picture(at)) for at, who in enumerate(people)])
    convert([faces], faces, min_images=4)
    return faces


def test_every_command_reads_the_parts_beside_a_rec(converted_in_place, tmp_path):
    faces = converted_in_place
    settings = load_settings("base", [f"ofrecord_path={faces}"])
    assert inspect(faces)["images"] == len(open_training_set(settings)) == 15
    assert counts(settings) == (3, 15)
    assert len(open_images(faces, labelled=False)) == 15
    assert convert([faces], tmp_path / "out")["images"] == 15


def test_the_rec_is_read_by_its_name_and_to_convert_in_place_again(converted_in_place):
    faces = converted_in_place
    assert inspect(faces / "train.rec")["images"] == 21
    assert len(open_training_set(load_settings("base", [f"rec={faces}/train.rec"]))) == 21
    assert convert([faces], faces, overwrite=True)["images"] == 21


def drop_first_row(idx, seconds_later):
    time = idx.stat().st_mtime + seconds_later
    idx.write_text("".join(idx.read_text().splitlines(keepends=True)[1:]))
    os.utime(idx, (time, time))


@pytest.mark.parametrize("seconds_later", [-100, 100])
def test_an_idx_edited_after_a_conversion_in_place_is_not_ignored(
    converted_in_place, seconds_later
):
    faces = converted_in_place
    drop_first_row(faces / "train.idx", seconds_later)
    with pytest.raises(UserError, match=r"train\.idx has changed.*--overwrite"):
        open_training_set(load_settings("base", [f"ofrecord_path={faces}"]))
    assert len(open_images(faces / "train")) == 15
    convert([faces], faces, overwrite=True, reading=SourceOptions(unlisted="drop"))
    assert len(open_images(faces)) == 20


@pytest.mark.parametrize("checksums", [True, False])
def test_a_copied_idx_is_told_from_an_edited_one(converted_in_place, checksums):
    faces, idx = converted_in_place, converted_in_place / "train.idx"
    if not checksums:  # The last release wrote none.
        manifest = json.loads((faces / "dataset.json").read_text())
        manifest.pop("source_checksums", None)
        (faces / "dataset.json").write_text(json.dumps(manifest))
    os.utime(idx, (idx.stat().st_mtime + 100,) * 2)
    assert len(open_images(faces)) == 15
    drop_first_row(idx, 100)
    with pytest.raises(UserError, match="has changed"):
        open_images(faces)


class ZipImages(Reader):
    """A whole new kind of source: a zip file of LABEL/NAME.jpg, named *.jar."""

    kind = "jar"

    @classmethod
    def find(cls, path, options):
        return path if path.suffix == ".jar" else None

    def __init__(self, path, options):
        with zipfile.ZipFile(path) as archive:
            self.files = {name: archive.read(name) for name in archive.namelist()}
        self.path, self.order = path, list(self.files)
        self.labels = np.array([int(name.split("/")[0]) for name in self.order], np.int32)

    def image(self, row):
        return self.files[self.order[row]]


def test_a_new_kind_of_source_takes_one_class_and_one_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "READERS", (*sources.READERS, ZipImages))
    samples, path = [(at % 3, picture(at)) for at in range(9)], tmp_path / "faces.jar"
    with zipfile.ZipFile(path, "w") as archive:
        for at, (label, image) in enumerate(samples):
            archive.writestr(f"{label}/{at}.jpg", image)
    convert([path], tmp_path / "out")
    assert sorted(samples_in(tmp_path / "out")) == sorted(samples)
    assert (inspect(path)["kind"], inspect(path)["images"]) == ("jar", 9)
    assert len(open_training_set(load_settings("base", [f"ofrecord_path={path}"]))) == 9


def test_a_view_answers_for_the_rows_of_its_source(tmp_path):
    files = write_people(tmp_path, {"ann": 2, "bob": 2})
    view = ImagesView(ImagesView(open_images(tmp_path), np.array([3, 0, 2])), np.array([2, 1]))
    assert [view.name(row) for row in range(len(view))] == ["bob/0.jpg", "ann/0.jpg"]
    assert [view.names[label] for label in view.labels] == ["bob", "ann"]
    assert view.read(np.array([1, 0])) == [files["ann/0.jpg"], files["bob/0.jpg"]]
    assert (view.image(0), view.locate(0)) == (files["bob/0.jpg"], f"{tmp_path}/bob/0.jpg")


def test_a_listed_face_is_loaded_by_its_landmarks(tmp_path):
    write_people(tmp_path, {"ann": 1}, size=(224, 112))
    (tmp_path / "a.txt").write_text("ann/0.jpg 0 " + " ".join(map(str, TEMPLATE.ravel())))
    images, out = open_images(tmp_path / "a.txt"), np.empty((112, 112, 3), np.uint8)
    assert not images.load(0, out)
    left = np.asarray(Image.open(tmp_path / "ann" / "0.jpg"))[:, :112]
    assert np.abs(out.astype(int) - left).mean() < 2


def test_plan_counts_a_rec_folder_and_converts_nothing(tmp_path, program):
    faces = write_rec(tmp_path / "faces", numbered(12, people=4))
    before = files_in(faces)
    tiny = "network=y1", "net_blocks=[1,1,1,1]", "image_size=16", "batch_size=4", "graph=False"
    done = program("plan", "base", f"ofrecord_path={faces}", *tiny, "--json")
    assert json.loads(done.stdout)["num_classes"] == 4
    assert files_in(faces) == before
