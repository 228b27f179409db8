"""The script of `plan --sbatch`, under a shell and under a real Slurm, and dry runs as a rank."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from oneflow_face.cli.app import main
from oneflow_face.config.load import load_settings
from tests.launch.running import until
from tests.launch.slurm import slurm_cluster
from tests.training import tiny

SMALL = ["speed", "network=y1", "net_blocks=1,1,1,1", "image_size=16", "graph=False"]
AWKWARD = 'it\'s a "run"; $(touch x) `touch y` {0} %j é\n#SBATCH --nodes=9'
# Until the job is requeued its steps are so slow that it cannot end before it is pre-empted.
NETWORK = """
import os, time, torch

class Net(torch.nn.Sequential):
    def __init__(self, embedding_size, image_size):
        linear = torch.nn.Linear(3 * image_size**2, embedding_size)
        norm = torch.nn.BatchNorm1d(embedding_size)
        super().__init__(torch.nn.Flatten(), torch.nn.Dropout(0.2), linear, norm)

    def forward(self, images):
        if os.getenv("SLURM_JOB_PARTITION") == "usual" and not os.getenv("SLURM_RESTART_COUNT"):
            time.sleep(2)
        return super().forward(images)
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, words)))
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return " ".join(printed.err.split()) if status else printed.out

    return run


@pytest.fixture
def shell(stand_in, tmp_path):
    """Run a script elsewhere, with a body for srun. Returns srun's words, and scontrol's."""

    def run(script, srun="", status=0, preempted_at="None"):
        stand_in("srun", f'printf "%s\\0" "$@" > {tmp_path}/srun; {srun}')
        stand_in("scontrol", f'[ $1 = show ] && echo " PreemptTime={preempted_at}" || echo "$@"')
        env = os.environ | {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "3"}
        done = subprocess.run(["bash", "-c", script], cwd="/", env=env, capture_output=True)
        assert (done.returncode, done.stderr) == (status, b"")
        return (tmp_path / "srun").read_text().split("\0")[:-1], done.stdout.decode().strip()

    return run


def options(script):
    header = script.partition("\n\n")[0]
    return dict(re.findall(r"^#SBATCH --([\w-]+)=?(.*)", header, re.MULTILINE))


def test_the_script_asks_for_what_the_plan_needs(command):
    words = [*SMALL, "device_num_per_node=8", "grace_period=600", "--ranks", "32", "--sbatch"]
    plan = json.loads(command("plan", *words, "--json"))
    asked = options(plan["sbatch"])
    assert plan["host_mb"] < int(asked.pop("mem").removesuffix("M")) < 1.5 * plan["host_mb"]
    assert asked == {
        "job-name": "y1-arcface-synthetic",
        "nodes": "4",
        "ntasks-per-node": "8",
        "gpus-per-node": "8",
        "cpus-per-task": "8",
        "signal": "TERM@660",
        "requeue": "",
        "open-mode": "append",
    }
    on_cpus = options(command("plan", *SMALL, "device=cpu", "num_threads=5", "--sbatch"))
    assert (on_cpus["cpus-per-task"], on_cpus.get("gpus-per-node")) == ("5", None)


def test_the_grace_period_and_the_signals_lead_follow_from_the_checkpoints_size(command):
    def chosen(*words):
        plan = json.loads(command("plan", *SMALL, *words, "--sbatch", "--json"))
        assert options(plan["sbatch"])["signal"] == f"TERM@{plan['grace_period'] + 60:.0f}"
        return plan["grace_period"], re.findall(r"grace_period=(\d+)", plan["sbatch"])

    large = [f"num_classes={2**27}", "--ranks", "64"]  # 512 GiB, and a small backbone.
    assert chosen() == (120, [])
    assert chosen(*large, "--disk-speed", "1GiB") == (2 * 512 + 61, ["1085"])
    assert chosen(*large, "grace_period=120") == (120, ["120"])


