import copy
import re

import pytest
import torch

from oneflow_face import PartialFC
from oneflow_face.engines.torch.head.margin import Margin
from tests.conftest import ROOT
from tests.engines.torch.head.reference import reference


def train(head, backbone, steps):
    optimiser = torch.optim.SGD(backbone.parameters(), 0.05)
    inputs, labels = torch.eye(20), torch.arange(20) * 3
    for _ in range(steps):
        loss = head(backbone(inputs), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        head.step(0.01)
        yield loss.item()


def new_pair():
    torch.manual_seed(0)
    return PartialFC(100, 16, 20, sample_rate=0.5, scale=16), torch.nn.Linear(20, 16)


def test_it_learns_in_a_plain_loop_and_resumes_from_its_state_dict():
    straight = list(train(*new_pair(), 40))
    assert straight[-1] < straight[0] / 5

    (head, backbone), (fresh, _) = new_pair(), new_pair()
    first_half = list(train(head, backbone, 20))
    fresh.load_state_dict(head.state_dict())
    assert first_half + list(train(fresh, backbone, 20)) == straight


def test_mistakes_in_the_loop_are_named():
    head, embeddings = new_pair()[0], torch.randn(2, 16)
    with pytest.raises(ValueError, match="from 0 to 99"):
        head(embeddings, torch.tensor([0, 100]))
    with pytest.raises(RuntimeError, match="needs a forward pass"):
        head.step(0.1)
    head(embeddings, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="call step"):
        head(embeddings, torch.tensor([0, 1]))
    with pytest.raises(RuntimeError, match="cannot be moved"):
        head.double()(embeddings, torch.tensor([0, 1]))


def velocity_after(factor, dtype=torch.float32, **options):
    head = PartialFC(100, 16, 20, momentum=0, weight_decay=0, dtype=dtype)
    embeddings = torch.randn(20, 16, generator=torch.manual_seed(0)).requires_grad_()
    labels, centres = torch.arange(20) * 3, head.centres.clone()
    (head(embeddings, labels) * factor).backward()
    head.step(1.0, **options)
    return head.velocity.double(), reference(embeddings.detach(), centres, labels, Margin())[2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 2e-5), (torch.float16, 2e-2)])
@pytest.mark.parametrize(("factor", "scale"), [(0, 1), (0.1, 1), (1, 1), (-300, 1), (512, 1024)])
def test_with_a_loss_scale_the_centres_follow_the_losss_factor(factor, scale, dtype, bound):
    found, whole = velocity_after(factor, dtype, loss_scale=scale)
    expected = whole * factor / scale
    assert (found - expected).norm() <= bound * expected.norm()


@pytest.mark.parametrize("factor", [0, 0.5, -1, 1.001, 1024, torch.inf, torch.nan])
@pytest.mark.parametrize("frozen", [False, True])
def test_without_a_loss_scale_a_factor_is_an_error_that_names_it(factor, frozen):
    head, backbone = new_pair()
    before = copy.deepcopy(head.state_dict())
    embeddings = backbone.requires_grad_(not frozen)(torch.eye(20))
    (factor * head(embeddings, torch.arange(20))).backward()
    for _ in range(2):
        with pytest.raises(ValueError, match=f"factor {factor:g}, .*loss_scale=1"):
            head.step(0.1)
    torch.testing.assert_close(head.state_dict(), before, rtol=0, atol=0)
    head.step(0.1, loss_scale=1)


@pytest.mark.parametrize(("factors", "named"), [((1, 1), 1), ((0.5, None), 0), ((0.25,), 0.25)])
def test_the_passes_of_a_step_must_go_backward_as_their_mean(factors, named):
    head = PartialFC(100, 16, 20, gradient_acc=4)
    for factor in factors:
        loss = head(torch.randn(20, 16, requires_grad=True), torch.arange(20))
        if factor is not None:
            (factor * loss).backward()
    with pytest.raises(ValueError, match=f"factor {named},"):
        head.step(0.1)


def test_on_fixed_embeddings_the_head_learns_without_backward():
    head = PartialFC(100, 16, 20, momentum=0, weight_decay=0)
    head(torch.randn(20, 16, generator=torch.manual_seed(0)), torch.arange(20) * 3)
    head.step(1.0)
    assert torch.equal(head.velocity.double(), velocity_after(1)[0])


def test_a_discarded_pass_leaves_no_trace():
    def state(discards):
        torch.manual_seed(0)
        head = PartialFC(100, 16, 20, sample_rate=0.5, margins="adaface")
        backbone = torch.nn.Linear(20, 16)
        for _ in range(3):
            for _ in range(discards):
                (7 * head(torch.randn(20, 16, requires_grad=True), torch.arange(20))).backward()
                head.discard()
            list(train(head, backbone, 1))
        return head.state_dict()

    torch.testing.assert_close(state(2), state(0), rtol=0, atol=0)


def test_the_manuals_fp16_loop_skips_both_updates_together():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    (loop,) = (block for block in blocks if "GradScaler" in block)
    (head, backbone), moved = new_pair(), []

    def loader():
        for _ in range(12):
            centres, weight = head.centres.clone(), backbone.weight.clone()
            yield torch.eye(20), torch.arange(20) * 3
            moved.append((not centres.equal(head.centres), not weight.equal(backbone.weight)))

    names = {"torch": torch, "device": torch.device("cpu"), "head": head, "backbone": backbone}
    names |= {"optimiser": torch.optim.SGD(backbone.parameters(), 0.05), "lr": 0.01}
    exec(loop, names | {"loader": loader()})
    # The scaler's first scale overflows fp16, although the loss is finite.
    assert moved[0] == (False, False)
    assert set(moved) == {(False, False), (True, True)}

    plain = new_pair()
    list(train(*plain, moved.count((True, True))))
    assert (head.centres - plain[0].centres).norm() < 0.02 * plain[0].centres.norm()


def test_another_ranks_rows_are_refused():
    head, backbone = new_pair()
    own = copy.deepcopy(head.state_dict())
    with pytest.raises(ValueError, match="classes from 100"):
        head.load_state_dict(own | {"first_class": torch.tensor(100), "centres": -own["centres"]})
    assert head.centres.equal(own["centres"])
    head.load_state_dict({name: own[name] for name in ("centres", "velocity", "steps")})
    with pytest.raises(ValueError, match="same number of embeddings and labels"):
        head(backbone(torch.eye(20)), torch.arange(19))
    head.first_class.fill_(100)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        head(backbone(torch.eye(20)), torch.arange(20))


def test_a_factor_that_is_not_finite_changes_no_centre():
    assert not velocity_after(torch.inf, loss_scale=1)[0].any()


@pytest.mark.parametrize("margins", [(1.0, 0.5), (1.0, 0.5, 0.0, 0.1)])
def test_margins_must_be_three_numbers(margins):
    with pytest.raises(ValueError, match=r"\(m1, m2, m3\)"):
        PartialFC(10, 4, 2, margins=margins)


def test_a_later_pass_that_is_too_large_is_refused_whatever_its_labels():
    """If the labels decided, one rank could raise and leave the others in a collective."""
    head = PartialFC(100, 4, 2, sample_rate=0.1, gradient_acc=2)
    head(torch.randn(2, 4), torch.zeros(2, dtype=torch.int64))
    with pytest.raises(ValueError, match="at most batch_size"):
        head(torch.randn(3, 4), torch.zeros(3, dtype=torch.int64))
