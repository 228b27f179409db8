"""What the ranks of `test_ranks.py` do. One launch runs many cases, as starting ranks is slow."""

from unittest import mock

import torch
import torch.distributed as dist

from oneflow_face import PartialFC
from oneflow_face.engines.interface import Rates
from oneflow_face.engines.phases import Phases
from oneflow_face.engines.torch.collectives import join
from oneflow_face.engines.torch.device import choose_device
from oneflow_face.engines.torch.head.margin import Margin
from tests.engines.torch.engines import Rig, gap
from tests.engines.torch.head import heads
from tests.engines.torch.head.reference import reference


def compare(settings, context, arguments):
    """The worst figure of any rank, for each case."""
    device = choose_device(settings.device, context.local_rank, context.local_size)
    collectives = join(context, device, Phases())
    found = {
        name: _against_one_rank(collectives, str(device), **recipe)
        for name, recipe in arguments["layouts"].items()
    }
    if "muon" in arguments:
        found["Muon"] = _muon_against_one_rank(collectives, str(device), **arguments["muon"])
    if arguments.get("heads"):
        for name in heads.MARGINS:
            found[name] = max(
                *heads.errors(name, collectives=collectives),
                *heads.errors(name, 0.3, collectives=collectives),
            )
        found["module"] = _module_error(collectives)
        found["accuracy"] = max(heads.accuracy_error(name, collectives) for name in heads.MARGINS)
    worst = {name: max(context.group.all_gather_object(value)) for name, value in found.items()}
    return worst | {"all-reduces": _all_reduces(collectives) if arguments.get("heads") else None}


def _against_one_rank(collectives, device, **recipe):
    """How far three steps' velocities and weights are from those of one eager rank."""
    plain = {"freeze_bn": not recipe.get("sync_bn"), "image_size": 32}
    rates = Rates(1e-6, 1e-3)
    one = Rig(**plain).settle_statistics().train(3, rates).state()
    rig = Rig(collectives, device, **plain | recipe).settle_statistics().train(3, rates)
    for name in ("centres", "velocity"):
        one[name] = one[name][rig.shard.start : rig.shard.stop]
    return max(gap(rig.state(), one, prefix) for prefix in ("velocity", "centres", "layers"))


def _muon_against_one_rank(collectives, device, **recipe):
    """Muon's update is not its velocity, so compare how three steps move the weights."""
    plain, moves = {"freeze_bn": True, "image_size": 32, "optimizer": "muon"}, []
    for rig in Rig(collectives, device, **plain | recipe), Rig(**plain):
        first = {name: array.copy() for name, array in rig.settle_statistics().state().items()}
        last = rig.train(3, Rates(1e-4, 1e-3)).state()
        moves.append({name: last[name] - first[name] for name in first})
    return gap(*moves, "layers")


def _module_error(collectives):
    embeddings, centres, labels = heads.problem(Margin())
    head = PartialFC(507, 123, 12 // collectives.size, momentum=0, weight_decay=0)
    mine = slice(head.classes.start, head.classes.stop)
    head.centres.copy_(centres[mine])
    own = embeddings.chunk(collectives.size)[collectives.rank].requires_grad_()
    head(own, labels.chunk(collectives.size)[collectives.rank]).backward()
    head.step(1.0)
    _, of_embeddings, of_centres = reference(embeddings, centres, labels, Margin())
    # DDP will divide by the number of ranks.
    expected = of_embeddings.chunk(collectives.size)[collectives.rank] * collectives.size
    return max(heads.distance(own.grad, expected), heads.distance(head.velocity, of_centres[mine]))


def _all_reduces(collectives):
    """For each pair of bounds and each of two steps: (bytes, tensors, during backward) per call."""
    found = {}
    for megabytes, ops in ((0.1, 1000), (16, 7)):
        bounds = {"nccl_fusion_threshold_mb": megabytes, "nccl_fusion_max_ops": ops}
        rig = Rig(collectives, **bounds, gradient_acc=2)
        flat = rig.engine._step.flat
        gradients = [slot.view(flat.gradient) for slot in flat.slots]
        steps = found[f"{megabytes} {ops}"] = []
        for batch in rig.batches(2):
            steps.append([])
            with mock.patch.object(dist, "all_reduce", _counting(gradients, steps[-1])):
                rig.engine.step(batch, Rates(1e-3, 1e-3))
    return found | {"tensors": len(gradients)}


def _counting(gradients, calls, real=dist.all_reduce):
    def all_reduce(tensor, *operation, **options):
        if not options.get("async_op"):  # It is the head's, or the vote.
            return real(tensor, *operation, **options)
        span = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
        inside = sum(gradient.data_ptr() in span for gradient in gradients)
        calls.append((tensor.nbytes, inside, torch._C._current_graph_task_id() >= 0))
        return real(tensor, **options)

    return all_reduce
