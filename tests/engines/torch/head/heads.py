"""Small heads, and the comparison of one step of theirs with the reference."""

import numpy as np
import torch

from oneflow_face.distributed.shard import sample_rows, shard_of
from oneflow_face.engines.tiling import Tiling
from oneflow_face.engines.torch.collectives import Collectives
from oneflow_face.engines.torch.device import Hardware
from oneflow_face.engines.torch.head.head import Head
from oneflow_face.engines.torch.head.margin import Margin
from oneflow_face.engines.torch.optimisers import SGD
from tests.engines.torch.head.reference import reference

MARGINS = {
    "softmax": Margin(s=1, m2=0, normalise=False),
    "nsoftmax": Margin(m2=0),
    "arcface": Margin(),
    "cosface": Margin(m2=0, m3=0.4),
    "combined": Margin(m2=0.3, m3=0.2),
    "all three": Margin(s=30, m1=1.35, m2=0.2, m3=0.1),
    "straight": Margin(straight=True),
    "adaface": Margin(m2=0, adaptive=0.4),
    "sub-centres": Margin(sub_centres=3),
    "filtered": Margin(m2=0, m3=0.4, filter_above=0.15),
}
CPU = Hardware(torch.device("cpu"))
BARE_GRADIENT = SGD(momentum=0, weight_decay=0)
TILING = Tiling(rows=64, kept=2)


def make_head(
    centres, margin, *, hardware=CPU, optimiser=BARE_GRADIENT, collectives=None, **options
):
    collectives = collectives or Collectives()
    split = options.get("split", True)
    shard = shard_of(len(centres), *((collectives.rank, collectives.size) if split else (0, 1)))
    options = {"tiling": TILING, "adaface_h": 0.333} | options
    width = centres.shape[1] // margin.sub_centres
    head = Head(
        shard,
        width,
        margin=margin,
        optimiser=optimiser,
        hardware=hardware,
        collectives=collectives,
        **options,
    )
    rows_of(head)["centres"].copy_(centres[shard.start : shard.stop])
    return head


def rows_of(head):
    return head.classes(head.shard.start, head.shard.stop)


def take_step(head, embeddings, labels, *, rows=None, weights=None, lr=1.0, share=1.0, seed=0):
    """The loss and the embeddings' gradient. With BARE_GRADIENT, the velocity is the centres'."""
    device = head.centres.device
    weights = torch.ones(len(embeddings)) if weights is None else weights
    share, lr = torch.tensor([share, lr], device=device)
    loss, _, gradient, saved = head.forward(
        embeddings.to(device),
        weights=weights.to(device),
        labels=labels.to(device),
        rows=head.upload_rows(rows),
        margin_share=share,
    )
    seed = torch.tensor(seed, dtype=torch.int32, device=device)
    head.update(saved, lr=lr, finite=loss.isfinite(), seed=seed)
    return loss.cpu(), gradient.cpu()


def problem(margin, classes=507, width=123, batch=12):
    """Awkward shapes, a repeated label, and targets from nearly aligned to nearly opposite."""
    random = torch.Generator().manual_seed(0)
    centres = torch.randn(classes, margin.sub_centres * width, generator=random) * 0.1
    labels = torch.randint(classes, (batch,), generator=random)
    labels[:3] = torch.tensor([0, classes - 1, classes - 1])
    embeddings = torch.randn(batch, width, generator=random)
    embeddings += torch.linspace(-40, 40, batch)[:, None] * centres[labels, :width]
    return embeddings, centres, labels


def distance(found, expected, whole=None):
    """Relative to `expected`, or to the `whole` that it is one rank's part of."""
    size = (expected if whole is None else whole).norm()
    return float((found.cpu().double() - expected).norm() / size)


def errors(name, rate=1.0, *, collectives=None, **options):
    """This rank's relative errors in the loss and both gradients."""
    margin, collectives = MARGINS[name], collectives or Collectives()
    embeddings, centres, labels = problem(margin)
    weights = torch.ones(len(labels)).index_fill(0, torch.tensor(5), 0)
    head = make_head(centres, margin, collectives=collectives, **options)
    head.quality.statistics.copy_(torch.tensor([25.0, 4.0]))
    quality = ((embeddings.double().norm(dim=1) - 25) / 4.001 * 0.333).clamp(-1, 1)

    classes = None
    if rate < 1:
        shards = [
            shard_of(len(centres), rank, collectives.size) for rank in range(collectives.size)
        ]
        drawn = [s.start + sample_rows(s, labels.numpy(), rate, 0, 1)[0] for s in shards]
        classes = np.concatenate(drawn)
    expected = reference(
        embeddings, centres, labels, margin, classes=classes, weights=weights, quality=quality
    )

    def mine(tensor):
        return tensor.chunk(collectives.size)[collectives.rank]

    rows, _ = sample_rows(head.shard, labels.numpy(), rate, 0, 1)
    loss, gradient = take_step(head, mine(embeddings), labels, rows=rows, weights=mine(weights))
    return [
        distance(loss, expected[0]),
        distance(gradient, mine(expected[1]), expected[1]),
        distance(rows_of(head)["velocity"], expected[2][head.shard.start : head.shard.stop]),
    ]


def accuracy_error(name, collectives):
    """How far the head's accuracy is from a dense argmax's, with two images of weight zero."""
    margin = MARGINS[name]
    embeddings, centres, labels = problem(margin)
    weights = torch.ones(len(labels)).index_fill(0, torch.tensor([1, 10]), 0)
    choices = centres.view(len(centres), margin.sub_centres, -1).double()
    if margin.normalise:
        choices = torch.nn.functional.normalize(choices, dim=2)
    nearest = torch.einsum("bd,ckd->bck", embeddings.double(), choices).amax(2).argmax(1)
    expected = (nearest == labels)[weights > 0].float().mean()
    assert 0 < expected < 1
    head = make_head(centres, margin, collectives=collectives)
    found = head.forward(
        embeddings.chunk(collectives.size)[collectives.rank],
        weights=weights.chunk(collectives.size)[collectives.rank],
        labels=labels,
        rows=head.upload_rows(None),
        margin_share=torch.ones(()),
    )
    return float((found.accuracy - expected).abs())
