"""--model.name None: a model folder with no weights in it, and a tokenizer of plain bytes."""

import json
from pathlib import Path

import tokenizers

from loratrain import InputError
from loratrain.config import Data, Scratch
from loratrain.prepare import storage
from loratrain.prepare.chat import BUILT_IN
from loratrain.prepare.hub import Repository

END = "<|endoftext|>"


def byte_tokenizer() -> tokenizers.Tokenizer:
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: id for id, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([END, "<|im_start|>", "<|im_end|>"])
    return tokenizer


def blank_model(flags: Scratch, data: Data) -> Path:
    """As a GPT-2 folder, so that the rest of the trainer, and transformers later, need know no other kind."""
    if flags.width % flags.heads:
        raise InputError(f"--scratch.heads {flags.heads} must divide --scratch.width {flags.width}.")
    tokenizer = byte_tokenizer()
    size = tokenizer.get_vocab_size()
    if data.tokenizer:
        file = Repository(data.tokenizer, "--data.tokenizer").require("tokenizer.json")
        size = tokenizers.Tokenizer.from_file(str(file)).get_vocab_size()
    if (flags.vocabulary or size) < size:
        raise InputError(f"--scratch.vocabulary {flags.vocabulary} is less than the tokenizer's {size}. Leave it out.")
    settings = {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "dtype": "float32",
        "n_embd": flags.width,
        "n_head": flags.heads,
        "n_layer": flags.layers,
        "n_positions": flags.length,
        "vocab_size": flags.vocabulary or size,
        "bos_token_id": None,
        "eos_token_id": None,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    }
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": BUILT_IN["chatml"]}

    def fill(folder: Path) -> None:
        (folder / "config.json").write_text(json.dumps(settings, indent=2))
        (folder / "tokenizer_config.json").write_text(json.dumps(about, indent=2))
        tokenizer.save(str(folder / "tokenizer.json"))

    return storage.make_once(storage.cache_root(data) / "scratch" / storage.key(settings, about), fill)
