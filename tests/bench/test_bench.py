import csv
import json

import pytest
import torch

from oneflow_face.bench import sweep
from oneflow_face.bench.job import bench
from oneflow_face.bench.loading import draw_jpegs, write_parts
from oneflow_face.bench.options import BenchOptions
from oneflow_face.cli.commands.bench import describe
from oneflow_face.config.load import load_settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import JobError, RankLostError, UserError
from oneflow_face.launch.result import StoppedError

TINY = ["network=y1", "net_blocks=1,1,1,1", "image_size=16", "embedding_size=16", "batch_size=4"]
TINY += ["num_classes=101", "graph=False", "precision=fp32", "device=cpu"]
BRIEF = ["--steps", "2", "--warm-up", "1"]


def tiny(*words):
    return load_settings("speed", [*TINY, *words])


def run(*words, **options):
    return bench(tiny(*words), RankContext(), {"steps": 2, "warm_up": 1, **options})


def test_the_whole_step_is_timed_in_parts_and_beside_the_baseline():
    result = run(baseline=True)
    assert result["images_per_s"] == pytest.approx(4000 / result["step_ms"])
    assert result["speedup"] == pytest.approx(result["baseline"]["step_ms"] / result["step_ms"])
    assert set(result["split_ms"]) == {"data", "backbone", "head"}
    assert result["timings"] == 2
    text = describe(result)
    assert "decoding images" in text
    assert "before the baseline" in text


def test_the_head_alone_comes_with_its_floor():
    result = run("sample_rate=0.5", only="head")
    assert result["floor_ms"] > 0
    assert result["gflops"] * result["step_ms"] * 1e6 == pytest.approx(6 * 50 * 4 * 16)


@pytest.mark.parametrize("only", ["head", None])
def test_a_simulated_rank_does_a_share_of_the_classes_for_the_global_batch(only):
    result = run("num_classes=100_000", "sub_centres=2", only=only, simulate_ranks=50)
    head_flops = 6 * (2 * 2000) * (50 * 4) * 16
    flops = result["gflops"] * result["step_ms"] * 1e6
    assert flops == pytest.approx(head_flops) if only else flops > head_flops
    assert result["ranks"] == 50
    assert "SIMULATED" in describe(result)


def test_the_loader_is_timed_on_the_configs_dataset_or_else_on_drawn_images(tmp_path):
    write_parts(tmp_path, 16, 101)
    words = ["batch_size=512", "decode_threads=1", "num_image=None", f"ofrecord_path={tmp_path}"]
    own = run(*words, "use_synthetic_data=False", only="data")
    drawn = run(*words[:2], only="data")
    assert own["source"] == str(tmp_path)
    assert drawn["source"].startswith("drawn")
    speeds = drawn["images_per_s"], drawn["bare_decode"]["images_per_s"]
    assert drawn["bare_decode_share"] == pytest.approx(speeds[0] / speeds[1])
    assert "bare decode" in describe(drawn)


def test_drawn_jpegs_are_as_large_as_face_crops():
    assert all(4000 < len(jpeg) < 8000 for jpeg in draw_jpegs(8, 112))


def test_a_stop_request_ends_the_benchmark():
    context = RankContext()
    context.stop.set()
    with pytest.raises(JobError, match="stopped"):
        bench(tiny(), context, {"only": "head"})


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        ([], {"only": "data", "baseline": True}, "does not apply"),
        (["engine=oneflow"], {"only": "head"}, "needs engine=torch"),
        (["device_num_per_node=2"], {"simulate_ranks": 4}, "one rank alone"),
        (["gradient_acc=2"], {"baseline": True}, "gradient_acc=1"),
        (["profile_start=1"], {}, "no profiler trace"),
    ],
)
def test_options_that_would_have_no_effect_are_refused(words, options, message):
    with pytest.raises(UserError, match=message):
        BenchOptions(**options).check(tiny(*words))


def test_a_preset_runs_on_two_ranks_without_its_data_and_leaves_no_files(program, tmp_path):
    words = [*TINY, "device_num_per_node=2", "--baseline", *BRIEF, "--json"]
    result = json.loads(program("bench", "glint360k_mbf", *words, cwd=tmp_path).stdout)
    assert result["images_per_s"] == pytest.approx(8000 / result["step_ms"])
    assert result["split_ms"]["communication"] > 0
    assert result["peak_memory_mb"] > 100
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sweep_has_a_row_for_a_head_that_is_too_large(program, tmp_path):
    words = [*TINY, "embedding_size=8192", "--sweep", "100,2000M", "--heads", "sampled", *BRIEF]
    done = program("bench", "speed", *words, "--only", "head", "--out", tmp_path)
    small, large = csv.DictReader((tmp_path / "sweep.csv").read_text().splitlines())
    assert (small["outcome"], small["sample_rate"]) == ("ok", "0.1")
    assert float(small["images_per_s"]) > 0
    assert large["outcome"] == "out of memory (by the plan)"
    assert "2,000,000,000" in done.stdout


@pytest.mark.parametrize(
    "error",
    [
        RankLostError("rank 0 was killed by SIGKILL."),
        RankLostError("rank 1 crashed: CUDA out of memory. Tried to allocate 2.00 GiB"),
        RankLostError("rank 0 crashed: DefaultCPUAllocator: can't allocate memory"),
        UserError("not enough memory: a rank needs about 3.0 GiB"),
    ],
)
def test_a_sweep_goes_on_after_running_out_of_memory(error, tmp_path, monkeypatch):
    def run_job(function, settings, arguments):
        if not settings.model_parallel:
            raise error
        return {"images_per_s": 5.0, "step_ms": 8.0, "peak_memory_mb": 9.0}

    monkeypatch.setattr(sweep, "run_job", run_job)
    jobs = sweep.points(tiny(), [1000], ["replicated", "split"])
    result = sweep.sweep(jobs, BenchOptions(), tmp_path)
    assert [row["outcome"][:13] for row in result["rows"]] == ["out of memory", "ok"]
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(UserError, match="--overwrite"):
        sweep.sweep(jobs, BenchOptions(), tmp_path)


def test_a_sweep_writes_to_no_url(program, tmp_path):
    words = [*TINY, "--sweep", "100", "--out", "s3://bucket/sweep"]
    assert "is a URL" in program("bench", "speed", *words, cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir())


def test_any_other_failure_ends_a_sweep(tmp_path, monkeypatch):
    def run_job(function, settings, arguments):
        raise RankLostError("rank 1 died.")

    monkeypatch.setattr(sweep, "run_job", run_job)
    with pytest.raises(RankLostError):
        sweep.sweep([tiny()], BenchOptions(), tmp_path)


def test_class_counts_may_be_written_short():
    assert sweep.parse_counts("1.5M, 100k,360_232") == [100_000, 360_232, 1_500_000]
    for text in ("", "1", "10,", "many", "1e99", "3000M"):
        with pytest.raises(UserError, match="--sweep"):
            sweep.parse_counts(text)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_on_a_gpu_its_own_memory_is_reported():
    result = run("device=cuda", "precision=auto", "num_classes=1_000_000", baseline=True)
    assert result["memory"] == "GPU"
    assert result["peak_memory_mb"] > 1_000_000 * 16 * 8 / 2**20


def test_a_benchmark_that_is_asked_to_stop_ends_as_stopped_and_not_as_failed():
    context = RankContext()
    context.stop.set()
    with pytest.raises(StoppedError):
        bench(tiny(), context, {"only": "head"})
