"""The keys of earlier programs: other names, keys to translate, and keys without effect."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from oneflow_face.config.section import Mark
from oneflow_face.errors import UserError

ALIASES = {
    "batch_num_in_snapshot": "checkpoint_every",
    "data_part_num": "train_data_part_num",
    "dataset_dir": "ofrecord_path",
    "emb_size": "embedding_size",
    "frequent": "log_every",
    "gpu_num_per_node": "device_num_per_node",
    "gradient_accumulation_steps": "gradient_acc",
    "gradient_checkpointing": "activation_checkpointing",
    "loss_print_frequency": "log_every",
    "mom": "momentum",
    "num_epochs": "num_epoch",
    "num_part": "train_data_part_num",
    "num_parts": "train_data_part_num",
    "num_subcenters": "sub_centres",
    "num_workers": "decode_threads",
    "ofrecord_part_num": "train_data_part_num",
    "optimiser": "optimizer",
    "part_num": "train_data_part_num",
    "random_mirror": "mirror",
    "sample_ratio": "sample_rate",
    "sub_centers": "sub_centres",
    "synthetic": "use_synthetic_data",
    "total_batch_num": "total_steps",
    "total_img_num": "num_image",
    "train_batch_size_per_device": "batch_size",
    "use_fp16": "fp16",
    "val_batch_size_per_device": "val_batch_size",
    "verbose": "val_every",
    "wd": "weight_decay",
}

OLD_SETS = ("lfw", "cfp_fp", "agedb_30")


def _secret_text(value: Any) -> Any:
    """Refuse another type here, because the usual message would quote the value."""
    if not isinstance(value, str | None):
        raise UserError(f"it is a {type(value).__name__}, but it should be text.")
    return value


class OlderKeys(BaseModel):
    """Older keys whose values must be translated, and not just renamed."""

    model_config = ConfigDict(use_attribute_docstrings=True)

    train_unit: Literal["batch", "epoch"] = "batch"
    """The unit of the next three keys."""
    train_iter: float = Field(gt=0)
    """`total_steps` or `num_epoch`."""
    iter_num_in_snapshot: float = Field(gt=0)
    """`checkpoint_every` or `checkpoint_every_epochs`."""
    validation_interval: float = Field(gt=0)
    """`val_every` or `val_every_epochs`."""
    train_batch_size: int = Field(ge=1)
    """The global batch. `batch_size` becomes its share per rank and forward pass."""
    margin_list: tuple[float, float, float]
    """`loss_m1`, `loss_m2` and `loss_m3`."""
    bn_is_training: bool
    """The opposite of `freeze_bn`."""
    rec: str | None
    """`synthetic` turns `use_synthetic_data` on. Anything else is `ofrecord_path`."""
    dali_aug: bool
    """True sets `aug_low_resolution=0.1` and `aug_blur=0.2`."""
    models_root: Annotated[str | None, Mark.PATH, Mark.WRITTEN]
    """The folder in which the run folder is made, in place of `runs`."""
    do_validation_while_train: bool
    """False empties `val_targets`."""
    eval_ofrecord_path: Annotated[str | None, Mark.PATH]
    """`val_dataset_dir`, which it overrides in any file."""
    lfw_dataset_dir: Annotated[str | None, Mark.PATH]
    """The path of `lfw` in `val_targets`."""
    cfp_fp_dataset_dir: Annotated[str | None, Mark.PATH]
    """The path of `cfp_fp` in `val_targets`."""
    agedb_30_dataset_dir: Annotated[str | None, Mark.PATH]
    """The path of `agedb_30` in `val_targets`."""
    nvprof_on: bool
    """False turns tracing off. True without a range traces steps 11 to 20."""
    nvprof_start_batch: int | None
    """`profile_start` in steps. A negative number leaves it unset, here and below."""
    nvprof_stop_batch: int | None
    """`profile_stop` in steps."""
    nvprof_start_epoch: int | None
    """`profile_start` in epochs."""
    nvprof_stop_epoch: int | None
    """`profile_stop` in epochs."""
    using_wandb: bool
    """False turns a file's `wandb_project` off. An arcface_torch file needs True."""
    wandb_key: Annotated[str | None, BeforeValidator(_secret_text)]
    """`$WANDB_API_KEY`, in a config file only. It is never saved."""


_WITHOUT_EFFECT = {
    "validation sets are counted when they are read": (
        *(f"{name}_total_images_num" for name in OLD_SETS),
        "val_data_part_num",
        "val_image_num",
    ),
    "the engine chooses the memory layout": ("data_format", "channel_last"),
    "the log is train.log in the run folder": ("log_dir",),
    "the last step is always saved, with all its state": ("save_last_snapshot", "save_all_states"),
    "the loss is scaled whenever the precision is fp16": ("scale_grad",),
    "DALI is not used": ("dali",),
    "arcface_torch never read it": ("score",),
    "a tracked run is named after output": ("suffix_run_name",),
    "W&B takes its notes from WANDB_NOTES": ("notes",),
    "no weights are uploaded to a tracker": ("save_artifacts",),
    "rank 0 reports for all ranks": ("wandb_log_all",),
    "a resumed job always continues its tracked run": ("wandb_resume",),
    "y1's last stage has 512 channels": ("input_channel",),
}
NO_EFFECT = {key: why for why, keys in _WITHOUT_EFFECT.items() for key in keys}

# Keys of NO_EFFECT for which any other value would ask for different training.
ONLY_VALUE: dict[str, Any] = {"input_channel": 512}

# Older files use these values to ask for the default.
MEANS_DEFAULT: dict[str, tuple[Any, ...]] = {
    "warmup_epoch": (-1,),
    "num_image": ("forget",),
    "part_name_suffix_length": (-1, 0),
    "nccl_fusion_threshold_mb": (0,),
    "nccl_fusion_max_ops": (0,),
    "decode_threads": (0,),
}
