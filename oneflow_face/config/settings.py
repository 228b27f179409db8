"""Every setting, typed and checked.

The keys are one flat set. `Settings` is an instance of every section, so a function can ask for
just the section that it reads, and each section can also be built and checked alone.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, PrivateAttr, model_validator

from oneflow_face.config.losses import NEED_COSINES, loss_named, why_fixed
from oneflow_face.config.secrets import (
    MLFLOW_VARIABLES,
    VARIABLES,
    WANDB_KEY,
    WANDB_VARIABLES,
    from_environment,
    mlflow_uri_problem,
    split_secrets,
)
from oneflow_face.config.section import Mark, Section
from oneflow_face.config.source_weights import source_weight_problems
from oneflow_face.models.registry import NETWORKS
from oneflow_face.system.urls import as_url, is_url

LaunchT = TypeVar("LaunchT", bound="LaunchSettings")
TrackerT = TypeVar("TrackerT", bound="TrackerSettings")

ROWWISE_LR = 3.0
"""The default `head_lr` under `rowwise`. A new centre's first image turns it by 70 degrees."""
LR_BESIDE_MUON = 0.004
"""The default `lr` under `optimizer=muon`, where it is AdamW's rate."""
BATCH_KEYS = ("batch_size", "gradient_acc", "global_batch_size")
"""A resumed job keeps its checkpoint's global batch unless one of these has changed."""


def unknown_address(node: int) -> str:
    """Return a placeholder under .invalid, which never resolves, so ssh cannot reach a stranger."""
    return f"node-{node}.invalid"


def head_lr_problem(head_lr: float, meant_for: str, head_optimizer: str) -> str | None:
    """Say why a rate that was chosen for one `head_optimizer` cannot serve another."""
    if (meant_for == "rowwise") == (head_optimizer == "rowwise"):
        return None
    return (
        f"head_lr={head_lr:g} was set for head_optimizer={meant_for}, and the rates of "
        f"head_optimizer={head_optimizer} have another scale. Add head_lr=None for its default, "
        "or set a new head_lr."
    )


class DataSettings(Section):
    """Data"""

    dataset: str | None = None
    """The dataset's name, for the log and the default run folder."""
    ofrecord_path: Annotated[str | None, Mark.PATH, Mark.LOCAL] = None
    """The path or URL of a dataset: the folder that `convert` wrote, or any other source."""
    part_name_prefix: str = "part-"
    """What the name of every part starts with."""
    part_name_suffix_length: int | None = None
    """The digits in a part's number. By default, any count."""
    train_data_part_num: int | None = Field(None, ge=1)
    """The expected number of parts. Without `num_image` or a manifest, fewer are refused."""
    num_image: int | None = Field(None, ge=1)
    """The expected number of images. A shortfall over 1% is refused, unless there is a manifest.
    With synthetic data, it is the epoch's length.
    """
    num_classes: Annotated[int | None, Mark.FIXED] = Field(None, ge=2, lt=2**31)
    """The classes in the head. By default, the largest label plus one."""
    use_synthetic_data: bool = False
    """Train on random images with varied labels."""
    shuffle: bool = True
    """Shuffle the images anew in each epoch."""
    shuffle_run: int = Field(1, ge=1, le=65536)
    """How many neighbouring images are read together. Try 256 on slow disks."""
    class_balance: float = Field(0, ge=0, le=1)
    """From 0, which draws each image equally often, to 1, which draws each person equally often."""
    source_weights: tuple[float | str, ...] = ()
    """The relative shares of a merged dataset's sources in the draw: `3,1` in the order of the
    merge, or `public:3,own:1`.
    """
    mirror: bool = True
    """Flip half of the images left to right."""
    decode_threads: Annotated[int | None, Mark.LOCAL] = Field(None, ge=1, le=256)
    """Decoding threads per rank. By default, its share of the cores, at most 8."""
    max_bad_images: int | None = Field(None, ge=0)
    """How many unreadable images may be skipped. By default, 5%, but from 3 to 100."""
    stage_dir: Annotated[str | None, Mark.PATH, Mark.WRITTEN, Mark.LOCAL] = None
    """A RAM disk to copy the parts to, once per node, before training."""

    @property
    def has_weighted_draw(self) -> bool:
        """Whether some images may be drawn more often than others."""
        return bool(self.class_balance or self.source_weights) and not self.use_synthetic_data

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        yield from source_weight_problems(self.source_weights)
        key = "class_balance" if self.class_balance else "source_weights"
        if self.has_weighted_draw and not self.shuffle:
            yield f"{key} draws images at random, but shuffle is off. Set shuffle=True."
        if self.has_weighted_draw and self.shuffle_run > 1:
            yield (
                f"{key} draws images one by one, so shuffle_run={self.shuffle_run} cannot read "
                "neighbours together. Set shuffle_run=1, and on a slow disk set stage_dir."
            )


