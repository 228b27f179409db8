"""What is sent down to nodes and ranks, and the names and ports that follow from it."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any

from oneflow_face import __version__
from oneflow_face.config.section import Mark
from oneflow_face.config.settings import LaunchSettings, unknown_address
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group, require_same
from oneflow_face.errors import UserError

DEFAULT_PORT = 29500
CONTROL_OFFSET, ENGINE_OFFSET = 1, 2
"""Nodes connect at `master_port`; the ranks' own groups and the framework have the next two."""

JobFunction = Callable[[Any, RankContext, Any], dict[str, Any] | None]


@dataclass(frozen=True)
class JobSpec:
    """A job: every rank calls `function(settings, context, arguments)`.

    The function and the settings' class travel by name, so each stands at the top of a module.
    """

    function: JobFunction
    settings: LaunchSettings
    """The launch section, alone or with whatever else the function reads."""
    arguments: dict[str, Any] = field(default_factory=dict)

    def to_json(self) -> str:
        return json.dumps(
            {
                "version": __version__,
                "function": _import_name(self.function),
                "settings_class": _import_name(type(self.settings)),
                "settings": self.settings.model_dump(mode="json"),
                "arguments": self.arguments,
            }
        )

    @classmethod
    def from_json(cls, text: str, here: str = "this node") -> "JobSpec":
        fields = json.loads(text)
        if fields["version"] != __version__:
            raise UserError(
                f"oneflow-face is {__version__} on {here} and {fields['version']} where the job "
                "was launched. Install one version everywhere."
            )
        settings = resolve_name(fields["settings_class"])(**fields["settings"])
        return cls(resolve_name(fields["function"]), settings, fields["arguments"])


def _import_name(definition: Callable[..., Any]) -> str:
    return f"{definition.__module__}:{definition.__qualname__}"


def node_name(settings: LaunchSettings, node: int) -> str:
    address = settings.node_ips[node]
    return f"node {node}" if address == unknown_address(node) else f"node {node} ({address})"


def rank_name(settings: LaunchSettings, rank: int) -> str:
    if settings.num_nodes == 1:
        return f"rank {rank}"
    return f"rank {rank} on {node_name(settings, rank // settings.device_num_per_node)}"


def master_address(settings: LaunchSettings) -> str:
    return settings.node_ips[0] if settings.num_nodes > 1 else "127.0.0.1"


def has_unknown_nodes(settings: LaunchSettings) -> bool:
    """Say whether `with_nodes` had to make up an address."""
    last = settings.num_nodes - 1
    return settings.node_ips[last] == unknown_address(last)


def shared_settings(settings: LaunchSettings) -> dict[str, Any]:
    """Return the version and the settings that all nodes must agree on."""
    shared = settings.model_dump(mode="json", exclude=set(settings.marked(Mark.LOCAL)))
    return {"the version": __version__, **shared}


def require_same_settings(group: Group, settings: LaunchSettings) -> None:
    require_same(group, shared_settings(settings), "Start every node alike.")
