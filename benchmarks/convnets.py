"""Convolutional nets of other kinds than `pretrained.py` has, with seeded random weights."""

import torch
import transformers as hf
from pretrained import Case, OneTensor, with_live_signal
from torch import nn


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def block(inputs, outputs):
            pairs = (inputs, outputs), (outputs, outputs)
            layers = [
                (nn.Conv2d(a, b, 3, padding=1, bias=False), nn.BatchNorm2d(b), nn.ReLU()) for a, b in pairs
            ]
            return nn.Sequential(*layers[0], *layers[1])

        self.down = nn.ModuleList(map(block, (3, *widths), widths))
        self.lift = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, stride=2) for n in widths[-2::-1])
        self.up = nn.ModuleList(block(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for lift, block in zip(self.lift, self.up, strict=True):
            x = block(torch.cat([skips.pop(), lift(x)], 1))
        return self.head(x)


class Residual(nn.Module):
    def __init__(self, shortcut, *layers):
        super().__init__()
        self.shortcut, self.layers = shortcut, nn.Sequential(*layers)

    def forward(self, x):
        return self.shortcut(x) + self.layers(x)


def vae_decoder():
    def layer(inputs, outputs):
        return nn.GroupNorm(32, inputs), nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1)

    def block(a, b):
        return Residual(nn.Identity() if a == b else nn.Conv2d(a, b, 1), *layer(a, b), *layer(b, b))

    def larger(channels):
        return nn.Upsample(scale_factor=2), nn.Conv2d(channels, channels, 3, padding=1)

    first = nn.Conv2d(4, 256, 3, padding=1), block(256, 256)
    return nn.Sequential(*first, *larger(256), block(256, 128), *larger(128), block(128, 64), *layer(64, 3))


def video_resnet():
    def block(a, b, stride):
        layers = nn.Conv3d(a, b, 3, stride, 1), nn.BatchNorm3d(b), nn.ReLU(), nn.Conv3d(b, b, 3, 1, 1)
        return Residual(nn.Identity() if a == b else nn.Conv3d(a, b, 1, stride), *layers), nn.ReLU()

    stem = nn.Conv3d(3, 64, (3, 7, 7), (1, 2, 2), (1, 3, 3)), nn.ReLU()
    return nn.Sequential(*stem, *block(64, 64, 1), *block(64, 128, 2), *block(128, 256, 2))


def vocoder():
    def stage(a, b, factor):
        dilated = (nn.Conv1d(b, b, 3, padding=gap, dilation=gap) for gap in (1, 3, 5))
        blocks = (Residual(nn.Identity(), nn.LeakyReLU(0.1), layer) for layer in dilated)
        return nn.LeakyReLU(0.1), nn.ConvTranspose1d(a, b, 2 * factor, factor, factor // 2), *blocks

    stages = *stage(256, 128, 8), *stage(128, 64, 4)
    return nn.Sequential(nn.Conv1d(80, 256, 7, padding=3), *stages, nn.Conv1d(64, 1, 7, padding=3), nn.Tanh())


def _case(make, *shape):
    return Case(lambda: with_live_signal(make(), shape[1:]), lambda: [torch.randn(shape)])


_RESNET_18 = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "drop_connect_rate": 0.0}
CASES = {
    "ResNet-18, batch 8": _case(
        lambda: OneTensor(hf.ResNetModel(hf.ResNetConfig(**_RESNET_18))), 8, 3, 224, 224
    ),
    "EfficientNet-B0": _case(
        lambda: OneTensor(hf.EfficientNetModel(hf.EfficientNetConfig(**_B0))), 1, 3, 224, 224
    ),
    "U-Net, 256 x 256": _case(UNet, 1, 3, 256, 256),
    "VAE decoder, to 128 x 128": _case(vae_decoder, 1, 4, 32, 32),
    "3-D ResNet, 8 x 64 x 64": _case(video_resnet, 1, 3, 8, 64, 64),
    "1-D vocoder, 400 frames": _case(vocoder, 1, 80, 400),
}
