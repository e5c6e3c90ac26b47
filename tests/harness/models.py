"""Small Hugging Face architectures with seeded weights, and batches for them."""

import torch
import transformers as hf

TRANSFORMERS = ("gpt2", "bert", "llama")
MODELS = (*TRANSFORMERS, "resnet")
VOCABULARY = 211


def build_model(name, *, layers=2, width=64, **config):
    """A model in train mode whose output has `.logits`, and `.loss` when it is given labels."""
    torch.manual_seed(0)
    if name == "resnet":
        sizes = [width // 4 * 2**stage for stage in range(layers)]
        return hf.ResNetForImageClassification(
            hf.ResNetConfig(
                embedding_size=width // 4, hidden_sizes=sizes, depths=[1] * layers, num_labels=10, **config
            )
        )
    config |= {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": 4,
        "vocab_size": VOCABULARY,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "use_cache": False,
    }
    if name == "gpt2":
        return hf.GPT2LMHeadModel(hf.GPT2Config(**config))
    if name == "bert":
        return hf.BertForMaskedLM(hf.BertConfig(intermediate_size=4 * width, **config))
    if name == "llama":
        return hf.LlamaForCausalLM(
            hf.LlamaConfig(intermediate_size=3 * width, num_key_value_heads=2, **config)
        )
    raise ValueError(f"unknown model {name!r}: choose from {MODELS}")


def make_batch(name, *, batch=2, length=16, seed=0):
    """Keyword arguments for a model, labels included. For ResNet, `length` is the image's side."""
    generator = torch.Generator().manual_seed(seed)
    if name == "resnet":
        return {
            "pixel_values": torch.randn(batch, 3, length, length, generator=generator),
            "labels": torch.randint(10, (batch,), generator=generator),
        }
    ids = torch.randint(VOCABULARY, (batch, length), generator=generator)
    return {"input_ids": ids, "labels": ids.clone()}
