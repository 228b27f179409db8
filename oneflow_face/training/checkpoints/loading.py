"""Putting a checkpoint into the engines of any number of ranks, a file at a time."""

import os
from dataclasses import astuple
from pathlib import Path

import safetensors.numpy

from oneflow_face.data.loader.shard import Shard
from oneflow_face.engines.interface import Engine
from oneflow_face.errors import UserError
from oneflow_face.ranks.context import RankContext
from oneflow_face.weights import checkpoint
from oneflow_face.weights.checkpoint import DamagedCheckpointError, Manifest


def load(
    folder: Path, manifest: Manifest, engine: Engine, shard: Shard, context: RankContext
) -> None:
    """All ranks call this together, and all raise if any file is damaged.

    A rank that finds the same checkpoint at `folder` reads it. Rank 0 sends the others their files.
    """
    group = context.group
    try:
        names = (name for _, _, name in manifest.head_files(shard.start, shard.stop))
        sees = checkpoint.read_manifest(folder) == manifest
        sees = sees and all(os.access(folder / name, os.R_OK) for name in names)
    except (UserError, OSError):
        sees = False
    places = group.share({"sees": sees, "shard": astuple(shard)})
    problems: list[str] = []

    def read(name: str) -> bytes:
        """Empty once anything is damaged, so that the exchange still runs to its end."""
        context.beat()
        try:
            return b"" if problems else checkpoint.read_file(folder, manifest, name)
        except (DamagedCheckpointError, OSError) as error:
            problems.append(str(error))
            return b""

    weights, optimiser = (
        group.broadcast(read(name) if group.rank == 0 else b"")
        for name in (checkpoint.BACKBONE, checkpoint.OPTIMISER)
    )
    if weights and optimiser:
        engine.load_weights(safetensors.numpy.load(weights))
        engine.load_optimiser_state(safetensors.numpy.load(optimiser))
    if group.rank == 0:
        for rank, place in enumerate(places):
            if rank and not place["sees"]:
                for _, _, name in manifest.head_files(*place["shard"]):
                    group.send(read(name), rank)
    for first, _, name in manifest.head_files(shard.start, shard.stop):
        if data := read(name) if sees or group.rank == 0 else group.receive(0):
            engine.load_rows(*checkpoint.cut_rows(data, first, shard.start, shard.stop))
    for theirs in group.share(problems):
        if theirs:
            raise DamagedCheckpointError(theirs[0])
