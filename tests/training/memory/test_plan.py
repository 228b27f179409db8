import json
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from oneflow_face.config.load import load_settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.torch.backbone.footprint import footprint
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.step import build_head
from oneflow_face.errors import UserError
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import ModelSpec
from oneflow_face.system.gpus import gpu_memory
from oneflow_face.system.resources import memory_limits, parse_size
from oneflow_face.training.memory import check as memory_check
from oneflow_face.training.memory.check import certain_plan, check_memory, with_backbone
from oneflow_face.training.memory.node import node_parts
from oneflow_face.training.memory.plan import HEAD, MARGIN, NCCL

GIB = 2**30
SMALL = ["network=y1", "image_size=32", "graph=False", "device=cpu"]


def settings_of(*words):
    return load_settings("speed", [*SMALL, *words])


def plan_of(classes, *words):
    return with_backbone(certain_plan(settings_of(*words), classes, 0))


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["head_storage=bf16"],
        ["optimizer=adamw", "sub_centres=3"],
        ["head_optimizer=rowwise", "head_storage=bf16", "sub_centres=2"],
        ["head_optimizer=plain", "optimizer=adamw"],
        ["head_optimizer=same", "optimizer=muon"],
    ],
)
def test_the_heads_part_is_what_a_real_head_allocates(words):
    head = build_head(
        settings_of(*words), Shard(0, 507), Hardware(torch.device("cpu")), Collectives()
    )
    allocated = sum(
        tensor.nbytes for tensor in [head.centres, head._storage.frozen, *head.state.values()]
    )
    assert plan_of(507, *words).device_parts()[HEAD] == allocated


def test_the_footprint_matches_a_backbone_that_really_runs():
    spec, storages = ModelSpec(network="r18", image_size=32), {}
    backbone = build_backbone(spec)

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with FlopCounterMode(display=False) as counter, hooks:
        backbone(torch.randn(3, 3, 32, 32)).sum().backward()
    for tensor in backbone.state_dict().values():
        storages.pop(tensor.data_ptr(), None)
    found = footprint(spec)
    assert 3 * found.flops == counter.get_total_flops()
    assert 3 * 4 * found.saved == pytest.approx(sum(storages.values()), rel=0.02)
    assert found.saved_checkpointed < found.saved_compiled < found.saved


def test_only_a_split_head_shrinks_with_more_ranks():
    alone = plan_of(10**6).device_parts()[HEAD]
    split = plan_of(10**6, "device_num_per_node=4").device_parts()[HEAD]
    assert split == pytest.approx(alone / 4, rel=1e-4)
    assert plan_of(10**6, "device_num_per_node=4", "model_parallel=0").device_parts()[HEAD] == alone


def test_what_is_sent_does_not_depend_on_the_classes():
    plan = plan_of(1000, "device_num_per_node=2", "batch_size=10", "embedding_size=64")
    assert plan.sent() == replace(plan, num_classes=10**7).sent()
    assert plan.sent()["embeddings"] == 10 * 64 * 4
    assert plan.sent()["backbone's gradient"] == 4 * plan.backbone.parameters
    assert not any(plan_of(1000).sent().values())


def test_the_most_classes_fit_and_one_more_does_not():
    plan = plan_of(1000, "head_storage=bf16")
    most = plan.most_classes(24 * GIB)
    assert replace(plan, num_classes=most).total <= 24 * GIB
    assert replace(plan, num_classes=most + 1).total > 24 * GIB
    assert plan.most_classes(1000) == 0


def test_the_ranks_of_a_node_share_its_memory_and_the_refusal_names_what_helps(monkeypatch):
    monkeypatch.setattr(memory_check, "host_memory", lambda: 8 * GIB)
    settings = settings_of("model_parallel=0", "device_num_per_node=2")
    check_memory(settings, 10**6, 0, RankContext(local_size=1))
    with pytest.raises(UserError, match=r"(?s)model_parallel=True.*head_storage=bf16.*3 ranks"):
        check_memory(settings, 10**6, 0, RankContext(local_size=2))
    check_memory(settings_of("memory_check=False"), 10**9, 0, RankContext())


def test_a_gpu_is_judged_by_its_own_memory(monkeypatch):
    monkeypatch.setattr(memory_check, "gpu_memory", lambda index: 16 * GIB)
    check_memory(settings_of("device=cuda"), 3 * 10**6, 0, RankContext(local_size=8))
    with pytest.raises(UserError, match=r"38\.2 GiB is for its 10,000,000 .* GPU has 16\.0 GiB"):
        check_memory(settings_of("device=cuda"), 10**7, 0, RankContext())


def test_on_oneflow_only_the_certain_state_counts():
    assert plan_of(1000, "engine=oneflow").backbone is None
    with pytest.raises(UserError, match="needs over") as refusal:
        check_memory(settings_of("engine=oneflow"), 2 * 10**9, 0, RankContext())
    assert "bf16" not in str(refusal.value)


