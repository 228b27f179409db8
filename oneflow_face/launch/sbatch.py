"""A Slurm batch script for a training job, which survives pre-emption and time limits."""

import math
import re
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from oneflow_face.config.keys import key_of
from oneflow_face.config.overrides import COMMAND_LINE
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.token import TOKEN
from oneflow_face.errors import UserError
from oneflow_face.launch.result import STOPPED_STATUS
from oneflow_face.launch.spec import DEFAULT_PORT
from oneflow_face.launch.torchrun import worker_python
from oneflow_face.system.urls import is_url
from oneflow_face.weights.checkpoint import MANIFEST
from oneflow_face.weights.run_files import CHECKPOINTS

_MEMORY_MARGIN = 1.25  # Slurm kills a job that passes its --mem.
_USABLE_MEMORY = 0.9  # Slurm keeps the rest of a node's memory for the system.
_EXIT_SECONDS = 60  # From the end of the grace period to the time limit.
_STEP_SECONDS = 60
_LONGEST_WARNING = 65535  # Slurm's limit, in seconds.

_LIST_MANIFESTS = (
    "import sys; from oneflow_face.system.bucket import Bucket; "
    f'names = Bucket(sys.argv[1]).listing("{CHECKPOINTS}"); '
    f'print(sorted(name for name in names if name.endswith("{MANIFEST}")))'
)
_SCRIPT = """\
#!/bin/bash
#SBATCH --job-name={name}
#SBATCH --nodes={nodes}
#SBATCH --ntasks-per-node={tasks}
{gpus}#SBATCH --cpus-per-task={cpus}
#SBATCH --mem={memory}M
#SBATCH --signal=TERM@{warning}
#SBATCH --requeue
#SBATCH --open-mode=append
# Add your site's options when you submit it, as in: sbatch --partition=gpu --time=24:00:00 FILE
{secrets}
cd {folder} || exit
export {token}=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')
{port}
saved() {{ {list_checkpoints} 2>/dev/null; }}
preempted() {{ scontrol show job "$SLURM_JOB_ID" | grep -q ' PreemptTime=[0-9]'; }}
before=$(saved)

# Some versions of srun do not inherit --cpus-per-task.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL --kill-on-bad-exit=0 \\
    {command}
status=$?

# Queue a stopped job again, unless its time limit is too short for it ever to get further.
if [ "$status" = {stopped} ] && {{ [ "$(saved)" != "$before" ] || preempted; }}; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
"""


def memory_request(*, need: float, page_cache: float, node_memory: float | None) -> int:
    """Choose the bytes for --mem. That limit covers the page cache, which gets what is left."""
    least = _MEMORY_MARGIN * need
    most = _USABLE_MEMORY * node_memory if node_memory else math.inf
    return math.ceil(max(least, min(least + page_cache, most)))


def longer_grace_period(
    settings: Settings, overrides: Mapping[str, Any], save_seconds: float
) -> int | None:
    """Return a grace period that fits the checkpoint, if the default is in force and too short."""
    default = Settings.model_fields["grace_period"].default
    if "grace_period" in overrides or settings.grace_period != default:
        return None
    # A stop may find a save under way, and must then take a step and save again.
    needed = math.ceil(2 * save_seconds) + _STEP_SECONDS
    return needed if needed > default else None


def batch_script(
    config: str,
    overrides: Mapping[str, Any],
    settings: Settings,
    *,
    on_gpus: bool,
    cpus: int,
    memory: int,
) -> str:
    """`config` and `overrides` gave `settings`. `cpus` are a rank's, and `memory` is a node's."""
    python = worker_python(settings, settings.remote_python or sys.executable)
    train = shlex.join([python, "-m", "oneflow_face", "train", config])
    # Slurm uses no ssh, and its options may be private.
    values = {
        name: overrides[name] for name in overrides if key_of(name, COMMAND_LINE) != "ssh_options"
    }
    values |= _for_slurm(settings)
    words = [shlex.quote(f"{key}={value}") for key, value in values.items()]
    output, tasks = Path(settings.output or "."), settings.device_num_per_node
    needed = " and ".join(settings.secrets())
    port = f"export MASTER_PORT=$(({DEFAULT_PORT} + 3 * (SLURM_JOB_ID % 1000)))\n"
    return _SCRIPT.format(
        # sbatch reads its lines by rules of its own, so they get no text that needs quoting.
        name=re.sub(r"[^A-Za-z0-9_.-]", "_", output.name)[:64] or "oneflow-face",
        nodes=settings.num_nodes,
        tasks=tasks,
        gpus=f"#SBATCH --gpus-per-node={tasks}\n" if on_gpus else "",
        cpus=cpus,
        memory=math.ceil(memory / 2**20),
        warning=min(math.ceil(settings.grace_period) + _EXIT_SECONDS, _LONGEST_WARNING),
        secrets=f"# Export {needed} first: this file holds no secret.\n" if needed else "",
        folder=shlex.quote(str(Path.cwd())),
        token=TOKEN,
        port="" if settings.master_port else port,
        list_checkpoints=_listing_command(settings.output or ".", python),
        command=" \\\n    ".join([train, *words]),
        stopped=STOPPED_STATUS,
    )


def _listing_command(output: str, python: str) -> str:
    """Return a command whose output changes when the run has a new checkpoint."""
    if not is_url(output):
        return shlex.join(["ls", "--", str(Path(output, CHECKPOINTS))])
    return shlex.join([python, "-c", _LIST_MANIFESTS, output])


def _for_slurm(settings: Settings) -> dict[str, Any]:
    """Return the overrides with which one command both starts the run and resumes it."""
    if settings.overwrite:
        raise UserError(
            "overwrite=True does not go with --sbatch, as a requeued job must keep its run. "
            "Remove the old run, or choose another output."
        )
    if settings.resume not in (False, True, "auto"):
        raise UserError(
            f"resume={settings.resume} does not go with --sbatch, as a requeued job must go on "
            "from its own checkpoints. Give that path as model_load_dir, with resume=True."
        )
    changes: dict[str, Any] = {"resume": settings.resume or "auto"}
    if settings.max_restarts:
        changes["max_restarts"] = 0
    if settings.worker_python:  # The script runs it.
        changes["worker_python"] = None
    return changes
