"""What is sent down to nodes and ranks, and the names and ports that follow from it."""

import json
from dataclasses import dataclass, field
from typing import Any

from oneflow_face import __version__
from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError

DEFAULT_PORT = 29500
CONTROL_OFFSET, ENGINE_OFFSET = 1, 2
"""Nodes meet at `master_port`; the ranks' own groups and the framework have the next two."""

# Nodes that are started by hand may keep things in different places.
_LOCAL_KEYS = {"output", "ofrecord_path", "val_dataset_dir", "stage_dir", "model_load_dir"}
_LOCAL_KEYS |= {"sacred_dir", "worker_python", "remote_python", "decode_threads", "ssh_options"}


@dataclass(frozen=True)
class JobSpec:
    """A job: every rank calls `function(settings, context, arguments)`."""

    function: str
    settings: Settings
    arguments: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        settings = self.settings.model_dump(mode="json")
        fields = {"function": self.function, "settings": settings, "arguments": self.arguments}
        return json.dumps({"version": __version__, **fields})

    @classmethod
    def from_json(cls, text: str, here: str = "this node") -> "JobSpec":
        fields = json.loads(text)
        if fields["version"] != __version__:
            raise UserError(
                f"oneflow-face is {__version__} on {here} and {fields['version']} where the job "
                "was launched. Install one version everywhere."
            )
        return cls(fields["function"], Settings(**fields["settings"]), fields["arguments"])


def node_name(settings: Settings, node: int) -> str:
    return f"node {node} ({settings.node_ips[node]})"


def rank_name(settings: Settings, rank: int) -> str:
    if settings.num_nodes == 1:
        return f"rank {rank}"
    return f"rank {rank} on {node_name(settings, rank // settings.device_num_per_node)}"


def master_address(settings: Settings) -> str:
    return settings.node_ips[0] if settings.num_nodes > 1 else "127.0.0.1"


def shared_facts(settings: Settings) -> dict[str, Any]:
    """What every node must agree on."""
    return {"the version": __version__, **settings.model_dump(mode="json", exclude=_LOCAL_KEYS)}
