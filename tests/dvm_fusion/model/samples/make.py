"""Writes a sample of the current model file, and eager's results for it. Run it once for each new version."""

from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import dvm_fusion
from dvm_fusion._entry.model.container import VERSION


class Sample(nn.Module):
    """It has a little of all that the format can say."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.GELU("tanh"), nn.MaxPool2d(2)
        )
        self.embedding, self.head = nn.Embedding(20, 16), nn.Linear(16, 20, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("codes", torch.randint(-99, 99, (16, 16), dtype=torch.int8).t())
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, images, text, *, scale):
        self.calls += 1
        pixels = self.stem(images).flatten(2).mT[:, None]
        words = F.linear(self.embedding(text["ids"]), self.codes.float() / 99)[:, None]
        mixed = F.scaled_dot_product_attention(words, pixels, pixels, scale=scale)
        mixed = torch.cond(self.calls > 1, torch.sin, torch.cos, (mixed,))
        return {"logits": self.head(mixed).clamp(max=float("inf")), "calls": self.calls}


if __name__ == "__main__":
    torch.manual_seed(0)
    model, folder, results = Sample().eval(), Path(__file__).parent, {}
    batch = Dim("batch", max=64)
    shapes = {
        "images": {0: batch, 3: Dim.DYNAMIC},
        "text": {"ids": {0: batch, 1: Dim.DYNAMIC}},
        "scale": None,
    }
    example = torch.randn(2, 3, 13, 17), {"ids": torch.randint(20, (2, 5))}
    program = torch.export.export(model, example, {"scale": 0.5}, dynamic_shapes=shapes)
    dvm_fusion.save(program, folder / f"model-{VERSION}.dvm")
    for call, size in (("first", 1), ("second", 3)):
        inputs = {"images": torch.randn(size, 3, 13, 21), "ids": torch.randint(20, (size, 7))}
        with torch.no_grad():
            outputs = model(inputs["images"], {"ids": inputs["ids"]}, scale=0.5)
        results |= {f"{call}.{name}": x.clone() for name, x in (inputs | outputs).items()}
    safetensors.torch.save_file(results, folder / f"results-{VERSION}.safetensors")
