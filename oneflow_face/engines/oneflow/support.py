"""What this engine can do, known without importing OneFlow."""

from oneflow_face.config.settings import Settings
from oneflow_face.errors import UserError
from oneflow_face.models.registry import network_named
from oneflow_face.system.gpus import gpu_generations

_GENERATIONS = range(6, 9)  # The wheel has code for sm_60 to sm_86, and no PTX.
_GRAPH_ONLY = (
    "nccl_fusion_threshold_mb",
    "nccl_fusion_max_ops",
    "enable_fuse_model_update_ops",
    "enable_fuse_add_to_output",
    "cudnn_conv_heuristic_search_algo",
)


def check_settings(settings: Settings) -> None:
    """Refuse, by name, every setting that this engine cannot honour."""
    half = settings.precision == "fp16"
    network = network_named(settings.network)
    limits = {
        f"network={settings.network} (use a ResNet or a MobileFaceNet)": not network.on_oneflow,
        "head_storage=bf16 (use fp32)": settings.head_storage == "bf16",
        "precision=bf16 (use auto, fp16 or fp32)": settings.precision == "bf16",
        "precision=fp16 with graph=False (only graphs mix precisions)": half and not settings.graph,
        "precision=fp16 on the CPU (use auto or fp32)": half and settings.device == "cpu",
        "allreduce_precision=bf16 (use fp32)": settings.allreduce_precision == "bf16",
        "cuda_graphs=True (turn it off)": settings.cuda_graphs is True,
        "profile_start (leave it unset)": settings.profile_start is not None,
        "optimizer=adamw (use sgd)": settings.optimizer == "adamw",
        "loss=adaface (use another)": settings.loss == "adaface",
        "gradient_acc (use 1)": settings.gradient_acc > 1,
        "sub_centres (use 1)": settings.sub_centres > 1,
        "interclass_filtering_threshold (use 0)": settings.interclass_filtering_threshold > 0,
        "sync_bn=True (turn it off)": settings.sync_bn,
        "activation_checkpointing=True (turn it off)": settings.activation_checkpointing,
        "cudnn_enabled=False (leave it on)": not settings.cudnn_enabled,
        "cudnn_benchmark=False (use cudnn_conv_heuristic_search_algo)": (
            not settings.cudnn_benchmark
        ),
    }
    if refused := [limit for limit, met in limits.items() if met]:
        raise UserError(
            f"engine=oneflow cannot honour {'; '.join(refused)}. Change that, or use engine=torch."
        )


def idle_settings(settings: Settings) -> list[str]:
    """Those that were changed, but that only a graph reads."""
    if settings.graph:
        return []
    fields = Settings.model_fields
    return [name for name in _GRAPH_ONLY if getattr(settings, name) != fields[name].default]


def choose_device(settings: Settings, local_rank: int) -> str:
    """`cpu` or `cuda`."""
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
