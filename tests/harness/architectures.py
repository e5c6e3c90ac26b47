"""Architectures of transformers, built small from their configs, each with a batch."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf

WIDTH, VOCABULARY, BATCH, LENGTH, SIDE = 128, 512, 2, 48, 64

# Each config takes those of these settings that it has.
_SMALL = {
    "num_hidden_layers num_layers n_layer n_layers num_decoder_layers encoder_layers decoder_layers": 2,
    "hidden_size d_model n_embd dim embedding_size true_hidden_size pooler_hidden_size": WIDTH,
    "word_embed_proj_dim attention_hidden_size lru_width": WIDTH,
    "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim": 2 * WIDTH,
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size": WIDTH,
    "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads": 4,
    "attention_heads num_local_experts num_experts n_routed_experts": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "head_dim d_kv": WIDTH // 4,
    "rotary_dim sliding_window": 16,
    "vocab_size decoder_vocab_size": VOCABULARY,
    "image_size": SIDE,
    "pad_token_id bos_token_id decoder_start_token_id": 1,
    "eos_token_id forced_eos_token_id": 2,
    "use_cache": False,
}
SMALL = {name: value for names, value in _SMALL.items() for name in names.split()}


def _ids():
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def _text(_):
    ids, mask = _ids(), torch.ones(BATCH, LENGTH, dtype=torch.int64)
    mask[1, -5:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask.bool(), -100)}


def _images(_):
    return {"pixel_values": torch.randn(BATCH, 3, SIDE, SIDE), "labels": torch.arange(BATCH)}


def _pixel_labels(config):
    return _images(config) | {"labels": torch.randint(2, (BATCH, SIDE, SIDE))}


def _captions(config):
    return {"pixel_values": _images(config)["pixel_values"], "input_ids": _ids(), "return_loss": True}


def _waves(_):
    return {"input_values": torch.randn(BATCH, 4000), "labels": torch.arange(BATCH)}


def _spectra(config):
    values = torch.randn(BATCH, config.max_length, config.num_mel_bins)
    return {"input_values": values, "labels": torch.arange(BATCH)}


def _speech(config):
    shape = (80, 2 * LENGTH) if config.model_type == "whisper" else (2 * LENGTH, 80)
    return {"input_features": torch.randn(BATCH, *shape), "labels": _ids()}


class Architecture(NamedTuple):
    family: str
    head: str  # the end of an auto class's name
    batch: Callable[..., dict]
    settings: dict


def _family(family, head, batch, plain="", **special):
    own = {name: {} for name in plain.split()} | special
    return {name: Architecture(family, head, batch, settings) for name, settings in own.items()}


_STAGES = {"depths": [1, 1], "hidden_sizes": [WIDTH // 2, WIDTH], "num_stages": 2}
_WINDOWS = {"depths": [2, 1], "embed_dim": WIDTH // 2, "num_heads": [2, 4], "window_size": 4}
_WAVES = {"conv_dim": [64] * 3, "conv_kernel": [10, 8, 4], "conv_stride": [5, 4, 4]}
_WAVES |= {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
_WAVES |= {"mask_time_prob": 0.0}  # it is drawn by NumPy, for which Dynamo substitutes torch's generator
_TOWER = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
_TOWERS = {
    "text_config": _TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
    "vision_config": _TOWER | {"image_size": SIDE, "patch_size": 8},
}
_CHUNKS = {"num_heads": 8, "head_dim": 32, "n_groups": 1, "state_size": 16, "chunk_size": 16}

ARCHITECTURES = {
    **_family(
        "text",
        "ForCausalLM",
        _text,
        """llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neox gptj opt bloom falcon mpt olmo2
        cohere gpt_bigcode""",
        gpt_neo={"attention_types": [[["global", "local"], 1]], "window_size": 16},
    ),
    **_family(
        "text",
        "ForMaskedLM",
        _text,
        "bert roberta distilbert albert electra deberta-v2 modernbert mpnet convbert roformer",
    ),
    **_family(
        "MoE",
        "ForCausalLM",
        _text,
        "mixtral qwen2_moe qwen3_moe olmoe granitemoe gpt_oss",
        deepseek_v3={
            "first_k_dense_replace": 1,
            "n_group": 2,
            "topk_group": 1,
            "num_key_value_heads": 4,
            "q_lora_rank": 64,
            "kv_lora_rank": 64,
            "qk_rope_head_dim": 32,
            "qk_nope_head_dim": 32,
            "v_head_dim": 32,
        },
    ),
    **_family(
        "state-space",
        "ForCausalLM",
        _text,
        mamba={"num_hidden_layers": 1},
        falcon_mamba={"num_hidden_layers": 1},
        mamba2=_CHUNKS,
        bamba={"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 16, "attn_layer_indices": [1]},
        recurrent_gemma={"block_types": ["recurrent", "attention"]},
        lfm2={"layer_types": ["conv", "full_attention"]},
    ),
    **_family(
        "encoder-decoder",
        "ForSeq2SeqLM",
        _text,
        "mt5 bart pegasus marian m2m_100",
        t5={"decoder_start_token_id": 1},
    ),
    **_family(
        "vision",
        "ForImageClassification",
        _images,
        mobilenet_v1={"depth_multiplier": 0.25},
        mobilenet_v2={"depth_multiplier": 0.35},
        vit={"patch_size": 8},
        beit={"patch_size": 8, "use_relative_position_bias": True},
        dinov2={"patch_size": 8, "image_size": 96},
        swin=_WINDOWS,
        swinv2=_WINDOWS,
        convnext=_STAGES,
        convnextv2=_STAGES,
        resnet=_STAGES | {"embedding_size": 32},
        regnet=_STAGES | {"embedding_size": 32, "groups_width": 16},
        poolformer=_STAGES | {"num_encoder_blocks": 2},
    ),
    **_family(
        "vision",
        "ForSemanticSegmentation",
        _pixel_labels,
        segformer=_STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [2, 4]},
    ),
    **_family("vision", "", _captions, clip=_TOWERS, siglip=_TOWERS),
    **_family("audio", "ForAudioClassification", _waves, wav2vec2=_WAVES, hubert=_WAVES, wavlm=_WAVES),
    **_family(
        "audio", "ForAudioClassification", _spectra, **{"audio-spectrogram-transformer": {"max_length": 64}}
    ),
    **_family(
        "audio",
        "ForSpeechSeq2Seq",
        _speech,
        whisper={"max_source_positions": LENGTH, "begin_suppress_tokens": None},
        speech_to_text={"conv_channels": WIDTH},
    ),
}


def build(name, **settings):
    """A seeded model, and keyword arguments with which it returns `.loss`."""
    _, head, batch, own = ARCHITECTURES[name]
    defaults = hf.AutoConfig.for_model(name).to_dict()
    small = {key: value for key, value in SMALL.items() if key in defaults}
    config = hf.AutoConfig.for_model(name, **small | own)
    torch.manual_seed(0)
    return getattr(hf, f"AutoModel{head}").from_config(config, **settings), batch(config)
