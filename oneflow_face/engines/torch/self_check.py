"""The self-check at start-up: trial steps compare each faster path with the plainer one.

Compiled code is compared with eager code, and CUDA graphs with the step that they recorded. All
ranks keep the same paths, and the steps leave no trace in the weights or the statistics.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.shard import Shard
from oneflow_face.engines.graph_mode import PARTS, Part
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.step import Step
from oneflow_face.errors import UserError, first_line

log = logging.getLogger(__name__)

Outcome = dict[str, Tensor]
"""A sample of each thing that a piece of work computed."""
Problems = dict[Part, str]
"""What is wrong with each part whose compiled code must not run."""

WITHOUT_REPLAY = "The replay of CUDA graphs %s. Going on without them."

_REMEDY = "Try another compiler in CXX (CC on a GPU), or another torch. graph=False needs none."
_TILES = 2
_SAMPLE = 1 << 16
_TIMED_STEPS = 5
# In training the host also loads, votes and reports, which slows a plain step and not a replay.
_REPLAY_ALLOWANCE = 1.03
# These are relative distances, for values. Values that are off by e cross the kink of an
# activation with a chance of about e, which moves a gradient by sqrt(e).
_FP32_TOLERANCE, _HALF_TOLERANCE = 0.005, 0.05
_VALUES = ("output", "loss", "statistics")
_SMALL = {"network": "r18", "image_size": 16, "embedding_size": 64, "num_classes": 1000}


def choose_path(step: Step, group: Group) -> None:
    """Turn off each part that fails, disagrees or is slower, on all ranks if it does so on any."""
    hardware = step.hardware
    if not hardware.compiles:
        return
    log.info("Compiling the step, which can take minutes the first time. graph=False skips it.")
    with _Trial(step).leaving_no_trace() as trial:
        _leave_eager(hardware, group, trial.compiled_problems())
        if _may_replay(step):
            step.replay.on = _replay_is_better(trial, step, group)
            step.replay.release()
    hardware.forget_peak_memory()


def try_small_step(settings: Settings, hardware: Hardware) -> tuple[bool, str]:
    """Whether a small step for this rank alone, compiled and replayed, agrees with an eager one."""
    small = Settings(
        **_SMALL,  # type: ignore[arg-type]
        batch_size=16,
        head_storage=settings.head_storage,
        cuda_graphs=False if settings.activation_checkpointing else settings.cuda_graphs,
    )
    step = Step(small, spec_from_settings(small), Shard(0, 1000), hardware, Collectives(), Phases())
    with _Trial(step).leaving_no_trace() as trial:
        if problems := trial.compiled_problems():
            return False, f"Graph mode {', and '.join(dict.fromkeys(problems.values()))}. {_REMEDY}"
        if not _may_replay(step):
            return True, f"a compiled step agrees with the eager one ({hardware})"
        problem = trial.replay_problem()
        step.replay.release()
    if problem:
        return False, f"The replay of CUDA graphs {problem}. cuda_graphs=False does without them."
    return True, f"a compiled step agrees with the eager one ({hardware}, CUDA graphs)"


def _leave_eager(hardware: Hardware, group: Group, own: Problems) -> None:
    """Warn once for each cause, and stop compiling the parts that it concerns."""
    parts_by_problem: dict[str, list[Part]] = {}
    for part in sorted(PARTS):
        if problem := _on_any_rank(group, own.get(part)):
            parts_by_problem.setdefault(problem, []).append(part)
    for problem, parts in parts_by_problem.items():
        names = "step" if len(parts) == len(PARTS) else " and the ".join(parts)
        log.warning("Graph mode %s. Running the %s eagerly, which is slower.", problem, names)
        hardware.eager |= frozenset(parts)


def _may_replay(step: Step) -> bool:
    wanted = step.settings.cuda_graphs and not step.settings.activation_checkpointing
    return bool(wanted) and step.hardware.compiles and step.hardware.has_graphs


def _replay_is_better(trial: "_Trial", step: Step, group: Group) -> bool:
    if problem := _on_any_rank(group, trial.replay_problem()):
        log.warning(WITHOUT_REPLAY, problem)
        return False
    if step.settings.cuda_graphs is True:
        return True
    with group.waiting("a trial step"):
        seconds = [trial.seconds(replayed=True), trial.seconds(replayed=False)]
    replayed, plain = group.all_reduce_object(seconds, lambda s: (np.max(s, 0) * 1000).tolist())
    log.info("A trial step takes %.1f ms with CUDA graphs and %.1f ms without.", replayed, plain)
    return bool(replayed <= _REPLAY_ALLOWANCE * plain)


def _on_any_rank(group: Group, problem: str | None) -> str | None:
    if not (found := group.first_found(problem)):
        return None
    name, problem = found
    return problem if group.size == 1 else f"on {name} {problem}"


class _Trial:
    """Takes the trial steps, on the shard's last classes, whose addresses overflow first."""

    def __init__(self, step: Step) -> None:
        self._step, head = step, step.head
        self._budget = head.shard.budget(step.settings.sample_rate)
        count = min(self._budget, _TILES * head.tiling.rows)
        self._rows = np.arange(len(head.shard) - count, len(head.shard))
        rows = head.classes(head.shard.stop - count, head.shard.stop)
        self._compared = {
            "the weights": step.flat.weights,
            **{f"the backbone's {kind}": flat for kind, flat in step.flat.state.items()},
            **{f"the head's {kind}": stored for kind, stored in rows.items()},
            "the embeddings' norms": head.quality.statistics,
        }
        others = *step.backbone.module.buffers(), *step.scaler.tensors(), step.flat.gradient
        self._saved = [
            (tensor, tensor.to("cpu", copy=True) if tensor.any() else None)
            for tensor in (*self._compared.values(), *others)
        ]
        self._centres = rows["centres"]
        full = step.hardware.dtype == self._centres.dtype == torch.float32
        self._tolerance = _FP32_TOLERANCE if full else _HALF_TOLERANCE

    @contextmanager
    def leaving_no_trace(self) -> Iterator["_Trial"]:
        head, tiling = self._step.head, self._step.head.tiling
        if self._budget > tiling.rows * tiling.kept:  # So the trial computes a tile again, too.
            head.tiling = replace(tiling, kept=min(tiling.kept, _TILES - 1))
        try:
            yield self
        finally:
            head.tiling = tiling
        self._restore()

    def compiled_problems(self) -> Problems:
        """The backbone is compared stage by stage, as rounding errors grow from layer to layer."""
        problems: Problems = {}
        hardware, whole_step = self._step.hardware, partial(self._whole_step, 1)
        others = PARTS - {"backbone"}

        def check(work: Callable[[], Outcome], parts: frozenset[Part]) -> str | None:
            with _eagerly(hardware, frozenset(problems)):
                return self._compiled_problem(work, parts)

        if problem := check(self._stages, PARTS):
            problems["backbone"] = problem
        if not check(whole_step, others):
            return problems
        for part in sorted(others):
            with _eagerly(hardware, others - {part}):
                if problem := check(whole_step, others):
                    problems[part] = problem
        if problem := check(whole_step, others):  # The fault lies in no single part.
            return dict.fromkeys(PARTS, problem) | problems
        return problems

    def replay_problem(self) -> str | None:
        """The step is recorded with one batch and its rates, and replayed with another."""
        replay = self._step.replay
        expected = self._whole_step(2)
        replay.on = True
        for number in (1, 1, 2):
            found = self._whole_step(number)
        return replay.take_failure() or self._disagreement(found, expected, "the plain step")

    def seconds(self, *, replayed: bool) -> float:
        step, batch = self._step, self._batch(1)
        step.replay.on = replayed
        for count in (2, _TIMED_STEPS):
            start = time.perf_counter()
            for _ in range(count):
                step(batch, Rates(0, 0))
            step.hardware.wait()
        return (time.perf_counter() - start) / _TIMED_STEPS

    def _compiled_problem(self, work: Callable[[], Outcome], parts: frozenset[Part]) -> str | None:
        """Run `work` compiled, and with `parts` eager. Returns how it fails or differs."""
        try:
            with self._step.collectives.alone():
                found = work()
                return self._disagreement(found, self._eager_outcome(work, parts), "eager code")
        except (torch.OutOfMemoryError, MemoryError, UserError):
            raise
        except Exception as error:
            return f"failed to compile ({first_line(getattr(error, 'inner_exception', error))})"

    def _eager_outcome(self, work: Callable[[], Outcome], parts: frozenset[Part]) -> Outcome:
        try:
            with _eagerly(self._step.hardware, parts):
                return work()
        except torch.OutOfMemoryError:
            raise UserError(
                "the device ran out of memory while the compiled step was checked against eager "
                "code, which needs a little more. Lower batch_size and raise gradient_acc, set "
                "activation_checkpointing=True, or add ranks."
            ) from None

    def _disagreement(self, found: Outcome, expected: Outcome, yardstick: str) -> str | None:
        for name, right in expected.items():
            limit = self._tolerance if name.endswith(_VALUES) else math.sqrt(self._tolerance)
            size, gap = float(right.norm()), float((found[name] - right).norm())
            if math.isfinite(size) and not gap <= limit * size:
                return f"disagrees with {yardstick} on {name}, by {gap / max(size, 1e-30):.0%}"
        return None

    def _stages(self) -> Outcome:
        """Run each stage forward and backward, on noise of the shapes that it gets in training."""
        step = self._step
        outcomes: list[Outcome] = []
        self._reset()

        def on_noise(stage: Callable[[Any], Any], x: Any) -> Any:
            step.hardware.seed(len(outcomes))
            x = tree_map_only(Tensor, _noise_like, x)
            # A stage may change its input in place, which a leaf does not allow.
            y = stage(tree_map_only(Tensor, torch.clone, x))
            outputs = [each for each in _tensors(y) if each.requires_grad]
            with torch.autocast(step.hardware.device.type, enabled=False):
                torch.autograd.backward(outputs, [_noise_like(each.detach()) for each in outputs])
            parameters = [slot.parameter for slot in step.flat.slots]
            outcomes.append(
                {
                    "output": _sample(*_tensors(y)),
                    "input's gradient": _sample(*(each.grad for each in _tensors(x))),
                    "weights' gradient": _sample(*(each.grad for each in parameters)),
                }
            )
            for parameter in parameters:
                parameter.grad = None
            return y

        images = step.hardware.upload(self._batch(1).images[: step.settings.pass_batch])
        with torch.autograd.set_multithreading_enabled(False):  # cuDNN tunes for each thread.
            step.backbone.train_forward(images, on_noise)
        named = {
            f"stage {number}'s {name}": values
            for number, outcome in enumerate(outcomes, 1)
            for name, values in outcome.items()
        }
        return named | {"the statistics": _sample(*step.statistics.copy())} | self._teacher(images)

    def _teacher(self, images: Tensor) -> Outcome:
        """Run each of the teacher's stages on the output of the eager stage before it."""
        distillation, hardware = self._step.distillation, self._step.hardware
        outcome: Outcome = {}

        def on_eager_input(stage: Callable[[Any], Any], x: Any) -> Any:
            y = stage(tree_map_only(Tensor, torch.clone, x))
            outcome[f"the teacher's stage {len(outcome) + 1}'s output"] = _sample(*_tensors(y))
            with _eagerly(hardware, PARTS):
                return stage(x)

        if distillation and distillation.backbone:
            distillation.targets(images, apply=on_eager_input)
        return outcome

    def _whole_step(self, number: int) -> Outcome:
        step = self._step
        self._reset()
        before = {name: _sample(tensor) for name, tensor in self._compared.items()}
        step(self._batch(number), Rates(0.01 * number, 0.5 * number, margin=1 / number))
        stats = step.scaler.read_stats()
        losses = {"the loss": stats.loss, "the teacher's loss": stats.teacher_loss}
        named = {f"the change of {n}": _sample(t) - before[n] for n, t in self._compared.items()}
        named["the statistics"] = _sample(*step.statistics.copy())
        return {name: torch.tensor(loss or 0.0) for name, loss in losses.items()} | named

    def _batch(self, number: int) -> Batch:
        settings, collectives = self._step.settings, self._step.collectives
        random, count = np.random.default_rng([number, collectives.rank]), settings.rank_batch
        images = random.integers(256, size=(count, *[settings.image_size] * 2, 3), dtype=np.uint8)
        labels = np.full((collectives.size, count), -1)
        labels[collectives.rank] = self._step.head.shard.start + random.choice(self._rows, count)
        weights, flat = np.ones(count, np.float32), labels.ravel()
        return Batch(number, images, weights, flat, self._rows, targets=flat)

    def _reset(self) -> None:
        self._restore()
        self._step.hardware.seed(0)
        self._centres.normal_(std=0.1)
        for name, tensor in self._compared.items():
            if name.endswith("variance"):  # From 0, AdamW would step by the sign of rounding noise.
                tensor.fill_(1e-3)
        self._step.scaler.scale.fill_(1)  # A scale that is too high would skip the step.

    def _restore(self) -> None:
        for slot in self._step.flat.slots:  # A backward pass that failed may have left some.
            slot.parameter.grad = None
        for tensor, saved in self._saved:
            if saved is None:
                tensor.zero_()
            else:
                tensor.copy_(saved)


@contextmanager
def _eagerly(hardware: Hardware, parts: frozenset[Part]) -> Iterator[None]:
    eager, hardware.eager = hardware.eager, hardware.eager | parts
    try:
        yield
    finally:
        hardware.eager = eager


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _noise_like(tensor: Tensor) -> Tensor:
    """Draw values that depend on neither layout nor precision, which compiling may change."""
    if not tensor.is_floating_point():
        return tensor
    noise = torch.empty_like(tensor).copy_(torch.randn(tensor.shape, device=tensor.device))
    return noise.requires_grad_(tensor.requires_grad)


def _sample(*tensors: Tensor | None) -> Tensor:
    flat = [tensor.detach().flatten() for tensor in tensors if tensor is not None]
    # An odd stride meets every channel.
    stride = sum(map(len, flat)) // _SAMPLE | 1
    return torch.cat([torch.empty(0), *(each[::stride].float().cpu() for each in flat)])
