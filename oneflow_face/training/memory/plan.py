"""The memory and the traffic of one rank's step, worked out from shapes. Sizes are in bytes."""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace

from oneflow_face.config.settings import Settings
from oneflow_face.data.loader import draw
from oneflow_face.data.loader.loader import batches_ahead
from oneflow_face.distributed.shard import Shard, shard_of
from oneflow_face.engines.backend import Footprint
from oneflow_face.engines.data_wait import QUEUED_UPLOADS
from oneflow_face.engines.graph_mode import Part, left_eager
from oneflow_face.engines.interface import Teacher
from oneflow_face.engines.tiling import tiling_for
from oneflow_face.training.init.teacher import projection_values, teacher_bytes
from oneflow_face.training.saving import file_bytes, row_bytes
from oneflow_face.weights.checkpoint import FILES_AT_ONCE

Parts = dict[str, int]

HEAD = "head: centres and optimiser state"
CHECKPOINT = "checkpoint in the making"
TEACHER = "teacher"
NCCL = "NCCL's buffers"
MARGIN = "safety margin"

_MOST_CLASSES = 2**31 - 1
_INDEX_BYTES = 16  # For each image.
_ROW_NUMBER_BYTES = 8
_BACKWARD_COPIES = 3  # Of the widest activation.
_MUON_COPIES = 3  # Of the weights: the momentum, the updates and the matrices in the iteration.
_GATHERED_COPIES = 10  # Of the global batch's embeddings.
_NCCL_BYTES = 1536 << 20
_GPU_MARGIN = 0.03  # For what the driver keeps, and for gaps between the allocator's blocks.


@dataclass(frozen=True)
class _Overhead:
    """Allowances for what shapes do not tell. They include the heap's fragmentation."""

    framework_mib: int
    """Python, the framework and its kernels' scratch space."""
    tile_copies: int
    weight_copies: int
    """The temporaries of the backbone's gradient and update, in copies of its weights."""


# The keys are the device, and whether the part is compiled.
_OVERHEADS = {
    ("cpu", False): _Overhead(380, 10, 2),
    ("cpu", True): _Overhead(560, 4, 2),
    ("cuda", False): _Overhead(900, 10, 3),
    ("cuda", True): _Overhead(900, 4, 1),
}


