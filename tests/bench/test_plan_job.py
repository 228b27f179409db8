"""`plan` beyond a rank's memory, against what real runs do."""

import json

import pytest

from oneflow_face.bench.job import bench
from oneflow_face.bench.plan import on_ranks, plan_job
from oneflow_face.cli.app import main
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.system.gpus import gpu_memory
from oneflow_face.training.memory.plan import HEAD
from tests.training import tiny

MIB, GIB = 2**20, 2**30
TIMING = {"steps": 1, "warm_up": 1}


def settings_of(**changes):
    return Settings(**tiny.SYNTHETIC | changes)


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.safetensors"))


@pytest.fixture
def plan(capsys):
    def run(*words):
        with pytest.raises(SystemExit) as ending:
            main(["plan", *words])
        printed = capsys.readouterr()
        assert ending.value.code == 0, printed.err
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return run


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run = tmp_path_factory.mktemp("trained")
    tiny.train_here(run, total_steps=1)
    return run


@pytest.fixture(autouse=True)
def no_peak_of_arithmetic(monkeypatch):
    monkeypatch.setattr("oneflow_face.bench.torch.workloads._peak_flops", lambda hardware: 1e9)


def test_500_million_classes_fit_8_gpus_only_with_a_rowwise_head_in_bf16(plan):
    job = ["glint360k_r100", "num_classes=500_000_000", "device_num_per_node=8", "device=cuda"]
    job += ["head_storage=bf16", "--memory", "81559MiB", "--json"]
    rowwise, usual = plan(*job, "head_optimizer=rowwise"), plan(*job)
    assert rowwise["fits"]
    assert rowwise["complete"]
    assert rowwise["parts_mb"][HEAD] == pytest.approx(62_500_000 * 1024 / MIB, rel=0.01)
    assert not usual["fits"]
    assert any(line.startswith("head_optimizer=rowwise") for line in usual["remedies"])


def test_50_million_classes_on_four_nodes_need_no_addresses(plan):
    job = ["glint360k_r100", "num_classes=50_000_000", "num_nodes=4", "device_num_per_node=8"]
    job += ["device=cuda", "num_image=409_600_000", "--speed", "40000", "--host-memory"]
    result = plan(*job, "256GiB", "--json")
    assert (result["nodes"], result["ranks"], result["steps"]) == (4, 32, 20 * 100_000)
    assert result["hours"] == pytest.approx(20 * 409_600_000 / 40_000 / 3600)
    assert round(result["checkpoint_mb"] / 1024) == 191
    assert result["stop_mb_per_s"] == pytest.approx(result["checkpoint_mb"] / 120)
    assert result["host_fits"]
    text = plan(*job, "8GiB")
    assert "does not fit in 8.0 GiB of host memory" in text
    assert "Never measured: NCCL, the framework and all temporaries, on a GPU" in text


@pytest.mark.skipif(bool(gpu_memory(0)), reason="there is a GPU")
def test_memory_without_a_gpu_here_plans_for_gpus_and_says_so(plan):
    job = ["speed", "network=y1", "graph=False", "--memory", "24GiB"]
    assert "this plan is for GPUs. Add device=cpu" in plan(*job)
    assert plan(*job, "--json")["device"] == "cuda"
    assert plan(*job, "device=cpu", "--json")["device"] == "cpu"


@pytest.mark.parametrize(
    "head",
    [{}, {"head_optimizer": "rowwise", "head_storage": "bf16"}, {"head_optimizer": "plain"}],
    ids=str,
)
def test_steps_and_disk_are_those_of_a_real_run(tmp_path, head):
    job = {"num_classes": 50_000, "num_image": 10, "num_epoch": 1, "checkpoint_every": 1} | head
    planned = plan_job(settings_of(**job, keep_checkpoints=2))
    steps = tiny.train_here(tmp_path, **job, keep_checkpoints=3)["step"]
    assert planned["steps"] == steps == 3
    checkpoint = bytes_in(tmp_path / "checkpoints" / "step-3")
    assert planned["checkpoint_mb"] * MIB == pytest.approx(checkpoint, rel=0.02)
    # Two that are kept, and a third before the oldest goes.
    assert planned["disk_mb"] * MIB == pytest.approx(bytes_in(tmp_path), rel=0.02)


