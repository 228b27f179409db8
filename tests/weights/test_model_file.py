import json
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.numpy

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights import checkpoint, run_files
from oneflow_face.weights.model_file import METADATA_KEY, model_bytes, save_model
from oneflow_face.weights.open import choose_model, kind_of, open_weights
from oneflow_face.weights.source import ModelSource

SPEC = ModelSpec("y1", 24, "E", (2, 1, 1, 3), 48, 0.3, 2e-5, 1e-4, 128.0, "relu")


def test_a_model_file_gives_back_its_spec_and_arrays_whatever_their_strides(tmp_path):
    weights = {"w": np.arange(6, dtype=np.float32).reshape(2, 3).T, "count": np.array(5)}
    save_model(tmp_path / "model.safetensors", SPEC, weights)
    spec, found = open_weights(ModelSource(tmp_path / "model.safetensors"))
    assert spec == SPEC
    assert {key: w.tolist() for key, w in found.items()} == {
        "w": [[0, 3], [1, 4], [2, 5]],
        "count": 5,
    }


@pytest.mark.parametrize(
    ("description", "message"),
    [
        (json.dumps({"version": 3}), "Upgrade"),
        (json.dumps({"version": 1, "network": "vit_x"}), "not one of"),
        (json.dumps({"version": 1, "network": "r18", "image_size": "big"}), "damaged"),
        ("{", "damaged"),
    ],
)
def test_a_description_that_cannot_be_followed_is_refused(tmp_path, description, message):
    path = tmp_path / "model.safetensors"
    safetensors.numpy.save_file({"w": np.ones(1)}, path, {METADATA_KEY: description})
    with pytest.raises(UserError, match=message):
        open_weights(ModelSource(path))


def test_a_file_that_is_cut_short_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    save_model(path, SPEC, {"w": np.ones(100)})
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"model\.safetensors cannot be read"):
        open_weights(ModelSource(tmp_path))


def write_checkpoint(run, step, *, finished=True, score=None, sets=()):
    folder = run_files.checkpoint_folder(run, step)
    folder.mkdir(parents=True)
    save_model(folder / checkpoint.BACKBONE, SPEC, {"step": np.array(step)})
    record = checkpoint.FileRecord.of((folder / checkpoint.BACKBONE).read_bytes())
    names = (checkpoint.BACKBONE, checkpoint.OPTIMISER, checkpoint.head_file(0, 2))
    facts = {"position": 0, "num_classes": 2, "embedding_size": 24, "fingerprint": ""}
    if finished:
        files = dict.fromkeys(names, record)
        manifest = checkpoint.Manifest(
            step=step,
            score=score,
            settings={"val_targets": sets},
            model=asdict(SPEC),
            files=files,
            **facts,
        )
        checkpoint.write_manifest(folder, manifest)
    return folder


def test_a_run_means_its_model_or_else_its_latest_finished_checkpoint(tmp_path):
    with pytest.raises(UserError, match="no model and no finished checkpoint"):
        open_weights(ModelSource(tmp_path))
    early = write_checkpoint(tmp_path, 9)
    write_checkpoint(tmp_path, 10)
    write_checkpoint(tmp_path, 11, finished=False)
    assert open_weights(ModelSource(tmp_path))[1]["step"] == 10
    assert open_weights(ModelSource(early))[1]["step"] == 9
    save_model(tmp_path / "model.safetensors", SPEC, {"step": np.array(12)}, 12)
    assert open_weights(ModelSource(str(tmp_path)))[1]["step"] == 12


def save_without_checksum(path, weights):
    description = json.dumps({"version": 1, **asdict(SPEC)})
    safetensors.numpy.save_file(weights, path, {METADATA_KEY: description})


