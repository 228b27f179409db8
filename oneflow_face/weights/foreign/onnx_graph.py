"""Read anyone's ONNX graph: its constants, each value's producer, and its opening arithmetic."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.weights.onnx_metadata import own_metadata

_PASS_ON = ("Identity", "Dropout", "Cast", "CastLike")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_MOVES = (
    *("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Gather", "Slice", "Split", "Concat"),
    *("ReverseSequence", "Resize", "Upsample", "Pad", "Clip", "QuantizeLinear", "DequantizeLinear"),
)


def require_onnx(*more: str) -> None:
    missing = [name for name in ("onnx", "onnxruntime", *more) if find_spec(name) is None]
    if missing:
        raise UserError(
            f"ONNX files need {' and '.join(missing)}, which this Python does not have. "
            f"Run: pip install {' '.join(missing)}"
        )


def attributes(node: Any) -> dict[str, Any]:
    from onnx.helper import get_attribute_value

    return {each.name: get_attribute_value(each) for each in node.attribute}


class Graph:
    """A graph whose values are looked up by name, through any node that only passes one on."""

    def __init__(self, path: Path) -> None:
        require_onnx()
        import onnx

        try:
            self.model = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:  # protobuf's own, whose class depends on its build.
            raise UserError(f"{path} is not a whole ONNX file ({error}). Copy it again.") from error
        self.path, graph = path, self.model.graph
        self.metadata = {entry.key: entry.value for entry in self.model.metadata_props}
        self.own_metadata = own_metadata(self.model, path)
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [each for each in graph.input if each.name not in self._stored]
        if not (self.inputs and graph.output):
            raise UserError(f"{path} is not a whole ONNX file (it has no graph). Copy it again.")
        self._constants = {"", *self._stored}
        self._producers: dict[str, Any] = {}
        self._same: dict[str, str] = {}
        for node in graph.node:
            if node.op_type in _PASS_ON:
                self._same[node.output[0]] = self.source(node.input[0])
                continue
            self._producers |= dict.fromkeys(node.output, node)
            if all(map(self.is_constant, node.input)):
                self._constants.update(node.output)

    def external_files(self) -> set[Path]:
        entries = (entry for tensor in self._stored.values() for entry in tensor.external_data)
        return {self.path.parent / entry.value for entry in entries if entry.key == "location"}

    def source(self, value: str) -> str:
        return self._same.get(value, value)

    def producer(self, value: str) -> Any:
        return self._producers.get(self.source(value))

    def consumers(self, value: str) -> list[Any]:
        """List the nodes that read a value's numbers, and not only its shape."""
        nodes = (node for node in self.model.graph.node if node.op_type not in (*_PASS_ON, "Shape"))
        return [node for node in nodes if self.source(value) in map(self.source, node.input)]

    def is_constant(self, value: str) -> bool:
        return self.source(value) in self._constants

    def constant(self, value: str) -> np.ndarray:
        from onnx import checker, numpy_helper
        from onnx.reference import ReferenceEvaluator

        value = self.source(value)
        if value in self._stored:
            try:
                return numpy_helper.to_array(self._stored[value], str(self.path.parent))
            except (OSError, ValueError, checker.ValidationError) as error:
                raise UserError(
                    f"{self.path}: its tensor {value} cannot be read ({error}). Copy the file "
                    "again, with any file of external data beside it."
                ) from error
        node = self._producers[value]
        opsets = {each.domain: each.version for each in self.model.opset_import}
        feed = {name: self.constant(name) for name in node.input if name}
        (result,) = ReferenceEvaluator(node, opsets=opsets).run([value], feed)
        return np.asarray(result)

    def own_scaling(self, *, through_moves: bool = False) -> tuple[np.ndarray, np.ndarray, str]:
        """Return each colour's a and b in the graph's opening `a x + b`, and its result's name.

        `through_moves` also looks past nodes that only rearrange pixels. Then a and b show the
        scale of the values, but not which colour has which.
        """
        factor, shift, value = np.ones(3), np.zeros(3), self.inputs[0].name
        for _ in self.model.graph.node:  # A damaged graph may have a cycle.
            if not (consumers := self.consumers(value)):
                break
            node = consumers[0]
            if through_moves and all(each.op_type in _MOVES for each in consumers):
                value = node.output[0]
                continue
            if len(consumers) > 1 or node.op_type not in _ARITHMETIC:
                break
            first = self.source(node.input[0]) == value
            other = node.input[1 if first else 0]
            if not (self.is_constant(other) and (first or node.op_type in ("Add", "Mul"))):
                break
            number = self.constant(other).astype(np.float64)
            if number.size != 1 and number.shape[-3:] != (3, 1, 1):
                if not through_moves:
                    break
                number = np.asarray(number.mean())
            number = number.ravel()
            if node.op_type in ("Add", "Sub"):
                shift = shift + (number if node.op_type == "Add" else -number)
            elif number.all():
                number = number if node.op_type == "Mul" else 1 / number
                factor, shift = factor * number, shift * number
            else:
                break
            value = node.output[0]
        return factor, shift, value
