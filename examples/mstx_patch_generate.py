"""A small GPT-2 with random weights that generates text, and knows nothing of mstx-patch.

mstx-patch run -o trace examples/mstx_patch_generate.py [MODEL]
mstx-patch summary trace
"""

import sys

import torch
from transformers import AutoModelForCausalLM, GPT2Config

if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
else:
    model = AutoModelForCausalLM.from_config(GPT2Config(n_layer=2, n_embd=96)).eval()

for length in (8, 64, 16, 128, 32):
    prompt = torch.randint(1000, (1, length))
    model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=20, max_new_tokens=20)
