"""The fast paths check themselves. Faults are planted in stand-ins for the compiler and the GPU."""

import logging
from functools import partial

import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.torch import self_check, step
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.head import Head
from oneflow_face.errors import UserError
from tests.distributed.threads import on_ranks
from tests.engines.torch import cuda_graphs
from tests.engines.torch.engines import Rig, differing

THREE_LAYERS = {"network": "tests.models.own_networks:Staged", "net_blocks": None}


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("oneflow_face"), "propagate", True)
    caplog.set_level(logging.INFO, "oneflow_face")
    return lambda: [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]


@pytest.fixture
def gpu(monkeypatch):
    cuda_graphs.pretend(monkeypatch)


@pytest.fixture(scope="module")
def eager():
    return Rig(**THREE_LAYERS).train(2).state()


def miscompile(monkeypatch, **faults):
    """A compiler that gets the functions or the modules of those names wrong."""

    def compile(function, **_):
        found = getattr(function, "__name__", type(function).__name__)
        return partial(faults[found], function) if found in faults else function

    monkeypatch.setattr(torch, "compile", compile)


def broken(function, *arguments, **keywords):
    function(*arguments, **keywords)
    raise OSError("no space left\nand a long story")


def unwritten_centres(update, storage, **rest):
    copied = storage.tensors | {"centres": storage.tensors["centres"].clone()}
    update(storage._replace(tensors=copied), **rest)


def unwritten_weights(commit, **arguments):
    weights = commit.__self__.flat.weights
    before, finite = weights.clone(), commit(**arguments)
    weights.copy_(before)
    return finite


def wrong_backward(block, x):
    y = block(x)
    return 2 * y - y.detach()


@pytest.mark.parametrize(
    ("name", "wrong", "said"),
    [
        ("Tanh", broken, "failed to compile (OSError: no space left)."),
        ("update", broken, "failed to compile (OSError: no space left)."),
        ("Tanh", lambda block, x: block(x) * 1.01, "on stage 4's output, by 1%"),
        ("Tanh", wrong_backward, "on stage 4's input's gradient, by 100%"),
        ("Tanh", lambda block, x: block(x) * torch.nan, "on stage 4's output"),
        ("update", lambda _, **rest: None, "on the change of the head's"),
        ("update", unwritten_centres, "on the change of the head's centres, by 100%"),
        ("_update_backbone", unwritten_weights, "on the change of the weights, by 100%"),
        ("_update_backbone", lambda _, counts, **rest: counts[0] == 0, "on the loss"),
    ],
)
def test_bad_compiled_code_gives_one_line_and_only_its_part_runs_eagerly(
    monkeypatch, warnings, eager, name, wrong, said
):
    miscompile(monkeypatch, **{name: wrong})
    rig = Rig(**THREE_LAYERS, graph=True).train(2)
    part = {"Tanh": "backbone", "update": "head", "_update_backbone": "optimiser"}[name]
    (line,) = warnings()
    assert said in line
    assert f"Running the {part} eagerly" in line
    assert rig.engine.description.endswith(f"graph mode, eager {part}")
    assert not differing(rig.state(), eager)


@pytest.mark.parametrize(
    ("faults", "lines", "mode"),
    [
        ({"Tanh": wrong_backward, "update": unwritten_centres}, 2, "eager backbone, eager head"),
        ({"update": broken, "_update_backbone": broken}, 1, "eager head, eager optimiser"),
        ({"Tanh": broken, "update": broken, "_update_backbone": broken}, 1, "fp32, eager"),
    ],
)
def test_one_bad_part_hides_no_other(monkeypatch, warnings, eager, faults, lines, mode):
    miscompile(monkeypatch, **faults)
    rig = Rig(**THREE_LAYERS, graph=True).train(2)
    assert len(warnings()) == lines
    assert rig.engine.description.endswith(mode)
    assert not differing(rig.state(), eager)


def test_a_fault_that_needs_two_compiled_parts_drops_all(monkeypatch, eager):
    def with_a_compiled_head(commit, **arguments):
        if "head" in commit.__self__.hardware.eager:
            return commit(**arguments)
        return unwritten_weights(commit, **arguments)

    miscompile(monkeypatch, _update_backbone=with_a_compiled_head)
    rig = Rig(**THREE_LAYERS, graph=True).train(2)
    assert rig.engine.description.endswith("fp32, eager")
    assert not differing(rig.state(), eager)


def test_the_rest_is_still_replayed_beside_an_eager_head(gpu, monkeypatch):
    miscompile(monkeypatch, update=unwritten_centres)
    rig = Rig(**THREE_LAYERS, graph=True, cuda_graphs=True)
    assert rig.engine.description.endswith("graph mode, eager head, CUDA graphs")


def test_compiled_code_that_there_is_no_room_to_check_is_refused(gpu, monkeypatch):
    update = Head.update

    def frugal_only(head, saved, **scalars):
        if head._hardware.eager:
            raise torch.OutOfMemoryError
        update(head, saved, **scalars)

    monkeypatch.setattr(Head, "update", frugal_only)
    with pytest.raises(UserError, match=r"out of memory.*Lower batch_size"):
        Rig(**THREE_LAYERS, graph=True)


def test_the_peak_memory_is_forgotten_after_the_last_trial_step(gpu, monkeypatch):
    events, launch = [], step.Step._launch
    monkeypatch.setattr(step.Step, "_launch", lambda *all: events.append("step") or launch(*all))
    monkeypatch.setattr(Hardware, "forget_peak_memory", lambda _self: events.append("forget"))
    Rig(**THREE_LAYERS, graph=True)
    assert events[-2:] == ["step", "forget"]


