"""The OneFlow engine's part of `doctor`. Importing OneFlow joins the job, so `connect` does it."""

import math
from contextlib import closing
from importlib.util import find_spec

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.training_data import SyntheticImages
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.backend import Finding
from oneflow_face.engines.centres import initial_centres
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.oneflow.engine import OneFlowEngine, join_ranks
from oneflow_face.engines.oneflow.runtime import INSTALL_ADVICE, VERSION
from oneflow_face.engines.oneflow.support import choose_device

_CLASSES_PER_RANK, _STEPS, _LR, _TOLERANCE = 50, 2, 1e-4, 0.02


class OneFlowChecks:
    step_needs_all_ranks = True

    def __init__(self, settings: Settings, context: RankContext) -> None:
        self._settings, self._context = settings, context
        self.on_gpu = False

    def build(self) -> Finding:
        if find_spec("oneflow") is None:
            return False, f"The ranks' interpreter has no OneFlow. {INSTALL_ADVICE}"
        return True, "OneFlow is installed. The connection check imports it."

    def device(self) -> Finding:
        self._device = choose_device(self._settings, self._context.local_rank)
        self.on_gpu = self._device == "cuda"
        return True, "Its GPU." if self.on_gpu else "CPU."

    def compilers(self) -> Finding:
        return True, "OneFlow needs none."

    def step(self) -> Finding:
        eager = self._loss(graph=False)
        graph = self._loss(graph=True) if self._settings.graph else eager
        found = f"The loss of {_STEPS} small steps in fp32 is {eager:.4f} eagerly"
        found += f", and {graph:.4f} with nn.Graph." if self._settings.graph else "."
        if math.isclose(eager, graph, rel_tol=_TOLERANCE):
            return True, found
        remedy = "graph=False or engine=torch" if math.isfinite(eager) else "engine=torch"
        return False, f"{found} Use {remedy}."

    def connect(self) -> Finding:
        self.run_collective = join_ranks(self._settings, self._context, self._device)
        return True, f"OneFlow {VERSION}."

    def _loss(self, graph: bool) -> float:
        context, classes = self._context, _CLASSES_PER_RANK * self._context.size
        kept = {"engine", "device", "num_nodes", "device_num_per_node", "node_ips", "num_threads"}
        settings = Settings(
            **self._settings.model_dump(include=kept),
            network="y1",
            net_blocks=(1, 1, 1, 1),
            image_size=32,
            embedding_size=16,
            num_classes=classes,
            batch_size=8,
            precision="fp32",
            graph=graph,
        )
        shard, spec = shard_of(classes, context.rank, context.size), spec_from_settings(settings)
        images = SyntheticImages(
            _STEPS * settings.global_batch, classes, settings.image_size, settings.seed
        )
        with (
            closing(OneFlowEngine(settings, spec, context, shard, classes)) as engine,
            closing(Loader(settings, images, shard, context.rank)) as batches,
        ):
            for first, centres in initial_centres(shard, settings.embedding_size, settings.seed):
                engine.load_rows(first, {"centres": centres})
            for _ in range(_STEPS):
                engine.step(next(batches), Rates(_LR, _LR))
            return engine.read_stats().loss or math.nan
