"""Whole jobs with a teacher: its kinds, its log, resumption and refusals."""

import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch
from onnx import helper, numpy_helper

from oneflow_face.config.settings import Settings
from oneflow_face.engines.torch.distillation import PROJECTION
from oneflow_face.errors import UserError
from oneflow_face.export.model import export_model
from oneflow_face.launch.launcher import run_job
from oneflow_face.training.init.teacher import open_teacher, teacher_bytes
from oneflow_face.training.job import train
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.source import ModelSource
from tests.conftest import ROOT
from tests.distributed.threads import on_ranks
from tests.engines.torch import teachers
from tests.training import tiny
from tests.training.tiny import assert_same_state, logged, saved_arrays, train_here

MATRIX = np.random.default_rng(0).normal(size=(3 * 20 * 20, 24)).astype(np.float32)


def write_onnx(path, matrix=MATRIX, **options):
    """One matrix product, from 20 pixels to width 24."""
    nodes = [
        helper.make_node("Flatten", ["images"], ["flat"]),
        helper.make_node("MatMul", ["flat", "matrix"], ["embeddings"]),
    ]
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ["n", 3, 20, 20])
    output = helper.make_tensor_value_info("embeddings", onnx.TensorProto.FLOAT, ["n", 24])
    weights = [numpy_helper.from_array(matrix, "matrix")]
    graph = helper.make_graph(nodes, "teacher", [images], [output], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), str(path), **options)
    return str(path)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    save_model(folder / "ours.safetensors", *teachers.teacher().model)
    beside = {"save_as_external_data": True, "location": "weights.bin"}
    foreign = write_onnx(folder / "foreign.onnx", **beside)
    return {"ours": str(folder / "ours.safetensors"), "onnx": foreign}


@pytest.mark.parametrize("kind", ["ours", "onnx"])
def test_a_run_logs_the_distance_and_resumes_exactly(files, kind, tmp_path):
    settings = {"teacher": files[kind], "total_steps": 4, "optimizer": "adamw", "lr": 0.01}
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    train_here(unbroken, **settings)
    train_here(resumed, **settings, max_steps=2)
    before = saved_arrays(resumed, 2)[PROJECTION]
    moved = shutil.copytree(files[kind].rpartition("/")[0], tmp_path / "moved")
    settings["teacher"] = str(moved / files[kind].rpartition("/")[2])
    train_here(resumed, **settings, resume=True)

    assert_same_state(resumed, unbroken, 4)
    assert not np.array_equal(saved_arrays(resumed, 4)[PROJECTION], before)
    ours, theirs = ([x["teacher_loss"] for x in logged(r).values()] for r in (resumed, unbroken))
    assert ours == theirs
    assert len(ours) == 4
    log = (resumed / "train.log").read_text()
    assert f"teacher {ours[-1]:.4f}" in log
    assert "through a learned projection" in log
    assert "The checkpoint was trained with" not in log
    assert not any(
        "teacher" in k for k in safetensors.numpy.load_file(resumed / "model.safetensors")
    )


def test_a_resume_with_another_teacher_or_none_must_be_asked_for(files, tmp_path):
    train_here(tmp_path, max_steps=1)
    train_here(tmp_path, teacher=files["ours"], max_steps=2, resume=True)
    for step, teacher, now in [(3, files["onnx"], "another one"), (4, None, "none")]:
        changes = {"teacher": teacher, "max_steps": step, "resume": True}
        config = (tmp_path / "config.json").read_text()
        with pytest.raises(UserError, match=f"this job has {now}.*change_teacher=True"):
            train_here(tmp_path, **changes)
        assert (tmp_path / "config.json").read_text() == config
        train_here(tmp_path, **changes, change_teacher=True)
    assert ["teacher_loss" in line for line in logged(tmp_path).values()] == [0, 1, 1, 0]


@pytest.mark.parametrize("kind", ["ours", "onnx"])
def test_only_rank_0_needs_the_file(files, kind):
    def opened(context):
        path = files[kind] if context.rank == 0 else "absent.onnx"
        return open_teacher(Settings(teacher=path, device="cpu"), context)

    first, second = on_ranks(2, opened)
    assert first.checksum == second.checksum
    if kind == "onnx":
        image = np.full((1, 20, 20, 3), 255, np.uint8)
        assert second.model(image)[0] == pytest.approx(MATRIX.sum(0), abs=1e-3)


def test_teacher_bgr_turns_the_colours(files):
    rgb, bgr = (open_teacher(Settings(teacher=files["onnx"], teacher_bgr=x)) for x in (0, 1))
    images = np.random.default_rng(0).integers(256, size=(2, 20, 20, 3), dtype=np.uint8)
    assert np.array_equal(bgr.model(images), rgb.model(images[..., ::-1]))


@pytest.mark.slow
def test_a_resnet_in_onnx_becomes_a_backbone_that_can_be_compiled(tmp_path):
    train_here(tmp_path / "run", network="r18", net_blocks=None, max_steps=1, lr=1e-3)
    export_model(ModelSource(tmp_path / "run"), tmp_path / "r18.onnx")
    distances = []
    for name in ("run", "r18.onnx"):
        train_here(tmp_path / f"of-{name}", teacher=str(tmp_path / name), max_steps=1)
        assert "(r18), weight 10" in (tmp_path / f"of-{name}" / "train.log").read_text()
        distances.append(logged(tmp_path / f"of-{name}")[1]["teacher_loss"])
    assert distances[1] == pytest.approx(distances[0], abs=1e-4)