def test_backward_never_leaves_the_calling_thread(gpu):
    """On a GPU it would, and cuDNN would tune its kernels again inside the capture."""
    rig, allowed = Rig(**THREE_LAYERS), []
    parameter = rig.engine._step.flat.slots[0].parameter
    parameter.register_hook(lambda _: allowed.append(torch.autograd.is_multithreading_enabled()))
    rig.train(1)
    assert allowed == [False]
    assert torch.autograd.is_multithreading_enabled()


def test_a_fault_on_one_rank_sends_every_rank_the_same_way(gpu, monkeypatch):
    def choose(context):
        made = Rig(**THREE_LAYERS, cuda_graphs=False).engine._step
        made.hardware.graph = True
        if context.rank == 1:
            pack = made.head._pack
            made.head._pack = lambda *all: pack(*all) if "head" in made.hardware.eager else 1 / 0
        self_check.choose_path(made, context.group)
        return str(made.hardware)

    monkeypatch.setattr(self_check._Trial, "_stages", lambda _self: {})
    monkeypatch.setattr(self_check._Trial, "_disagreement", lambda *_: None)
    assert on_ranks(2, choose) == ["CPU, fp32, graph mode, eager head"] * 2


@pytest.mark.parametrize(
    "recipe",
    [
        {"sample_rate": 0.5, "loss": "adaface", "optimizer": "adamw", "head_storage": "bf16"},
        {"gradient_acc": 2, "sub_centres": 2, "clip_grad_norm": 1, "loss": "arcface"},
        {"optimizer": "muon", "network": "slim", "net_blocks": None},
    ],
    ids=["sampled", "full", "muon"],
)
def test_replayed_steps_give_the_plain_steps_bits(gpu, warnings, caplog, recipe):
    plain, replayed = (Rig(**recipe, graph=on, cuda_graphs=on) for on in (False, True))
    assert "graph=False skips it" in caplog.text
    assert replayed.engine.description.endswith("CUDA graphs")
    assert not differing(replayed.state(), plain.state())
    cuda_graphs.Graph.replays = 0
    for batch in plain.batches(9):
        rates = Rates(1e-3 / batch.step, 1e-2 / batch.step, batch.step / 9, batch.step <= 3)
        for rig in (plain, replayed):
            with cuda_graphs.Watched():
                rig.engine.step(batch, rates)
            if batch.step == 6:
                rig.engine.embed(batch.images)
    # The first step, and those after the thaw and the validation, run before they are recorded.
    assert cuda_graphs.Graph.replays == 6
    assert not differing(replayed.state(), plain.state())
    assert replayed.engine.read_stats() == plain.engine.read_stats()
    assert not warnings()


def read_back(monkeypatch):
    update = Head.update

    def if_finite(head, saved, **scalars):
        if scalars["finite"]:
            update(head, saved, **scalars)

    monkeypatch.setattr(Head, "update", if_finite)


def bake_in_the_rate(monkeypatch):
    launch = step.Step._launch

    def baked(self, inputs, frozen):
        rate = torch.full((), float(inputs.head_lr.numpy()))
        launch(self, inputs._replace(head_lr=rate), frozen)

    monkeypatch.setattr(step.Step, "_launch", baked)


@pytest.mark.parametrize(
    ("plant", "said"), [(read_back, "failed to record"), (bake_in_the_rate, "disagrees")]
)
def test_a_bad_replay_gives_one_line_and_the_plain_result(
    gpu, monkeypatch, warnings, eager, plant, said
):
    plant(monkeypatch)
    rig = Rig(**THREE_LAYERS, graph=True).train(2)
    (line,) = warnings()
    assert line.startswith(f"The replay of CUDA graphs {said}")
    assert rig.engine.description.endswith("graph mode")
    assert not differing(rig.state(), eager)


@pytest.mark.parametrize("sound", [True, False])
def test_the_small_step_of_doctor_records_cuda_graphs(gpu, monkeypatch, sound):
    monkeypatch.setattr(self_check, "_SMALL", self_check._SMALL | THREE_LAYERS)
    if not sound:
        read_back(monkeypatch)
    ok, said = self_check.try_small_step(Settings(), Hardware(torch.device("cpu"), graph=True))
    assert (ok, cuda_graphs.Graph.replays > 0) == (sound, sound)
    assert ("CUDA graphs)" if sound else "CUDA graphs failed to record") in said


@pytest.mark.parametrize(
    ("changes", "replay_seconds", "kept"),
    [
        ({}, 0.5, True),
        ({}, 1.029, True),
        ({}, 1.031, False),
        ({"cuda_graphs": True}, 2, True),
        ({"cuda_graphs": False}, 0.5, False),
        ({"activation_checkpointing": True}, 0.5, False),
    ],
)
def test_auto_keeps_the_replay_unless_it_is_over_3_percent_slower(
    gpu, monkeypatch, changes, replay_seconds, kept
):
    measure = self_check._Trial.seconds

    def seconds(self, replayed):
        assert measure(self, replayed=replayed) > 0
        return replay_seconds if replayed else 1

    monkeypatch.setattr(self_check, "_TIMED_STEPS", 1)
    monkeypatch.setattr(self_check._Trial, "seconds", seconds)
    assert (
        Rig(**THREE_LAYERS, graph=True, **changes).engine.description.endswith("CUDA graphs")
        == kept
    )


def test_an_extra_tile_of_padding_changes_no_bit():
    plain, padded = (Rig(**THREE_LAYERS, sample_rate=0.5) for _ in range(2))
    padded.engine._step._tiles = 2
    assert not differing(padded.train().state(), plain.train().state())