class AugmentSettings(Section):
    """Augmentation"""

    aug_level: int = Field(0, ge=0, le=3)
    """1 adds random crops, 2 adds colour changes, and 3 adds rotation, shear and aspect."""
    aug_strength: float = Field(0.5, gt=0, le=2)
    """A factor on the ranges of `aug_level`: 0.5 suits aligned faces, and 1 other photos."""
    min_random_scale: float = Field(1.0, ge=0.25, le=4)
    """The smallest random zoom, at any `aug_level`. Below 1 the picture shrinks."""
    max_random_scale: float = Field(1.0, ge=0.25, le=4)
    """The largest random zoom."""
    aug_low_resolution: float = Field(0, ge=0, le=1)
    """The share of images that are shrunk and enlarged again."""
    aug_blur: float = Field(0, ge=0, le=1)
    """The share of images that are blurred."""
    aug_erase: float = Field(0, ge=0, le=1)
    """The share of images in which a rectangle is erased."""

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        low, high = self.min_random_scale, self.max_random_scale
        if low > high:
            yield f"min_random_scale={low:g} is above max_random_scale={high:g}. Raise the latter."


class ModelSettings(Section):
    """Backbone"""

    network: Annotated[str, Mark.FIXED] = "r50"
    """r18 to r200, y1, mbf, mbf_large, slim, vit_t to vit_h, inception_v3 or `module:function`."""
    embedding_size: Annotated[int, Mark.FIXED] = Field(512, ge=2, le=8192)
    """The width of an embedding."""
    fc_type: Annotated[Literal["E", "FC", "GDC"] | None, Mark.FIXED] = None
    """The embedding layer. By default, FC in a ResNet and GDC in a MobileFaceNet."""
    net_blocks: Annotated[tuple[int, int, int, int] | None, Mark.FIXED] = None
    """Blocks in each of y1's four stages. By default, (1, 4, 6, 2)."""
    image_size: Annotated[int, Mark.FIXED] = Field(112, ge=16, le=1024)
    """The side of the square input, in pixels."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Dropout before a built-in embedding layer. By default, 0.4 for `fc_type=E`, else 0."""
    freeze_bn: bool = False
    """Use the stored BatchNorm statistics, and never update them."""
    refresh_bn: bool = False
    """After the last step, take BatchNorm's statistics afresh from 2,048 plain training images."""
    sync_bn: bool = False
    """Compute BatchNorm's statistics over all ranks' images."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.net_blocks and min(self.net_blocks) < 1:
            yield f"net_blocks is {list(self.net_blocks)}. Give every stage at least one block."


class HeadSettings(Section):
    """Head and loss"""

    loss: str = "arcface"
    """arcface, cosface, combined, nsoftmax, softmax, adaface or `module:function`."""
    loss_s: float = Field(64.0, gt=0)
    """The scale s of the target logit s * (cos(m1 * theta + m2) - m3)."""
    loss_m1: float = Field(1.0, ge=1)
    """The margin that multiplies the angle."""
    loss_m2: float = Field(0.5, ge=0, le=1.5)
    """The margin that is added to the angle."""
    loss_m3: float = Field(0.0, ge=0)
    """The margin that is subtracted from the cosine."""
    adaface_m: float = Field(0.4, gt=0, le=1)
    """AdaFace's margin."""
    adaface_h: float = Field(0.333, ge=0)
    """How strongly AdaFace's margin follows the embedding's norm."""
    sub_centres: Annotated[int, Mark.FIXED] = Field(1, ge=1, le=16)
    """Centres for each class. The nearest one counts, as in sub-centre ArcFace."""
    interclass_filtering_threshold: float = Field(0, ge=0, lt=1)
    """Leave out other classes whose cosine is above this, as likely duplicates. 0 turns it off."""
    margin_gradient: Literal["exact", "straight"] = "exact"
    """`straight` passes the gradient through the margin unchanged, as arcface_torch does."""
    margin_warmup_epoch: float = Field(0, ge=0)
    """Epochs over which the margins grow from none to their full size."""
    model_parallel: bool = True
    """Shard the head by class. If False, every rank holds all of it."""
    partial_fc: bool = False
    """Sample the head's rows. A `sample_rate` below 1 turns it on."""
    sample_rate: float = Field(1.0, ge=0, le=1)
    """The share of each shard's classes that a step uses. The batch's classes are always used."""
    head_storage: Literal["fp32", "bf16"] = "fp32"
    """bf16 halves the memory of centres and momentum, and rounds updates stochastically."""

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        implied = super()._implied(given)
        if isinstance(loss := given.get("loss"), str):
            implied |= loss_named(loss).defaults
        if isinstance(rate := given.get("sample_rate"), int | float):
            implied["partial_fc"] = rate < 1
        return implied

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        loss = loss_named(self.loss)
        for key, number in loss.defaults.items():
            if key not in loss.keys and getattr(self, key) != number:
                yield f"{key} is set, but {why_fixed(self.loss)}"
        for key, off in NEED_COSINES.items():
            if not loss.normalised and getattr(self, key) != off:
                yield f"{key} works on cosines, and loss={self.loss} has none. Use loss=nsoftmax."
        if self.sample_rate < 1 and not self.model_parallel:
            yield (
                f"sample_rate={self.sample_rate:g} needs a split head, but model_parallel is off. "
                "Set model_parallel=1, or partial_fc=0."
            )


