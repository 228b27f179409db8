import json

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.training.job import train
from tests.engines.torch.engines import TINY


def test_a_trace_covers_just_the_steps_asked_for_with_named_ranges(tmp_path):
    run = {"use_synthetic_data": True, "batch_size": 4, "total_steps": 5, "output": str(tmp_path)}
    train(Settings(**TINY, **run, profile_start=2, profile_stop=3), RankContext(), {})
    (path,) = (tmp_path / "profile").iterdir()
    names = [event.get("name") for event in json.loads(path.read_text())["traceEvents"]]
    assert path.name == "steps-2-3-rank-0.json"
    assert (names.count("data"), names.count("head")) == (2, 4)
    assert "backbone" in names
