"""Launching through a stand-in `ssh` that runs its command here."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import psutil
import pytest

from oneflow_face import __version__
from oneflow_face.config.settings import Settings
from oneflow_face.errors import JobError, UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.launch.spec import JobSpec
from tests.distributed.threads import free_port
from tests.launch import jobs
from tests.launch.running import Background, alive, until

LAST_TWO = "for word; do host=$remote; remote=$word; done\n"
LOG_IN = 'exec env -i PATH="$PATH" PYTHONPATH="$PYTHONPATH" sh -c "$remote"'


@pytest.fixture
def nodes(tmp_path):
    addresses = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    settings = {"num_nodes": 2, "node_ips": addresses, "master_port": free_port()}
    return settings | {"output": str(tmp_path)}


def test_a_dry_run_prints_commands_that_a_shell_runs_as_they_are(program, stand_in, tmp_path):
    stand_in("ssh", f"{LAST_TWO}{LOG_IN}")
    python = stand_in("my python", 'printf "%s\\0" "$PWD" "$@"')
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    output = "a 'run' \"of\" $(mine); `x`"
    words = ["num_nodes=2", "node_ips=['127.0.0.1','127.0.0.2','127.0.0.3']", f"output={output}"]
    words += ["ssh_user=me", "ssh_port=2222", "ssh_options=['-i','my key','Compression=yes']"]
    env = os.environ | {"NCCL_DEBUG": "a b;c", "SECRET": "kept here", "ONEFLOW_FACE_TOKEN": "a b;c"}
    env |= {"ONEFLOW_FACE_MONGO_PASSWORD": "hunter2", "FI_PROVIDER": "efa"}
    env |= {"TORCH_NCCL_BLOCKING_WAIT": "1", "LD_LIBRARY_PATH": os.getenv("LD_LIBRARY_PATH", "/no")}
    words += ["sacred_mongo_host=mongodb://me@db"]
    done = program(
        "train", "base", *words, f"remote_python={python}", "--dry-run", cwd=folder, env=env
    )

    *lines, comment = done.stdout.splitlines()
    assert len(lines) == 2
    assert comment.startswith("# ssh's stdin gets a line that exports ")
    for name in ("NCCL_DEBUG", "FI_PROVIDER", "TORCH_NCCL_BLOCKING_WAIT", "LD_LIBRARY_PATH"):
        assert f" {name}," in comment
    assert not any(secret in done.stdout for secret in ("a b;c", "SECRET", "hunter2"))
    assert not list(folder.iterdir())
    for node, line in enumerate(lines):
        assert shlex.split(line)[:5] == ["ssh", "-i", "my key", "-o", "Compression=yes"]
        assert shlex.split(line)[-6:-1] == ["-p", "2222", "-l", "me", f"127.0.0.{node + 1}"]
        assert "HostKey" not in line
        *seen, job, _ = subprocess.check_output(line, shell=True, text=True, input="").split("\0")
        assert seen == [str(folder), "-m", "oneflow_face.launch.node", str(node)]
        assert JobSpec.from_json(job).settings.output == output


def test_the_result_comes_back_and_the_logs_carry_their_node(nodes, stand_in, monkeypatch, capfd):
    stand_in("ssh", f"{LAST_TWO}echo Welcome to $host\n{LOG_IN}")
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    variables = ["NCCL_DEBUG", "GLOO_SOCKET_IFNAME"]
    result = run_job(jobs.describe, Settings(**nodes), {"variables": variables})
    assert result["ranks"] == [[0, 0, 1], [1, 0, 1]]
    assert result["variables"] == {"NCCL_DEBUG": "INFO", "GLOO_SOCKET_IFNAME": "lo"}
    printed = capfd.readouterr()
    assert "[node 1] a stray print" in printed.err
    assert "[node 1] Welcome to 127.0.0.2" in printed.err
    assert printed.out == ""


@pytest.mark.slow
@pytest.mark.parametrize("num_nodes", [1, 2])
def test_secrets_reach_the_ranks_but_no_command_line_or_file(
    nodes, stand_in, monkeypatch, tmp_path, capfd, num_nodes
):
    stand_in("ssh", f'echo "$@" >>{tmp_path}/ssh\n{LAST_TWO}{LOG_IN}')
    key = "hunter2 'it' \"is\" $(x) `y` \\n \\\né\n\n"
    monkeypatch.setenv("MY_KEY", key)
    monkeypatch.setenv("MY_KEY%%", "no shell can set this")
    monkeypatch.delenv("ONEFLOW_FACE_TOKEN", raising=False)
    nodes |= {"num_nodes": num_nodes, "device_num_per_node": 2 // num_nodes}
    settings = Settings(**nodes, forward_env=["MY_*"], sacred_mongo_host="me:hunter22@db")
    names = ["MY_KEY", "ONEFLOW_FACE_MONGO_PASSWORD", "ONEFLOW_FACE_TOKEN"]
    result = run_job(jobs.exposure, settings, {"variables": names})
    token = result["given"][0]["ONEFLOW_FACE_TOKEN"]
    assert len(token) == 64
    assert result["given"] == [dict(zip(names, [key, "hunter22", token], strict=True))] * 2
    exposed = str(
        [result["exposed"], capfd.readouterr(), *map(Path.read_text, tmp_path.glob("ssh"))]
    )
    assert "settings_class" in exposed
    assert not any(secret in exposed for secret in ("hunter2", token))


@pytest.mark.slow
def test_max_restarts_remakes_a_broken_link(nodes, stand_in, tmp_path):
    """Node 0 outlives its ssh, and its host then refuses one login."""
    down = tmp_path / "down"
    refuse = f'[ "$host" = 127.0.0.1 ] && rm {down} 2>/dev/null && exit 255\n'
    stand_in("ssh", f"{LAST_TWO}{refuse}{LOG_IN.removeprefix('exec ')}\nexit $?")
    command = jobs.command("count", nodes | {"max_restarts": 1})
    with Background(tmp_path / "launcher", command) as launcher:
        launcher.until(lambda: jobs.ranks_in(tmp_path, 2))
        first = launcher.process.children(recursive=True)
        (ssh,) = (each for each in launcher.process.children() if "127.0.0.1" in each.cmdline())
        down.touch()
        ssh.kill()
        launcher.until((tmp_path / "attempt-1").exists)
        assert not any(map(alive, first))
        launcher.process.terminate()
        launcher.ends_with(143)
    assert "ssh to node 0 (127.0.0.1), port 22, failed" in launcher.stderr
    assert "Restart 1 of 1." in launcher.stderr
    assert not down.exists()
    assert (tmp_path / "attempt-0").read_text() == (tmp_path / "attempt-1").read_text()


@pytest.mark.slow
def test_a_lost_rank_is_restarted_over_ssh(nodes, stand_in):
    stand_in("ssh", LAST_TWO + LOG_IN)
    arguments = {"faults": [(1, "kill")], "steps": 10}
    result = run_job(jobs.count, Settings(**nodes, max_restarts=1), arguments)
    assert result == {"outcome": "finished", "attempt": 1}


def test_a_node_that_cannot_be_reached_is_named_and_the_others_are_stopped(nodes, stand_in):
    refuse = '[ "$host" = 127.0.0.2 ] && { echo Connection refused >&2; exit 255; }\n'
    stand_in("ssh", LAST_TWO + refuse + LOG_IN)
    before = set(psutil.Process().children())
    message = r"ssh to node 1 \(127.0.0.2\), port 22, failed: Connection refused"
    with pytest.raises(JobError, match=message):
        run_job(jobs.count, Settings(**nodes, connect_timeout=10_000, max_restarts=3), {})
    assert set(psutil.Process().children()) <= before


def test_a_node_without_the_interpreter_is_named(nodes, stand_in):
    stand_in("ssh", LAST_TWO + LOG_IN)
    with pytest.raises(JobError, match=r"node . .* status 127: .*/no/python.* remote_python"):
        run_job(jobs.count, Settings(**nodes, remote_python="/no/python"), {})


def test_nodes_whose_addresses_were_never_known_are_not_called(stand_in):
    stand_in("ssh", "exit 255")
    with pytest.raises(UserError, match="that way again, or give node_ips"):
        run_job(jobs.count, Settings().with_nodes(2), {})


def test_another_version_is_refused():
    job = json.loads(JobSpec(jobs.count, Settings()).to_json()) | {"version": "0.0.0"}
    with pytest.raises(UserError, match=f"{__version__} on node 1 and 0.0.0 where"):
        JobSpec.from_json(json.dumps(job), "node 1")


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_every_node_saves_and_exits_when_the_launcher_is_ended(nodes, stand_in, tmp_path, how):
    stand_in("ssh", LAST_TWO + LOG_IN)
    with Background(tmp_path / "launcher", jobs.command("count", nodes)) as launcher:
        launcher.until(lambda: jobs.ranks_in(tmp_path, 2))
        started = launcher.process.children(recursive=True)
        getattr(launcher.process, how)()
        launcher.ends_with({"terminate": 143, "kill": -9}[how])
        until(lambda: not any(map(alive, started)))
    assert (tmp_path / "saved-0").read_text() == (tmp_path / "saved-1").read_text()


@pytest.mark.slow
def test_doctor_checks_every_node_and_names_one_that_ssh_cannot_reach(program, stand_in, nodes):
    words = [f"{key}={value}" for key, value in nodes.items()] + ["device=cpu", "graph=False"]
    stand_in("ssh", f"{LAST_TWO}{LOG_IN}")
    assert "2 ranks on 2 node(s)" in program("doctor", *words).stdout
    stand_in("ssh", f'{LAST_TWO}[ "$host" = 127.0.0.2 ] && exit 255\n{LOG_IN}')
    (check,) = json.loads(program("doctor", *words, "--json", status=1).stdout)["checks"]
    assert (check["name"], check["ok"]) == ("launch", False)
    assert "ssh to node 1" in check["detail"]