class OptimiserSettings(Section):
    """Optimiser and schedule"""

    batch_size: int = Field(128, ge=1)
    """Images per rank in one forward pass."""
    gradient_acc: int = Field(1, ge=1)
    """Forward passes in one step. It multiplies the global batch."""
    global_batch_size: int | None = Field(None, ge=2)
    """Images in one step, on any number of ranks. `batch_size` is then the most in one pass."""
    optimizer: Annotated[Literal["sgd", "adamw", "muon"], Mark.FIXED] = "sgd"
    """The optimiser of the backbone, and by default of the head. `muon` takes the backbone's
    weight matrices, and leaves the rest to AdamW.
    """
    head_optimizer: Literal["same", "rowwise", "plain"] = "same"
    """`rowwise` is AdaGrad with one number per centre. `plain` is SGD without momentum."""
    lr: float = Field(0.1, gt=0)
    """The peak learning rate. With `optimizer=muon`, it is AdamW's, and by default 0.004."""
    muon_lr: float = Field(0.02, gt=0)
    """Muon's peak learning rate."""
    lr_reference_batch: int | None = Field(None, ge=1)
    """The global batch that `lr` is meant for. If set, rates are scaled to the actual one."""
    head_lr: float | None = Field(None, gt=0)
    """The head's peak learning rate. By default, `lr`, or 3 with `head_optimizer=rowwise`."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's and Muon's momentum, and AdamW's first beta."""
    adam_beta2: float = Field(0.999, ge=0, lt=1)
    """AdamW's second beta."""
    adam_eps: float = Field(1e-8, gt=0)
    """AdamW's epsilon."""
    weight_decay: float = Field(5e-4, ge=0)
    """Weight decay, on every trained value but Muon's matrices."""
    muon_weight_decay: float = Field(0.1, ge=0)
    """The decoupled decay of the matrices that Muon updates."""
    weight_decay_mode: Literal["l2", "decoupled"] = "l2"
    """`l2` adds the decay to the gradient; `decoupled` bypasses momentum. SGD only."""
    clip_grad_norm: float | None = Field(None, gt=0)
    """The largest norm of the backbone's gradient."""
    num_epoch: float = Field(20, gt=0)
    """The length of the run in epochs."""
    total_steps: int | None = Field(None, ge=1)
    """The length of the run in steps. It overrides `num_epoch`."""
    lr_schedule: Literal["step", "polynomial", "cosine"] = "step"
    """How the rate falls after the warm-up."""
    lr_power: float = Field(1.0, gt=0)
    """The exponent of the polynomial schedule."""
    warmup_epoch: float = Field(0, ge=0)
    """Epochs over which the rate rises linearly to its peak."""
    decay_epoch: tuple[float, ...] = ()
    """The step schedule's boundaries in epochs."""
    lr_steps: tuple[int, ...] = ()
    """The step schedule's boundaries in steps. They override `decay_epoch`."""
    scales: tuple[float, ...] = ()
    """Factors on `lr` after each boundary, and optionally at the start. By default, 0.1, 0.01..."""

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        implied = {"lr": LR_BESIDE_MUON} if given.get("optimizer") == "muon" else {}
        return super()._implied(given) | implied

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        for key in ("lr_steps", "decay_epoch"):
            bounds = getattr(self, key)
            if any(a >= b for a, b in pairwise(bounds)) or any(bound < 0 for bound in bounds):
                yield f"{key} is {list(bounds)}. Give boundaries of 0 or more, in ascending order."
        key = "lr_steps" if self.lr_steps else "decay_epoch"
        count, scales = len(getattr(self, key)), self.scales
        if any(scale <= 0 for scale in scales):
            yield f"scales is {list(scales)}. Every factor must be above 0."
        if self.lr_schedule == "step" and scales and len(scales) not in (count, count + 1):
            yield (
                f"scales has {len(scales)} factors, but {key} has {count} boundaries. "
                f"Give {count}, or {count + 1} starting with 1.0."
            )


