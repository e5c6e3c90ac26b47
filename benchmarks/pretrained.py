"""Pretrained models at full size, as people run them. Inputs are seeded, and weights download by name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class OneTensor(torch.nn.Module):
    """A Hugging Face model with one tensor in and one out, which every exporter can take."""

    def __init__(self, net: torch.nn.Module, **fixed: object) -> None:
        super().__init__()
        self.net, self.fixed = net, fixed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.net(x, **self.fixed)[0]


class Case(NamedTuple):
    load: Callable[[], torch.nn.Module]
    inputs: Callable[[], list[torch.Tensor]]  # one call with each is timed together


def _text(name: str, *shapes: tuple[int, int], kind: type = hf.AutoModel, **fixed: object) -> Case:
    return Case(
        lambda: OneTensor(kind.from_pretrained(name), **fixed),
        lambda: [torch.randint(1000, 20000, shape) for shape in shapes],
    )


def _image(name: str) -> Case:
    return Case(
        lambda: OneTensor(hf.AutoModelForImageClassification.from_pretrained(name)),
        lambda: [torch.randn(1, 3, 224, 224)],
    )


def with_live_signal(net: torch.nn.Module, shape: tuple[int, ...]) -> torch.nn.Module:
    """For a net with random weights. Its batch norms take the statistics of one batch, so no signal dies out.

    They also shift it off the ReLU's kink, or the net would be too chaotic to check in bfloat16.
    """
    for module in net.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            torch.nn.init.ones_(module.weight), torch.nn.init.ones_(module.bias)
    net.train()(torch.randn(2, *shape))
    return net.eval()


def _mobilenet() -> torch.nn.Module:
    net = hf.MobileNetV2ForImageClassification(hf.MobileNetV2Config(num_labels=1000))
    return with_live_signal(OneTensor(net), (3, 224, 224))


CASES = {
    "MiniLM, 1 x 16": _text(MINILM, (1, 16)),
    "MiniLM, 8 x 128": _text(MINILM, (8, 128)),
    "MiniLM, 8 lengths": _text(MINILM, *((1, length) for length in (23, 9, 61, 14, 130, 37, 5, 88))),
    "DistilBERT, 1 x 128": _text("distilbert/distilbert-base-uncased", (1, 128)),
    "DistilGPT-2, 1 x 512": _text("distilbert/distilgpt2", (1, 512), use_cache=False),
    "T5-small's encoder, 1 x 128": _text("google-t5/t5-small", (1, 128), kind=hf.T5EncoderModel),
    "Whisper-tiny's encoder": Case(
        lambda: OneTensor(hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder),
        lambda: [torch.randn(1, 80, 3000)],
    ),
    "ViT-base": _image("google/vit-base-patch16-224"),
    "ResNet-50": _image("microsoft/resnet-50"),
    "MobileNetV2, random weights": Case(_mobilenet, lambda: [torch.randn(1, 3, 224, 224)]),
}
