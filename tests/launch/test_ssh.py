"""Launching through a stand-in `ssh` that runs its command here."""

import json
import os
import shlex
import subprocess

import psutil
import pytest

from oneflow_face import __version__
from oneflow_face.config.settings import Settings
from oneflow_face.errors import JobError, UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.launch.spec import JobSpec
from tests.launch import jobs
from tests.launch.running import Background, alive, until
from tests.ranks.threads import free_port

LAST_TWO = "for word; do host=$remote; remote=$word; done\n"
LOG_IN = 'exec env -i PATH="$PATH" PYTHONPATH="$PYTHONPATH" sh -c "$remote"'


@pytest.fixture
def nodes(tmp_path):
    addresses = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    settings = {"num_nodes": 2, "node_ips": addresses, "master_port": free_port()}
    return settings | {"output": str(tmp_path)}


def test_a_dry_run_prints_commands_that_a_shell_runs_as_they_are(program, stand_in, tmp_path):
    stand_in("ssh", f"{LAST_TWO}{LOG_IN}")
    python = stand_in("my python", 'printf "%s\\0" "$PWD" "$NCCL_DEBUG" "$SECRET" "$@"')
    folder = tmp_path / "it's a $folder"
    folder.mkdir()
    output = "a 'run' \"of\" $(mine); `x`"
    words = ["num_nodes=2", "node_ips=['127.0.0.1','127.0.0.2','127.0.0.3']", f"output={output}"]
    words += ["ssh_user=me", "ssh_port=2222", "ssh_options=['-i','my key','Compression=yes']"]
    env = os.environ | {"NCCL_DEBUG": "a b;c", "SECRET": "kept here"}
    done = program(
        "train", "base", *words, f"remote_python={python}", "--dry-run", cwd=folder, env=env
    )

    *lines, comment = done.stdout.splitlines()
    assert len(lines) == 2
    assert comment.startswith("#")
    assert not list(folder.iterdir())
    for node, line in enumerate(lines):
        assert shlex.split(line)[:5] == ["ssh", "-i", "my key", "-o", "Compression=yes"]
        assert shlex.split(line)[-6:-1] == ["-p", "2222", "-l", "me", f"127.0.0.{node + 1}"]
        assert "HostKey" not in line
        *seen, job, _ = subprocess.check_output(line, shell=True, text=True).split("\0")
        assert seen == [str(folder), "a b;c", "", "-m", "oneflow_face.launch.node", str(node)]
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


def test_a_node_that_cannot_be_reached_is_named_and_the_others_are_stopped(nodes, stand_in):
    refuse = '[ "$host" = 127.0.0.2 ] && { echo Connection refused >&2; exit 255; }\n'
    stand_in("ssh", LAST_TWO + refuse + LOG_IN)
    before = set(psutil.Process().children())
    message = r"ssh to node 1 \(127.0.0.2\), port 22, failed: Connection refused"
    with pytest.raises(JobError, match=message):
        run_job(jobs.count, Settings(**nodes, connect_timeout=10_000), {})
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
