"""The manual's way from raw photos to a checked model, run as it is written."""

import json
import shutil

import pytest

from oneflow_face.data.datasets.open import open_images
from tests.manual import commands

BRIEFLY = [
    *("network=y1", "net_blocks=1,1,1,1", "image_size=32", "graph=False"),
    *("device_num_per_node=1", "batch_size=8", "total_steps=4"),
]


@pytest.mark.slow
def test_five_commands_lead_from_photos_to_a_checked_onnx_model(shared_data, program, tmp_path):
    people = sorted((shared_data / "lfw_photos/people").iterdir())
    for person in [person for person in people if len(list(person.iterdir())) > 2][:40]:
        shutil.copytree(person, tmp_path / "photos" / person.name)
    photo = min((tmp_path / "photos").glob("*/*"))
    photo.parent.chmod(0o755)
    copy = shutil.copy(photo, photo.with_stem("the_same_again"))
    shutil.copy(shared_data / "models/yunet_s_640_640.onnx", tmp_path / "yunet.onnx")
    shutil.copy(shared_data / "models/edgeface_xs.onnx", tmp_path / "pretrained.onnx")

    results = {}
    for name, *words in commands("docs/photos.md"):
        more = BRIEFLY if name == "train" else []
        results[name] = json.loads(program(name, *words, *more, "--json", cwd=tmp_path).stdout)

    assert len(commands("docs/photos.md")) <= 5
    assert results["audit"]["counts"]["duplicate"] >= 1
    assert copy.name in (tmp_path / "data/skipped.csv").read_text()
    assert len(open_images(tmp_path / "data")) == results["convert"]["images"]
    assert (tmp_path / "model.onnx").is_file()
    assert 0.3 < results["eval"]["test"]["accuracy"] <= 1
