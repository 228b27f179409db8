"""The torch engine's part of `doctor`."""

from functools import partial

import torch

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.engines.backend import Finding
from oneflow_face.engines.collective_check import RunCollective
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.builds import find_mismatch
from oneflow_face.engines.torch.collectives import join, run_collective
from oneflow_face.engines.torch.device import missing_for_graph_mode, open_hardware
from oneflow_face.engines.torch.self_check import try_small_step


class TorchChecks:
    step_needs_all_ranks = False

    def __init__(self, settings: Settings, context: RankContext) -> None:
        self._settings, self._context = settings, context
        self.on_gpu = False

    def build(self) -> Finding:
        cuda = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
        found = f"torch {torch.__version__}, built {cuda}."
        if mismatch := find_mismatch(self._context.local_size):
            return self._settings.device == "cpu", f"{found} For a GPU: {mismatch.message}"
        return True, found

    def device(self) -> Finding:
        context = self._context
        self._hardware = open_hardware(self._settings, context.local_rank, context.local_size)
        self.on_gpu = self._hardware.device.type == "cuda"
        return True, f"{self._hardware}."

    def compilers(self) -> Finding:
        if not self._settings.graph:
            return True, "graph=False needs none."
        if missing := missing_for_graph_mode(self._hardware.device):
            return False, f"Graph mode needs {missing}. Provide that, or set graph=False."
        tools = "Triton, a C compiler" if self.on_gpu else "A C++ compiler"
        return True, f"{tools} and Python's headers are there."

    def step(self) -> Finding:
        ok, detail = try_small_step(self._settings, self._hardware)
        if ok and not self._hardware.compiles:
            return True, "A small eager step runs. Nothing is compiled."
        return ok, detail

    def connect(self) -> Finding:
        device = self._hardware.device
        collectives = join(self._context, device, Phases())
        self.run_collective: RunCollective = partial(run_collective, collectives, device)
        found = f"{collectives.transport or 'gloo'}."
        if collectives.slow_transport:
            return False, f"{found} {collectives.slow_transport}"
        return True, found
