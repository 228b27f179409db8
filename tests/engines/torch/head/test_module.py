import pytest
import torch

from oneflow_face import PartialFC
from oneflow_face.engines.torch.head.margin import Margin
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


def test_without_a_loss_scale_the_factor_is_ignored_with_one_warning():
    with pytest.warns(UserWarning, match="loss_scale=1"):
        assert torch.equal(velocity_after(1024)[0], velocity_after(1)[0])
    head, backbone = new_pair()
    with pytest.warns(UserWarning, match="loss_scale=1") as said:  # noqa: PT031
        for _ in range(3):
            (head(backbone(torch.eye(20)), torch.arange(20)) / 2).backward()
            head.step(0.1)
    assert [each.filename for each in said] == [__file__]


def test_a_factor_that_is_not_finite_changes_no_centre():
    assert not velocity_after(torch.inf, loss_scale=1)[0].any()
