"""NCCL's transports, from a stand-in that writes lines of the form in NCCL 2.21 to 2.30."""

import os
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from oneflow_face.config.settings import Settings
from oneflow_face.distributed import nccl
from oneflow_face.engines.torch import collectives
from oneflow_face.engines.torch.checks import TorchChecks
from oneflow_face.engines.torch.device import Hardware
from tests.distributed.threads import on_ranks
from tests.launch.running import until

SEND = "gpu1:71:90 [0] NCCL INFO Channel 00/0 : 7[7] -> 8[0]"
WARNING = "[2026-01-01 00:00:00] gpu1:71:90 [0] misc/socket.cc:49 NCCL WARN Connection closed"


@pytest.fixture(autouse=True)
def node(tmp_path, monkeypatch):
    """It has no settings for NCCL, and two adapters, of which the second is up."""
    for name in [name for name in os.environ if name.startswith("NCCL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "user.conf"))
    monkeypatch.setattr(nccl, "_SYSTEM_CONF", tmp_path / "system.conf")
    monkeypatch.setattr(nccl, "_ADAPTERS", tmp_path)
    for adapter, state in {"mlx5_0": "1: DOWN\n", "mlx5_1": "4: ACTIVE\n"}.items():
        (tmp_path / adapter / "ports/1").mkdir(parents=True)
        (tmp_path / adapter / "ports/1/state").write_text(state)


def open_log():
    """As NCCL does at its first message."""
    assert (os.environ["NCCL_DEBUG"], os.environ["NCCL_DEBUG_SUBSYS"]) == ("INFO", "INIT")
    return Path(os.environ["NCCL_DEBUG_FILE"]).open("w", buffering=1)


@pytest.mark.parametrize(
    ("routes", "text"),
    [
        (["via P2P/CUMEM/read", "via P2P/direct pointer"], "P2P"),
        (["via SHM/direct/direct", "[send] via NET/Socket/0"], "TCP and shared memory"),
        (["[receive] via NET/IB/3"], "InfiniBand"),
        (["[send] via NET/IB/3(2)/GDRDMA/Shared"], "InfiniBand with GPUDirect RDMA"),
        (["[send] via NET/AWS Libfabric/0"], "AWS Libfabric"),
    ],
)
def test_transports_are_read_from_a_log_that_leaves_no_trace(routes, text):
    before = dict(os.environ)
    with nccl.watching_transports() as transports, open_log() as log:
        print("gpu1:71:90 [0] NCCL INFO Using network Socket", file=log)
        log.writelines(f"{SEND} {route}\n" for route in routes)
    assert nccl.transports_text(transports) == text
    assert os.environ == before
    assert not Path(log.name).exists()


@pytest.mark.parametrize("line", ["NCCL_DEBUG=info", "NCCL_DEBUG_FILE=mine.log"])
def test_a_users_own_log_is_left_alone(tmp_path, line):
    (tmp_path / "system.conf").write_text(f"{line}\n")
    before = dict(os.environ)
    with nccl.watching_transports() as transports:
        assert os.environ == before
    assert "its own log" in nccl.transports_text(transports)


def test_the_warnings_that_a_user_asked_for_still_come_after_the_start(monkeypatch, capsys):
    monkeypatch.setenv("NCCL_DEBUG", "WARN")
    with nccl.watching_transports():
        log = open_log()
    with log:
        print(f"{SEND} via P2P/IPC\n\n{WARNING}", file=log)
    assert until(lambda: capsys.readouterr().err) == f"{WARNING}\n"
    assert os.environ["NCCL_DEBUG"] == "WARN"


def test_tcp_is_a_fallback_only_beside_a_live_adapter_and_unasked(tmp_path, monkeypatch):
    assert "mlx5_1 is up" in nccl.fallback_to_tcp({"TCP", "P2P"})
    assert nccl.fallback_to_tcp({"InfiniBand"}) is None
    with monkeypatch.context() as patch:
        patch.setenv("NCCL_IB_DISABLE", "1")
        assert nccl.fallback_to_tcp({"TCP"}) is None
    (tmp_path / "mlx5_1/ports/1/state").write_text("1: DOWN\n")
    assert nccl.fallback_to_tcp({"TCP"}) is None


def test_every_rank_hears_that_one_fell_back_and_doctor_fails(monkeypatch, messages):
    routes = [{"P2P"}, {"TCP"}]
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setattr(torch.cuda, "Stream", lambda _device: None)

    @contextmanager
    def watching():
        yield routes.pop()

    monkeypatch.setattr(nccl, "watching_transports", watching)
    monkeypatch.setattr(collectives, "_connect", lambda *_: collectives.Collectives())

    def connect(context):
        checks = TorchChecks(Settings(), context)
        checks._hardware = Hardware(torch.device("cuda"))
        return checks.connect()

    ((ok, detail),) = set(on_ranks(2, connect))
    assert not ok
    assert detail.startswith("NCCL 2.28.9 over P2P and TCP. For rank ")
    assert "/dev/infiniband" in messages.text
