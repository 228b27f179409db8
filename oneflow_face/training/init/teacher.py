"""Opening the teacher on every rank, and estimating its memory."""

import hashlib
import logging
import math
import tempfile
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.numpy

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import EngineSettings, ModelSettings, Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import require_same
from oneflow_face.engines.interface import Teacher
from oneflow_face.errors import UserError
from oneflow_face.inference.model import check_shapes
from oneflow_face.inference.onnx_embedder import OnnxEmbedder
from oneflow_face.models.registry import OWN, network_named
from oneflow_face.models.spec import ModelSpec, Weights, check_finite
from oneflow_face.weights.model_file import model_bytes
from oneflow_face.weights.open import find_model, is_onnx, open_weights
from oneflow_face.weights.source import TEACHER_SETTINGS, ModelSource

log = logging.getLogger(__name__)

_LIVE_ACTIVATIONS = 4  # Without a backward pass, only a few activations are alive at once.
_ONNX_COPIES = 2  # onnxruntime packs the weights again for its kernels.
_MOST_ONNX_BYTES = 2**31  # A protobuf message can be no larger.
_WEIGHT_OPERATORS = ("Constant", "DequantizeLinear")


def open_teacher(settings: Settings, context: RankContext | None = None) -> Teacher | None:
    """All ranks call this together. Rank 0 reads the file, so that no other node needs it."""
    context = context or RankContext()
    facts = {"the use of a teacher": bool(settings.teacher)}
    require_same(context.group, facts, "Set teacher on every node. Only node 0 needs the file.")
    if not settings.teacher:
        return None
    try:
        return _broadcast_teacher(settings.teacher, settings, context)
    except UserError as error:
        raise UserError(f"teacher: {error}") from None


def _broadcast_teacher(name: str, settings: Settings, context: RankContext) -> Teacher:
    """Broadcast a backbone's spec and weights, or else the bytes of an ONNX file."""
    source = ModelSource(Path(name), bgr=settings.teacher_bgr or None, options=TEACHER_SETTINGS)
    fields, data = None, b""
    if context.rank == 0:
        chosen = find_model(name)
        source = source.at(chosen.path)
        if chosen.step is not None:
            log.info("The teacher has the weights of step %d, from %s.", chosen.step, chosen.path)
        if backbone := _read_backbone(source, settings):
            spec, weights = backbone
            fields, data = asdict(spec), model_bytes(spec, weights)
        else:
            teacher, data = _open_onnx(source, settings, context.local_rank)
    fields, data = context.group.broadcast_object(fields), context.group.broadcast(data)
    if fields:
        spec = ModelSpec(**fields)
        return Teacher(
            image_size=spec.image_size,
            embedding_size=spec.embedding_size,
            checksum=hashlib.sha256(data).hexdigest(),
            model=(spec, safetensors.numpy.load(data)),
        )
    if context.rank != 0:
        with tempfile.NamedTemporaryFile(prefix="teacher-", suffix=".onnx") as copy:
            copy.write(data)
            copy.flush()
            teacher, _ = _open_onnx(source.at(Path(copy.name)), settings, context.local_rank)
    return teacher


def _read_backbone(
    source: ModelSource, settings: ModelSettings
) -> tuple[ModelSpec, Weights] | None:
    """Read a teacher that the engine can build. Return None if only onnxruntime can run it."""
    try:
        spec, weights = open_weights(source, to_build=False)
        if network_named(spec.network).family != OWN or spec.network == settings.network:
            check_shapes(spec, weights, source.path)
    except UserError:
        if is_onnx(source.path):
            return None
        if network_named(settings.network).family != OWN:
            raise
        spec, weights = _read_as_own(source, settings)
    if network_named(spec.network).family == OWN and spec.network != settings.network:
        raise UserError(
            f"{source.path} is built by the Python function {spec.network}, which is not run "
            f"unasked. If you trust that code, `export` it to ONNX with --network {spec.network}."
        )
    check_finite(weights, source.path)
    return spec, weights


def _read_as_own(source: ModelSource, settings: ModelSettings) -> tuple[ModelSpec, Weights]:
    """Read a bare state dict as the job's own `module:function`, trying the job's sizes first."""
    read = partial(open_weights, replace(source, network=settings.network))
    try:
        spec, weights = read(like=replace(spec_from_settings(settings), embedding_size=0))
    except UserError:
        spec, weights = read()
    check_shapes(spec, weights, source.path)
    return spec, weights


def _open_onnx(
    source: ModelSource, settings: EngineSettings, local_rank: int
) -> tuple[Teacher, bytes]:
    """Open an ONNX teacher, and return it with its bytes, which include any external weights."""
    device = "cpu" if settings.device == "cpu" else "auto"
    embedder = OnnxEmbedder(source, device, local_rank)
    import onnx

    model = onnx.load(source.path)
    if model.ByteSize() >= _MOST_ONNX_BYTES:
        raise UserError(
            f"{source.path} has 2 GiB of weights or more. Use a smaller model, or fp16."
        )
    data = model.SerializeToString()
    teacher = Teacher(
        image_size=embedder.image_size,
        embedding_size=embedder.embedding_size,
        checksum=hashlib.sha256(data).hexdigest(),
        model=embedder,
        parameters=_ONNX_COPIES * len(data) // 4,
        widest=_widest_activation(model),
    )
    return teacher, data


def _widest_activation(model: Any) -> int:
    """Count the values of one image's largest activation, among the shapes that ONNX infers."""
    import onnx

    weights = {tensor.name for tensor in model.graph.initializer}
    declared = next(each for each in model.graph.input if each.name not in weights)
    batch = declared.type.tensor_type.shape.dim[0]
    batch.dim_value = images = max(batch.dim_value, 1)
    del model.graph.value_info[:]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    weights |= {node.output[0] for node in graph.node if node.op_type in _WEIGHT_OPERATORS}
    shapes = (x.type.tensor_type.shape for x in graph.value_info if x.name not in weights)
    return max((math.prod(d.dim_value for d in s.dim) for s in shapes), default=0) // images


def projection_values(teacher: Teacher, settings: ModelSettings) -> int:
    """Count the weights that project the student's embeddings to the teacher's width."""
    widths = {teacher.embedding_size, settings.embedding_size}
    return math.prod(widths) if len(widths) > 1 else 0


def teacher_bytes(teacher: Teacher, settings: Settings, value_bytes: int) -> int:
    """Estimate the teacher's weights and activations, and the projection with its state."""
    parameters, widest = teacher.parameters, teacher.widest
    if callable(teacher.model):
        value_bytes = 4
    else:
        from oneflow_face.engines.torch.backbone.footprint import footprint

        parameters = sum(array.size for array in teacher.model[1].values())
        widest = traced.widest if (traced := footprint(teacher.model[0])) else 0
    activations = _LIVE_ACTIVATIONS * widest * value_bytes + 2 * 4 * 3 * teacher.image_size**2
    projection = projection_values(teacher, settings) * (3 if settings.optimizer == "sgd" else 4)
    return 4 * (parameters + projection) + settings.pass_batch * activations
