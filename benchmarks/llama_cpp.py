"""llama.cpp's time for one token of a Llama-shaped model. It needs `llama-bench` on the PATH."""

import json
import subprocess

import gguf
import torch

FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0"}


def write(model, dtype, path):
    """Without a vocabulary, and without reordering the rotary weights: good for timing, not for text."""
    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_tokenizer_model("none")
    file.add_vocab_size(config.vocab_size)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_block_count(config.num_hidden_layers)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        kind = gguf.GGMLQuantizationType[FORMATS[dtype] if weight.dim() == 2 else "F32"]
        data = gguf.quants.quantize(weight.detach().numpy(), kind)
        file.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=kind)
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def seconds_per_token(path, prompt, tokens):
    settings = {"-m": path, "-p": 0, "-d": prompt, "-n": tokens, "-r": 1, "-t": torch.get_num_threads()}
    words = [str(word) for pair in settings.items() for word in pair]
    done = subprocess.run(["llama-bench", *words, "-o", "json"], capture_output=True, check=True)
    return 1 / json.loads(done.stdout)[0]["avg_ts"]
