"""The settings that say how a job runs, and what it leaves behind."""

from typing import Literal

from pydantic import Field

from oneflow_face.config.section import Section


class EngineSettings(Section):
    """Engine"""

    engine: Literal["torch", "oneflow"] = "torch"
    """The framework that takes the step."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if there are any."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs, and otherwise fp32."""
    fp16: bool | None = None
    """The older switch: True is `precision="auto"`, False is `precision="fp32"`."""
    graph: bool = True
    """Compile the step."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay the compiled step as CUDA graphs (torch engine). `auto` does if that is faster."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the order of images, the sampled rows and dropout."""
    nccl_fusion_threshold_mb: float = Field(16, gt=0)
    """The most MiB in one fused all-reduce. A larger tensor travels alone."""
    nccl_fusion_max_ops: int = Field(64, ge=1)
    """The most tensors in one fused all-reduce."""
    allreduce_precision: Literal["fp32", "bf16"] = "fp32"
    """The precision in which backbone gradients travel."""
    num_threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads per rank. Unset, OMP_NUM_THREADS or the rank's share of the cores."""
    cudnn_enabled: bool = True
    """Use cuDNN on GPUs."""
    cudnn_benchmark: bool = True
    """Let cuDNN time its convolution algorithms, and keep the fastest."""
    cudnn_conv_heuristic_search_algo: bool = False
    """OneFlow's way to turn that timing off. It beats `cudnn_benchmark`."""
    enable_fuse_model_update_ops: bool | None = None
    """OneFlow's switch of that name."""
    enable_fuse_add_to_output: bool | None = None
    """OneFlow's switch of that name."""
    profile_start: int | None = Field(None, ge=1)
    """The first step or epoch of a profiler trace, from 1."""
    profile_stop: int | None = Field(None, ge=1)
    """The last step or epoch of the trace."""
    profile_unit: Literal["step", "epoch"] = "step"
    """What `profile_start` and `profile_stop` count."""
    memory_check: bool = True
    """Refuse to start if `plan` says that the job does not fit."""


class LaunchSettings(Section):
    """Ranks and nodes"""

    device_num_per_node: int = Field(1, ge=1, le=256)
    """Ranks on each node."""
    num_nodes: int = Field(1, ge=1)
    """How many entries of `node_ips` are used."""
    node_ips: tuple[str, ...] = ("127.0.0.1",)
    """The nodes' addresses. Node 0 holds the run folder."""
    master_port: int | None = Field(None, ge=1024, le=65533)
    """The first of three ports on node 0. Unset, free ports on one node and 29500 on many."""
    ssh_user: str | None = None
    """The user to log in as."""
    ssh_port: int | None = Field(None, ge=1, le=65535)
    """The port of the nodes' ssh servers."""
    ssh_options: tuple[str, ...] = ()
    """More ssh arguments, such as `["-i", "key"]`. `Name=value` is short for `-o Name=value`."""
    remote_python: str | None = None
    """The interpreter on the nodes. Unset, the launcher's own path."""
    worker_python: str | None = None
    """The interpreter of the ranks, if it is not their node's."""
    forward_env: tuple[str, ...] = ("NCCL_*",)
    """Patterns for the environment variables that are sent to every node."""
    connect_timeout: float = Field(120, gt=0)
    """Seconds to wait for every node and rank at the start."""
    rank_timeout: float = Field(60, ge=2)
    """Seconds of silence after which a rank counts as lost."""
    hang_timeout: float = Field(600, ge=1)
    """Seconds without progress on any rank after which the job counts as hung."""
    grace_period: float = Field(120, gt=0)
    """Seconds that the ranks get to save after SIGTERM or Ctrl-C."""
    max_restarts: int = Field(0, ge=0)
    """How often the job goes on from its last checkpoint after losing a rank."""


class RunSettings(Section):
    """Run folder, logs and checkpoints"""

    output: str | None = None
    """The run folder. Unset, one under `runs/` named after network, loss and dataset."""
    resume: bool | str = False
    """True: go on from the run's last checkpoint. `auto`: if there is one. Or a path."""
    overwrite: bool = False
    """Replace the run that `output` holds."""
    max_steps: int | None = Field(None, ge=1)
    """Stop at this step and save. The schedule is unchanged."""
    log_every: int = Field(20, ge=1)
    """Steps between log lines."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. Unset, `checkpoint_every_epochs`."""
    checkpoint_every_epochs: float = Field(1, gt=0)
    """Epochs between checkpoints."""
    keep_checkpoints: int = Field(3, ge=1)
    """How many of the latest checkpoints are kept, besides the best."""
    checkpoint_memory_mb: float = Field(1024, ge=0)
    """MiB per rank for the copy that is written in the background. Past it, a save pauses."""


class ValidationSettings(Section):
    """Validation"""

    val_targets: tuple[str, ...] = ()
    """The sets to score while training: names in `val_dataset_dir`, or paths."""
    val_dataset_dir: str | None = None
    """Where the sets are. Unset, beside the training parts."""
    val_every: int | None = Field(None, ge=1)
    """Steps between validations. Unset, `val_every_epochs`."""
    val_every_epochs: float = Field(1, gt=0)
    """Epochs between validations."""
    val_batch_size: int = Field(64, ge=1)
    """Images per rank in one validation batch."""
    nrof_folds: int = Field(10, ge=1)
    """Folds of the verification protocol."""


class TrackerSettings(Section):
    """Trackers"""

    tensorboard: bool = False
    """Write TensorBoard events to `tensorboard/` in the run folder."""
    sacred_dir: str | None = None
    """The folder of Sacred's file observer."""
    sacred_mongo_host: str | None = None
    """The host of Sacred's MongoDB observer."""
    sacred_mongo_port: int = Field(27017, ge=1, le=65535)
    """That server's port."""
    sacred_mongo_db: str = "sacred"
    """The database on that server."""
