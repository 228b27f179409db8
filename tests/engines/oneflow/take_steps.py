"""One rank that drives an engine through cases and saves what came of each. Run by conftest.py.

It runs in either environment, so it imports neither pytest nor a framework.
"""

import json
import pickle
import socket
import sys
from pathlib import Path

import numpy as np

from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.data.loader.loader import Batch
from oneflow_face.distributed.context import RankContext
from oneflow_face.distributed.group import Group
from oneflow_face.distributed.shard import sample_rows
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.select import held_shard, open_engine

CLASSES = 101
STEPS = 5


def make_batch(settings, case, shard, rank, step):
    random = np.random.default_rng(step)
    side, own = settings.image_size, slice(rank * settings.batch_size, None)
    images = random.integers(0, 256, (settings.global_batch, side, side, 3), np.uint8)
    labels = random.integers(0, CLASSES, settings.global_batch)
    weights = np.ones(settings.global_batch, np.float32)
    weights[step] = np.nan if step in case.get("spoilt", ()) else 0
    rows, targets = sample_rows(shard, labels, settings.sample_rate, settings.seed, step)
    images, weights = images[own][: settings.batch_size], weights[own][: settings.batch_size]
    return Batch(step, images, weights, labels, rows, targets)


def make_rates(settings, case, step):
    lr = settings.lr * (1 if step < 3 else 0.3)
    margin = min(1, step / case.get("margin_steps", 1))
    return Rates(lr, 2 * lr, margin, step <= settings.freeze_backbone_steps)


def soften(array):
    """Nearly straighten a PReLU. Rounding can cross its kink, which would dwarf other errors."""
    return np.full_like(array, 0.99) if (array == 0.25).all() else array


def state_of(engine, shard):
    return engine.weights() | engine.optimiser_state() | engine.rows(shard.start, shard.stop)


def run(case, context):
    settings = Settings(**case["settings"], device_num_per_node=context.size)
    shard = held_shard(settings, CLASSES, context)
    spec = spec_from_settings(settings)
    engine = open_engine(settings, spec, context, shard, CLASSES)
    engine.load_weights({key: soften(array) for key, array in engine.weights().items()})
    centres = np.random.default_rng(0).normal(0, 0.1, (CLASSES, spec.embedding_size))
    engine.load_rows(shard.start, {"centres": centres[shard.start : shard.stop].astype("f4")})
    states, step_stats, rows = [state_of(engine, shard)], [], []
    for step in range(1, STEPS + 1):
        batch = make_batch(settings, case, shard, context.rank, step)
        engine.step(batch, make_rates(settings, case, step))
        states.append(state_of(engine, shard))
        step_stats.append(engine.read_stats())
        rows.append(batch.rows)
    engine.broadcast_statistics()
    embeddings = engine.embed(make_batch(settings, case, shard, 0, 0).images[:3])
    engine.close()
    return {"states": states, "tallies": step_stats, "rows": rows, "embeddings": embeddings}


def main(folder, rank, size, descriptors):
    links = {int(peer): socket.socket(fileno=number) for peer, number in descriptors.items()}
    group = Group(rank, [f"rank {r}" for r in range(size)], links)
    context = RankContext(group, local_rank=rank, local_size=size)
    cases = json.loads(Path(folder, "cases.json").read_text())
    results = {name: run(case, context) for name, case in cases.items()}
    Path(folder, f"{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