@dataclass(frozen=True)
class MemoryPlan:
    """The plan of rank 0, which has the largest shard."""

    settings: Settings
    num_classes: int
    images: int
    device: str
    """`cpu` or `cuda`."""
    value_bytes: int
    """The size of one value of an activation."""
    backbone: Footprint | None
    """If this is None, the plan holds only the parts that are the same on every engine."""
    generation: int | None = None
    """The major compute capability of the GPU, if it is here."""
    teacher: Teacher | None = None

    @property
    def shard(self) -> Shard:
        shards = self.settings.world_size if self.settings.model_parallel else 1
        return shard_of(self.num_classes, 0, shards)

    @property
    def total(self) -> int:
        """The memory of the device that takes the step."""
        return sum(self.device_parts().values())

    def device_parts(self) -> Parts:
        frozen_marks = self.settings.sub_centres  # A byte for each centre.
        parts = {HEAD: (len(self.shard) + 1) * (row_bytes(self.settings) + frozen_marks)}
        if self.backbone:
            parts |= {
                "head: tiles": self._tiles(),
                "backbone: weights, gradient and optimiser state": self._weights(self.backbone),
                "backbone: activations and temporaries": self._activations(self.backbone),
                "framework": self._overhead("backbone").framework_mib << 20,
            }
        if self.teacher:
            parts[TEACHER] = teacher_bytes(self.teacher, self.settings, self.value_bytes)
        if self.device == "cpu":
            return parts | self.host_parts()
        # The step reads a fixed buffer, beside the uploads that wait for it.
        parts["batches"] = (1 + QUEUED_UPLOADS) * self._batch()
        if self.settings.world_size > 1:
            parts[NCCL] = _NCCL_BYTES
        return parts | {MARGIN: math.ceil(_GPU_MARGIN * sum(parts.values()))}

    def host_parts(self) -> Parts:
        """Size the parts that stay on the host even if the step is on a GPU."""
        settings = self.settings
        batches = batches_ahead(settings) + 1
        if self.device == "cuda":  # torch rounds pinned memory up to a power of two.
            batches += 2 * QUEUED_UPLOADS
        index = 0 if settings.use_synthetic_data else self.images * _INDEX_BYTES
        data = batches * self._batch() + index // settings.device_num_per_node
        if settings.has_weighted_draw:
            data += self.images * draw.BYTES_PER_IMAGE + self.num_classes * draw.BYTES_PER_CLASS
        return {"batches and index": data, CHECKPOINT: self._checkpoint()}

    def sent(self) -> Parts:
        """Count what the rank sends in one step, if the collectives use rings."""
        settings, others = self.settings, self.settings.world_size - 1
        embeddings = others * settings.rank_batch * settings.embedding_size * 4
        parts = {"embeddings": embeddings}
        if settings.model_parallel:
            parts["softmax sums"] = 2 * others * 3 * settings.rank_batch * 4
            parts["embeddings' gradient"] = embeddings
        if self.backbone:
            wire = self._trained() * (2 if settings.allreduce_precision == "bf16" else 4)
            parts["backbone's gradient"] = 2 * others * wire // settings.world_size
            if settings.optimizer == "muon":
                wire = self._trained() * self._muon_value_bytes()
                parts["Muon's updates"] = 2 * others * wire // settings.world_size
        return parts

    def head_traffic(self) -> int:
        """Count what the head reads and writes in one step. A cache may serve some of it."""
        settings = self.settings
        values = settings.embedding_size * settings.sub_centres
        centre = values * (2 if settings.head_storage == "bf16" else 4)
        state = row_bytes(settings) - centre
        temporary = values * self.value_bytes
        logits = settings.global_batch * settings.sub_centres * self.value_bytes
        # A centre is read for its norm and again for its direction, which two products read.
        forward = settings.passes * (2 * centre + 3 * temporary) + 5 * logits
        # Its gradient is written once and read twice, and so are the centre and its state.
        update = 3 * (temporary + centre + state + logits)
        return self.shard.budget(settings.sample_rate) * (forward + update)

    def checkpoint_bytes(self) -> int:
        """Size one whole checkpoint, with every rank's classes."""
        return self.num_classes * row_bytes(self.settings) + self._backbone_state()

    def most_classes(self, memory: int) -> int:
        """Return the most classes that the job holds if each rank has `memory`, or 0."""
        counts = range(2, _MOST_CLASSES + 1)
        fitting = bisect_right(counts, memory, key=lambda n: replace(self, num_classes=n).total)
        return counts[fitting - 1] if fitting else 0

    def changed(self, **changes: object) -> "MemoryPlan":
        return replace(self, settings=self.settings.changed(**changes))

    def compiles(self, part: Part) -> bool:
        return self.settings.graph and part not in left_eager(self.settings, self.generation)

    def _overhead(self, part: Part) -> _Overhead:
        return _OVERHEADS[self.device, self.compiles(part)]

    def _batch(self) -> int:
        """Size one step's images and the indices of its sampled rows."""
        settings = self.settings
        rows = self.shard.budget(settings.sample_rate) if settings.sample_rate < 1 else 0
        return settings.rank_batch * settings.image_size**2 * 3 + _ROW_NUMBER_BYTES * rows

    def _tiles(self) -> int:
        settings = self.settings
        tiling = tiling_for(
            settings, self.shard, settings.world_size, self.device, self.value_bytes
        )
        count = math.ceil(self.shard.budget(settings.sample_rate) / tiling.rows)
        rows, batch = tiling.rows * settings.sub_centres, settings.global_batch
        kept = min(count, tiling.kept) * rows * batch * self.value_bytes
        joined = kept if settings.passes > 1 else 0
        copies = self._overhead("head").tile_copies
        working = copies * 4 * rows * max(batch, settings.embedding_size)
        gathered = _GATHERED_COPIES * 4 * batch * settings.embedding_size
        maxima_and_row_numbers = count * (4 * batch + _ROW_NUMBER_BYTES * rows)
        return kept + joined + working + gathered + maxima_and_row_numbers

    def _weights(self, backbone: Footprint) -> int:
        return 4 * backbone.parameters * (4 if self.settings.optimizer == "adamw" else 3)

    def _trained(self) -> int:
        """Count the trained values outside the head."""
        projection = projection_values(self.teacher, self.settings) if self.teacher else 0
        return projection + (self.backbone.parameters if self.backbone else 0)

    def _backbone_state(self) -> int:
        return 4 * self._trained() * (3 if self.settings.optimizer == "adamw" else 2)

    def _activations(self, backbone: Footprint) -> int:
        settings = self.settings
        saved = backbone.saved_compiled if self.compiles("backbone") else backbone.saved
        if settings.activation_checkpointing:
            saved = backbone.saved_checkpointed
        per_image = (saved + _BACKWARD_COPIES * backbone.widest) * self.value_bytes
        half_weights = 2 * backbone.parameters if self.value_bytes == 2 else 0
        update = self._overhead("optimiser").weight_copies * 4 * backbone.parameters
        if settings.optimizer == "muon":
            update += _MUON_COPIES * self._muon_value_bytes() * backbone.parameters
        scratch = 4 * backbone.winograd_scratch if self._takes_winograd_path() else 0
        return settings.pass_batch * per_image + half_weights + update + scratch

    def _muon_value_bytes(self) -> int:
        in_bf16 = self.device == "cuda" and self.value_bytes == 2
        return 2 if in_bf16 and self.settings.precision != "fp16" else 4

    def _takes_winograd_path(self) -> bool:
        return self.device == "cpu" and self.value_bytes == 4

    def _checkpoint(self) -> int:
        """Size what a save holds: a few files, and the head if `checkpoint_memory_mb` allows."""
        settings = self.settings
        backbone = self._backbone_state()
        head = len(shard_of(self.num_classes, 0, settings.world_size)) * row_bytes(settings)
        copied = head if backbone + head <= settings.checkpoint_memory_mb * 2**20 else 0
        copies = 2 if settings.output_url else 1  # An upload joins a file's pieces.
        files = (copies * FILES_AT_ONCE + 1) * file_bytes(settings, self.num_classes)
        return backbone + copied + min(3 * head, files)
