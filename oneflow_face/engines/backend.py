"""What each engine tells the rest of the program, before any framework is loaded."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from oneflow_face.config.settings import Settings
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.collective_check import RunCollective
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.models.spec import ModelSpec

Finding = tuple[bool, str]
"""Whether a check passed, and what it found."""


@dataclass(frozen=True)
class Footprint:
    """What a backbone costs. The sizes count values, and not bytes."""

    parameters: int = 0
    saved: int = 0
    """The activations of one image that eager mode keeps for the backward pass."""
    saved_compiled: int = 0
    """The same in graph mode, which recomputes what lies between two matrix layers."""
    saved_checkpointed: int = 0
    """The same with activation checkpointing: every stage's input, and the inside of one stage."""
    widest: int = 0
    """The largest activation of one image."""
    flops: int = 0
    """For one image, forward and backward, in linear layers and direct convolutions."""
    winograd_scratch: int = 0
    """The most that one Winograd convolution needs, for any number of images."""


class EngineChecks(Protocol):
    """An engine's part of `doctor`. The last three checks need `device` to have passed."""

    step_needs_all_ranks: bool
    on_gpu: bool
    """`device` sets this."""
    run_collective: RunCollective
    """`connect` sets this."""

    def build(self) -> Finding: ...

    def device(self) -> Finding: ...

    def compilers(self) -> Finding: ...

    def step(self) -> Finding: ...

    def connect(self) -> Finding:
        """Join the other ranks, and name the library and its transports."""


@dataclass(frozen=True, kw_only=True)
class Backend:
    open_engine: Callable[[Settings, ModelSpec, RankContext, Shard, int, Teacher | None], Engine]
    """It takes the arguments of `select.open_engine`."""
    open_checks: Callable[[Settings, RankContext], EngineChecks]
    resolve_device: Callable[[Settings, int, int], Settings]
    """Return the settings with the device and mode that a rank would get on this node.

    It takes the local rank and the local size. With `device=cuda` it needs no GPU.
    """
    loads_torch: bool
    """Whether the engine's ranks may import torch."""
    check_settings: Callable[[Settings], None] = lambda _settings: None
    """Refuse the settings that the engine cannot honour."""
    footprint: Callable[[ModelSpec], Footprint | None] = lambda _spec: None
    """Size a backbone, or return None if the engine cannot."""
    python_variable: str | None = None
    """The environment variable that names the ranks' interpreter, if they need their own."""
