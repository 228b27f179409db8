"""Write an ONNX file with a dynamic batch and exactly folded BatchNorms."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import ir, optimizer, rewriter
from onnxscript.rewriter import pattern

from oneflow_face.errors import UserError
from oneflow_face.export.onnx_edit import MOST_BYTES
from oneflow_face.export.quiet import quietly
from oneflow_face.models.build import build_backbone
from oneflow_face.models.spec import INPUT_MEAN, ModelSpec, Weights

INPUT, OUTPUT = "data", "embedding"
_OPSET, _IR_VERSION = 18, 8
# CPUs are many times slower on denormals (under 1e-38). The product of two values above this
# limit cannot be one, and a value below it vanishes in any float32 sum that matters.
_NEGLIGIBLE = 1e-19


def write_onnx(path: Path, spec: ModelSpec, weights: Weights) -> dict[str, int]:
    """Write the file, and count what was folded and zeroed. It still holds the exporter's notes."""
    size = sum(array.nbytes for array in weights.values())
    if size > MOST_BYTES:
        raise UserError(
            f"{spec.network} has {size / 1e9:.1f} GB of weights, and one ONNX file holds "
            f"{MOST_BYTES / 1e9:.1f}. Export it as .safetensors or .pt."
        )
    with quietly():
        model = _trace(spec, weights)
        counts = _simplify(model)
    model.ir_version = _IR_VERSION
    model.metadata_props.update(input_mean=str(INPUT_MEAN), input_std=str(spec.input_std))
    path.write_bytes(ir.to_proto(model).SerializeToString())
    return counts


def _trace(spec: ModelSpec, weights: Weights) -> ir.Model:
    """Export the graph. Its nodes' names start with `node_`, so insightface sees no scaling."""
    backbone = build_backbone(spec).eval()
    backbone.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
    try:
        program = torch.onnx.export(
            backbone,
            (torch.zeros(2, 3, spec.image_size, spec.image_size),),
            input_names=[INPUT],
            output_names=[OUTPUT],
            dynamic_shapes=({0: "batch"},),
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch.onnx.export cannot follow {spec.network} ({cause}). In evaluation, it must use "
            "only operators that ONNX has, take any batch size, and not branch on values."
        ) from error
    assert program is not None
    return program.model


def _simplify(model: ir.Model) -> dict[str, int]:
    """Change the model in place, and count what was folded and zeroed.

    A BatchNorm that only feeds a padded convolution stays, as its shift must not reach the padding.
    """
    before = _count_batch_norms(model)
    optimizer.optimize_ir(model)  # This folds each one that follows a convolution or linear layer.
    rewriter.rewrite(model, [_FoldIntoNextLinear.rule()])
    kept = _count_batch_norms(model)
    return {
        "batch_norms_folded": before - kept,
        "batch_norms_kept": kept,
        "denormals_zeroed": sum(map(_zero_negligible, model.graph.initializers.values())),
    }


class _FoldIntoNextLinear(pattern.RewriteRuleClassBase):
    """BatchNorm, flatten, linear becomes flatten, linear."""

    def pattern(self, op: Any, x: Any, shape: Any, weight: Any, bias: Any) -> Any:
        normed = op.BatchNormalization(x, _allow_other_inputs=True, _outputs=["normed"])
        return op.Gemm(op.Reshape(normed, shape), weight, bias, transB=1)

    def check(  # type: ignore[override]
        self, context: Any, x: Any, weight: Any, bias: Any, normed: Any, **_: Any
    ) -> Any:
        constants = [weight, bias, *normed.producer().inputs[1:]]
        if x.shape is None or any(value.const_value is None for value in constants):
            return False
        factors = {context.root.attributes.get_float(name, 1.0) for name in ("alpha", "beta")}
        sides = x.shape[1:]
        fixed = all(isinstance(side, int) for side in sides)
        return factors == {1.0} and fixed and bool(np.prod(sides) == weight.shape[1])

    def rewrite(self, op: Any, x: Any, weight: Any, bias: Any, normed: Any, **_: Any) -> Any:
        norm = normed.producer()
        gain, offset, mean, variance = (_array(each).astype(np.float64) for each in norm.inputs[1:])
        scale = gain / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5))
        matrix = _array(weight)
        positions = matrix.shape[1] // len(scale)
        folded = {
            "weight": matrix * scale.repeat(positions),
            "bias": _array(bias) + matrix @ (offset - mean * scale).repeat(positions),
        }
        constants = [
            op.initializer(ir.tensor(array.astype(np.float32)), f"{normed.name}.{name}")
            for name, array in folded.items()
        ]
        return op.Gemm(op.Flatten(x), *constants, transB=1)


def _count_batch_norms(model: ir.Model) -> int:
    return sum(node.op_type == "BatchNormalization" for node in model.graph)


def _array(value: Any) -> np.ndarray:
    return value.const_value.numpy()


def _zero_negligible(value: ir.Value) -> int:
    array = _array(value)
    if array.dtype != np.float32 or array.ndim == 0:  # A tiny scalar may guard a division.
        return 0
    negligible = (np.abs(array) < _NEGLIGIBLE) & (array != 0)
    if negligible.any():
        value.const_value = ir.tensor(np.where(negligible, np.float32(0), array), name=value.name)
    return int(negligible.sum())
