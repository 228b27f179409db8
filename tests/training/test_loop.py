"""What an ordinary step leaves out, and a stop that comes during validation."""

from itertools import pairwise
from unittest import mock

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.data.formats.pairs import write_bin
from oneflow_face.demo.faces import draw_face
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.torch.engine import TorchEngine
from oneflow_face.launch.launcher import run_job
from oneflow_face.launch.result import StoppedError
from oneflow_face.training.job import train
from oneflow_face.weights.run_files import readable_manifests
from tests.conftest import ROOT
from tests.training import tiny
from tests.training.faults import before_each_step


def stop_in_validation(settings, context, arguments):
    """The last rank is asked to stop in the first batch that it embeds after that step."""
    steps, late, embed = [0], [], TorchEngine.embed

    def watched(engine, images):
        if steps[-1] == arguments["step"] and context.rank == context.size - 1:
            context.stop.set()
            late.append(images)
            assert len(late) <= 2, "it went on past that batch and its mirror image"
        return embed(engine, images)

    with (
        before_each_step(lambda batch: steps.append(batch.step)),
        mock.patch.object(TorchEngine, "embed", watched),
    ):
        return train(settings, context, {})


def count_messages(settings, context, _arguments):
    """Returns how many messages of the control plane rank 0 has had before each step."""
    with mock.patch.object(context.group, "receive", wraps=context.group.receive) as receive:
        counts = []
        with before_each_step(lambda _: counts.append(receive.call_count)):
            train(settings, context, {})
    return {"counts": counts}


def test_an_ordinary_step_uses_no_control_plane(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    job = tiny.SYNTHETIC | {"total_steps": 8, "log_every": 5, "lr_schedule": "cosine"}
    job["num_image"] = 400
    settings = Settings(**job, device_num_per_node=2, output=str(tmp_path))
    counts = run_job(count_messages, settings, {})["counts"]
    assert [later - earlier for earlier, later in pairwise(counts)] == [0, 0, 0, 0, 1, 0, 0]


def here(job, settings, arguments):
    return job(settings, RankContext(), arguments)


def scores(run):
    return {each.step: each.score for each in readable_manifests(run).values()}


@pytest.mark.parametrize(
    ("ranks", "step"), [(1, 2), (1, 4), pytest.param(2, 2, marks=pytest.mark.slow)]
)
def test_a_stop_leaves_validation_and_resuming_makes_it_up(tmp_path, monkeypatch, ranks, step):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=":")
    pairs, whole, cut = tmp_path / "pairs.bin", tmp_path / "whole", tmp_path / "cut"
    write_bin(pairs, [draw_face(k // 3, k, 16) for k in range(12)], [True, False] * 3)
    given = tiny.SYNTHETIC | {"total_steps": 4, "device_num_per_node": ranks, "nrof_folds": 1}
    given |= {"val_targets": [str(pairs)], "val_every": 2, "val_batch_size": 3}
    launch = here if ranks == 1 else run_job

    expected = launch(train, Settings(**given, output=str(whole)), {})
    result = launch(stop_in_validation, Settings(**given, output=str(cut)), {"step": step})
    assert (result["outcome"], result["step"]) == ("stopped", step)
    assert scores(cut)[step] is None
    resumed = Settings(**given, output=str(cut), resume=True)
    if ranks == 1:
        with pytest.raises(StoppedError, match="nothing to save"):
            launch(stop_in_validation, resumed, {"step": 0})
    result = launch(train, resumed, {})

    assert (result["outcome"], result["scores"]) == ("finished", expected["scores"])
    assert scores(cut) == scores(whole)
    assert None not in scores(cut).values()
    assert (cut / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    tiny.assert_same_state(cut, whole, 4)
