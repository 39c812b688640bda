"""Tiny models as llama.cpp has them: with the released patterns of layers, which it hard-codes."""

import copy

import torch
import transformers

import helpers
import tiny_models
from tiny_models import SIZES, gemma3, gemma4, gpt_oss, ministral3, olmo3, qwen3_5, qwen3_5_moe, qwen3_moe, smollm3
from tiny_models.llama import YARN

LONGROPE = copy.deepcopy(helpers.PHI_OLD_ROPE) | {"original_max_position_embeddings": 256}
GEMMA3 = {"num_hidden_layers": 6, "head_dim": 16, "query_pre_attn_scalar": 48, "sliding_window": 24}
OLMO3_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
OLMO3_ROPES["full_attention"] = olmo3.YARN | {"rope_theta": 1e4}
QWEN3_5 = qwen3_5.TEXT | {"linear_value_head_dim": 16, "linear_num_value_heads": 6}
QWEN3_5_MOE = QWEN3_5 | qwen3_5_moe.EXPERTS
GPT_OSS = gpt_oss.BASE | {"sliding_window": 24, "intermediate_size": 64, "tie_word_embeddings": True}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}  # K-quants have blocks of 256

OWN = {
    "llama-wide": lambda: transformers.LlamaConfig(**SIZES | WIDE),
    "llama-usual-yarn": lambda: transformers.LlamaConfig(**SIZES, rope_parameters=dict(YARN)),
    "llama-odd-rows": lambda: transformers.LlamaConfig(**SIZES | {"intermediate_size": 72}),
    "mistral-long": lambda: transformers.MistralConfig(**SIZES, sliding_window=128, head_dim=8),
    "ministral3": lambda: ministral3.text(32, 0.3, head_dim=24, num_key_value_heads=1),
    "phi3-plain": lambda: transformers.Phi3Config(**SIZES, sliding_window=128, pad_token_id=1, eos_token_id=1),
    "phi3-longrope": lambda: transformers.Phi3Config(
        **SIZES, pad_token_id=1, eos_token_id=1, **copy.deepcopy(LONGROPE)
    ),
    "smollm3-four": lambda: transformers.SmolLM3Config(**smollm3.BASE | {"num_hidden_layers": 4}),
    "olmo3-four": lambda: transformers.Olmo3Config(
        **olmo3.BASE | {"num_hidden_layers": 4, "tie_word_embeddings": True}, rope_parameters=copy.deepcopy(OLMO3_ROPES)
    ),
    "gemma3-six": lambda: transformers.Gemma3TextConfig(**SIZES | GEMMA3 | copy.deepcopy(helpers.GEMMA_OLD_ROPE)),
    "gemma3-like-27b": lambda: transformers.Gemma3TextConfig(
        **SIZES | GEMMA3 | {"num_hidden_layers": 62, "head_dim": 32, "query_pre_attn_scalar": 16}
    ),
    "gemma3-six-tower": lambda: gemma3.with_tower(GEMMA3, tie_word_embeddings=False),
    "gemma4-dense": lambda: transformers.Gemma4TextConfig(
        **gemma4.TEXT | gemma4.LARGE | gemma4.UNTIED | {"attention_bias": False}
    ),
    "gpt_oss-rounded": lambda: transformers.GptOssConfig(**GPT_OSS, rope_parameters=gpt_oss.YARN | {"truncate": True}),
    "gpt_oss-released-rope": lambda: transformers.GptOssConfig(**GPT_OSS | {"max_position_embeddings": 131072}),
    "qwen3_moe-normalised": lambda: transformers.Qwen3MoeConfig(**SIZES | qwen3_moe.EXPERTS, norm_topk_prob=True),
    "qwen3_5-square": lambda: transformers.Qwen3_5TextConfig(**QWEN3_5),
    "qwen3_5-yarn": lambda: transformers.Qwen3_5TextConfig(**QWEN3_5, rope_parameters=dict(YARN)),
    "qwen3_5-square-tower": lambda: transformers.Qwen3_5Config(
        text_config=dict(QWEN3_5), tie_word_embeddings=True, **qwen3_5.TOWER
    ),
    "qwen3_5_moe-square": lambda: transformers.Qwen3_5MoeTextConfig(**QWEN3_5_MOE),
    "qwen3_5_moe-square-tower": lambda: transformers.Qwen3_5MoeConfig(text_config=dict(QWEN3_5_MOE), **qwen3_5.TOWER),
}
CONFIGS = helpers.MODELS | tiny_models.MODELS | OWN

# One for each of our converters and each way of storing RoPE, and then the others.
FIRST = ["llama3", "llama-yarn", "mixtral", "mistral3", "granite-biased", "granitemoe", "smollm3-four", "gpt2", "qwen2"]
FIRST += ["qwen3-yarn", "qwen3_moe-normalised", "qwen3_5-square", "qwen3_5_moe-square", "phi3-longrope", "olmo3-four"]
FIRST += ["gemma3-six", "gemma4-everything", "gpt_oss-rounded", "lfm2", "mistral3-small"]
OTHERS = ["llama", "llama-biased", "llama-usual-yarn", "llama-narrow", "mistral-long", "ministral3", "granite", "qwen3"]
OTHERS += ["granitemoe-biased", "qwen3_5-square-tower", "qwen3_5_moe-square-tower", "phi3-plain", "gemma3-six-tower"]
OTHERS += ["gemma4-e2b", "gemma4-26b-a4b", "gemma4-dense", "lfm2-multiplied", "qwen3_5-yarn"]


def save_model(name, folder, monkeypatch):
    monkeypatch.setitem(helpers.MODELS, name, CONFIGS[name])
    helpers.save_model(name, folder)
    return folder


@torch.no_grad()
def their_log_probs(model, tokens, lengths):
    logits = model.eval()(torch.tensor([tokens]), use_cache=False).logits[0]
    return logits[[length - 1 for length in lengths]].log_softmax(-1)
