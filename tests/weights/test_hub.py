import sys
from pathlib import Path

import pytest

from oneflow_face.errors import UserError
from oneflow_face.models.spec import ModelSpec
from oneflow_face.weights.model_file import read_safetensors, save_model
from oneflow_face.weights.open import open_weights, resolve_path
from oneflow_face.weights.source import ModelSource
from tests.models.trained import trained_weights

hub = pytest.importorskip("huggingface_hub")


@pytest.mark.parametrize("spell", [str, Path])
def test_only_the_named_file_is_asked_for(tmp_path, monkeypatch, spell):
    spec, asked = ModelSpec("y1", 8, net_blocks=(1, 1, 1, 1), image_size=16), []
    save_model(tmp_path / "cached", spec, trained_weights(spec))

    def download(repo, file, revision):
        asked.append((repo, file, revision))
        return str(tmp_path / "cached")

    monkeypatch.setattr(hub, "hf_hub_download", download)
    assert open_weights(ModelSource(spell("hf://owner/repo@v1/folder/model.pt")))[0] == spec
    assert asked == [("owner/repo", "folder/model.pt", "v1")]


@pytest.mark.parametrize("name", ["hf://owner/repo", "hf://owner/repo/", "hf://a/b/../c.pt"])
def test_a_name_without_a_file_fetches_nothing(monkeypatch, name):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="Write hf://OWNER/REPO/FILE"):
        resolve_path(name)


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UserError, match="pip install huggingface_hub"):
        resolve_path("hf://owner/repo/model.pt")


@pytest.mark.slow
def test_a_real_file_is_fetched_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    try:
        path = resolve_path("hf://timm/resnet18.a1_in1k/model.safetensors")
    except UserError as error:
        pytest.skip(str(error))
    assert [each.name for each in path.parent.iterdir()] == ["model.safetensors"]
    assert read_safetensors(path)[1]["fc.weight"].shape == (1000, 512)