def test_the_datas_own_counts_beat_num_image_and_staging_takes_a_nodes_memory(tmp_path):
    faces = tiny.write_faces(tmp_path / "faces", 8, 2)
    job = {"use_synthetic_data": False, "ofrecord_path": faces, "stage_dir": str(tmp_path / "ram")}
    planned = plan_job(settings_of(**job, num_image=4000))
    assert planned["steps_per_epoch"] == 4
    part = tmp_path / "faces" / "train" / "part-00000"
    assert planned["node_parts_mb"]["staged data"] * MIB == part.stat().st_size
    assert planned["page_cache_mb"] == 0
    unstaged = plan_job(settings_of(**job | {"stage_dir": None}))
    assert unstaged["page_cache_mb"] * MIB == part.stat().st_size


def test_a_staged_copy_of_data_that_is_elsewhere_is_never_counted_as_nothing(tmp_path):
    job = {"use_synthetic_data": False, "stage_dir": str(tmp_path), "image_size": 112}
    with pytest.raises(UserError, match=r"stage_dir.*num_image"):
        plan_job(settings_of(**job, num_image=None))
    planned = plan_job(settings_of(**job, num_image=1_000_000))
    assert 8e9 < planned["node_parts_mb"]["staged data"] * MIB < 16e9  # Crops take up to 8 kB.


def test_an_unknown_length_is_not_guessed():
    settings = settings_of(use_synthetic_data=False, num_image=None)
    assert plan_job(settings)["steps"] is None
    assert plan_job(settings.changed(total_steps=9, max_steps=7))["steps"] == 7
    with pytest.raises(UserError, match="Give num_image"):
        plan_job(settings, speed="100")


def test_the_classes_that_a_grown_head_keeps_are_counted(tmp_path, trained):
    job = {"use_synthetic_data": False, "ofrecord_path": tiny.write_faces(tmp_path / "few", 4, 2)}
    settings = settings_of(**job, num_classes=None, model_load_dir=str(trained))
    assert plan_job(settings)["num_classes"] == 4
    assert plan_job(settings.changed(head_init="keep", same_labels=True))["num_classes"] == 11


def test_a_teacher_is_counted_and_timed_or_named_as_unused(trained, messages):
    settings = settings_of(teacher=str(trained))
    taught, alone = plan_job(settings), plan_job(settings_of())
    assert taught["total_mb"] - alone["total_mb"] == pytest.approx(taught["parts_mb"]["teacher"])
    weights = (trained / "model.safetensors").stat().st_size
    assert 0.9 * weights < taught["parts_mb"]["teacher"] * MIB < 2 * weights
    assert bench(settings, RankContext(), TIMING)["with_teacher"]
    assert not bench(settings, RankContext(), TIMING | {"only": "head"})["with_teacher"]
    assert "teacher has no effect with --only head" in messages.text
    with pytest.raises(UserError, match="the baseline has no teacher"):
        bench(settings, RankContext(), TIMING | {"baseline": True})


def test_hours_come_from_a_benchmark_of_the_same_job_only(tmp_path):
    settings, file = settings_of(total_steps=900), tmp_path / "bench.json"
    measured = bench(settings, RankContext(), TIMING)
    file.write_text(json.dumps(measured), "utf-16")  # As PowerShell's > writes it.
    hours = plan_job(settings, speed=str(file))["hours"]
    assert hours == pytest.approx(900 * measured["step_ms"] / 3_600_000)
    with pytest.raises(UserError, match="ranks is 1 there and 4 here"):
        plan_job(on_ranks(settings, 4), speed=str(file))
    with pytest.raises(UserError, match="only one of them is on GPUs"):
        plan_job(settings.changed(device="cuda"), speed=str(file))
    for text, cause in [(json.dumps(measured | {"part": "head"}), "only the head"), ("[]", "no ")]:
        file.write_text(text)
        with pytest.raises(UserError, match=cause):
            plan_job(settings, speed=str(file))


@pytest.mark.parametrize("speed", ["0", "-3", "nan", "inf", "4,000", ""])
def test_a_speed_that_is_none_is_refused(speed):
    with pytest.raises(UserError, match="images a second"):
        plan_job(settings_of(), speed=speed)