def test_the_script_leaves_page_cache_for_the_data_as_far_as_a_node_has_room(command):
    def spare_gib(*words):
        job = [*SMALL, "use_synthetic_data=False", "image_size=128", "device_num_per_node=2"]
        plan = json.loads(command("plan", *job, *words, "--sbatch", "--json"))
        asked = int(options(plan["sbatch"])["mem"].removesuffix("M"))
        assert plan["host_is_this_machine"] or asked < plan["host_memory_mb"]
        return (asked - 1.25 * plan["host_mb"]) / 1024

    assert spare_gib(f"num_image={2**20}") == pytest.approx(16, abs=0.01)
    assert spare_gib(f"num_image={2**24}") == pytest.approx(64, abs=0.01)
    assert 8 < spare_gib(f"num_image={2**24}", "--host-memory", "32GiB") < 32


def test_the_ranks_get_the_users_settings_as_they_were_typed(command, shell, monkeypatch):
    Path(AWKWARD).mkdir()
    monkeypatch.chdir(AWKWARD)
    typed = [*SMALL[1:], "--output", AWKWARD, "--no-mirror", "--scales", "[1, 0.5]", "lr_steps=9"]
    script = command("plan", "speed", *typed, "max_restarts=2", "--sbatch")
    words, _ = shell(script, "touch here")
    assert words[0] == "--cpus-per-task=3"
    config, *overrides = words[words.index("train") + 1 :]
    assert load_settings(config, overrides) == load_settings("speed", [*typed, "resume=auto"])
    assert [path.name for path in Path().iterdir()] == ["here"]
    assert options(script)["nodes"] == "1"


def test_the_plan_of_a_stopped_run_has_the_steps_that_its_script_takes(command, tmp_path):
    tiny.train_here(tmp_path / "run", total_steps=9, max_steps=1)
    for typed, steps in (([], 9), (["max_steps=5"], 5)):
        assert json.loads(command("plan", "run", *typed, "--sbatch", "--json"))["steps"] == steps


def test_the_script_holds_no_secret_and_makes_a_token_for_each_job(command, shell, monkeypatch):
    monkeypatch.setenv("ONEFLOW_FACE_TOKEN", "hunter1")
    monkeypatch.setenv("ONEFLOW_FACE_MONGO_PASSWORD", "hunter2")
    secrets = ["sacred_mongo_host=mongodb://ann@127.0.0.1", "ssh_options=Pass=hunter3"]
    script = command("plan", *SMALL, *secrets, "--sbatch")
    assert "hunter" not in script
    assert "mongodb://ann@127.0.0.1" in script
    assert "Export ONEFLOW_FACE_MONGO_PASSWORD" in script
    tokens = {shell(script, 'echo "$ONEFLOW_FACE_TOKEN"')[1] for _ in range(2)}
    assert [len(token) for token in tokens] == [64, 64]


@pytest.mark.parametrize("name", ["train", "bench", "doctor", "plan"])
@pytest.mark.parametrize(
    ("words", "variable"),
    [
        (["sacred_mongo_host=ann:hunter2@127.0.0.1"], "PASSWORD"),
        (["--sacred-mongo-host", "127.0.0.1/?tlsCertificateKeyFilePassword=hunter2"], "OPTIONS"),
    ],
)
def test_a_password_on_the_command_line_is_refused(command, name, words, variable):
    message = command(name, *SMALL, *words, status=2)
    assert f"set ONEFLOW_FACE_MONGO_{variable}" in message
    assert "hunter2" not in message


def test_a_stopped_job_is_requeued_if_it_got_further_or_was_preempted(command, shell):
    script = command("plan", *SMALL, "output=a run", "--sbatch")
    save = "mkdir -p 'a run/checkpoints/step-{}'; exit {}".format
    assert shell(script, save(1, 143), 143)[1] == "requeue 7"
    assert shell(script, save(1, 143), 143)[1] == ""  # It got no further, and never would.
    assert shell(script, save(1, 143), 143, "2026-01-01T00:00:00")[1] == "requeue 7"
    assert shell(script, save(2, 1), 1)[1] == ""
    assert shell(script, save(3, 0))[1] == ""


