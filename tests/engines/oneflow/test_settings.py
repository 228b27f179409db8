"""Settings that only matter on a GPU, as far as they can be followed without one."""

import json
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

# Mixed precision casts nothing on a CPU, which leaves the loss scale to be seen alone.
PROBE = """
import json
import numpy as np
from take_steps import *
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.oneflow.runtime import start_oneflow

settings = Settings(
    network="y1", net_blocks=(1, 1, 1, 1), image_size=16, embedding_size=8, batch_size=8,
    num_threads=1, clip_grad_norm=5, nccl_fusion_threshold_mb=7, nccl_fusion_max_ops=5,
    enable_fuse_model_update_ops=True, enable_fuse_add_to_output=True,
    cudnn_conv_heuristic_search_algo=False,
)
start_oneflow(settings, RankContext())
from oneflow.framework.session_context import GetDefaultSession
from oneflow_face.engines.oneflow.step import Stepper

shard, norms = Shard(0, CLASSES), []
for half in (False, True):
    chosen = settings.model_copy(update={"graph": half})
    stepper = Stepper(chosen, spec_from_settings(chosen), shard, CLASSES, "cpu", half)
    stepper.head.load_rows(0, {"centres": np.random.default_rng(0).random((CLASSES, 8), "f4")})
    stepper.step(make_batch(chosen, {}, shard, 0, 1), Rates(0.1, 0.1))
    velocities = stepper.backbone.velocity().values(), [stepper.head.rows(0, CLASSES)["velocity"]]
    norms.append([float(sum(np.square(v).sum() for v in group)) for group in velocities])
(graph,) = stepper._compiled.values()
fusion = GetDefaultSession().resource.collective_boxing_conf
print(json.dumps({
    "norms": norms,
    "scale": stepper.scaler.scale,
    "fusion": [fusion.nccl_fusion_threshold_mb, fusion.nccl_fusion_max_ops],
    "graph": {f.name: v for f, v in graph.config.proto.ListFields() if isinstance(v, bool)},
}))
"""


@pytest.fixture(scope="module")
def seen(oneflow_python):
    command = [oneflow_python, "-c", PROBE]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_oneflows_switches_reach_it(seen):
    assert seen["fusion"] == [7, 5]
    assert seen["graph"] == {
        "enable_auto_mixed_precision": True,
        "enable_fuse_model_update_ops": True,
        "enable_fuse_add_to_output": True,
        "cudnn_conv_heuristic_search_algo": False,
    }


def test_the_loss_scale_does_not_change_an_update(seen):
    assert seen["scale"] > 1
    assert seen["norms"][1] == pytest.approx(seen["norms"][0], rel=1e-3)
