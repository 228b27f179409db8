"""What a job needs beyond its devices: a node's memory, and the disk. Sizes are in bytes."""

from oneflow_face.training.memory.plan import TEACHER, MemoryPlan, Parts

_CUDA_PROCESS = 3 << 30  # Python, torch, and CUDA's libraries and context, on the host.
_LAUNCHER = 256 << 20
_COMPILERS = 1 << 30
_COMPILE_WORKERS = 580 << 20  # Inductor starts a pool of its own for each rank with a GPU.
# Slurm cannot place a job that asks for more than a node has, so a large set is cached in part.
_MOST_PAGE_CACHE = 32 << 30  # For each rank.


def node_parts(plan: MemoryPlan, staged: int = 0) -> Parts:
    """Size a node's host memory, with every rank as large as rank 0.

    `staged` is the size of the data's copy on a RAM disk.
    """
    if plan.device == "cpu":
        rank = {"ranks": plan.total}
    else:
        rank = plan.host_parts() | {"framework": _CUDA_PROCESS}
        if plan.settings.graph:
            rank["compile workers"] = _COMPILE_WORKERS
    parts = {name: size * plan.settings.device_num_per_node for name, size in rank.items()}
    parts["launcher and compilers"] = _LAUNCHER + _COMPILERS * plan.settings.graph
    return parts | ({"staged data": staged} if staged else {})


def page_cache(plan: MemoryPlan, data: int | None) -> int:
    """Size the page cache that spares a node from reading `data` bytes again in every epoch.

    A cgroup's limit counts the page cache too. `data` is None if its size is not known.
    """
    if plan.settings.use_synthetic_data or plan.settings.stage_dir:
        return 0
    most = _MOST_PAGE_CACHE * plan.settings.device_num_per_node
    return most if data is None else min(data, most)


def disk_bytes(plan: MemoryPlan) -> int:
    """Size the kept checkpoints, the best one, one that is being written, and the model."""
    checkpoints = plan.settings.keep_checkpoints + bool(plan.settings.val_targets) + 1
    model = 4 * plan.backbone.parameters if plan.backbone else 0
    return checkpoints * plan.checkpoint_bytes() + model


def unmeasured(plan: MemoryPlan) -> list[str]:
    """List the allowances in this plan that were never compared with a real job."""
    names = ["the launcher and compilers"]
    if plan.device == "cuda":
        names.insert(0, "NCCL, the framework and all temporaries, on a GPU and on its host")
    if TEACHER in plan.device_parts():
        names.append("the teacher's activations")
    return names
