"""llama.cpp's time for a prompt and for each later token of a Llama-shaped model.

It needs llama-cpp-python, which pip builds for this processor. The timing runs in a process of its own, so
that llama.cpp's threads and torch's do not meet.
"""

import itertools
import subprocess
import sys
import time

import gguf
import llama_cpp as llama

FORMATS = {"float32": "F32", "bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}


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


def seconds(path, sequences, prompt, tokens, threads):
    """For the prompts, and for one later token of every sequence."""
    command = [sys.executable, __file__, path, *map(str, (sequences, prompt, tokens, threads))]
    return tuple(map(float, subprocess.run(command, capture_output=True, check=True).stdout.split()[-2:]))


def measure(path, sequences, prompt, tokens, threads):
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_seq_max, settings.n_ctx = sequences, sequences * (prompt + tokens + 256)
    settings.n_batch = max(settings.n_batch, sequences * prompt)
    context = llama.llama_init_from_model(model, settings)
    batch = llama.llama_batch_init(sequences * prompt, 0, 1)

    def feed(positions):
        batch.n_tokens = sequences * len(positions)
        for slot, (sequence, position) in enumerate(itertools.product(range(sequences), positions)):
            batch.token[slot], batch.pos[slot], batch.n_seq_id[slot] = 1000 + position, position, 1
            batch.seq_id[slot][0], batch.logits[slot] = sequence, position == positions[-1]
        start = time.perf_counter()
        if llama.llama_decode(context, batch):
            sys.exit("llama_decode failed")
        llama.llama_synchronize(context)
        return time.perf_counter() - start

    for _ in range(2):  # the first pass reads the weights from the file
        llama.llama_memory_clear(llama.llama_get_memory(context), True)
        opening = feed(range(prompt))
        total = sum(feed([position]) for position in range(prompt, prompt + tokens))
    return opening, total / tokens


if __name__ == "__main__":
    print(*measure(sys.argv[1], *map(int, sys.argv[2:])))
