"""What is decided from the GPUs that a rank finds, with stand-ins for them."""

from concurrent.futures import ThreadPoolExecutor
from socket import socketpair

import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch import device as hardware
from oneflow_face.engines.torch import engine
from oneflow_face.engines.torch.collectives import join
from oneflow_face.engines.torch.device import Hardware, missing_for_graph_mode, open_hardware
from oneflow_face.errors import UserError
from oneflow_face.training.memory import check as memory_check
from oneflow_face.training.memory.check import certain_plan, check_memory, with_backbone


def refusals_of_two_ranks(work):
    names, (first, second) = ["rank 0", "rank 1"], socketpair()
    groups = Group(0, names, {1: first}), Group(1, names, {0: second})
    with first, second, ThreadPoolExecutor(2) as pool:
        errors = [pool.submit(work, RankContext(group, local_rank=group.rank)) for group in groups]
        errors = [future.exception() for future in errors]
    assert all(isinstance(error, UserError) for error in errors), errors
    return {str(error).partition(". ")[0] for error in errors}


def test_a_node_that_finds_no_gpu_is_named_before_gloo_waits_for_nccl():
    devices = torch.device("cuda"), torch.device("cpu")
    said = refusals_of_two_ranks(lambda context: join(context, devices[context.rank], Phases()))
    assert said == {"rank 1 differs: the device is 'cpu' there and 'cuda' on rank 0"}


def test_gradients_with_a_loss_scale_are_never_added_to_those_without(monkeypatch):
    found = [Hardware(torch.device("cpu"), dtype) for dtype in (torch.bfloat16, torch.float16)]
    monkeypatch.setattr(engine, "open_hardware", lambda _settings, rank, _size: found[rank])
    monkeypatch.setattr(engine, "join", lambda *_: None)
    said = refusals_of_two_ranks(
        lambda context: engine.TorchEngine.open(Settings(), None, context, None)
    )
    assert said == {"rank 1 differs: the use of fp16 is True there and False on rank 0"}


def test_a_gpu_that_is_too_old_for_triton_runs_eagerly(monkeypatch):
    monkeypatch.setattr("pathlib.Path.exists", lambda _path: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device: (6, 1))
    missing = missing_for_graph_mode(torch.device("cuda"))
    monkeypatch.undo()
    assert "compute capability 7.0" in missing


@pytest.mark.parametrize("local_rank", [0, 3])
def test_every_rank_counts_the_missing_gpus_alike(monkeypatch, local_rank):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(UserError, match=r"4 rank.* torch sees 2"):
        check_memory(Settings(), 10, 10, RankContext(local_rank=local_rank, local_size=4))


@pytest.mark.parametrize(
    ("generation", "changes", "mode"),
    [
        (7, {"head_storage": "bf16"}, "graph mode, eager head"),
        (7, {"precision": "bf16"}, "eager"),
        (7, {"precision": "fp16"}, "graph mode"),
        (8, {"precision": "bf16", "head_storage": "bf16"}, "graph mode"),
    ],
)
def test_what_an_old_gpu_leaves_eager_is_said_and_planned(monkeypatch, generation, changes, mode):
    settings = Settings(network="y1", image_size=32, **changes)
    monkeypatch.setattr(hardware, "generation", lambda _device: generation)
    monkeypatch.setattr(hardware, "missing_for_graph_mode", lambda _device: None)
    assert str(open_hardware(settings, 0, 1)).endswith(f", {mode}")

    def planned(generation, **more):
        monkeypatch.setattr(memory_check, "gpu_generations", lambda: [generation])
        on_gpu = settings.model_copy(update={"device": "cuda", **more})
        parts = with_backbone(certain_plan(on_gpu, 10**6, 0)).device_parts()
        del parts["safety margin"]  # It is a share of the others.
        return parts

    eager, compiled = planned(8, graph=False), planned(8)
    assert eager != compiled
    tiles = {"head: tiles": eager["head: tiles"]} if "head" in mode else {}
    assert planned(generation) == (eager if mode == "eager" else compiled | tiles)


def test_without_a_compiler_the_plan_counts_an_eager_step(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert not certain_plan(Settings(device="cpu"), 10, 0).compiles("backbone")