class FineTuneSettings(Section):
    """Fine-tuning"""

    model_load_dir: Annotated[str | None, Mark.PATH, Mark.LOCAL] = None
    """Weights to start the backbone from. With `resume`, the checkpoint to go on from."""
    head_init: Literal["random", "mean", "keep"] = "random"
    """`mean` starts centres at mean embeddings. `keep` also keeps `model_load_dir`'s centres."""
    same_labels: Annotated[bool | None, Mark.ONE_START] = None
    """Whether another dataset's unnamed labels are the same people (True) or new ones (False)."""
    freeze_kept_centres: bool = False
    """Freeze the centres that `head_init=keep` kept."""
    freeze_backbone_steps: int = Field(0, ge=0)
    """Steps at the start in which only the head learns."""

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.freeze_kept_centres and self.head_init != "keep":
            yield f"freeze_kept_centres needs head_init=keep, and that is {self.head_init}."


class TeacherSettings(Section):
    """Distillation"""

    teacher: Annotated[str | None, Mark.PATH, Mark.LOCAL] = None
    """A model whose embeddings the backbone learns to match."""
    teacher_weight: float = Field(10.0, gt=0)
    """The loss's weight for the mean cosine distance to the teacher."""
    teacher_bgr: bool = False
    """Give the teacher BGR images, where its file does not say so."""
    change_teacher: Annotated[bool, Mark.ONE_START] = False
    """Resume with another teacher than the checkpoint's, or with none."""