def test_limits_of_parent_cgroups_count_in_both_versions(tmp_path):
    files = {
        "proc/self/cgroup": "4:memory:/job\n1:cpu:/other\n0::/pod/box\n",
        "sys/fs/cgroup/memory/job/memory.limit_in_bytes": "7\n",
        "sys/fs/cgroup/pod/box/memory.max": "max\n",
        "sys/fs/cgroup/pod/memory.max": "5\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory_limits(tmp_path) == [7, 5]


def test_sizes_need_a_unit():
    assert {parse_size(text) for text in ("1.5GiB", "1.5 gib", "1.5g", "1536MiB")} == {3 * GIB // 2}
    for text in ("24", "", "-1G", "lots"):
        with pytest.raises(UserError, match="24GiB"):
            parse_size(text)


@pytest.mark.parametrize(
    ("sold_as", "mib"), [("80GB", 81_559), ("141 GB", 143_771), ("24gb", 23_034), ("16GB", 15_360)]
)
def test_the_size_on_a_gpus_box_is_no_more_than_nvidia_smi_shows(sold_as, mib):
    assert 0.93 * (mib << 20) < parse_size(sold_as) <= mib << 20


def test_gpus_get_a_margin_and_several_get_room_for_nccl():
    job = ["device=cuda", "model_parallel=False", "batch_size=2", "embedding_size=8"]
    alone, pair = plan_of(1000, *job), plan_of(1000, *job, "device_num_per_node=2")
    assert pair.total - alone.total == pytest.approx(1.03 * 1.5 * GIB, rel=0.001)
    margin = alone.device_parts()[MARGIN]
    assert margin == pytest.approx(0.03 * (alone.total - margin))
    assert not {MARGIN, NCCL} & plan_of(1000, "device_num_per_node=2").device_parts().keys()


def test_every_rank_with_a_gpu_has_compile_workers_of_its_own():
    eager = plan_of(1000, "device=cuda", "device_num_per_node=8")
    extra = sum(node_parts(eager.changed(graph=True)).values()) - sum(node_parts(eager).values())
    assert extra == GIB + 8 * 580 * 2**20


def test_plan_needs_neither_the_presets_data_nor_a_gpu(program):
    words = ["device=cuda", "--ranks", "8", "--memory", "24GiB", "--json"]
    plan = json.loads(program("plan", "glint360k_mbf", *words).stdout)
    assert plan["classes_per_rank"] == 45_029
    assert plan["fits"]
    assert plan["most_classes"] > 8 * 4_000_000


def test_train_refuses_before_it_makes_a_run_folder(program, tmp_path):
    words = [*SMALL, "num_classes=2_000_000_000", f"output={tmp_path / 'run'}"]
    assert "head_storage=bf16" in program("train", "speed", *words, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_plan_is_within_15_percent_of_measured_memory(program):
    words = [*SMALL, "num_classes=300_000", "sample_rate=0.1", "batch_size=32", "--json"]
    measured = json.loads(program("bench", "speed", *words, "--steps", "2").stdout)
    planned = json.loads(program("plan", "speed", *words).stdout)
    assert planned["step_mb"] == pytest.approx(measured["peak_memory_mb"], rel=0.15)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_driver_and_torch_agree_on_a_gpus_size():
    assert gpu_memory(0) == pytest.approx(torch.cuda.mem_get_info(0)[1], rel=0.02)


def test_a_backbone_that_needs_values_gets_the_certain_plan(tmp_path, monkeypatch):
    (tmp_path / "moody.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self, embedding_size, image_size):\n"
        "        super().__init__(3, embedding_size)\n"
        "    def forward(self, x):\n"
        "        return super().forward(x.mean((2, 3))) * x.max().item()\n"
    )
    monkeypatch.chdir(tmp_path)
    assert plan_of(1000, "network=moody:Net").backbone is None
    assert plan_of(1000, "network=vit_t").backbone.saved > 0


def test_winograds_scratch_is_counted_only_where_that_path_runs():
    fp32 = plan_of(100, "network=r18", "precision=fp32")
    scratch = 4 * fp32.backbone.winograd_scratch
    assert scratch > 4 * 36 * 512 * 512  # The transformed filters of the widest layer.
    for plan, counted in [
        (fp32, scratch),
        (replace(fp32, value_bytes=2), 0),
        (replace(fp32, device="cuda"), 0),
    ]:
        without = replace(plan, backbone=replace(plan.backbone, winograd_scratch=0))
        assert plan.total - without.total == counted


def test_the_heads_traffic_counts_its_temporaries_too():
    plan = plan_of(10**6, "sample_rate=0.1", "precision=fp32", "batch_size=128")
    # A centre has 2 KiB, its velocity 2, its direction and gradient 2 each, and its logits 0.5.
    forward, update = 2 * 2 + 3 * 2 + 5 * 0.5, 3 * (2 + 2 + 2 + 0.5)
    assert plan.head_traffic() == 10**5 * (forward + update) * 1024
