import json
import os
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from oneflow_face.cli.commands.doctor import describe
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.doctor import host
from oneflow_face.doctor.job import doctor, merged, without_secrets
from oneflow_face.engines.collective_check import COLLECTIVES
from oneflow_face.engines.torch.checks import TorchChecks
from tests.distributed.threads import free_port
from tests.engines.torch import cuda_graphs
from tests.launch.running import PROGRAM, Background
from tests.system.drivers import use_driver

QUICK = ["device=cpu", "graph=False", "--json"]
ON_TORCH = "oneflow_face.engines.torch.checks"


def by_name(text):
    result = json.loads(text)
    assert list(result) == ["checks"]
    assert all(list(check) == ["name", "ok", "detail"] for check in result["checks"])
    return {check["name"]: check for check in result["checks"]}


def failures(checks):
    return {name: check["detail"] for name, check in checks.items() if not check["ok"]}


@pytest.fixture
def here(monkeypatch):
    """The checks of one rank in this process, without the step."""
    monkeypatch.setattr(f"{ON_TORCH}.try_small_step", lambda *_: (True, "Left out."))
    return lambda **settings: by_name(json.dumps(doctor(Settings(**settings), RankContext(), {})))


@pytest.fixture
def in_ranks(tmp_path, monkeypatch):
    """Have each rank run some code before it starts."""

    def install(code):
        guard = "import os, time\nif 'LOCAL_RANK' in os.environ:\n    "
        (tmp_path / "sitecustomize.py").write_text(guard + code.replace("\n", "\n    "))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return install


@pytest.mark.slow
def test_two_ranks_need_no_config_and_time_every_collective(program, monkeypatch):
    monkeypatch.setenv("ONEFLOW_FACE_MONGO_PASSWORD", "hunter22")
    secrets = ["sacred_mongo_host=mongodb://me@localhost", "ssh_options=['-i', 'hunter22']"]
    done = program("doctor", "device_num_per_node=2", *secrets, *QUICK)
    checks = by_name(done.stdout)
    assert not failures(checks)
    assert {"driver", "build", "compilers", "cpus", "memory", "shared memory", "step"} < {*checks}
    assert all("GB/s" in checks[name]["detail"] for name in COLLECTIVES)
    assert "hunter22" not in done.stdout + done.stderr


def test_ranks_that_cannot_start_are_a_failed_check(program):
    done = program("doctor", "base", "worker_python=/no/python", "--json", status=1)
    assert "Check worker_python" in failures(by_name(done.stdout))["launch"]


def test_a_missing_compiler_and_a_job_too_large_name_their_remedies(here, monkeypatch):
    monkeypatch.setenv("CXX", "/no/compiler")
    found = failures(here(device="cpu", network="y1", num_classes=2_000_000_000))
    assert list(found) == ["memory", "compilers"]
    assert "head_storage=bf16" in found["memory"]
    assert "graph=False" in found["compilers"]


def test_a_check_that_raises_is_reported_and_the_rest_go_on(here, monkeypatch):
    monkeypatch.setattr(f"{ON_TORCH}.try_small_step", lambda *_: 1 / 0)
    checks = here(device="cpu", graph=False)
    assert list(failures(checks)) == ["step"]
    assert "ZeroDivisionError" in checks["step"]["detail"]
    assert checks["connection"]["ok"]


@pytest.mark.slow
@pytest.mark.xdist_group("doctor_replays")
@pytest.mark.parametrize("replays", [True, False])
def test_the_step_is_captured_and_replayed_as_a_cuda_graph(monkeypatch, replays):
    cuda_graphs.pretend(monkeypatch)
    if not replays:
        monkeypatch.setattr(cuda_graphs.Graph, "replay", lambda _graph: None)
    checks = TorchChecks(Settings(device="cpu", precision="fp32"), RankContext())
    checks.device()
    with cuda_graphs.Watched():
        ok, detail = checks.step()
    assert (ok, bool(cuda_graphs.Graph.replays)) == (replays, replays)
    assert "CUDA graphs" in detail


def test_a_gpu_that_torch_cannot_use_gets_the_install_command(here, monkeypatch, tmp_path):
    use_driver(monkeypatch, tmp_path, [70], version=12040)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    checks = here(graph=False)
    assert "compute capability 7.0" in checks["driver"]["detail"]
    assert "pip install" in failures(checks)["build"]
    assert not failures(here(device="cpu", graph=False))


