"""Nodes that share a real S3 server on loopback, and no disk."""

import json
import os
import shutil
import sys
import time
import zlib
from collections import defaultdict
from contextlib import ExitStack, closing

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.training_data import SyntheticImages
from oneflow_face.distributed.shard import Shard
from oneflow_face.prepare.convert.convert import convert
from tests.conftest import ROOT
from tests.distributed.threads import free_port
from tests.launch.running import Background
from tests.system.s3 import S3Server
from tests.training import tiny

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("s3")]
WATCHED = ["-m", "tests.training.watched"]
OUTAGE_SECONDS = float(os.environ.get("ONEFLOW_FACE_TEST_OUTAGE", 0))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as running:
        yield running


def start_node(stack, folder, name, command, variables):
    """The node has a new, empty disk, which is its home, its cache and its working folder."""
    shutil.rmtree(disk := folder / name, ignore_errors=True)
    disk.mkdir()
    own = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "TMPDIR"), str(disk))
    own |= {"WATCHED": str(folder), "PYTHONPATH": str(ROOT), "ONEFLOW_FACE_TOKEN": "ours"}
    node = Background(disk, [sys.executable, *command], env=os.environ | own | variables, cwd=disk)
    return stack.enter_context(node)


def test_two_nodes_that_are_killed_and_wiped_end_with_an_unbroken_runs_bytes(server, tmp_path):
    convert([tiny.write_faces(tmp_path / "faces", 6, 4)], tmp_path / "data", num_parts=3)
    server.files.put(str(tmp_path / "data"), "faces/data", recursive=True)
    job = tiny.TINY | {"total_steps": 12, "checkpoint_every": 3, "resume": "auto", "num_threads": 1}
    in_store = {"ofrecord_path": "s3://faces/data", "output": "s3://faces/run", "rank_timeout": 5}

    def two_nodes(stack, **settings):
        shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | server.environment
        command = [*WATCHED, *tiny.words(job | settings)]
        return [
            start_node(stack, tmp_path, f"node{r}", command, shared | {"RANK": r}) for r in "01"
        ]

    def held(node, name):
        node.until(lambda: len(list(tmp_path.glob(f"held-{name}-*"))) == 2)

    def in_store_is(name):
        return server.files.exists(f"faces/run/checkpoints/{name}")

    with ExitStack() as stack:
        for node in two_nodes(stack, ofrecord_path=tmp_path / "data", output=tmp_path / "unbroken"):
            node.ends_with(0)

    for name in ("5", "save-6", "8"):
        (tmp_path / f"hold-{name}").touch()
    with ExitStack() as stack:  # Leaving kills both.
        first, _ = two_nodes(stack, **in_store)
        held(first, "5")
        first.until(lambda: in_store_is("step-3/manifest.json"))
    (tmp_path / "hold-5").unlink()
    with ExitStack() as stack:
        first, _ = two_nodes(stack, **in_store)
        held(first, "save-6")
        first.until(lambda: in_store_is("step-6/backbone.safetensors"))
    (tmp_path / "hold-save-6").unlink()
    with ExitStack() as stack:
        for mark in tmp_path.glob("held-*"):
            mark.unlink()
        first, second = two_nodes(stack, **in_store)
        held(first, "8")
        server.stop()
        (tmp_path / "hold-8").unlink()
        first.until(lambda: "Trying for 15 minutes" in first.stderr)
        time.sleep(OUTAGE_SECONDS)
        server.start()
        first.ends_with(0)
        second.ends_with(0)

    server.files.get("faces/run", str(run := tmp_path / "run"), recursive=True)
    log = (run / "train.log").read_text()
    assert log.count("Resuming from s3://faces/run/checkpoints/step-3") >= 1
    assert "step-6.partial, which is half-written" in log
    assert "could not be written" not in log
    assert "uploads for them" not in log
    assert list(tiny.logged(run)) == list(range(1, 13))
    assert tiny.saved_steps(run) == [6, 9, 12]
    for path in [run / "model.safetensors", *run.glob("checkpoints/*/*.safetensors")]:
        assert path.read_bytes() == (tmp_path / "unbroken" / path.relative_to(run)).read_bytes()
    for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        assert server.secret.encode() not in path.read_bytes(), path


def test_a_wrong_login_is_refused_at_once(server, program):
    wrong = os.environ | server.environment | {"AWS_SECRET_ACCESS_KEY": "hunter2"}
    done = program("inspect", "s3://faces/data", status=2, env=wrong)
    assert "cannot be read: PermissionError" in done.stderr
    assert "hunter2" not in done.stderr


def test_three_nodes_become_two_and_then_three_with_the_same_images_in_every_step(server, tmp_path):
    job = tiny.SYNTHETIC | {
        "batch_size": 3,
        "num_image": 200,
        "total_steps": 10**5,
        "num_threads": 1,
    }
    job |= {
        "output": "s3://faces/elastic",
        "checkpoint_every": 2,
        "lr": 0.001,
        "master_port": free_port(),
    }
    command = ["-m", "torch.distributed.run", "--nnodes=2:3", "--nproc-per-node=1"]
    command += ["--max-restarts=20", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    command += [f"--rdzv-endpoint=127.0.0.1:{free_port()}", "--rdzv-id=elastic"]
    variables = server.environment | {
        "STEP_SECONDS": "0.1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    }

    def start(stack, name, is_host=False):
        timing = f"is_host={is_host},last_call_timeout=5,keep_alive_interval=1"
        words = [*command, f"--rdzv-conf={timing}", *WATCHED, *tiny.words(job)]
        return start_node(stack, tmp_path, name, words, variables)

    def lines():
        path = tmp_path / "steps.jsonl"
        return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []

    def has_taken_steps_on(size):
        return [line["WORLD_SIZE"] for line in lines()[-6 * size :]] == [size] * 6 * size

    with ExitStack() as stack:
        host, _ = start(stack, "a", is_host=True), start(stack, "b")
        with ExitStack() as lost:
            start(lost, "c")
            host.until(lambda: has_taken_steps_on(3))
        host.until(lambda: has_taken_steps_on(2))
        start(stack, "d")
        host.until(lambda: has_taken_steps_on(3))

    taken = defaultdict(dict)
    for line in lines():
        taken[line["step"], line["WORLD_SIZE"]][line["RANK"]] = line["images"]
    whole = {key: ranks for key, ranks in taken.items() if len(ranks) == key[1]}
    steps = [line["step"] for line in lines() if line["RANK"] == 0]
    assert steps.count(1) == 1
    settings = Settings(**job | {"batch_size": 9})
    with closing(Loader(settings, SyntheticImages(200, 11, 16, 0), Shard(0, 11), 0)) as loader:
        unbroken = {
            step: list(map(zlib.crc32, next(loader).images)) for step in range(1, max(steps) + 1)
        }
    assert {step for step, _ in whole} >= set(range(1, max(steps)))
    for (step, size), ranks in whole.items():
        assert [image for rank in range(size) for image in ranks[rank]] == unbroken[step]
