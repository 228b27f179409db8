import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy, normalize, one_hot

from oneflow_face.bench.torch.baseline import Baseline, BaselineHead
from oneflow_face.config.model_spec import spec_from_settings
from oneflow_face.config.settings import Settings
from oneflow_face.distributed.shard import Shard, shard_of
from oneflow_face.engines.torch.collectives import Collectives

CLASSES, WIDTH, BATCH = 23, 7, 6


class ThreadCollectives(Collectives):
    def __init__(self, rank, table, barrier):
        super().__init__()
        self.rank, self.size, self.table, self.barrier = rank, len(table), table, barrier

    def all_gather_stacked(self, tensor):
        self.table[self.rank] = tensor.detach()
        self.barrier.wait()
        everyones = torch.stack(self.table)
        self.barrier.wait()
        return everyones

    def reduce_scatter(self, tensor):
        return self.all_gather_stacked(tensor).sum(0).chunk(self.size)[self.rank]


@pytest.mark.parametrize("ranks", [1, 3])
def test_the_baselines_head_gives_the_gradients_of_plain_arcface(ranks):
    random = torch.Generator().manual_seed(0)
    centres, embeddings = (torch.randn(n, WIDTH, generator=random) for n in (CLASSES, BATCH))
    labels = torch.randint(CLASSES, (BATCH,), generator=random)
    table, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)

    def one_rank(rank):
        shard = shard_of(CLASSES, rank, ranks)
        head = BaselineHead(
            Settings(embedding_size=WIDTH), shard, ThreadCollectives(rank, table, barrier)
        )
        head.centres.data = centres[shard.start : shard.stop].clone()
        own = embeddings.chunk(ranks)[rank].clone().requires_grad_()
        loss = head(own, labels.chunk(ranks)[rank])
        loss.backward()
        return loss.detach()[None], own.grad, head.centres.grad

    with ThreadPoolExecutor(ranks) as pool:
        losses, *gradients = map(torch.cat, zip(*pool.map(one_rank, range(ranks)), strict=True))

    exact = [tensor.double().requires_grad_() for tensor in (embeddings, centres)]
    angles = (normalize(exact[0]) @ normalize(exact[1]).T).acos()
    loss = cross_entropy(64 * (angles + 0.5 * one_hot(labels, CLASSES)).cos(), labels)
    assert losses.sum().item() == pytest.approx(loss.item(), rel=1e-5)
    for found, expected in zip(gradients, torch.autograd.grad(loss, exact), strict=True):
        torch.testing.assert_close(found, expected.float(), rtol=1e-3, atol=1e-4)


def test_sampling_keeps_the_positives_and_still_gives_a_dense_gradient():
    settings = Settings(embedding_size=WIDTH, sample_rate=0.1, loss_s=2)
    head, labels = BaselineHead(settings, Shard(0, 200), Collectives()), torch.tensor([3, 199, 3])
    head(torch.randn(3, WIDTH), labels).backward()
    used = head.centres.grad.any(1)
    assert used.shape == (200,)
    assert used.sum() == 20
    assert used[labels].all()


class PretendedGpu(str):
    """torch takes it for the CPU."""

    type = "cuda"


@pytest.mark.parametrize("device", [torch.device("cpu"), PretendedGpu("cpu")], ids=["CPU", "GPU"])
def test_the_backbones_gradients_travel_in_fp16_only_on_gpus(device, tmp_path):
    settings = Settings(network="y1", net_blocks=(1, 1, 1, 1), image_size=16, embedding_size=16)
    baseline = Baseline(settings, Shard(0, 9), SimpleNamespace(device=device), Collectives(size=2))
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        backbone = baseline._backbone(spec_from_settings(settings))
        images = torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))
        backbone(images)[0].sum().backward()
    finally:
        dist.destroy_process_group()
    gradient = torch.cat(
        [each.grad.flatten() for each in backbone.parameters() if each.requires_grad]
    )
    assert gradient.any()
    assert torch.equal(gradient, gradient.half().float()) == (device.type == "cuda")
