"""A private folder through which a node and its ranks talk during one attempt."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from oneflow_face.launch.spec import JobSpec
from oneflow_face.launch.result import JobResult
from oneflow_face.system import atomic


@dataclass(frozen=True)
class NodeInfo:
    """What a rank needs to know besides the order."""

    node: int
    node_pid: int
    launch_id: str
    control_port: int
    engine_port: int


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    def leave_order(self, order: JobSpec, node_info: NodeInfo) -> None:
        (self.folder / "order.json").write_text(order.to_json())
        (self.folder / "briefing.json").write_text(json.dumps(asdict(node_info)))

    def order(self) -> JobSpec:
        return JobSpec.from_json((self.folder / "order.json").read_text())

    def node_info(self) -> NodeInfo:
        return NodeInfo(**json.loads((self.folder / "briefing.json").read_text()))

    def ask_to_stop(self) -> None:
        (self.folder / "stop").touch()

    def stop_asked(self) -> bool:
        return (self.folder / "stop").exists()

    def pulse(self, rank: int) -> None:
        """Show that this process is that rank, and is alive."""
        with suppress(OSError):
            (self.folder / f"pulse-{rank}-{os.getpid()}").touch()

    def pids(self) -> dict[int, int]:
        names = (path.name.split("-") for path in self.folder.glob("pulse-*"))
        return {int(rank): int(pid) for _, rank, pid in names}

    def last_pulse(self) -> int | None:
        return max((path.stat().st_mtime_ns for path in self.folder.glob("pulse-*")), default=None)

    def hand_in(self, rank: int, verdict: JobResult) -> None:
        atomic.write_text(self.folder / f"verdict-{rank}", verdict.to_json(), durable=False)

    def verdicts(self) -> dict[int, JobResult]:
        """In rank order."""
        paths = {int(path.name.split("-")[1]): path for path in self.folder.glob("verdict-*")}
        return {rank: JobResult.from_json(paths[rank].read_text()) for rank in sorted(paths)}
