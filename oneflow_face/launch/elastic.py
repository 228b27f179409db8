"""One launch id for all the attempts of a job that torchrun restarts, whichever nodes they have.

A run folder is marked with the id. So a restart goes on with the run, and notices if its new rank 0
has another disk. Each node notes the id in the folder that torchrun keeps for all its attempts.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path

from oneflow_face.config.settings import LaunchSettings
from oneflow_face.distributed.context import RankContext
from oneflow_face.errors import UserError
from oneflow_face.launch.node import new_launch_id
from oneflow_face.system import atomic

_CHANGE_WITH_NODES = {"num_nodes", "node_ips"}


class ElasticLaunch:
    """The launch that this attempt belongs to. Only a user's own torchrun has earlier attempts."""

    def __init__(self, settings: LaunchSettings, context: RankContext) -> None:
        """Give `context` its launch id. All ranks call this together."""
        self._context, self._note = context, None if context.launch_id else _note_of(settings)
        own = self._note.read_text() if self._note and self._note.exists() else None
        found = context.group.first_found(own)
        self.has_begun = found is not None
        """Whether an earlier attempt began the run."""
        fresh = context.launch_id or (new_launch_id() if self._note else "")
        agreed = context.group.broadcast_object(found[1] if found else fresh)
        context.launch_id = context.launch_id or agreed

    def remember(self) -> None:
        """Call this once rank 0 has begun the run."""
        if self._note and self._context.local_rank == 0:
            with suppress(OSError):  # The other nodes remember too.
                atomic.write_text(self._note, self._context.launch_id, durable=False)


def lost_run_error(output: str | None) -> UserError:
    return UserError(
        f"torchrun has restarted the job, but output={output} on the new node 0 is not the run "
        "that the job began, so its progress would be lost. Set output to a URL or to a disk that "
        "all nodes share, copy the run there, and start again with resume=auto."
    )


def _note_of(settings: LaunchSettings) -> Path | None:
    # This is AGENT/attempt_N/LOCAL_RANK/error.json.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if not error_file.match("*/attempt_*/*/*"):
        return None
    # A script may train several runs under one torchrun.
    recipe = json.dumps(settings.model_dump(mode="json", exclude=_CHANGE_WITH_NODES))
    name = hashlib.sha256(recipe.encode()).hexdigest()[:16]
    return error_file.parents[2] / f"oneflow-face-{name}"
