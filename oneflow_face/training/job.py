"""A training job on one rank: check everything, set up, run the loop, and leave a model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from oneflow_face.config.losses import loss_named
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Loader
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.shard import shard_of
from oneflow_face.engines.interface import Engine, Teacher
from oneflow_face.engines.select import backend_for, check_engine
from oneflow_face.errors import JobError, UserError
from oneflow_face.evaluation.interface import EvalModel, Score
from oneflow_face.evaluation.validation import score_sets
from oneflow_face.inference.tile_device import open_tile_device
from oneflow_face.launch.elastic import ElasticLaunch, lost_run_error
from oneflow_face.launch.requeue import check_requeue
from oneflow_face.training.bucket_run import open_output, open_run
from oneflow_face.training.init.inputs import Inputs, open_inputs
from oneflow_face.training.init.resume import find_checkpoints, keep_global_batch, latest_checkpoint
from oneflow_face.training.init.start import begin_job
from oneflow_face.training.init.teacher import open_teacher
from oneflow_face.training.loop import Loop
from oneflow_face.training.memory.check import check_memory
from oneflow_face.training.meter import Meter
from oneflow_face.training.news import News
from oneflow_face.training.refresh_bn import refresh_bn
from oneflow_face.training.reporting.fanout import open_reporters
from oneflow_face.training.reporting.interface import Reporter, Run
from oneflow_face.training.reporting.summary import log_job
from oneflow_face.training.reporting.trackers.threads import check_trackers
from oneflow_face.training.reporting.train_log import TrainLog
from oneflow_face.training.run_folder import RunFolder
from oneflow_face.training.saving import Saver
from oneflow_face.training.schedule import Schedule
from oneflow_face.weights.bfloat16 import to_float32
from oneflow_face.weights.checkpoint import Manifest
from oneflow_face.weights.model_file import save_model
from oneflow_face.weights.run_files import LOCK, MODEL

_CENTRES_AT_ONCE = 16384


def train(settings: Settings, context: RankContext, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Run one rank of a training job, and return its result. All ranks call this together.

    `arguments` may hold `notes`, which are earlier messages for the run's log, and `baseline`,
    which asks for a validation before the first step. Fine-tuning always gets that validation.
    """
    with ExitStack() as stack:
        log_file = TrainLog(arguments.get("notes", ()))
        if context.rank == 0:
            stack.enter_context(log_file.attached())
        # Refuse what can be refused before the run's files are touched or the head allocated.
        check_engine(settings)
        launch = ElasticLaunch(settings, context)
        run, resumed = None, None
        if context.rank == 0:
            run, resumed = _look_for_run(settings, context, launch, stack)
        settings = keep_global_batch(settings, resumed and resumed[1], context.group)
        check_engine(settings)
        inputs = open_inputs(settings, context, resumed)
        teacher, images = open_teacher(settings, context), inputs.training_data
        check_memory(settings, images.num_classes, len(images), context, teacher)
        if context.rank == 0:
            check_trackers(settings, run.path if run else None)
            run = run or stack.enter_context(open_run(settings, context))
        loop = _set_up(settings, context, inputs, teacher, run, log_file, stack)
        launch.remember()
        del teacher  # The engine has its own copy of the weights.
        if loop.start.step == 0 and (settings.model_load_dir or arguments.get("baseline")):
            loop.validate(0)
        baseline = _summaries(loop.scores)
        loader = Loader(
            settings,
            images,
            inputs.shard,
            rank=context.rank,
            step=loop.start.step,
            position=loop.start.position,
        )
        with closing(loader) as batches:
            step = loop.run(batches)
        return _finish(loop, step) | {"baseline": baseline}


def _look_for_run(
    settings: Settings, context: RankContext, launch: ElasticLaunch, stack: ExitStack
) -> tuple[RunFolder | None, tuple[Path, Manifest] | None]:
    """Take hold of the run if there may be one, and find the checkpoint that the job resumes.

    Otherwise the run folder is left alone until nothing more can be refused.
    """
    may_exist = True
    if not settings.output_url:
        check_requeue(folder := settings.run_folder)
        may_exist = (folder / LOCK).exists() or bool(settings.resume and folder.exists())
    run = stack.enter_context(open_run(settings, context)) if may_exist else None
    if launch.has_begun and not (run and run.restarted):
        raise lost_run_error(settings.output)
    return run, latest_checkpoint(settings, run)


