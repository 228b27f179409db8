import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import oneflow_face
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.images.decode import decode
from tests.training.tiny import train_here, write_faces


@pytest.fixture
def job(tmp_path):
    """Three steps on 32 augmented faces, with dropout. One batch holds all of the faces."""
    data = {"use_synthetic_data": False, "num_classes": None, "num_image": None}
    data["ofrecord_path"] = write_faces(tmp_path / "faces", 8, 4)
    network = {"network": "slim", "net_blocks": None, "dropout": 0.5}
    return data | network | {"batch_size": 32, "total_steps": 3, "aug_level": 3}


def weights(run):
    return load_file(run / "model.safetensors")


def test_the_statistics_are_those_of_plain_images_and_no_weight_changes(tmp_path, job):
    train_here(tmp_path / "lagging", **job)
    train_here(tmp_path / "fresh", **job, refresh_bn=True)
    lagging, fresh = weights(tmp_path / "lagging"), weights(tmp_path / "fresh")
    for key in fresh:
        is_statistic = "running" in key or "num_batches" in key
        assert np.array_equal(fresh[key], lagging[key]) != is_statistic, key

    faces = open_images(job["ofrecord_path"])
    pixels = np.stack([decode(faces.image(row)) for row in range(32)])
    inputs = torch.tensor(pixels / 127.5 - 1).permute(0, 3, 1, 2)
    first = torch.conv2d(inputs, torch.tensor(fresh["blocks.0.conv.weight"]).double(), None, 2, 1)
    assert fresh["blocks.0.bn.running_mean"] == pytest.approx(first.mean((0, 2, 3)), abs=1e-5)
    assert fresh["blocks.0.bn.running_var"] == pytest.approx(first.var((0, 2, 3)), rel=1e-4)
    # The last BatchNorm standardises the embeddings only if it was measured without dropout.
    embeddings = oneflow_face.load_model(tmp_path / "fresh").embed(pixels)
    assert embeddings.std(0, ddof=1) == pytest.approx(1, abs=0.02)


def test_a_run_that_was_stopped_ends_with_the_same_model(tmp_path, job):
    train_here(tmp_path / "unbroken", **job, refresh_bn=True)
    for last in (2, 3):
        train_here(tmp_path / "stopped", **job, refresh_bn=True, max_steps=last, resume="auto")
    np.testing.assert_equal(weights(tmp_path / "stopped"), weights(tmp_path / "unbroken"))


@pytest.mark.parametrize("frozen", [{"freeze_bn": True}, {"freeze_backbone_steps": 3}])
def test_frozen_statistics_stay(tmp_path, job, frozen):
    train_here(tmp_path, **job, **frozen, refresh_bn=True, lr=1e-4)
    assert not weights(tmp_path)["blocks.0.bn.running_mean"].any()