def test_one_cpu_and_dockers_shared_memory_are_too_little_only_for_gpus(monkeypatch):
    monkeypatch.setattr(host, "rank_cpus", lambda: 1)
    monkeypatch.setattr(host.shutil, "disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    for on_gpu in (False, True):
        cpus = host.cpus(Settings(), on_gpu)
        shm = host.shared_memory(RankContext(local_size=8), on_gpu)
        assert (cpus[0], shm[0]) == (not on_gpu, not on_gpu)
    assert "--cpus-per-task" in cpus[1]
    assert "1.0 GiB or more: --shm-size" in shm[1]


def test_ranks_that_found_the_same_are_named_together():
    check = merged("cpus", [(True, "8.")] * 3 + [(False, "1."), (True, "8.")])
    assert describe({"checks": [check]}).splitlines() == [
        "FAILED  cpus  ranks 0-2, 4: 8.",
        "              rank 3: 1.",
        "Failed: cpus.",
    ]


def test_secrets_that_an_error_quotes_are_hidden(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "abcdef123456")
    text = without_secrets("abcdef123456 was refused by https://me:p@ss@mirror/simple")
    assert text == "(hidden) was refused by https://(hidden)@mirror/simple"


@pytest.mark.parametrize(
    "words",
    [
        ["sacred_mongo_port=bob:hunter2@db"],
        ["base", "mongodb://bob:hunter2pass@h"],
        ["mongodb://bob:hunter2pass@h"],
    ],
)
def test_a_login_in_a_wrong_argument_is_hidden(program, words):
    done = program("doctor", *words, status=2)
    assert "@" in done.stderr or "holds a password" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("time.sleep(1e4)", "a trial broadcast did not finish within 15 s"),
        ("os._exit(9)", "rank 1 exited with status 9"),
    ],
)
def test_a_collective_that_fails_keeps_the_checks_before_it(program, in_ranks, fault, message):
    in_ranks(
        "import torch.distributed as dist\n"
        f"if os.environ['LOCAL_RANK'] == '1': dist.broadcast = lambda *_, **__: {fault}"
    )
    done = program("doctor", "device_num_per_node=2", "connect_timeout=15", *QUICK, status=1)
    checks = by_name(done.stdout)
    assert list(failures(checks)) == ["connection"]
    assert message in checks["connection"]["detail"]
    assert checks["step"]["ok"]


@pytest.mark.slow
def test_nodes_started_by_hand_all_report_what_one_of_them_lacks(tmp_path):
    words = ["num_nodes=2", "node_ips=['127.0.0.1', '127.0.0.2']", f"master_port={free_port()}"]
    command = [*PROGRAM, "doctor", "device=cpu", *words, "--json", "--node-rank"]
    envs = [os.environ, os.environ | {"CXX": "/no/compiler"}]
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(Background(tmp_path / str(node), [*command, node], env=env))
            for node, env in enumerate(envs)
        ]
        first, second = (by_name(node.ends_with(1).stdout) for node in nodes)
    assert first == second
    assert "rank 1: Graph mode needs a C++ compiler" in failures(first)["compilers"]
    assert "2 ranks on 2 node(s)" in first["connection"]["detail"]


@pytest.mark.slow
@pytest.mark.parametrize(("word", "status"), [("seed=1", 0), ("num_classes=2_000_000_000", 1)])
def test_slurms_tasks_exit_alike_and_only_the_first_reports(tmp_path, word, status):
    command = [*PROGRAM, "doctor", word, f"master_port={free_port()}", *QUICK]
    env = os.environ | {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1"}
    with ExitStack() as stack:
        first, second = (
            stack.enter_context(
                Background(tmp_path / n, command, env=env | {"SLURM_PROCID": n, "SLURM_LOCALID": n})
            )
            for n in "01"
        )
        assert len(failures(by_name(first.ends_with(status).stdout))) == status
        assert second.ends_with(status).stdout == ""


@pytest.mark.slow
def test_a_compiled_step_passes(program):
    assert program("doctor", "device=cpu").stdout.endswith("All checks passed.\n")


@pytest.mark.slow
def test_oneflow_runs_its_own_collectives_and_step(program, oneflow_python):
    words = ["engine=oneflow", "device=cpu", "device_num_per_node=2", "--json"]
    checks = by_name(program("doctor", *words, f"worker_python={oneflow_python}").stdout)
    assert "with OneFlow" in checks["connection"]["detail"]
    assert "nn.Graph" in checks["step"]["detail"]
    assert set(COLLECTIVES) < checks.keys()


@pytest.mark.slow
def test_a_missing_oneflow_names_its_setup(program):
    words = ["engine=oneflow", f"worker_python={sys.executable}", "--json"]
    assert "setup-oneflow" in failures(by_name(program("doctor", *words, status=1).stdout))["build"]
