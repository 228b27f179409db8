"""Read anyone's ONNX graph: its constants, each value's producer, and the input it expects."""

import logging
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.errors import UserError
from oneflow_face.models.spec import INPUT_MEAN
from oneflow_face.weights.source import ModelSource

log = logging.getLogger(__name__)

_PASS_ON = ("Identity", "Dropout", "Cast", "CastLike")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


def require_onnx(*more: str) -> None:
    missing = [name for name in ("onnx", "onnxruntime", *more) if find_spec(name) is None]
    if missing:
        raise UserError(
            f"ONNX files need {' and '.join(missing)}, which this Python does not have. "
            f"Run: pip install {' '.join(missing)}"
        )


def takes_bgr(source: ModelSource, metadata: dict[str, str]) -> bool:
    """Take the colour order from the file's metadata, or else from the user."""
    stated = metadata.get("colour_order", "").upper()
    if source.bgr and stated == "RGB":
        raise UserError(f"{source.path} records that it takes RGB. Leave out {source.options.bgr}.")
    return source.bgr or stated == "BGR"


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

    def own_scaling(self) -> tuple[np.ndarray, np.ndarray, str]:
        """Return each colour's a and b in the graph's opening `a x + b`, and its result's name."""
        factor, shift, value = np.ones(3), np.zeros(3), self.inputs[0].name
        while len(consumers := self.consumers(value)) == 1 and consumers[0].op_type in _ARITHMETIC:
            (node,) = consumers
            first = self.source(node.input[0]) == value
            other = node.input[1 if first else 0]
            if not (self.is_constant(other) and (first or node.op_type in ("Add", "Mul"))):
                break
            number = self.constant(other).astype(np.float64)
            if number.size != 1 and number.shape[-3:] != (3, 1, 1):
                break
            number = number.ravel()
            if node.op_type in ("Add", "Sub"):
                shift = shift + (number if node.op_type == "Add" else -number)
            else:
                number = number if node.op_type == "Mul" else 1 / number
                factor, shift = factor * number, shift * number
            value = node.output[0]
        return factor, shift, value

    def input_scaling(self) -> tuple[float, float]:
        """Return the mean and std by which the caller must scale pixels from 0 to 255."""
        with suppress(KeyError, ValueError):
            return float(self.metadata["input_mean"]), float(self.metadata["input_std"])
        factor, shift, _ = self.own_scaling()
        zero = np.mean(-shift / factor)
        # The insightface package goes by these names alone.
        names = [node.name for node in self.model.graph.node[:8]]
        subtracts = any(name.startswith(("Sub", "_minus")) for name in names)
        multiplies = any(name.startswith(("Mul", "_mul")) for name in names)
        if 0.2 < zero < 0.8 and factor.min() > 1:
            mean, std = 0.0, 255.0
        elif zero > 10 or factor.max() < 0.1 or (subtracts and multiplies):
            mean, std = 0.0, 1.0
        else:
            mean, std = INPUT_MEAN, INPUT_MEAN
        log.info("%s records no input scaling, so it gets (x - %g) / %g.", self.path, mean, std)
        return mean, std
