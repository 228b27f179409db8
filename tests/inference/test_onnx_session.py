"""onnxruntime-gpu is imitated around real CPU sessions."""

from types import SimpleNamespace

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.inference import onnx_session
from oneflow_face.inference.detector_network import DetectorNetwork
from oneflow_face.inference.model import open_model
from oneflow_face.training.init.teacher import open_teacher
from oneflow_face.weights.source import ModelSource
from tests.inference.test_onnx_embedder import mean_colour_model

onnxruntime = pytest.importorskip("onnxruntime")

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"


@pytest.fixture
def machine(monkeypatch):
    """It has two GPUs, and CUDA starts only once its libraries are preloaded."""
    state = SimpleNamespace(
        built=[CUDA, CPU], has_libraries=True, loaded=False, asked=[], warnings=[]
    )

    class Session(onnxruntime.InferenceSession):
        def __init__(self, source, options, providers):
            super().__init__(source, options, providers=[CPU])
            state.asked += [each[1] for each in providers[:-1]]
            self.on_gpu = state.loaded and len(providers) > 1

        def get_providers(self):
            return [CUDA, CPU] if self.on_gpu else [CPU]

    def preload():
        state.loaded = state.has_libraries
        print("a message from onnxruntime")

    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: state.built)
    monkeypatch.setattr(onnxruntime, "preload_dlls", preload)
    monkeypatch.setattr(onnx_session, "visible_gpus", lambda: ["first", "second"])
    monkeypatch.setattr(
        onnx_session.log, "warning", lambda text, *a: state.warnings.append(text % a)
    )
    return state


def test_the_libraries_are_preloaded_and_stdout_stays_clean(machine, tmp_path, capsys):
    open_model(ModelSource(mean_colour_model(tmp_path)), device="cuda", local_rank=1)
    assert machine.asked == [{"device_id": 1, "cudnn_conv_algo_search": "EXHAUSTIVE"}]
    assert (machine.warnings, capsys.readouterr().out) == ([], "")


@pytest.mark.parametrize(
    ("built", "remedy"), [([CPU], "pip install onnxruntime-gpu"), ([CUDA, CPU], "CUDA version")]
)
def test_a_teacher_on_the_cpu_beside_a_gpu_is_named_with_the_remedy(
    machine, tmp_path, built, remedy
):
    machine.built, machine.has_libraries = built, False
    path = mean_colour_model(tmp_path)
    open_teacher(Settings(teacher=str(path), device="cpu"))
    assert not machine.warnings
    open_teacher(Settings(teacher=str(path)))
    (warning,) = machine.warnings
    assert f"{path} runs on the CPU" in warning
    assert remedy in warning
    with pytest.raises(UserError, match=remedy):
        open_model(ModelSource(path), device="cuda")


def test_the_detector_asks_for_no_exhaustive_search(machine, shared_data):
    DetectorNetwork(shared_data / "models" / "yunet_s_640_640.onnx")
    assert [each["cudnn_conv_algo_search"] for each in machine.asked] == ["HEURISTIC"] * 2