def test_a_job_in_a_store_is_requeued_only_with_a_new_manifest(command, shell, tmp_path):
    script = command("plan", *SMALL, f"output=file://{tmp_path}/run", "--sbatch")
    save = "mkdir -p run/checkpoints/step-1; touch run/checkpoints/step-1/{}; exit 143".format
    assert shell(script, save("backbone.safetensors"), 143)[1] == ""
    assert shell(script, save("manifest.json"), 143)[1] == "requeue 7"


@pytest.mark.parametrize("word", ["overwrite=True", "resume=elsewhere"])
def test_what_a_requeued_job_could_not_repeat_is_refused(command, word):
    assert f"{word} does not go with --sbatch" in command(
        "plan", *SMALL, word, "--sbatch", status=2
    )


def test_a_dry_run_under_srun_shows_the_rank_that_it_would_be(command, stand_in, monkeypatch):
    stand_in("scontrol", '[ "$2" = node ] && echo "NodeName=a NodeAddr=127.0.0.9" || echo a b')
    step = {"STEP_NUM_TASKS": "8", "STEP_NUM_NODES": "2", "PROCID": "5", "LOCALID": "1"}
    for name, value in step.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert command("train", *SMALL, "num_nodes=2", "--dry-run") == (
        "# Started by Slurm, this process starts no other. It is rank 5 of 8 and local rank 1, "
        "with num_nodes=2 device_num_per_node=4, and meets the others at 127.0.0.9, port 29501.\n"
    )
    assert "max_restarts" in command("train", *SMALL, "max_restarts=1", "--dry-run", status=2)


def test_a_dry_run_waits_for_no_other_rank(command, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.9"}.items():
        monkeypatch.setenv(name, value)
    assert "It is rank 1 of 4, and asks the others" in command("train", *SMALL, "--dry-run")


def test_nodes_that_a_job_without_srun_leaves_idle_are_named(program):
    done = program("train", *SMALL, "--dry-run", env=os.environ | {"SLURM_JOB_NUM_NODES": "4"})
    assert "4 nodes, but it uses 1" in done.stderr
    assert "torchrun --nnodes=1" in done.stdout


@pytest.mark.slow
def test_a_job_that_is_preempted_and_requeued_ends_with_the_unbroken_runs_weights(
    command, tmp_path
):
    Path("hesitant.py").write_text(NETWORK)
    job = tiny.TINY | {"network": "hesitant:Net", "net_blocks": None, "total_steps": 150}
    job |= {"ofrecord_path": tiny.write_faces(tmp_path / "faces", 22, 2), "sample_rate": 0.5}
    job |= {"num_nodes": 2, "num_threads": 1, "checkpoint_every": 150, "lr": 0.01}
    broken, unbroken = Path("Ann's run"), Path("unbroken")

    with slurm_cluster(tmp_path) as slurm:

        def submit(run, partition):
            script = Path(f"{partition}.sh")
            script.write_text(command("plan", *tiny.words(job | {"output": run})[1:], "--sbatch"))
            return slurm("sbatch", "--parsable", "--partition", partition, script)

        def output(number):
            return Path(f"slurm-{number}.out").read_text()

        def state(number):
            now = slurm.job(number)["JobState"]
            assert now not in ("FAILED", "CANCELLED", "NODE_FAIL"), output(number)
            return now

        first = submit(broken, "usual")
        until(lambda: tiny.logged(broken) or state(first) == "COMPLETED")
        second = submit(unbroken, "urgent")
        until(lambda: state(second) == state(first) == "COMPLETED")
        assert [slurm.job(number)["Restarts"] for number in (first, second)] == ["1", "0"]
        assert slurm.job(first)["NodeList"] == "first,second"

    stopped_at, last = tiny.saved_steps(broken)
    assert 0 < stopped_at < last == 150
    assert f"Saved at step {stopped_at} " in output(first)
    assert "Resuming from" in output(first)
    tiny.assert_same_state(broken, unbroken, last)
