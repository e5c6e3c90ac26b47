"""Short jobs of many kinds. Those in HEALTHY must get no verdict, and the others each have one problem.

Each runs for a time rather than for a number of steps, so that a busy machine does not make it long.
"""

import itertools
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.harness.models import build_model

SECONDS = 1.0


def steps(fewest=20):
    deadline = time.monotonic() + SECONDS
    return itertools.takewhile(lambda step: step < fewest or time.monotonic() < deadline, itertools.count())


def fit(model, inputs, fewest=20, each_step=lambda: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for _ in steps(fewest):
        each_step()
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


class Work(nn.Linear):
    """Stands in for a layer's arithmetic, which then takes as long on any machine."""

    def __init__(self, seconds):
        super().__init__(8, 8)
        self.seconds = seconds

    def forward(self, inputs):
        time.sleep(self.seconds)
        return super().forward(inputs)


class Net(nn.Module):
    def __init__(self, middle, seconds=0.01):
        super().__init__()
        self.first, self.middle, self.last = Work(seconds), middle, Work(seconds)

    def forward(self, inputs):
        return self.last(self.middle(self.first(inputs)))


def mlp():
    layers = [layer for _ in range(4) for layer in (nn.Linear(256, 256), nn.GELU(), nn.Dropout())]
    fit(nn.Sequential(*layers), torch.randn(256, 256))


def convnet():
    def block(inputs, outputs):
        return nn.Sequential(
            nn.Conv2d(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)
        )

    fit(
        nn.Sequential(block(3, 16), block(16, 32), nn.Flatten(), nn.LazyLinear(10)),
        torch.randn(32, 3, 32, 32),
    )


def language_model():
    model, ids = build_model("gpt2", layers=4, width=64).train(), torch.randint(50, (4, 32))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in steps():
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def gan():
    generator, critic = Net(nn.Tanh(), 0.002), Net(nn.LeakyReLU(), 0.002)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for (real,) in DataLoader(TensorDataset(torch.randn(4 * 40, 8)), 4):
        fake = generator(torch.randn(4, 8))
        (critic(fake.detach()) - critic(real)).mean().backward()
        optimizers[0].step()
        critic(fake).mean().backward()
        optimizers[1].step()


class Encoder(nn.Module):
    """As sentence-transformers' model is: it takes a dict, and its time grows faster than the length does."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(10, 4)

    def forward(self, features):
        time.sleep(0.004 + (features["input_ids"].shape[1] / 400) ** 1.5)
        return self.embedding(features["input_ids"])

    @torch.no_grad()
    def encode(self, lengths):
        for length in lengths:
            ids = torch.ones(4, length, dtype=torch.long)
            self({"input_ids": ids, "attention_mask": ids})


def longest_first():
    Encoder().encode([200, 190, 180, 160, 150, 140, 130, *[8] * 30])


def longest_first_again_and_again():
    encoder = Encoder()
    for _ in range(3):
        encoder.encode([170, 150, *[8] * 12])


def shortest_first():
    Encoder().encode(range(4, 80, 3))


def generation():
    model = build_model("gpt2", layers=2, width=32).eval()
    for turn in steps(3):
        prompt = torch.randint(50, (1, 2 + turn % 3 * 8))
        model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=12, max_new_tokens=12)


class UNet(Net):
    pass


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.post_quant, self.decoder = nn.Linear(8, 8), Net(nn.SiLU(), 0.035)

    def decode(self, latents):
        return self.decoder(self.post_quant(latents))


@torch.no_grad()
def diffusion():
    unet, vae = UNet(nn.SiLU(), 0.009), VAE()
    for _ in range(5):
        latents = torch.randn(1, 8)
        for _ in range(10):
            latents = latents - 0.1 * unet(latents)
        vae.decode(latents)


def env_step():
    time.sleep(0.005)


def reinforcement_learning(act=env_step, seconds=0):
    policy = Net(nn.Tanh(), seconds)
    optimizer = torch.optim.Adam(policy.parameters())
    for _ in range(6):
        for _ in range(40):
            with torch.no_grad():
                policy(torch.randn(1, 8))
            act()
        for _ in range(4):
            policy(torch.randn(10, 8)).mean().backward()
            optimizer.step()


def reinforcement_learning_with_a_quick_environment():
    reinforcement_learning(lambda: None, 0.002)


def evaluation_now_and_then():
    model, data = Net(nn.ReLU()), TensorDataset(torch.randn(40, 8))
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(4):
        for (inputs,) in DataLoader(data, 4, shuffle=True):
            model.train()(inputs).sum().backward()
            optimizer.step()
        with torch.no_grad():
            for (inputs,) in DataLoader(data, 20):
                model.eval()(inputs)


def epochs(persistent_workers):
    model = Net(nn.ReLU(), 0.04)
    optimizer = torch.optim.SGD(model.parameters())
    loader = DataLoader(
        torch.randn(5, 8),
        num_workers=1,
        persistent_workers=persistent_workers,
        worker_init_fn=lambda _: time.sleep(0.25),
    )
    for _ in range(4):
        for inputs in loader:
            model(inputs).sum().backward()
            optimizer.step()


def persistent_workers():
    epochs(persistent_workers=True)


HEALTHY = [
    mlp,
    convnet,
    language_model,
    gan,
    longest_first,
    longest_first_again_and_again,
    shortest_first,
    generation,
    diffusion,
    reinforcement_learning,
    reinforcement_learning_with_a_quick_environment,
    evaluation_now_and_then,
    persistent_workers,
]


def restarting_workers():
    epochs(persistent_workers=False)


class Slow(nn.Module):
    def forward(self, inputs):
        time.sleep(0.06)
        return inputs


class SlowGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.06)
        return gradient


class SlowBackward(nn.Module):
    def forward(self, inputs):
        return SlowGradient.apply(inputs)


def slow_forward():
    fit(Net(Slow()), torch.ones(8), 15)


def slow_backward():
    fit(Net(SlowBackward()), torch.ones(8), 15)


def log_statistics(*_):
    time.sleep(0.004)


def leaked_forward_hook():
    model = Net(nn.ReLU())
    fit(model, torch.ones(8), 27, lambda: model.middle.register_forward_hook(log_statistics))


def leaked_gradient_hook():
    model = Net(nn.ReLU())
    fit(model, torch.ones(8), 27, lambda: model.last.weight.register_hook(log_statistics))