def test_a_model_of_unknown_step_beside_a_checkpoint_is_not_passed_over(tmp_path):
    write_checkpoint(tmp_path, 60)
    save_without_checksum(tmp_path / "model.safetensors", {"step": np.array(30)})
    with pytest.raises(UserError, match=r"records no step.*step-60"):
        open_weights(ModelSource(tmp_path))
    assert open_weights(ModelSource(tmp_path / "model.safetensors"))[1]["step"] == 30


def test_a_model_yields_to_a_later_checkpoint_and_the_step_is_said(tmp_path, caplog):
    caplog.set_level("INFO", "oneflow_face")
    latest, model = write_checkpoint(tmp_path, 60), tmp_path / "model.safetensors"
    save_model(model, SPEC, {"step": np.array(30)}, 30)
    assert choose_model(tmp_path).path == latest
    assert "step 60" in caplog.text
    assert (
        open_weights(ModelSource(tmp_path))[1]["step"],
        open_weights(ModelSource(model))[1]["step"],
    ) == (60, 30)


def test_best_is_the_highest_score_on_the_latest_sets(tmp_path):
    with pytest.raises(UserError, match="not a run folder"):
        open_weights(ModelSource(f"{tmp_path}:best"))
    write_checkpoint(tmp_path, 9)
    with pytest.raises(UserError, match="validation score"):
        open_weights(ModelSource(f"{tmp_path}:best"))
    for step, score, sets in [(1, 0.99, "easy"), (2, 0.8, "hard"), (3, 0.7, "hard")]:
        write_checkpoint(tmp_path, step, score=score, sets=[sets])
    for spelling in (f"{tmp_path}:best", f"{tmp_path}/:best"):
        assert choose_model(spelling).step == open_weights(ModelSource(spelling))[1]["step"] == 2


def test_no_changed_bit_gives_another_model(tmp_path):
    path, weights = tmp_path / "m.safetensors", {"a": np.ones((2, 3), "f"), "b": np.arange(9)}
    data, refused = model_bytes(SPEC, weights, 5), 0
    for at in range(len(data)):
        path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        try:
            spec, found = open_weights(ModelSource(path))
        except UserError:
            refused += 1
        else:
            assert spec == SPEC
            np.testing.assert_equal(found, weights)
    assert refused > 0.9 * len(data)


def test_equal_models_give_equal_bytes_that_safetensors_reads():
    weights = {"a": np.ones(3, "f"), "b": np.arange(2)}
    (data,) = {model_bytes(SPEC, dict(order(weights.items()))) for order in [list, reversed] * 9}
    np.testing.assert_equal(safetensors.numpy.load(data), weights)


def test_a_file_without_a_checksum_opens(tmp_path):
    save_without_checksum(tmp_path / "model.safetensors", {"w": np.ones(1)})
    assert open_weights(ModelSource(tmp_path))[0] == SPEC


@pytest.mark.parametrize("name", ["x.ckpt", "x.pth.tar", "pytorch_model.bin", "weights"])
def test_weights_are_known_under_any_name(tmp_path, name):
    import torch

    for zipped in (True, False):
        torch.save({"w": torch.ones(1)}, tmp_path / name, _use_new_zipfile_serialization=zipped)
        assert kind_of(tmp_path / name) == "model"
    save_model(tmp_path / name, SPEC, {"w": np.ones(1)})
    assert kind_of(tmp_path / name) == "model"


def test_a_checkpoint_whose_backbone_has_changed_is_refused(tmp_path):
    folder = write_checkpoint(tmp_path, 1)
    save_model(folder / checkpoint.BACKBONE, SPEC, {"step": np.array(2)})
    with pytest.raises(UserError, match="checksum"):
        open_weights(ModelSource(tmp_path))


def test_a_network_that_contradicts_the_file_is_refused(tmp_path):
    save_model(tmp_path / "model.safetensors", SPEC, {"w": np.ones(1)})
    with pytest.raises(UserError, match="holds y1, but the network is given as r50"):
        open_weights(ModelSource(tmp_path, "r50"))
