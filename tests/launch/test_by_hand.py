"""Nodes started one by one with a node rank, all on loopback."""

import sys

import pytest

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.rendezvous import Rendezvous, listen
from oneflow_face.errors import RankLostError, UserError
from oneflow_face.launch.launcher import run_job
from oneflow_face.system.background import in_thread
from tests.distributed.threads import PATIENCE, free_port, together
from tests.launch import jobs


@pytest.fixture
def settings(tmp_path):
    addresses = ["127.0.0.1", "127.0.0.2", "127.0.0.3"]
    return Settings(num_nodes=2, node_ips=addresses, master_port=free_port(), output=str(tmp_path))


def on_both(function, settings, arguments, **second):
    each = [settings, settings.changed(**second)]
    return together(run_job, [function] * 2, each, [arguments] * 2, [0, 1])


def test_ranks_are_numbered_by_node_and_paths_may_differ(settings):
    settings = settings.changed(device_num_per_node=2)
    first, second = on_both(jobs.describe, settings, {}, output="elsewhere")
    assert first["ranks"] == [[0, 0, 2], [1, 1, 2], [2, 0, 2], [3, 1, 2]]
    assert second == first


def test_a_node_with_no_token_and_no_home_does_not_start(settings, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "absent"))
    with pytest.raises(UserError, match="Set ONEFLOW_FACE_TOKEN"):
        run_job(jobs.count, settings, {}, 0)
    assert not list(tmp_path.iterdir())


def test_a_node_with_another_token_is_told_so(settings, monkeypatch):
    names = ["node 0", "node 1"]
    waiting = Rendezvous("nodes", "127.0.0.1", settings.master_port, names, PATIENCE, token="ours")
    host = in_thread(waiting.join, 0)
    monkeypatch.setenv("ONEFLOW_FACE_TOKEN", "theirs")
    with pytest.raises(UserError, match="does not have the same token"):
        run_job(jobs.count, settings, {}, 1)
    waiting.join(1)
    assert list(host.result(PATIENCE)[0].links) == [1]


def test_nodes_that_differ_are_refused_before_any_rank_starts(settings, tmp_path):
    for error in on_both(jobs.count, settings.changed(connect_timeout=2), {}, num_classes=9):
        assert isinstance(error, UserError)
        assert "node 1 (127.0.0.2) differs: num_classes is 9 there and None on node 0" in str(error)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("node", [0, 1])
def test_a_missing_node_is_named_with_its_address_and_port(program, settings, node):
    words = ["num_nodes=2", "node_ips=['127.0.0.1','127.0.0.2']", "connect_timeout=0.5"]
    words += [f"master_port={settings.master_port}", "--node-rank", 1 - node]
    message = f"node {node} (127.0.0.{node + 1}) did not answer at 127.0.0.1:{settings.master_port}"
    assert message in program("train", "base", *words, status=1).stderr


def test_both_nodes_restart_whichever_loses_a_rank(settings):
    settings = settings.changed(max_restarts=2)
    results = on_both(jobs.count, settings, {"faults": [(1, "kill"), (0, "kill")], "steps": 10})
    assert results == [{"outcome": "finished", "attempt": 2}] * 2


def test_a_node_hears_of_a_rank_that_never_started_on_another(settings, stand_in):
    settings = settings.changed(connect_timeout=10_000)
    python = str(stand_in("failing", "exit 7"))
    for error in on_both(jobs.count, settings, {}, worker_python=python):
        assert isinstance(error, RankLostError)
        assert str(error) == "rank 1 on node 1 (127.0.0.2) exited with status 7."


@pytest.mark.slow
def test_a_node_whose_only_rank_freezes_hears_so_from_the_other(settings):
    settings = settings.changed(rank_timeout=5, worker_python=sys.executable)
    for error in on_both(jobs.count, settings, {"faults": [(0, "freeze")]}):
        assert str(error).startswith("nothing heard from rank 0 on node 0 (127.0.0.1) for 5 s")


def test_a_master_port_that_is_taken_is_named(settings):
    with listen("127.0.0.1", settings.master_port), pytest.raises(UserError, match="master_port"):
        run_job(jobs.count, settings, {}, 0)


def test_a_node_rank_past_the_last_is_refused(settings):
    with pytest.raises(UserError, match="from 0 to 1"):
        run_job(jobs.count, settings, {}, 2)