class EngineSettings(Section):
    """Engine"""

    engine: Literal["torch", "oneflow"] = "torch"
    """The framework that trains."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs if there are any."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """`auto` is bf16 where the hardware has it, fp16 on older GPUs, and otherwise fp32."""
    fp16: bool | None = None
    """The older switch: True is `precision="auto"`, False is `precision="fp32"`."""
    graph: bool = True
    """Compile the step."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay the compiled step as CUDA graphs (torch only). `auto` does unless over 3% slower."""
    seed: int = Field(0, ge=0, lt=2**32)
    """The seed of the first weights, the image order, the sampled classes and dropout."""
    nccl_fusion_threshold_mb: float = Field(16, gt=0)
    """The most MiB in one fused all-reduce. A larger tensor is reduced alone."""
    nccl_fusion_max_ops: int = Field(64, ge=1)
    """The most tensors in one fused all-reduce."""
    allreduce_precision: Literal["fp32", "bf16"] = "fp32"
    """The precision of the backbone gradients' all-reduce."""
    num_threads: int | None = Field(None, ge=1, le=1024)
    """Compute threads per rank. By default, OMP_NUM_THREADS or its share of the cores."""
    cudnn_enabled: bool = True
    """Use cuDNN on GPUs."""
    cudnn_benchmark: bool = True
    """Let cuDNN time its convolution algorithms, and keep the fastest."""
    cudnn_conv_heuristic_search_algo: bool = False
    """OneFlow's switch to turn `cudnn_benchmark` off."""
    enable_fuse_model_update_ops: bool | None = None
    """OneFlow's switch of that name."""
    enable_fuse_add_to_output: bool | None = None
    """OneFlow's switch of that name."""
    profile_start: int | None = Field(None, ge=1)
    """The first step or epoch of a profiler trace, from 1."""
    profile_stop: int | None = Field(None, ge=1)
    """The last step or epoch of the trace."""
    profile_unit: Literal["step", "epoch"] = "step"
    """The unit of `profile_start` and `profile_stop`."""
    memory_check: bool = True
    """Refuse to start if `plan` says that the job does not fit."""

    @classmethod
    def _implied(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        implied = {"precision": "fp32"} if given.get("fp16") is False else {}
        return super()._implied(given) | implied

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        start, stop = self.profile_start, self.profile_stop
        if start is None and stop is not None:
            yield "profile_stop is set without profile_start. Set both."
        if start is not None and stop is not None and stop < start:
            yield f"profile_stop={stop} is before profile_start={start}. Swap them."


class LaunchSettings(Section):
    """Ranks and nodes"""

    device_num_per_node: int = Field(1, ge=1, le=256)
    """Ranks on each node."""
    num_nodes: int = Field(1, ge=1)
    """How many entries of `node_ips` are used."""
    node_ips: tuple[str, ...] = ("127.0.0.1",)
    """The nodes' addresses. Node 0 holds the run folder."""
    master_port: int | None = Field(None, ge=1024, le=65533)
    """The first of three ports on node 0. By default, 29500, or free ports on a single node."""
    ssh_user: str | None = None
    """The user to log in as."""
    ssh_port: int | None = Field(None, ge=1, le=65535)
    """The port of the nodes' ssh servers."""
    ssh_options: Annotated[tuple[str, ...], Mark.LOCAL, Mark.SECRET] = ()
    """More ssh arguments, such as `["-i", "key"]`. `Name=value` is short for `-o Name=value`."""
    remote_python: Annotated[str | None, Mark.LOCAL] = None
    """The interpreter on the nodes. By default, the launcher's own path."""
    worker_python: Annotated[str | None, Mark.LOCAL] = None
    """The ranks' interpreter, if it differs from their node's."""
    forward_env: tuple[str, ...] = ("NCCL_*", "TORCH_NCCL_*", "FI_*", "LD_LIBRARY_PATH")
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
    """How many times the job may resume itself after losing a rank or an ssh link."""

    @property
    def world_size(self) -> int:
        return self.num_nodes * self.device_num_per_node

    def with_nodes(self: LaunchT, num_nodes: int, **changes: Any) -> LaunchT:
        """Return a copy with `num_nodes` nodes, and placeholders for any unknown addresses."""
        known = changes.pop("node_ips", self.node_ips)
        unknown = map(unknown_address, range(len(known), num_nodes))
        return self.changed(num_nodes=num_nodes, node_ips=(*known, *unknown), **changes)

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if len(self.node_ips) < self.num_nodes:
            yield (
                f"num_nodes is {self.num_nodes}, but node_ips lists {len(self.node_ips)}. "
                "Give an address for every node."
            )
        names = [("node_ips", address) for address in self.node_ips]
        if self.ssh_user is not None:
            names.append(("ssh_user", self.ssh_user))
        for key, name in names:
            # ssh would take a leading dash for an option.
            if name.split() != [name] or name.startswith("-") or not name.isprintable():
                yield f"{key} holds {name!r}. Give a name with no whitespace and no leading dash."


class RunSettings(Section):
    """Run folder, logs and checkpoints"""

    output: Annotated[str | None, Mark.PATH, Mark.LOCAL] = None
    """The run folder, or a URL like `s3://BUCKET/RUN`. By default, `runs/NETWORK-LOSS-DATASET`."""
    resume: Annotated[bool | str, Mark.PATH, Mark.ONE_START] = False
    """True resumes the run, `auto` does if it has a checkpoint, and a path names a checkpoint."""
    overwrite: Annotated[bool, Mark.ONE_START] = False
    """Replace the run that `output` holds."""
    lock_output: bool = True
    """Keep other jobs out, by a lock or a store's lease. Turn it off on a disk without locks."""
    max_steps: Annotated[int | None, Mark.ONE_START] = Field(None, ge=1)
    """Stop at this step and save. The schedule is unchanged."""
    log_every: int = Field(20, ge=1)
    """Steps between log lines."""
    checkpoint_every: int | None = Field(None, ge=1)
    """Steps between checkpoints. By default, `checkpoint_every_epochs`."""
    checkpoint_every_epochs: float = Field(1, gt=0)
    """Epochs between checkpoints."""
    keep_checkpoints: int = Field(3, ge=1)
    """How many of the latest checkpoints are kept, besides the best."""
    checkpoint_memory_mb: float = Field(1024, ge=0)
    """A rank saves in the background if its state fits this many MiB. Otherwise training pauses."""

    @property
    def output_url(self) -> str | None:
        return as_url(self.output) if self.output and is_url(self.output) else None

    @property
    def run_folder(self) -> Path:
        """The path of an `output` that is no URL."""
        return Path(self.output or ".").expanduser()


class ValidationSettings(Section):
    """Validation"""

    val_targets: tuple[str, ...] = ()
    """The sets to score while training: names in `val_dataset_dir`, or paths."""
    val_dataset_dir: Annotated[str | None, Mark.PATH, Mark.LOCAL] = None
    """The folder of the sets. By default, they lie beside the training parts."""
    val_protocol: Literal["auto", "all-pairs"] = "auto"
    """`all-pairs` scores every pair of labelled parts, in place of their top-1 and top-5."""
    val_every: int | None = Field(None, ge=1)
    """Steps between validations. By default, `val_every_epochs`."""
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
    sacred_dir: Annotated[str | None, Mark.PATH, Mark.WRITTEN, Mark.LOCAL] = None
    """The folder of Sacred's file observer."""
    sacred_mongo_host: Annotated[str | None, Mark.SECRET] = None
    """Sacred's MongoDB: a host or `mongodb://user@host`, with `$ONEFLOW_FACE_MONGO_PASSWORD`."""
    sacred_mongo_port: int = Field(27017, ge=1, le=65535)
    """MongoDB's port."""
    sacred_mongo_db: str = "sacred"
    """The name of the MongoDB database."""
    mlflow_uri: str | None = None
    """An MLflow server, as `http://HOST:PORT` or `https://HOST`, with no login in it."""
    mlflow_experiment: str = Field("oneflow-face", min_length=1, max_length=256)
    """The MLflow experiment, which is created if it is missing."""
    wandb_project: str | None = None
    """The project in Weights & Biases."""
    wandb_entity: str | None = None
    """The user or team that owns the project. By default, the login's."""

    # The secrets are not a field, so that no dump and no repr holds them.
    _secrets: dict[str, str] = PrivateAttr(default_factory=dict)
    _wandb_key: str | None = PrivateAttr(None)

    def secrets(self) -> dict[str, str]:
        mongo = from_environment(VARIABLES) | self._secrets if self.sacred_mongo_host else {}
        mlflow = from_environment(MLFLOW_VARIABLES) if self.mlflow_uri else {}
        return mongo | mlflow | self.wandb_variables()

    def wandb_variables(self) -> dict[str, str]:
        own = {WANDB_KEY: self._wandb_key} if self._wandb_key else {}
        return from_environment(WANDB_VARIABLES) | own if self.wandb_project else {}

    @property
    def host_held_secrets(self) -> bool:
        return bool(self._secrets)

    def changed(self: TrackerT, **changes: Any) -> TrackerT:
        copy = super().changed(**changes)
        if "sacred_mongo_host" not in changes:
            copy._secrets = self._secrets
        if "wandb_key" not in changes:
            copy._wandb_key = self._wandb_key
        return copy

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.mlflow_uri and (problem := mlflow_uri_problem(self.mlflow_uri)):
            yield problem

    @model_validator(mode="wrap")
    @classmethod
    def _split_secrets(cls, given: Any, build: Callable[[Any], TrackerT]) -> TrackerT:
        if not isinstance(given, dict):
            return build(given)
        public, secrets = dict(given), dict[str, str]()
        wandb_key = public.pop("wandb_key", None)
        if isinstance(host := given.get("sacred_mongo_host"), str):
            public["sacred_mongo_host"], secrets = split_secrets(host)
        settings = build(public)
        settings._secrets, settings._wandb_key = secrets, wandb_key
        return settings


class Settings(
    TrackerSettings,
    ValidationSettings,
    RunSettings,
    LaunchSettings,
    EngineSettings,
    TeacherSettings,
    FineTuneSettings,
    OptimiserSettings,
    HeadSettings,
    ModelSettings,
    AugmentSettings,
    DataSettings,
):
    """A resolved config. It survives a round trip through JSON unchanged.

    Resolved means that `loss_s` to `loss_m3` hold the numbers of `loss`, that `sample_rate` is
    below 1 exactly when `partial_fc` is on, that `precision` has taken `fp16` into account, and
    that `output` is set.
    """

    # This is no field, so that a checkpoint records what the user asked for.
    _kept_batch: int | None = PrivateAttr(None)

    @property
    def global_batch(self) -> int:
        """Images in one step."""
        asked = self.batch_size * self.gradient_acc * self.world_size
        return self._kept_batch or self.global_batch_size or asked

    @property
    def passes(self) -> int:
        """Forward passes in one step."""
        return math.ceil(self.global_batch / (self.batch_size * self.world_size))

    @property
    def pass_batch(self) -> int:
        """Places on one rank in one pass. Some are spare if the global batch does not divide."""
        even = math.ceil(self.global_batch / (self.passes * self.world_size))
        return max(even, min(self.batch_size, 2))  # BatchNorm needs two.

    @property
    def rank_batch(self) -> int:
        """Places on one rank in one step."""
        return self.pass_batch * self.passes

    def keeping_batch(self, global_batch: int | None) -> "Settings":
        """Return a copy whose steps have this many images, until one of `BATCH_KEYS` changes.

        With None, those keys decide.
        """
        copy = self.model_copy()
        copy._kept_batch = global_batch
        return copy

    def changed(self, **changes: Any) -> "Settings":
        copy = super().changed(**changes)
        if changes.keys().isdisjoint(BATCH_KEYS):
            copy._kept_batch = self._kept_batch
        return copy

    def _problems(self) -> Iterator[str]:
        yield from super()._problems()
        if self.cuda_graphs is True and self.activation_checkpointing:
            yield "cuda_graphs cannot be combined with activation_checkpointing. Turn one off."
        if self.head_optimizer == "rowwise" and not loss_named(self.loss).normalised:
            yield (
                f"head_optimizer=rowwise only turns centres, and loss={self.loss} must also "
                "lengthen them. Use head_optimizer=plain, or loss=nsoftmax."
            )
        # Otherwise `Schedule` checks it, once the rank count and the run's length are known.
        if not (self.sync_bn or self.freeze_backbone_steps):
            yield from self.single_image_problems()

    @property
    def trains_batch_norm_on_one_image(self) -> bool:
        shared = self.sync_bn and self.world_size > 1
        return self.batch_size == 1 and not (shared or self.freeze_bn)

    @property
    def starts_batch_norm_on_one_image(self) -> bool:
        return self.trains_batch_norm_on_one_image and not self.freeze_backbone_steps

    def single_image_problems(self) -> Iterator[str]:
        """Yield a message if a built-in network's last BatchNorm would train on one value."""
        if self.trains_batch_norm_on_one_image and self.network in NETWORKS:
            yield (
                f"batch_size is 1, but the BatchNorm of {self.network} cannot train on one image. "
                "Set batch_size=2 or more, freeze_bn=True, or sync_bn=True on several ranks."
            )
