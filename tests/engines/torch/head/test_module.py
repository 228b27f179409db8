import pytest
import torch

from oneflow_face import PartialFC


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