def _set_up(
    settings: Settings,
    context: RankContext,
    inputs: Inputs,
    teacher: Teacher | None,
    run: RunFolder | None,
    log_file: TrainLog,
    stack: ExitStack,
) -> Loop:
    """Open the engine with its first state, and build the loop. Only rank 0 has `run`."""
    if run and settings.teacher and run.would_replace(settings.teacher):
        raise UserError(
            f"teacher={settings.teacher} lies in output={settings.output}, where this run would "
            "replace it. Choose another output, or copy the teacher elsewhere."
        )
    checkpoints = find_checkpoints(settings, run, context)
    start = begin_job(settings, inputs, context, checkpoints, teacher)
    schedule = Schedule(
        settings,
        len(inputs.training_data),
        step=start.state.step,
        position=start.state.position,
        rowwise_lr=start.state.rowwise_lr,
    )
    reporter = Reporter()
    if run:  # Nothing is left to refuse, so rank 0 may now change the run folder.
        step = start.state.step
        write_names = inputs.growth.write_names if inputs.growth and inputs.growth.names else None
        run.begin(settings, start.names_file, start.resumed_from, write_names)
        log_file.open(run.path)
        run.tidy(step)
        log_job(settings, inputs, schedule, start.engine.description, teacher)
        reporter = open_reporters(
            Run(
                settings,
                run.path,
                start_step=step,
                last_step=max(schedule.last_step, step),
                steps_per_epoch=schedule.steps_per_epoch,
            )
        )
        context.failure_hooks += [log_file.failure, lambda _cause: reporter.close("failed")]
        run.publish()
    saver = Saver(settings, start.engine, context, open_output(settings, context, run), run)
    refresh = partial(refresh_bn, settings, inputs.training_data, start.engine, context)
    moves_statistics = (
        not settings.freeze_bn and settings.freeze_backbone_steps < schedule.total_steps
    )
    return Loop(
        settings=settings,
        context=context,
        schedule=schedule,
        engine=start.engine,
        meter=Meter(context.group, settings.global_batch, start.engine.seconds_held_up),
        news=News(settings, context, start.state.bad_images, len(inputs.training_data)),
        saver=stack.enter_context(closing(saver)),
        reporter=reporter,
        score_sets=_scorer(inputs, start.engine, context, settings) if inputs.sets else None,
        start=start.state,
        refresh_bn=refresh if settings.refresh_bn and moves_statistics else None,
    )


def _finish(loop: Loop, step: int) -> dict[str, Any]:
    """Wait for the last checkpoint, write the model on rank 0, and return the job's result."""
    run, failure, model = loop.saver.run, loop.saver.wait(), f"{loop.saver.store}/{MODEL}"
    if loop.news.failure:
        raise JobError(loop.news.failure)
    if run:
        try:
            save_model(run.path / MODEL, loop.start.model, loop.engine.weights(), step)
        except OSError as error:
            raise JobError(
                f"{model} could not be written: {error}. Put that right, and add "
                "resume=True to go on from the last whole checkpoint."
            ) from None
        run.publish()
    loop.context.group.barrier()  # No rank leaves before the model is written.
    if failure:
        raise JobError(f"the model is saved, but not the last checkpoint. {failure}")
    loop.news.log_totals()
    loop.context.expects_slow_work = True
    # Reaching `max_steps` finishes this job, but reporters describe the whole run.
    interrupted = loop.owes_validation or step < loop.schedule.last_step
    loop.reporter.close(
        "stopped" if interrupted or step < loop.schedule.total_steps else "finished"
    )
    loop.engine.close()
    return {
        "outcome": "stopped" if interrupted else "finished",
        "step": step,
        "total_steps": loop.schedule.total_steps,
        "output": str(loop.saver.store),
        "model": model,
        "scores": _summaries(loop.scores),
        "bad_images": len(loop.news.bad_images),
    }


def _scorer(
    inputs: Inputs, engine: Engine, context: RankContext, settings: Settings
) -> Callable[[], dict[str, Score]]:
    """Return a function that scores the validation sets with the engine's current weights."""

    def centres() -> Iterator[tuple[int, np.ndarray]]:
        shard = shard_of(inputs.training_data.num_classes, context.rank, context.size)
        for piece in shard.pieces(_CENTRES_AT_ONCE):
            yield piece.start, to_float32(engine.rows(piece.start, piece.stop)["centres"])

    # OneFlow's ranks load no torch, so they compare embeddings on the host.
    wanted = settings.device if backend_for(settings).loads_torch else "cpu"
    model = EvalModel(
        engine.embed,
        context,
        settings.image_size,
        settings.val_batch_size,
        centres,
        loss_named(settings.loss).normalised,
        device=open_tile_device(wanted, context.local_rank),
    )
    return partial(score_sets, inputs.sets, model)


def _summaries(scores: Mapping[str, Score]) -> dict[str, dict[str, float]]:
    return {name: score.summary() for name, score in scores.items()}
