import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import oneflow_face
from oneflow_face.data.formats.dataset_folder import write_name_map
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import save_model
from tests.models.trained import distance, embed, images, trained_weights

SPEC = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=16)
PIXELS = images(16, 4)


@pytest.fixture
def model(tmp_path):
    save_model(tmp_path / "model.safetensors", SPEC, trained_weights(SPEC))
    return oneflow_face.load_model(tmp_path)


def test_images_of_every_kind_give_the_same_embeddings(tmp_path, model):
    expected = embed(SPEC, trained_weights(SPEC), PIXELS)
    for index in (0, 1):
        Image.fromarray(PIXELS[index]).save(tmp_path / f"{index}.png")
    mixed = [str(tmp_path / "0.png"), (tmp_path / "1.png").read_bytes(), Image.fromarray(PIXELS[2])]
    assert distance(model.embed(iter([*mixed, PIXELS[3]]), batch_size=3), expected) < 1e-5
    assert distance(model.embed(PIXELS), expected) < 1e-5
    assert distance(model.embed(PIXELS[2]), expected[2]) < 1e-5
    assert model.embed([]).shape == (0, 8)
    embeddings, names = model.embed_folder(tmp_path)
    assert names == ["0.png", "1.png"]
    assert distance(embeddings, expected[:2]) < 1e-5


@pytest.mark.parametrize(
    ("image", "message"),
    [(PIXELS[0] / 255, "image 1: it is float64"), ("absent.jpg", "absent.jpg: no such file")],
)
def test_a_bad_image_is_named(model, image, message):
    with pytest.raises(oneflow_face.UserError, match=message):
        model.embed([PIXELS[0], image])


def test_class_names_come_from_the_table_beside_the_model(tmp_path, model):
    assert model.class_names == {}
    write_name_map(tmp_path / "classes.csv", [(0, "s1", "", 2), (1, "=s2", "", 1)])
    found = oneflow_face.load_model(tmp_path / "model.safetensors").class_names
    assert found == {0: "s1", 1: "=s2"}


def test_importing_the_package_loads_no_framework():
    script = "import sys; from oneflow_face import load_model; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_every_public_name_can_be_imported():
    assert [getattr(oneflow_face, name).__name__ for name in oneflow_face.__all__] == (
        oneflow_face.__all__
    )


def test_a_misspelt_setting_stops_training_before_it_starts():
    with pytest.raises(oneflow_face.UserError, match="batch_size"):
        oneflow_face.train("base", batch_sise=4)


def test_warnings_about_the_config_reach_the_job(tmp_path, monkeypatch):
    config = tmp_path / "mine.py"
    config.write_text("config = dict(network='y1', net_blocks=(1, 1, 1, 1))")
    monkeypatch.setattr("oneflow_face.launch.launcher.run_job", lambda _, __, arguments: arguments)
    notes = oneflow_face.train(config, network="r18", use_synthetic_data=True, num_classes=9)[
        "notes"
    ]
    assert any("net_blocks" in note for note in notes)


@pytest.mark.slow
def test_a_run_trained_from_python_can_be_loaded(tmp_path):
    settings = {"network": "y1", "net_blocks": (1, 1, 1, 1), "image_size": 16, "embedding_size": 8}
    data = {"use_synthetic_data": True, "num_classes": 10, "num_image": 16, "batch_size": 4}
    oneflow_face.train(
        "base", output=tmp_path / "run", num_epoch=1, graph=False, **settings, **data
    )
    embeddings = oneflow_face.load_model(tmp_path / "run").embed(PIXELS, normalise=True)
    np.testing.assert_allclose(np.linalg.norm(embeddings, axis=1), np.ones(4), rtol=1e-5)


@pytest.mark.parametrize("kind", ["transparent", "16-bit"])
def test_an_open_image_gives_what_its_file_gives(tmp_path, model, kind):
    pixels = np.dstack([PIXELS[0], PIXELS[1, ..., 0]])
    pixels = pixels if kind == "transparent" else PIXELS[0, ..., 0].astype(np.uint16) << 8
    Image.fromarray(pixels).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        assert np.array_equal(model.embed(image), model.embed(tmp_path / "a.png"))
