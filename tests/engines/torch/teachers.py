"""Tiny teachers of both kinds."""

import numpy as np

from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.torch.backbone.embedder import Embedder
from tests.engines.torch.engines import Rig


def teacher(on_host=False, size=24, width=20):
    """Its statistics are settled, so that each image gets an embedding of its own."""
    rig = Rig(image_size=size, embedding_size=width, seed=5)
    for module in rig.engine._backbone.module.modules():
        module.momentum = 1.0
    model = rig.engine._backbone.spec, rig.train(1).engine.weights()
    checksum = np.array([size, width], np.uint8).tobytes().hex()
    return Teacher(size, width, checksum, Embedder(*model, "cpu") if on_host else model)
