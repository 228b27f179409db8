"""The old oneflow_face's networks as plain functions, which make their variables on the way."""

import numpy as np
import torch
from torch.nn import functional


class OldNetwork:
    def __init__(self):
        self.variables = {}
        self._random = np.random.default_rng(0)

    def variable(self, name, shape, low, high):
        self.variables[name] = np.float32(low) + np.float32(high - low) * self._random.random(
            shape, np.float32
        )
        return torch.from_numpy(self.variables[name])

    def conv(self, x, name, outputs, kernel, stride=1, groups=1, *, padded=True):
        shape = (outputs, x.shape[1] // groups, kernel, kernel)
        # Small weights and variances, so that a wrong epsilon shows.
        bound = 0.1 / float(np.prod(shape[1:])) ** 0.5
        weight = self.variable(f"{name}-weight", shape, -bound, bound)
        return functional.conv2d(x, weight, None, stride, padded * (kernel // 2), groups=groups)

    def norm(self, x, name, eps=2e-5, *, scale=True):
        mean = self.variable(f"{name}-moving_mean", x.shape[1], -0.01, 0.01)
        power = x.square().mean().item()
        variance = self.variable(f"{name}-moving_variance", x.shape[1], power, 2 * power)
        gamma = self.variable(f"{name}-gamma", x.shape[1], 0.5, 1.5) if scale else None
        beta = self.variable(f"{name}-beta", x.shape[1], -0.1, 0.1)
        return functional.batch_norm(x, mean, variance, gamma, beta, eps=eps)

    def prelu(self, x, name):
        return torch.where(x > 0, x, x * self.variable(f"{name}-alpha", (x.shape[1], 1, 1), 0, 0.5))

    def unit(self, x, name, *conv, activated=True, **options):
        x = self.norm(self.conv(x, f"{name}_conv2d", *conv, **options), f"{name}_batchnorm", 1e-3)
        return self.prelu(x, f"{name}_relu") if activated else x

    def bottleneck(self, x, name, inner, outputs, stride=1):
        x = self.unit(
            self.unit(x, f"{name}_conv_sep", inner, 1), f"{name}_conv_dw", inner, 3, stride, inner
        )
        return self.unit(x, f"{name}_conv_proj", outputs, 1, activated=False)

    def end(self, x, fc_type, by_flags):
        if fc_type == "GDC":
            x = self.unit(x, "conv_6dw7_7", 512, x.shape[2], 1, 512, activated=False, padded=False)
        else:
            x = self.norm(x, "bn1" if by_flags else "bn2")
        dense, norm = (
            ("fc", "features") if (fc_type, by_flags) == ("FC", False) else ("pre_fc1", "fc1")
        )
        weight = self.variable(f"{dense}-weight", (24, x[0].numel()), -0.01, 0.01)
        x = x.flatten(1) @ weight.T + self.variable(f"{dense}-bias", 24, -0.1, 0.1)
        return self.norm(x, norm, scale=False)

    def r18(self, x, by_flags):
        stem = "0" if by_flags else "1"
        x = self.prelu(self.norm(self.conv(x, f"conv{stem}", 64, 3), f"bn{stem}"), "relu0")
        for stage, width in enumerate((64, 128, 256, 512), 1):
            for index, stride in enumerate((2, 1)):
                block = f"stage{stage}_unit{index + 1}" if by_flags else f"layer{stage}.{index}"
                at = block + ("_" if by_flags else ".")
                y = self.conv(self.norm(x, at + "bn1"), at + "conv1", width, 3)
                y = self.prelu(self.norm(y, at + "bn2"), block + "_relu1")
                y = self.norm(self.conv(y, at + "conv2", width, 3, stride), at + "bn3")
                if stride == 2:
                    conv, norm = ("conv1sc", "sc") if by_flags else ("downsample.0", "downsample.1")
                    x = self.norm(self.conv(x, at + conv, width, 1, 2), at + norm)
                x = x + y
        return x

    def y1(self, x, blocks):
        x = self.unit(x, "conv_1", 64, 3, 2)
        if blocks[0] == 1:
            x = self.unit(x, "conv_2_dw", 64, 3, 1, 64)
        else:
            x = self.stack(x, "res_2", 64, blocks[0])
        x = self.stack(self.bottleneck(x, "dconv_23", 128, 64, 2), "res_3", 128, blocks[1])
        x = self.stack(self.bottleneck(x, "dconv_34", 256, 128, 2), "res_4", 256, blocks[2])
        x = self.stack(self.bottleneck(x, "dconv_45", 512, 128, 2), "res_5", 256, blocks[3])
        return self.unit(x, "conv_6sep", 512, 1)

    def stack(self, x, name, inner, count):
        for index in range(count):
            x = x + self.bottleneck(x, f"{name}_block{index}", inner, x.shape[1])
        return x

    def save(self, folder, *, meta=True):
        extras = ("fc7-weight", "pre_fc1-weight-momentum", "System-Train-TrainStep-train_job")
        for name, array in (self.variables | dict.fromkeys(extras, np.ones(2, np.float32))).items():
            (folder / name).mkdir(parents=True)
            array.tofile(folder / name / "out")
            if meta:
                dims = "".join(f"  dim: {side}\n" for side in array.shape)
                (folder / name / "meta").write_text(f"shape {{\n{dims}}}\ndata_type: kFloat\n")
        (folder / "snapshot_done").touch()
