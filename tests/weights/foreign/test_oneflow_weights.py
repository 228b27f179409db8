import json
import pickle
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from oneflow_face.errors import UserError
from oneflow_face.export.model import export_model
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.foreign.oneflow_folder import write_oneflow_folder
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.models.trained import distance, embed, images, scaled, trained_weights
from tests.weights.foreign.old_networks import OldNetwork

PIXELS = images(48, 2)


def snapshot(folder, blocks=(1, 1, 1, 1), fc_type="GDC", by_flags=True, meta=True):
    """Save y1, or r18 if there are no `blocks`, and return its embeddings."""
    old, x = OldNetwork(), scaled(PIXELS, 128 if by_flags else 127.5)
    embeddings = old.end(old.y1(x, blocks) if blocks else old.r18(x, by_flags), fc_type, by_flags)
    old.save(folder, meta=meta)
    return embeddings.numpy()


@pytest.mark.parametrize(
    ("blocks", "fc_type", "by_flags", "meta"),
    [
        (None, "E", True, False),
        (None, "FC", False, True),
        (None, "GDC", False, False),
        ((1, 4, 6, 2), "GDC", True, False),
        ((2, 1, 11, 1), "GDC", False, True),
        ((1, 1, 1, 1), "E", True, False),
    ],
)
def test_a_snapshot_gives_the_embeddings_it_gave(tmp_path, blocks, fc_type, by_flags, meta):
    folder = tmp_path / ("y1-arcface-emore" if by_flags else "arcface") / "snapshot_3"
    expected = snapshot(folder, blocks, fc_type, by_flags, meta)
    spec, weights = open_weights(ModelSource(folder))
    assert (spec.network, spec.image_size) == ("y1" if blocks else "r18", 48)
    assert distance(embed(spec, weights, PIXELS), expected) < 1e-5


def test_mbf_is_taken_as_the_config_driven_trainers_name_for_y1(tmp_path):
    expected = snapshot(tmp_path, by_flags=False)
    assert distance(embed(*open_weights(ModelSource(tmp_path, "mbf")), PIXELS), expected) < 1e-5


@pytest.mark.parametrize("meta", [True, False])
def test_a_variable_that_is_cut_short_is_named(tmp_path, meta):
    snapshot(tmp_path, meta=meta)
    data = tmp_path / "conv_6sep_conv2d-weight" / "out"
    data.write_bytes(data.read_bytes()[:-8])
    with pytest.raises(UserError, match="conv_6sep_conv2d-weight"):
        open_weights(ModelSource(tmp_path))


def test_a_snapshot_that_was_not_finished_is_refused(tmp_path):
    snapshot(tmp_path)
    (tmp_path / "snapshot_done").unlink()
    with pytest.raises(UserError, match="no snapshot_done"):
        open_weights(ModelSource(tmp_path))


def test_a_folder_named_by_keys_needs_no_counters_and_its_head_is_passed_over(tmp_path):
    spec = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=16, activation="relu")
    weights = {key: w for key, w in trained_weights(spec).items() if w.ndim}
    saved = {f"backbone.{key}": w for key, w in weights.items()} | {"fc.weight": np.ones((5, 8))}
    write_oneflow_folder(tmp_path / "epoch_0", saved)
    found_spec, found = open_weights(ModelSource(tmp_path / "epoch_0"))
    assert found_spec == spec
    assert found.keys() == trained_weights(spec).keys()
    np.testing.assert_equal({key: found[key] for key in weights}, weights)


def test_a_pickle_of_anything_but_tensors_is_not_loaded(tmp_path):
    saved = {"protocol_version": 1, "data": Path("weights")}
    (tmp_path / "pickled_data").write_bytes(pickle.dumps(saved))
    with pytest.raises(UserError, match="could run code"):
        open_weights(ModelSource(tmp_path))


IN_ONEFLOW = """
import json, sys
from pathlib import Path
import numpy as np
from oneflow_face.errors import UserError
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource

folder = Path(sys.argv[1])
spec, _ = open_weights(ModelSource(folder / "ours"))
assert not {"torch", "oneflow"} & set(sys.modules)

import oneflow as flow
import oneflow.mock_torch
oneflow.mock_torch.enable()
from oneflow_face.models.build import build_backbone

backbone = build_backbone(spec).eval()
backbone.load_state_dict(flow.load(str(folder / "ours")))
np.save(folder / "embeddings.npy", backbone(flow.tensor(np.load(folder / "x.npy"))).numpy())
whole = flow.nn.ModuleDict({"backbone": backbone, "fc": flow.nn.Linear(8, 5)})
flow.save(whole.state_dict(), str(folder / "theirs"))
whole.to_global(flow.placement("cpu", [0]), flow.sbp.broadcast)
flow.save(whole.state_dict(), str(folder / "global"), global_dst_rank=0)
try:
    open_weights(ModelSource(folder / "x.npy"))
except UserError as error:
    print(json.dumps(str(error)))
"""


@pytest.mark.parametrize(
    "spec",
    [
        ModelSpec("y1", 8, image_size=48),
        pytest.param(ModelSpec("r18", 8, image_size=48, activation="relu"), marks=pytest.mark.slow),
    ],
    ids=lambda spec: spec.network,
)
def test_oneflow_runs_what_we_export_and_we_read_what_it_saves(tmp_path, oneflow_python, spec):
    weights = trained_weights(spec)
    save_model(tmp_path / "model.safetensors", spec, weights)
    export_model(ModelSource(tmp_path), tmp_path / "ours", file_format="oneflow")
    np.save(tmp_path / "x.npy", scaled(PIXELS).contiguous().numpy())
    command = [oneflow_python, "-c", IN_ONEFLOW, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[3])
    assert done.returncode == 0, done.stderr
    assert "needs PyTorch" in json.loads(done.stdout.splitlines()[-1])
    assert distance(np.load(tmp_path / "embeddings.npy"), embed(spec, weights, PIXELS)) < 1e-4
    for name in ("theirs", "global"):
        found_spec, found = open_weights(ModelSource(tmp_path / name))
        assert found_spec == spec
        np.testing.assert_equal(found, weights)

    for subfolder in list((tmp_path / "theirs").glob("tensor_*"))[:5]:
        shutil.rmtree(subfolder)
    with pytest.raises(UserError, match="no tensor in"):
        open_weights(ModelSource(tmp_path / "theirs"))