@pytest.mark.parametrize("kind", ["ours", "onnx"])
def test_its_memory_covers_its_weights_and_grows_with_the_batch(files, kind):
    settings = Settings(**tiny.TINY, teacher=files[kind])
    teacher = open_teacher(settings)
    weights = [MATRIX] if kind == "onnx" else teacher.model[1].values()
    small, large = (teacher_bytes(teacher, settings.changed(batch_size=n), 4) for n in (2, 3))
    assert small > sum(array.nbytes for array in weights)
    # The first convolution gives 64 planes of half the side.
    assert large - small > 2 * 4 * (len(MATRIX) if kind == "onnx" else 64 * 12 * 12)


class LikeOurs(torch.nn.Module):
    """It has the keys by which our ResNets are known, and is none."""

    def __init__(self, embedding_size, image_size):
        super().__init__()
        self.conv1 = torch.nn.Conv2d(3, 4, 3)
        block = torch.nn.ModuleDict({"conv1": torch.nn.Conv2d(4, 4, 1)})
        self.layer1 = torch.nn.ModuleList([block])
        self.fc = torch.nn.Linear(4, embedding_size)
        self.register_buffer("side", torch.zeros(image_size))  # So the weights fit only one size.

    def forward(self, x):
        return self.fc(self.layer1[0].conv1(self.conv1(x)).mean((2, 3)))


@pytest.mark.parametrize(("width", "size"), [(16, 16), (24, 112)])
def test_a_bare_state_dict_of_the_jobs_own_network_may_have_another_width(tmp_path, width, size):
    module = LikeOurs(width, size)
    torch.save(module.state_dict(), tmp_path / "bare.pt")
    own = {"network": f"{__name__}:LikeOurs", "net_blocks": None}
    teacher = open_teacher(Settings(**tiny.TINY | own, teacher=str(tmp_path / "bare.pt")))
    assert (teacher.embedding_size, teacher.image_size) == (width, size)
    assert np.array_equal(teacher.model[1]["fc.weight"], module.fc.weight.detach())


def test_a_resnet_in_onnx_whose_widths_are_not_ours_is_run_as_it_is(files, monkeypatch):
    spec, weights = teachers.teacher().model
    pruned = {key: array[:-1] if array.ndim == 4 else array for key, array in weights.items()}
    monkeypatch.setattr("oneflow_face.weights.open.read_onnx_resnet", lambda *_: (spec, pruned))
    teacher = open_teacher(Settings(teacher=files["onnx"], device="cpu"))
    image = np.full((1, 20, 20, 3), 255, np.uint8)
    assert teacher.model(image)[0] == pytest.approx(MATRIX.sum(0), abs=1e-3)


def test_bad_teachers_are_refused_before_the_run_begins(files, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    own = {"network": "tests.models.own_networks:Staged", "net_blocks": None, "max_steps": 1}
    train_here(old, **own)
    refused = {
        "teacher: .*absent does not exist": {"teacher": str(tmp_path / "absent")},
        "not finite": {"teacher": write_onnx(tmp_path / "nan.onnx", MATRIX * np.nan)},
        "teacher_bgr": {"teacher": files["ours"], "teacher_bgr": True},
        "not run unasked": {"teacher": str(old)},
    }
    for said, settings in refused.items():
        with pytest.raises(UserError, match=said):
            train_here(new, **settings)
    assert not new.exists()
    with pytest.raises(UserError, match="would replace it"):
        train_here(old, **own, teacher=str(old), overwrite=True)
    train_here(new, **own, teacher=str(old), model_load_dir=str(old))
    assert logged(new)[1]["teacher_loss"] < 1e-6


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_take_the_steps_of_one(files, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    faces = tiny.write_faces(tmp_path / "faces", 6, 2, {3: lambda _image: b"no image"})
    settings = tiny.TINY | {"ofrecord_path": faces, "teacher": files["onnx"], "total_steps": 4}
    settings |= {"network": "tests.models.own_networks:Staged", "net_blocks": None, "lr": 0.001}
    one, two, resumed = (tmp_path / name for name in ("one", "two", "resumed"))
    counted = {"use_synthetic_data": False, "num_classes": None, "num_image": None}
    train_here(one, **settings | {"batch_size": 8}, **counted)
    settings |= {"device_num_per_node": 2, "checkpoint_every": 2}
    run_job(train, Settings(**settings, output=str(two)), {})
    start = str(two / "checkpoints" / "step-2")
    run_job(train, Settings(**settings, output=str(resumed), resume=start), {})

    assert_same_state(resumed, two, 4)
    found, expected = (saved_arrays(run, 4)[f"velocity.{PROJECTION}"] for run in (two, one))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert logged(two)[4]["teacher_loss"] == pytest.approx(logged(one)[4]["teacher_loss"], 1e-4)
