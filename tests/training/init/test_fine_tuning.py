import json

import numpy as np
import pytest
import torch

from oneflow_face import load_model
from oneflow_face.config.settings import Settings
from oneflow_face.data.datasets.open import open_images
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.data.formats.recordio import records as recordio
from oneflow_face.data.images.decode import decode_into
from oneflow_face.demo.faces import draw_face
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.prepare.convert.convert import convert
from oneflow_face.training.job import train
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource

TINY = {"network": "y1", "net_blocks": (1, 1, 1, 1), "image_size": 16, "embedding_size": 16}
TINY |= {"batch_size": 8, "graph": False, "precision": "fp32", "device": "cpu", "log_every": 1}


def run(output, **changes):
    train(Settings(**TINY | {"output": str(output), "total_steps": 2} | changes), RankContext(), {})
    return output


def centres_of(folder):
    path = run_files.finished_checkpoints(folder)[0]
    ((_, rows),) = checkpoint.read_rows(path, checkpoint.read_manifest(path), 0, 1000)
    return rows["centres"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return run(folder, use_synthetic_data=True, num_classes=100, total_steps=12, lr=1e-3)


@pytest.fixture(scope="module")
def seven_people(tmp_path_factory):
    rec, data = tmp_path_factory.mktemp("rec"), tmp_path_factory.mktemp("data")
    recordio.write_dataset(rec, [(n // 4, draw_face(n // 4, n, 16)) for n in range(28)], 16)
    faces = [draw_face(50 + (n // 2 if n % 4 < 2 else 100 + n), n, 16) for n in range(80)]
    write_bin(rec / "pairs.bin", faces, [True, False] * 20)
    convert([rec], data)
    return {"ofrecord_path": str(data), "val_targets": ("pairs",)}


@pytest.mark.parametrize("prefix", [None, "", "module."], ids=["ours", "pt", "pt from DDP"])
def test_a_frozen_backbone_stays_as_loaded_under_a_new_head(
    trained, seven_people, tmp_path, prefix
):
    source, (_, weights) = trained, open_weights(ModelSource(trained / "model.safetensors"))
    if prefix is not None:
        source = tmp_path / "model.pt"
        torch.save({prefix + key: torch.tensor(value) for key, value in weights.items()}, source)
    tuned = run(
        tmp_path / "run", model_load_dir=str(source), freeze_backbone_steps=2, **seven_people
    )
    _, after = open_weights(ModelSource(tuned / "model.safetensors"))
    assert all(np.array_equal(after[key], value) for key, value in weights.items())
    assert centres_of(tuned).shape == (7, 16)
    lines = [json.loads(line) for line in (tuned / "metrics.jsonl").read_text().splitlines()]
    assert (lines[0]["step"], lines[0]["accuracy"]) == (0, lines[-1]["accuracy"])
    assert "Head and schedule are new" in (tuned / "train.log").read_text()


def test_the_head_can_start_from_class_means_and_has_its_own_rate(trained, seven_people, tmp_path):
    options = {"head_init": "mean", "head_lr": 1e-12, "model_load_dir": str(trained)}
    tuned = run(tmp_path, **options, **seven_people)
    dataset, model = open_images(seven_people["ofrecord_path"]), load_model(trained)
    images = np.empty((28, 16, 16, 3), np.uint8)
    for number, image in enumerate(images):
        decode_into(dataset.image(number), image)
    embeddings = torch.nn.functional.normalize(torch.tensor(model.embed(images))).numpy()
    means = np.stack([embeddings[dataset.labels == label].mean(0) for label in range(7)])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True) * 0.04
    assert np.allclose(centres_of(tuned), expected, atol=1e-6)
    assert not np.allclose(load_model(tuned).embed(images), model.embed(images), atol=1e-3)


def test_weights_that_do_not_fit_are_named_and_leave_no_run(trained, seven_people, tmp_path):
    with pytest.raises(UserError, match=r"do not fit.*another shape.*suggest embedding_size=16\.$"):
        run(tmp_path, model_load_dir=str(trained), embedding_size=32, **seven_people)
    assert not (tmp_path / "config.json").exists()


def test_weights_that_are_not_finite_are_refused(trained, seven_people, tmp_path):
    spec, weights = open_weights(ModelSource(trained))
    key = next(iter(weights))
    save_model(tmp_path / "nan.safetensors", spec, weights | {key: weights[key] * np.nan})
    for setting in ("model_load_dir", "teacher"):
        with pytest.raises(UserError, match=f"nan.safetensors: {key} holds NaN"):
            run(tmp_path / "run", **{setting: str(tmp_path / "nan.safetensors")}, **seven_people)


def test_a_fine_tuning_run_resumes_from_itself_and_not_from_its_source(
    trained, seven_people, tmp_path
):
    options = {"model_load_dir": str(trained), "freeze_backbone_steps": 1, "total_steps": 3}
    whole = run(tmp_path / "whole", **options, **seven_people)
    for last in (2, 3):
        cut = run(tmp_path / "cut", max_steps=last, resume="auto", **options, **seven_people)
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
