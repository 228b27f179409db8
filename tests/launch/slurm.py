"""A real Slurm of two nodes, which are two slurmd on a loopback of their own."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil
import pytest

from tests.launch.cluster import run
from tests.launch.running import Background, until

NODES = ("first", "second")
# A network namespace has every port free. The nodes' names are no host's, as on many clusters.
CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SlurmdParameters=config_overrides
MessageTimeout=60
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1,batch_sched_delay=0
NodeName=DEFAULT CPUs=1 RealMemory=8192
NodeName=first NodeAddr=127.0.0.1 Port=7001
NodeName=second NodeAddr=127.0.0.2 Port=7002
PartitionName=usual Nodes=ALL PriorityTier=1 Default=YES GraceTime=240
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


@dataclass(frozen=True)
class Slurm:
    namespace: str
    config: Path

    def command(self, *words):
        inside = ["ip", "netns", "exec", self.namespace, "env", f"SLURM_CONF={self.config}"]
        return [*inside, *map(str, words)]

    def __call__(self, *words):
        return run(*self.command(*words)).strip()

    def job(self, number):
        """What scontrol says of it."""
        time.sleep(0.3)  # Callers poll, and each answer costs four processes.
        words = self("scontrol", "--oneliner", "show", "job", number).split()
        return dict(word.split("=", 1) for word in words if "=" in word)


@contextmanager
def slurm_cluster(logs):
    search = f"{os.environ['PATH']}:/usr/sbin"
    names = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
    programs = {name: shutil.which(name, path=search) for name in names}
    if os.geteuid() != 0 or not all(programs.values()):
        pytest.skip("a real Slurm needs root, iproute2, and Debian's slurm-wlm and munge")
    with ExitStack() as stack:
        # Not in pytest's folder, whose path may be too long for a socket.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        slurm = Slurm(f"oneflow-face-{folder.name}", folder / "slurm.conf")
        if subprocess.run(["ip", "netns", "add", slurm.namespace]).returncode:
            pytest.skip("network namespaces cannot be made here")
        stack.callback(run, "ip", "netns", "delete", slurm.namespace)
        stack.callback(until, lambda: not _kill_all(slurm.namespace))
        run("ip", "-n", slurm.namespace, "link", "set", "lo", "up")
        # Slurm resolves with AI_ADDRCONFIG, which wants an address besides 127.0.0.1.
        run("ip", "-n", slurm.namespace, "address", "add", "127.0.0.2/8", "dev", "lo")
        slurm.config.write_text(CONFIG.format(folder=folder, host=run("hostname", "-s").strip()))
        # Unlike version 2, this plugin leaves the machine's cgroups alone while nothing uses it.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(128))

        def start(name, program, *words):
            command = slurm.command(programs[program], *words)
            return stack.enter_context(Background(logs / name, command))

        files = [f"--{name}-file={folder / name}" for name in ("key", "pid", "seed")]
        munged = start("munged", "munged", "-F", "--force", f"--socket={folder}/munge", *files)
        munged.until((folder / "munge").exists)
        controller = start("slurmctld", "slurmctld", "-D", "-i")
        controller.until(lambda: "Running as primary controller" in controller.stderr)
        for node in NODES:
            (folder / f"spool-{node}").mkdir()
            state = partial(slurm, "sinfo", "--noheader", "-p", "usual", "-n", node, "-o", "%t")
            start(node, "slurmd", "-D", "-N", node).until(lambda state=state: state() == "idle")
        yield slurm


def _kill_all(namespace):
    """slurmstepd leaves its parent, so the namespace is what says which processes are ours."""
    pids = run("ip", "netns", "pids", namespace).split()
    for pid in pids:
        with suppress(psutil.Error):
            psutil.Process(int(pid)).kill()
    return pids
