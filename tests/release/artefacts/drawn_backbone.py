from torch import nn


def build(embedding_size, image_size):
    # Tanh has no kink, so rounding that differs between CPUs stays small over the steps.
    return nn.Sequential(
        nn.Conv2d(3, 8, 4, stride=4, bias=False),
        nn.BatchNorm2d(8),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(8 * (image_size // 4) ** 2, embedding_size),
    )
