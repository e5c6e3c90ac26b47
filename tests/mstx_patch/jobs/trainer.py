"""Hugging Face's Trainer on a small GPT-2, with gradient accumulation and two checkpoints."""

import sys
import time

from transformers import Trainer, TrainingArguments, default_data_collator

from tests.harness.models import build_model, make_batch


def collate(samples):
    time.sleep(float(sys.argv[2]))
    return default_data_collator(samples)


model = build_model("gpt2", layers=1, width=16)
model.register_forward_pre_hook(lambda *_: time.sleep(0.05))
ids = make_batch("gpt2", batch=96)["input_ids"]
arguments = TrainingArguments(
    sys.argv[1],
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    max_steps=16,
    save_steps=8,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
)
data = [{"input_ids": row, "labels": row} for row in ids]
Trainer(model, arguments, data_collator=collate, train_dataset=data).train()
