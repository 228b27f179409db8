import json

import numpy as np
import pytest
from PIL import Image

from oneflow_face.bench.plan import counts
from oneflow_face.config.load import load_settings
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.images.align import TEMPLATE
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.prepare.inspect import inspect
from oneflow_face.training.inputs import open_training_set
from tests.data.samples import files_in, numbered, picture, write_people, write_rec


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
