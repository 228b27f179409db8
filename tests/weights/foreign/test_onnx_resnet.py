import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

from oneflow_face.errors import UserError
from oneflow_face.export.model import export_model
from oneflow_face.inference.embed import unit
from oneflow_face.inference.model import model_from_weights, open_model
from oneflow_face.models.folded import folded_norms
from oneflow_face.models.spec import ModelSpec
from oneflow_face.training.init import pretrained
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.open import open_weights
from oneflow_face.weights.source import ModelSource
from tests.models.trained import distance, embed, images, trained_weights
from tests.training.tiny import train_here, write_faces
from tests.weights.foreign import makers
from tests.weights.foreign.makers import PROBES, ir18, planes, r18, run

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Between(torch.nn.Module):
    def __init__(self, before, network, after=lambda x: x):
        super().__init__()
        self.before, self.network, self.after = before, network, after
        self.eval()

    def forward(self, x):
        return self.after(self.network(self.before(x)))


def traced(network, path, **options):
    torch.onnx.export(network, (planes(PROBES[:1]),), path, dynamo=False, **options)
    return path


def imported(path, **options):
    return model_from_weights(*open_weights(ModelSource(path, **options)), path).embed(PROBES)


@pytest.fixture(scope="module")
def folded(tmp_path_factory):
    """As buffalo_l's is: opset 11, and numbers for all names."""
    path = traced(r18(), tmp_path_factory.mktemp("onnx") / "w600k.onnx", opset_version=11)
    model, numbers = onnx.load(path), {}
    for node in model.graph.node:
        node.name = f"{node.op_type}_{len(numbers)}"
        for names in (node.input, node.output):
            names[:] = [numbers.setdefault(name, str(len(numbers))) for name in names]
    for value in (*model.graph.initializer, *model.graph.input, *model.graph.output):
        value.name = numbers[value.name]
    onnx.save(model, path)
    return path


def test_a_folded_resnet_with_numbered_tensors_comes_back(folded):
    assert open_weights(ModelSource(folded))[0] == ModelSpec("r18", 16, image_size=16)
    assert distance(imported(folded), run(r18())) < 1e-4


def test_an_ir_network_with_its_own_scaling_and_two_outputs_comes_back(tmp_path):
    def normalised(x):
        return x / x.norm(2, 1, keepdim=True), x.norm(2, 1)

    network = Between(lambda x: (x - 120) / 128, ir18(), normalised)
    path = traced(network, tmp_path / "ir.onnx", do_constant_folding=False)
    expected = run(ir18(), bgr=True, mean=120 / 255, std=128 / 255)
    assert distance(imported(path, bgr=True), expected) < 1e-4
    assert distance(open_model(ModelSource(path, bgr=True)).embed(PROBES), unit(expected)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("PRelu", lambda node: setattr(node, "op_type", "Mul"), "Mul PRelu_.* in place of PRelu"),
        ("Add", lambda node: setattr(node, "op_type", "Sub"), "Sub Add_"),
        ("Conv", lambda node: node.ClearField("attribute"), "another padding"),
    ],
)
def test_a_graph_that_differs_anywhere_is_refused(tmp_path, folded, kind, change, message):
    model = onnx.load(folded)
    change(next(node for node in model.graph.node if node.op_type == kind))
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(UserError, match=rf"{message}.*teacher="):
        open_weights(ModelSource(tmp_path / "other.onnx"))


@pytest.mark.slow
def test_the_newer_exporters_file_comes_back(tmp_path):
    path = tmp_path / "new.onnx"
    torch.onnx.export(copy.deepcopy(r18()), (planes(PROBES),), path, verbose=False)
    assert distance(imported(path), run(r18())) < 1e-4
    (tmp_path / "new.onnx.data").unlink()
    with pytest.raises(UserError, match="external data"):
        open_weights(ModelSource(path))


@pytest.mark.slow
def test_our_own_export_of_a_rare_resnet_comes_back(tmp_path):
    spec = ModelSpec("r18", 8, "GDC", image_size=24, activation="relu", bn_eps=1e-3)
    weights = trained_weights(spec)
    save_model(tmp_path / "model.safetensors", spec, weights)
    export_model(ModelSource(tmp_path), tmp_path / "out.onnx")
    back, found = open_weights(ModelSource(tmp_path / "out.onnx"))
    assert replace(back, embedding_bn_eps=0) == spec
    assert distance(embed(back, found, images(24)), embed(spec, weights, images(24))) < 1e-4


def cosine_after_training(folder, source, expected, steps=1):
    """The batch is the faces that the statistics came from, and the rate too low to learn."""
    folder.mkdir()
    data = {"ofrecord_path": write_faces(folder / "data", 8, 4), "use_synthetic_data": False}
    data |= {"num_classes": None, "num_image": None, "batch_size": 32}
    step = {"network": "r18", "net_blocks": None, "total_steps": steps, "lr": 1e-12}
    train_here(folder / "run", model_load_dir=str(source), **data, **step)
    return (
        (unit(open_model(ModelSource(folder / "run")).embed(PROBES)) * unit(expected)).sum(1).min()
    )


def test_an_imported_resnet_survives_its_first_step(tmp_path, folded):
    assert cosine_after_training(tmp_path / "a", folded, run(r18())) > 0.99
    assert folded_norms(*open_weights(ModelSource(tmp_path / "a" / "run"))) == []


@pytest.mark.slow
def test_without_measured_statistics_it_drifts_away(tmp_path, folded, monkeypatch):
    """Running statistics follow the batch's by a tenth in each step, so the harm takes a few."""
    assert cosine_after_training(tmp_path / "a", folded, run(r18()), steps=12) > 0.97
    monkeypatch.setattr(pretrained, "measure_folded_norms", lambda _spec, weights, *_: weights)
    assert cosine_after_training(tmp_path / "b", folded, run(r18()), steps=12) < 0.9


@pytest.mark.slow
@pytest.mark.parametrize("save", [makers.save_adaface, makers.save_magface])
def test_a_makers_input_survives_training_and_a_round_trip_through_onnx(tmp_path, save):
    expected = save(tmp_path / "theirs.pth")
    export_model(ModelSource(tmp_path / "theirs.pth"), tmp_path / "ours.onnx")
    assert distance(open_model(ModelSource(tmp_path / "ours.onnx")).embed(PROBES), expected) < 1e-4
    for name in ("theirs.pth", "ours.onnx"):
        assert cosine_after_training(tmp_path / name[:4], tmp_path / name, expected) > 0.98


def test_measuring_keeps_the_function_even_with_a_dead_filter(folded):
    from oneflow_face.engines.torch.backbone.norm_inputs import NormInputs
    from oneflow_face.models.build import build_backbone
    from oneflow_face.models.folded import with_statistics

    spec, weights = open_weights(ModelSource(folded))
    weights["layer2.0.conv1.weight"][3] = 0
    inputs = NormInputs(spec, weights, folded_norms(spec, weights), "cpu", 0)
    expected = np.concatenate([inputs(makers.FACES[:5]), inputs(makers.FACES[5:])])
    measured = with_statistics(spec, weights, inputs.statistics())
    assert distance(embed(spec, measured, makers.FACES), expected) < 1e-4
    # Normalising the folded layers by this batch, as training does, changes nothing either.
    network = build_backbone(spec).eval()
    network.load_state_dict({key: torch.tensor(array) for key, array in measured.items()})
    for name in folded_norms(spec, weights):
        network.get_submodule(name).train()
    assert distance(network(planes(makers.FACES)).detach().numpy(), expected) < 1e-3
