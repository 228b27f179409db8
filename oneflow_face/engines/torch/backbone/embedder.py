"""A trained backbone on its own, in fp32."""

import numpy as np

from oneflow_face.engines.interface import Arrays
from oneflow_face.engines.torch.arrays import to_array
from oneflow_face.engines.torch.backbone.backbone import Backbone
from oneflow_face.engines.torch.device import Hardware, choose_device
from oneflow_face.models.spec import ModelSpec


class Embedder:
    def __init__(
        self, spec: ModelSpec, weights: Arrays, device: str = "auto", local_rank: int = 0
    ) -> None:
        self._hardware = Hardware(choose_device(device, local_rank))
        self._backbone = Backbone(spec, self._hardware)
        self._backbone.load_weights(weights)

    def __call__(self, images: np.ndarray) -> np.ndarray:
        """Turn uint8 RGB (n, size, size, 3) into raw float32 embeddings (n, width)."""
        images = np.require(images, requirements=["C", "W"])
        return to_array(self._backbone.embed(self._hardware.upload(images)))
