"""What this engine can do, known without importing OneFlow."""

import math
from collections.abc import Iterator

from oneflow_face.config import settings as sections
from oneflow_face.config.losses import loss_named
from oneflow_face.config.settings import EngineSettings, Settings
from oneflow_face.errors import UserError
from oneflow_face.models.registry import network_named
from oneflow_face.system.gpus import gpu_generations

_GENERATIONS = range(6, 9)  # The wheel has code for sm_60 to sm_86, and no PTX.

SHARED_SECTIONS = (
    sections.DataSettings,
    sections.AugmentSettings,
    sections.TrackerSettings,
    sections.LaunchSettings,
    sections.RunSettings,
    sections.ValidationSettings,
)
"""No engine reads these sections, so all their keys work."""
_GRAPH_ONLY = (
    "nccl_fusion_threshold_mb",
    "nccl_fusion_max_ops",
    "enable_fuse_model_update_ops",
    "enable_fuse_add_to_output",
    "cudnn_conv_heuristic_search_algo",
)
_HONOURED = """
    model_load_dir head_init same_labels freeze_backbone_steps change_teacher
    engine device precision fp16 graph cuda_graphs seed num_threads memory_check
    network embedding_size fc_type net_blocks image_size dropout freeze_bn
    loss loss_s loss_m1 loss_m2 loss_m3 margin_gradient margin_warmup_epoch
    model_parallel partial_fc sample_rate batch_size global_batch_size
    lr lr_reference_batch head_lr momentum weight_decay weight_decay_mode clip_grad_norm
    num_epoch total_steps warmup_epoch lr_schedule lr_power decay_epoch lr_steps scales
"""
_NEED_A_REFUSED_KEY = """
    adaface_m adaface_h adam_beta2 adam_eps muon_lr muon_weight_decay
    profile_stop profile_unit teacher_weight teacher_bgr
"""
ALLOWED = {key for section in SHARED_SECTIONS for key in section.model_fields}.union(
    _GRAPH_ONLY, _HONOURED.split(), _NEED_A_REFUSED_KEY.split()
)
"""These keys may differ from their defaults. Any other that does is refused."""


def check_settings(settings: Settings) -> None:
    """Refuse, by name, every setting that this engine cannot honour."""
    if refused := "; ".join(_refusals(settings)):
        raise UserError(
            f"engine=oneflow cannot honour {refused}. Change that, or use engine=torch."
        )


def _refusals(settings: Settings) -> Iterator[str]:
    for key, field in type(settings).model_fields.items():
        if key not in ALLOWED and (value := getattr(settings, key)) != field.default:
            yield f"{key}={value} (use {field.default})"
    if settings.passes > 1 and settings.gradient_acc == 1:
        least = math.ceil(settings.global_batch / settings.world_size)
        yield (
            f"a global batch of {settings.global_batch} on {settings.world_size} rank(s), as it "
            f"cannot accumulate (use global_batch_size={settings.global_batch} batch_size={least}, "
            "or more ranks)"
        )
    if not network_named(settings.network).family.on_oneflow:
        yield f"network={settings.network} (use a ResNet or a MobileFaceNet)"
    if loss_named(settings.loss).margin != "combined":
        yield f"loss={settings.loss} (use another)"
    if settings.cuda_graphs is True:
        yield "cuda_graphs=True (turn it off)"
    if settings.precision not in ("auto", "fp16", "fp32"):
        yield f"precision={settings.precision} (use auto, fp16 or fp32)"
    if settings.precision == "fp16" and not settings.graph:
        yield "precision=fp16 with graph=False (only graphs mix precisions)"
    if settings.precision == "fp16" and settings.device == "cpu":
        yield "precision=fp16 on the CPU (use auto or fp32)"


def idle_settings(settings: EngineSettings) -> list[str]:
    """List the keys that were set, but have no effect without a graph."""
    if settings.graph:
        return []
    fields = EngineSettings.model_fields
    return [name for name in _GRAPH_ONLY if getattr(settings, name) != fields[name].default]


def choose_device(settings: EngineSettings, local_rank: int) -> str:
    """Return `cpu` or `cuda`, or refuse a GPU that is missing or that OneFlow cannot use."""
    generations = [] if settings.device == "cpu" else gpu_generations()
    if not generations and settings.device != "cuda":
        if settings.precision == "fp16":
            raise UserError(
                "engine=oneflow cannot honour precision=fp16 without a GPU. Use auto or fp32."
            )
        return "cpu"
    if local_rank >= len(generations):
        raise UserError(
            f"a rank needs GPU {local_rank}, but {len(generations)} are visible. "
            "Lower device_num_per_node, check CUDA_VISIBLE_DEVICES, or set device=cpu."
        )
    if generations[local_rank] not in _GENERATIONS:
        raise UserError(
            f"GPU {local_rank} has compute capability {generations[local_rank]}.x, and OneFlow "
            "0.9.0 runs only on 6.x to 8.x. Use engine=torch, or set device=cpu."
        )
    return "cuda"
