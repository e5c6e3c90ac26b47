"""Short jobs under Trainer or Lightning, each with one planted problem and a folder of its own."""

import contextlib
import sys
import time
from pathlib import Path

import torch
from torch import nn

from mstx_patch import apply_mstx_patch

# Long against the jitter of a loaded machine, and against the frameworks' own work.
WORK = 0.05
STEPS = 16


class Samples(torch.utils.data.Dataset):
    def __init__(self, size, seconds=0):
        self.size, self.seconds = size, seconds

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return {"inputs": torch.ones(4), "labels": torch.ones(1)}


class Validation(Samples):
    pass


class Head(nn.Linear):
    def forward(self, inputs):
        return super().forward(inputs).sin()


class Net(nn.Module):
    def __init__(self, problem):
        super().__init__()
        self.head, self.problem, self.steps, self.kept = Head(4, 1), problem, 0, []
        if problem == "recompiling":
            self.head.compile(backend="aot_eager", dynamic=False)

    def forward(self, inputs, labels):
        self.steps += self.training
        time.sleep(WORK + 0.8 * (self.problem == "stalled_steps" and self.training and self.steps % 5 == 0))
        if self.problem == "memory_growth" and self.training:
            self.kept.append(torch.ones(10**7))
        if self.problem == "recompiling":
            inputs = inputs.repeat(self.steps + 1, 1)
        return {"loss": (self.head(inputs) - labels).square().mean()}


def validation(problem):
    return Validation(20 if problem == "slow_evaluation" else 2, 0.5 * (problem == "slow_loader"))


def trainer(problem, folder):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        folder,
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        num_train_epochs=2,
        eval_strategy="epoch",
        save_strategy="epoch",
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    Trainer(
        Net(problem), arguments, train_dataset=Samples(STEPS // 2), eval_dataset=validation(problem)
    ).train()


def lightning(problem, folder):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(problem)

        def training_step(self, batch):
            if problem == "slow_step":
                time.sleep(4 * WORK)
            return self.net(**batch)["loss"]

        def validation_step(self, batch):
            self.net(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    loaders = map(torch.utils.data.DataLoader, (Samples(STEPS // 2), validation(problem)))
    lightning.Trainer(
        max_epochs=2, default_root_dir=folder, accelerator="cpu", enable_progress_bar=False
    ).fit(Task(), *loaders)


root, framework = Path(sys.argv[1]), {"trainer": trainer, "lightning": lightning}[sys.argv[2]]
for name in sys.argv[3:]:
    problem, _, option = name.partition("+")
    with apply_mstx_patch(root / name, model="auto" if option else None), contextlib.redirect_stdout(None):
        framework(problem, root / "output")
    torch.compiler.reset()
