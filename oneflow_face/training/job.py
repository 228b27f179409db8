"""A training job on one rank: check everything, set up, run the loop, and leave a model."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.data.loader.shard import shard_of
from oneflow_face.engines.interface import Engine
from oneflow_face.engines.select import check_engine
from oneflow_face.errors import JobError
from oneflow_face.evaluation.interface import Score
from oneflow_face.evaluation.validation import validate
from oneflow_face.ranks.member import Member
from oneflow_face.training.checkpoints.resuming import tidy
from oneflow_face.training.checkpoints.saving import Saver
from oneflow_face.training.inputs import Inputs, open_inputs
from oneflow_face.training.loop import Loop
from oneflow_face.training.memory.check import check_memory
from oneflow_face.training.meter import Meter
from oneflow_face.training.reporting import summary
from oneflow_face.training.reporting.fanout import Fanout, open_reporters
from oneflow_face.training.reporting.interface import Reporter, Run
from oneflow_face.training.reporting.trackers.processes import check_trackers
from oneflow_face.training.reporting.train_log import TrainLog
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.training.schedule import Schedule
from oneflow_face.training.start import Start, find_checkpoints, start_job
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import MODEL
from oneflow_face.weights.model_file import save_model

_CENTRES_AT_ONCE = 16384


def train(settings: Settings, member: Member, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Among the `arguments`, `notes` are earlier messages for the run's log, and `baseline` asks
    for validation before the first step, which fine-tuning always gets.
    """
    with ExitStack() as stack:
        log_file = TrainLog(arguments.get("notes", ()))
        if member.rank == 0:
            stack.enter_context(log_file.attached())
        inputs = _checked_inputs(settings, member)
        loop = _set_up(settings, member, inputs, log_file, stack)
        if loop.start.step == 0 and (settings.model_load_dir or arguments.get("baseline")):
            loop.validate(0)
        baseline = _summaries(loop.scores)
        place = member.rank, loop.start.step, loop.start.position
        with closing(Loader(settings, inputs.supply, inputs.shard, *place)) as batches:
            step = loop.run(batches)
        return _finish(loop, step) | {"baseline": baseline}


def _checked_inputs(settings: Settings, member: Member) -> Inputs:
    """Refuse what can be refused before the run folder is touched or the head allocated."""
    check_engine(settings)
    inputs = open_inputs(settings, member)
    check_memory(settings, inputs.supply.num_classes, len(inputs.supply), member)
    if member.rank == 0:
        check_trackers(settings)
    return inputs


def _set_up(
    settings: Settings, member: Member, inputs: Inputs, log_file: TrainLog, stack: ExitStack
) -> Loop:
    folder, run = Path(settings.output or ".").expanduser(), None
    if member.rank == 0:
        run = stack.enter_context(closing(RunFolder(folder, member.launch_id)))
    checkpoints = find_checkpoints(settings, run, member)
    start = start_job(settings, inputs.supply, inputs.shard, member, checkpoints)
    schedule = Schedule(settings, len(inputs.supply), start.state.step, start.state.position)
    reporter: Reporter = Fanout({})
    if run:
        reporter = _begin_run(settings, run, inputs, start, schedule, log_file)
        member.last_words += [log_file.failure, lambda _cause: reporter.close("failed")]
    return Loop(
        settings=settings,
        member=member,
        schedule=schedule,
        engine=start.engine,
        meter=Meter(settings, member, start.state.bad_images),
        saver=stack.enter_context(closing(Saver(settings, start.engine, member, folder))),
        reporter=reporter,
        score_sets=partial(_score, inputs, start.engine, member, settings) if inputs.sets else None,
        start=start.state,
    )


def _begin_run(
    settings: Settings,
    run: RunFolder,
    inputs: Inputs,
    start: Start,
    schedule: Schedule,
    log_file: TrainLog,
) -> Reporter:
    """Rank 0's first changes to the run folder, once nothing is left to refuse."""
    step = start.state.step
    run.begin(settings, inputs.names_file, start.resumed_from)
    log_file.open(run.path)
    tidy(run.path, step)
    summary.log_job(settings, inputs, schedule, start.engine.description)
    steps = step, max(schedule.last_step, step), schedule.steps_per_epoch
    return open_reporters(Run(settings, run.path, *steps))


def _finish(loop: Loop, step: int) -> dict[str, Any]:
    folder, failure = loop.saver.folder, loop.saver.wait()
    if loop.meter.failure:
        raise JobError(loop.meter.failure)
    if loop.member.rank == 0:
        try:
            save_model(folder / MODEL, loop.start.model, loop.engine.weights())
        except OSError as error:
            raise JobError(
                f"{folder / MODEL} could not be written: {error}. Put that right, and add "
                "resume=True to go on from the last whole checkpoint."
            ) from None
    loop.member.group.barrier()
    if failure:
        raise JobError(f"the model is saved, but not the last checkpoint. {failure}")
    summary.log_images(loop.meter, loop.settings.image_size)
    loop.member.patient = True
    loop.reporter.close("stopped" if step < loop.schedule.total_steps else "finished")
    loop.engine.close()
    return {
        "outcome": "stopped" if step < loop.schedule.last_step else "finished",
        "step": step,
        "total_steps": loop.schedule.total_steps,
        "output": str(folder),
        "model": str(folder / MODEL),
        "scores": _summaries(loop.scores),
        "bad_images": len(loop.meter.bad_images),
    }


def _score(inputs: Inputs, engine: Engine, member: Member, settings: Settings) -> dict[str, Score]:
    def centres() -> Iterator[tuple[int, np.ndarray]]:
        share = shard_of(inputs.supply.num_classes, member.rank, member.size)
        for piece in share.pieces(_CENTRES_AT_ONCE):
            yield piece.start, to_float32(engine.rows(piece.start, piece.stop)["centres"])

    return validate(inputs.sets, engine.embed, member, settings, centres)


def _summaries(scores: Mapping[str, Score]) -> dict[str, dict[str, float]]:
    return {name: score.summary() for name, score in scores.items()}
