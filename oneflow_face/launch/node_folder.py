"""A private folder through which a node and its ranks talk during one attempt."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from oneflow_face.launch.result import JobResult
from oneflow_face.launch.spec import JobSpec
from oneflow_face.system import atomic


@dataclass(frozen=True)
class NodeInfo:
    """What a rank needs to know besides the job."""

    node: int
    node_pid: int
    launch_id: str
    control_port: int
    engine_port: int


@dataclass(frozen=True)
class NodeFolder:
    path: Path

    def write_job(self, job: JobSpec, node_info: NodeInfo) -> None:
        with atomic.writing_to(self.path):
            (self.path / "job.json").write_text(job.to_json())
            (self.path / "node.json").write_text(json.dumps(asdict(node_info)))

    def read_job(self) -> tuple[JobSpec, NodeInfo]:
        job = JobSpec.from_json((self.path / "job.json").read_text())
        return job, NodeInfo(**json.loads((self.path / "node.json").read_text()))

    @contextmanager
    def offering_secrets(self, local_rank: int, secrets: Mapping[str, str]) -> Iterator[None]:
        """Offer a rank its secrets through a named pipe, so that they never reach a disk."""
        path = self.path / f"pipe-{local_rank}"
        os.mkfifo(path, 0o600)
        with path.open("r+b", buffering=0) as pipe:
            pipe.write(json.dumps(dict(secrets)).encode() + b"\n")
            yield

    def take_secrets(self, local_rank: int) -> dict[str, str]:
        """Read the secret environment variables. There are none if the node has died."""
        descriptor = os.open(self.path / f"pipe-{local_rank}", os.O_RDONLY | os.O_NONBLOCK)
        with os.fdopen(descriptor, "rb") as pipe:
            return json.loads(pipe.readline() or "{}")

    def ask_to_stop(self) -> None:
        (self.path / "stop").touch()

    def stop_asked(self) -> bool:
        return (self.path / "stop").exists()

    def heartbeat(self, rank: int) -> None:
        """Show that this process is that rank, and is alive."""
        with suppress(OSError):
            (self.path / f"heartbeat-{rank}-{os.getpid()}").touch()

    def pids(self) -> dict[int, int]:
        names = (path.name.split("-") for path in self.path.glob("heartbeat-*"))
        return {int(rank): int(pid) for _, rank, pid in names}

    def last_heartbeat(self) -> int:
        return max((path.stat().st_mtime_ns for path in self.path.glob("heartbeat-*")), default=0)

    def write_result(self, rank: int, result: JobResult) -> None:
        atomic.write_text(self.path / f"result-{rank}", result.to_json(), durable=False)

    def results(self) -> dict[int, JobResult]:
        """Read the results that ranks have written, in rank order."""
        paths = {int(path.name.split("-")[1]): path for path in self.path.glob("result-*")}
        return {rank: JobResult.from_json(paths[rank].read_text()) for rank in sorted(paths)}
