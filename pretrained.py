"""Hugging Face and PEFT folders: what their settings mean, what their weights are called, and how they get in."""

import dataclasses
import hashlib
import json
import math
import operator
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from loratrain import InputError, lora, tuning
from loratrain.config import Config
from loratrain.lora import Adapter, Embedding, Linear, frozen, match_targets
from loratrain.model import Architecture, Decoder, Rope, Score
from loratrain.plugins import Hooks, Run
from loratrain.prepare.encoding import read_json
from loratrain.prepare.hub import Repository

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Settings = dict[str, Any]

# --- config.json -----------------------------------------------------------------------------------


def _only(settings: Settings, key: str, *implemented: Any) -> None:
    """Refuses an option that would change the model, and that the decoder lacks."""
    if settings.get(key) is not None and settings[key] not in implemented:
        raise InputError(f"{key} = {settings[key]!r} is not implemented (only {', '.join(map(repr, implemented))})")


def _ropes(settings: Settings, head_size: int, given: Settings | None = None) -> dict[str, Any]:
    """`rope` and `long_rope`. Old files spread these settings over the top level and rope_scaling."""
    given = given or settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    rope = settings | {key: value for key, value in given.items() if value is not None}
    kind = given.get("rope_type") or given.get("type") or "default"
    phi = settings["model_type"] == "phi3"
    kind = "longrope" if phi and kind in ("su", "yarn") else kind
    _only({"rope_type": kind}, "rope_type", "default", "linear", "llama3", "longrope")
    _only({} if phi else rope, "partial_rotary_factor", 1.0)
    plain = Rope(float(rope.get("rope_theta") or 10000), int(head_size * rope.get("partial_rotary_factor", 1)))
    if kind in ("default", "linear"):
        return {"rope": dataclasses.replace(plain, factor=rope["factor"] if kind == "linear" else 1.0)}
    length = (rope | settings)["original_max_position_embeddings"]
    if kind == "llama3":
        band = length / rope["high_freq_factor"], length / rope["low_freq_factor"]
        return {"rope": dataclasses.replace(plain, factor=rope["factor"], band=band)}
    stretch = max(1.0, given.get("factor") or settings["max_position_embeddings"] / length)
    gain = rope.get("attention_factor") or math.sqrt(1 + math.log(stretch) / math.log(length))
    short, long = (dataclasses.replace(plain, factor=tuple(rope[f"{n}_factor"]), gain=gain) for n in ("short", "long"))
    return {"rope": short, "long_rope": (length, long)}


def _windows(settings: Settings, slides: Callable[[int], object]) -> tuple[int, ...]:
    """From layer_types, or in older files from the family's own rule."""
    layers = range(settings["num_hidden_layers"])
    kinds = settings.get("layer_types") or ["sliding_attention" if slides(n) else "full_attention" for n in layers]
    for kind in kinds:
        _only({"layer_types": kind}, "layer_types", "full_attention", "sliding_attention")
    return tuple((settings.get("sliding_window") or 0) * (kinds[n] == "sliding_attention") for n in layers)


def _llama(settings: Settings, rope: Settings | None = None, **differences: Any) -> Architecture:
    _only(settings, "hidden_act", "silu", "swish")
    _only(settings, "rope_interleaved", False)
    heads = settings["num_attention_heads"]
    head_size = settings.get("head_dim") or settings["hidden_size"] // heads
    biased = ("qkv", "attention_out") * bool(settings.get("attention_bias"))
    biased += ("up", "down") * bool(settings.get("mlp_bias"))
    differences.setdefault("biased", biased)
    return Architecture(
        family=settings["model_type"],
        vocabulary=settings["vocab_size"],
        max_positions=settings.get("max_position_embeddings", 32768),
        layers=settings["num_hidden_layers"],
        width=settings["hidden_size"],
        mlp_width=settings["intermediate_size"],
        heads=heads,
        kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=head_size,
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        tied=settings.get("tie_word_embeddings", False),
        **_ropes(settings, head_size, rope),
        **differences,
    )


def _qwen(settings: Settings, **differences: Any) -> Architecture:
    # sliding_window alone is set in most, and unused.
    settings = (
        {"sliding_window": 4096} | settings | ({} if settings.get("use_sliding_window") else {"sliding_window": 0})
    )
    return _llama(
        settings, windows=_windows(settings, lambda n: n >= settings.get("max_window_layers", 28)), **differences
    )


def _mistral(settings: Settings) -> Architecture:
    settings = {"sliding_window": 4096, "num_key_value_heads": 8} | settings
    return _llama(settings, windows=_windows(settings, lambda _: True))


def _phi3(settings: Settings) -> Architecture:
    settings = {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096} | settings
    return _llama(settings, windows=_windows(settings, lambda _: True), joined=("qkv", "up"))


def _gemma3(settings: Settings) -> Architecture:
    defaults = {"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256}
    defaults |= {"sliding_window": 4096, "query_pre_attn_scalar": 256, "rope_theta": 10**6, "tie_word_embeddings": True}
    settings = defaults | settings | {"hidden_act": None}
    _only(settings, "hidden_activation", "gelu_pytorch_tanh")
    _only(settings, "use_bidirectional_attention", False)
    for key in ("final_logit_softcapping", "attn_logit_softcapping"):
        _only(settings, key, None)
    by_kind = settings.pop("rope_parameters", None) or {}
    local = {"rope_theta": settings.get("rope_local_base_freq", 10000)} | (by_kind.get("sliding_attention") or {})
    return _llama(
        settings,
        (by_kind.get("full_attention") or {}) | (settings.get("rope_scaling") or {}),
        window_rope=_ropes(settings, settings["head_dim"], local)["rope"],
        windows=_windows(settings, lambda n: (n + 1) % settings.get("sliding_window_pattern", 6)),
        norm="rms_plus_one",
        qk_norm=True,
        output_norms=True,
        mlp="geglu",
        embedding_gain=settings["hidden_size"] ** 0.5,
        score_gain=(settings["head_dim"] / settings["query_pre_attn_scalar"]) ** 0.5,
    )


def _gpt2(settings: Settings) -> Architecture:
    _only(settings, "activation_function", "gelu_new", "gelu_pytorch_tanh")
    _only(settings, "scale_attn_weights", True)
    _only(settings, "scale_attn_by_inverse_layer_idx", False)
    _only(settings, "add_cross_attention", False)
    return Architecture(
        family="gpt2",
        vocabulary=settings["vocab_size"],
        max_positions=settings["n_positions"],
        layers=settings["n_layer"],
        width=settings["n_embd"],
        mlp_width=settings.get("n_inner") or 4 * settings["n_embd"],
        heads=settings["n_head"],
        kv_heads=settings["n_head"],
        head_size=settings["n_embd"] // settings["n_head"],
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        tied=settings.get("tie_word_embeddings", True),
        rope=None,
        norm="layer",
        mlp="gelu",
        joined=("qkv",),
        transposed=True,
        biased=("qkv", "attention_out", "up", "down"),
    )


# Our modules' names, and theirs.
LLAMA_NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "attention_norm": "input_layernorm",
    "qkv.0": "self_attn.q_proj",
    "qkv.1": "self_attn.k_proj",
    "qkv.2": "self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attention_out.0": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up.0": "mlp.gate_proj",
    "up.1": "mlp.up_proj",
    "down.0": "mlp.down_proj",
    "norm": "model.norm",
    "head": "lm_head",
}
GPT2_NAMES = {
    "embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "blocks": "transformer.h",
    "attention_norm": "ln_1",
    "qkv.0": "attn.c_attn",
    "attention_out.0": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up.0": "mlp.c_fc",
    "down.0": "mlp.c_proj",
    "norm": "transformer.ln_f",
    "head": "lm_head",
}
PHI_NAMES = LLAMA_NAMES | {"qkv.0": "self_attn.qkv_proj", "up.0": "mlp.gate_up_proj"}
GEMMA_NAMES = LLAMA_NAMES | {
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_out_norm": "post_feedforward_layernorm",
}
FAMILIES: dict[str, tuple[Callable[[Settings], Architecture], dict[str, str]]] = {
    "llama": (_llama, LLAMA_NAMES),
    "mistral": (_mistral, LLAMA_NAMES),
    "qwen2": (lambda settings: _qwen(settings, biased=("qkv",)), LLAMA_NAMES),
    "qwen3": (lambda settings: _qwen({"head_dim": 128} | settings, qk_norm=True), LLAMA_NAMES),
    "gemma3_text": (_gemma3, GEMMA_NAMES),
    "phi3": (_phi3, PHI_NAMES),
    "gpt2": (_gpt2, GPT2_NAMES),
}


def read_architecture(settings: Settings, name: str) -> Architecture:
    kind, other_way = str(settings.get("model_type")), "Add --plugins transformers, or choose another model."
    if kind not in FAMILIES:
        raise InputError(f"{name} has the architecture {kind!r}; built in are {', '.join(FAMILIES)}. {other_way}")
    try:
        shape = FAMILIES[kind][0](settings)
        for size in ("vocabulary", "layers", "width", "mlp_width", "heads", "kv_heads", "head_size"):
            operator.index(getattr(shape, size))  # 576.0 and "576" would fail far from here
    except TypeError as error:
        raise InputError(
            f"The config.json of {name} has a value of the wrong type ({error}). "
            "Write sizes as whole numbers without quotes, or download the model again."
        ) from None
    except KeyError as error:
        raise InputError(f"The config.json of {name} lacks {error}. Download or save the model again.") from None
    except InputError as error:
        raise InputError(f"In the config.json of {name}, {error}. {other_way}") from None
    return shape


def their_name(shape: Architecture, module: str) -> str:
    """The Hugging Face name of one of our modules."""
    if shape.family not in FAMILIES:
        return module.removeprefix("network.")
    names = FAMILIES[shape.family][1]
    if in_block := re.fullmatch(r"blocks\.(\d+)\.(.+)", module):
        return f"{names['blocks']}.{in_block[1]}.{names.get(in_block[2], in_block[2])}"
    return names.get(module, module)


def their_key(shape: Architecture, weight: str) -> str:
    owner, _, attribute = weight.rpartition(".")
    return f"{their_name(shape, owner)}.{attribute}"


def skeleton(shape: Architecture) -> Decoder:
    """The decoder with no weights in it."""
    with torch.device("meta"):
        return Decoder(shape)


def weighted_modules(model: Any) -> dict[str, nn.Module]:
    """By their Hugging Face names."""
    found = ((name, module) for name, module in model.named_modules() if [*module.parameters(recurse=False)])
    return {their_name(model.shape, name): module for name, module in found}


# --- The base's weights ----------------------------------------------------------------------------

DERIVED = re.compile(r"\.(attn\.(masked_)?bias|rotary_emb\.inv_freq)$")  # stored by old versions; not weights
SCORE = "score.weight"  # a task's head


def mapped(paths: Iterable[Path]) -> dict[str, Tensor]:
    """Views of the files: nothing is read until it is used."""
    tensors: dict[str, Tensor] = {}
    for path in paths:
        try:
            file = safetensors.safe_open(path, "pt")
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError) as error:
            raise InputError(f"{path} is damaged or cut short ({error}). Download or save it again.") from None
    return tensors


def weight_files(repository: Repository) -> list[Path]:
    if single := repository.find("model.safetensors"):
        return [single]
    if index := repository.json("model.safetensors.index.json").get("weight_map"):
        return [repository.require(file) for file in sorted(set(index.values()))]
    raise InputError(
        f"{repository.name} has no model.safetensors, whole or sharded, or it could not be downloaded. Pickled "
        "weights (.bin, .pt) are not read. If you trust them, convert them with transformers: "
        "AutoModelForCausalLM.from_pretrained(NAME).save_pretrained(FOLDER)."
    )


def fingerprint(repository: Repository, has_weights: bool) -> str:
    """Tells models apart wherever they lie, from config.json and 256 samples of each weight file."""
    digest = hashlib.sha256(repository.require("config.json").read_bytes())
    for path in weight_files(repository) if has_weights else []:
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(256):
                file.seek(size * sample // 256)
                digest.update(file.read(4096))
    return digest.hexdigest()[:32]


def map_weights(model: Decoder, repository: Repository, stored_vocabulary: int) -> None:
    """Gives a skeleton views of its weights, as they are stored. `lora.settle` reads them, a part at a time."""
    shape, name = model.shape, repository.name
    prefix = FAMILIES[shape.family][1]["blocks"].split(".")[0] + "."  # absent from a model saved without its head
    stored = {
        key if key.startswith((prefix, "lm_head.")) else prefix + key: values
        for key, values in mapped(weight_files(repository)).items()
        if not DERIVED.search(key)
    }
    # A file may hold a head of its own although its config says tied. transformers then uses that.
    embedding = stored.get(their_key(shape, "embedding.weight"))
    tied = shape.tied and embedding is not None and torch.equal(stored.get("lm_head.weight", embedding), embedding)
    for ours, empty in [item for item in model.named_parameters(remove_duplicate=tied) if item[0] != SCORE]:
        key, (owner, _, attribute) = their_key(shape, ours), ours.rpartition(".")
        if key not in stored:
            raise InputError(
                f"{name} lacks the weight {key}. It must hold the causal language model of its config.json."
            )
        module, values = model.get_submodule(owner), stored.pop(key)
        if f"{key}.absmax" in stored:
            _take_4bit(module, values, {part: stored.pop(part) for part in list(stored) if part.startswith(f"{key}.")})
            continue
        values = values.T if attribute == "weight" and getattr(module, "transposed", False) else values
        if owner in ("embedding", "head") and len(values) == stored_vocabulary < len(empty):  # added tokens
            mean = values.mean(0, dtype=torch.float32).to(values.dtype)
            values = torch.cat([values, mean.expand(len(empty) - len(values), -1)])
        if values.shape != empty.shape:
            raise InputError(
                f"{name}: {key} has the shape {list(values.shape)}, but config.json gives {list(empty.shape)}."
            )
        setattr(module, attribute, frozen(values))
    if tied and model.head:
        model.head.weight = model.embedding.weight
    for key in sorted(stored.keys() - {"lm_head.weight", prefix + SCORE}):
        raise InputError(f"{name} has an unexpected weight, {key}. It must hold the model of its config.json.")


def _take_4bit(module: nn.Module, codes: Tensor, parts: dict[str, Tensor]) -> None:
    import bitsandbytes.functional as bnb

    key = next(iter(parts))
    state = bnb.QuantState.from_dict({name: values.clone() for name, values in parts.items()}, torch.device("cpu"))
    if not isinstance(module, Linear):
        module.weight = frozen(bnb.dequantize_4bit(codes, state))
    elif state.blocksize != 64 or tuple(state.shape) != module.weight.shape:
        raise InputError(
            f"{key} has the blocksize {state.blocksize} and the shape {list(state.shape)}. Name the original model."
        )
    else:
        nested = [state.state2.absmax, state.state2.code, state.offset] if state.nested else []
        module.take_codes(codes, [state.absmax, *nested])
        module.quant = state.quant_type


def initialise(model: Decoder, seed: int) -> None:
    """As GPT-2 began: what adds to the residual stream starts smaller, the deeper the model is."""
    generator = torch.Generator().manual_seed(seed)
    for name, empty in [item for item in model.named_parameters() if item[0] != SCORE]:
        spread = 0.02 / math.sqrt(2 * model.shape.layers) if re.search(r"\.(attention_out|down)\.", name) else 0.02
        values = torch.full(empty.shape, float(name.endswith("weight")))
        values = values.normal_(0, spread, generator=generator) if empty.ndim > 1 else values
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, frozen(values))
    if model.head:
        model.head.weight = model.embedding.weight


# --- Adapters --------------------------------------------------------------------------------------

# Any other option that is switched on in adapter_config.json changes what the adapter computes.
UNDERSTOOD = {"peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "task_type"}
UNDERSTOOD |= {"modules_to_save", "trainable_token_indices", "ensure_weight_tying"}
HARMLESS = {"auto_mapping", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "lora_dropout"}
HARMLESS |= {"fan_in_fan_out", "megatron_core", "qalora_group_size", "runtime_config", "modules_to_tie"}
HARMLESS |= {"target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"}  # the weights tell these
PEFT_PREFIX = "base_model.model."
PEFT_ENDINGS = {"lora_A": "lora_A.weight", "lora_B": "lora_B.weight", "rows": "token_adapter.trainable_tokens_delta"}


def fresh_adapter(config: Config, modules: dict[str, nn.Module], tokens: list[int]) -> Adapter:
    flags = config.lora
    if not flags.r:
        return Adapter(0, 0, 0, False, [])
    whole = match_targets(modules, flags.full_modules, "--lora.full-modules") if flags.full_modules else []
    linears = [name for name, module in modules.items() if isinstance(module, Linear)]
    layers = [name for name in match_targets(linears, flags.targets) if name not in whole]
    return Adapter(flags.r, flags.alpha, flags.dropout, flags.rslora, layers, whole, tokens)


def read_adapter(
    repository: Repository, modules: dict[str, nn.Module], dropout: float
) -> tuple[Adapter, dict[str, Tensor]]:
    settings = read_json(repository.require("adapter_config.json"))
    indices = settings.get("trainable_token_indices") or []
    tokens, *others = indices.values() if isinstance(indices, dict) else [indices]
    try:
        _only(settings, "peft_type", "LORA")
        _only(settings, "task_type", "CAUSAL_LM", "SEQ_CLS")
        _only(settings, "bias", "none")
        _only(settings, "init_lora_weights", True, False, "gaussian", "eva", "orthogonal")  # the others alter the base
        for key in sorted(settings.keys() - UNDERSTOOD - HARMLESS):
            _only({key: settings[key] or None}, key, None)
        for ids in others:
            _only({"trainable_token_indices": ids}, "trainable_token_indices", tokens)
    except InputError as error:
        remedy = "Merge it into its base with PEFT, and use that."
        raise InputError(f"--model.adapter {repository.name}: {error}. {remedy}") from None
    weights = mapped([repository.require("adapter_model.safetensors")])
    layers = [
        name
        for name in modules
        if f"{PEFT_PREFIX}{name}.lora_A.weight" in weights and isinstance(modules[name], Linear)
    ]
    whole = [name for name in modules if f"{PEFT_PREFIX}{name}.weight" in weights]
    scaling = settings.get("r", 8), settings.get("lora_alpha", 8), dropout, settings.get("use_rslora", False)
    return Adapter(*scaling, layers, whole, tokens), weights


@dataclass
class Network:
    """A model with its adapters in, whose base is still mapped from its files."""

    model: Any  # a Decoder, or what a plugin supplied in its place
    shape: Architecture
    adapter: Adapter | None
    from_files: bool  # as against random, or from a plugin that has no files
    classifies: bool = False

    def trainable(self, tied_too: bool = False) -> dict[str, nn.Parameter]:
        named = self.model.named_parameters(remove_duplicate=not tied_too)
        return {name: weight for name, weight in named if weight.requires_grad}

    def make_ready(self, run: Run, hook: Hooks, attention: str) -> None:
        """Lets the plugins at the model, and then chooses how it is computed."""
        planned = self.trainable().keys()
        hook("on_model", self.model)
        for name in self.trainable().keys() - planned if self.adapter and self.adapter.r else ():
            raise InputError(f"A plugin made {name} trainable, which no adapter would hold. Use --lora.full-modules.")
        fast = run.config.speed.fused
        self.model.configure(dtype=run.dtype, fast=fast, attention=attention, checkpoint_layers=run.checkpoint_layers)
        tuning.use_kernels(self.model, run.kernels)

    def key(self, name: str) -> str:
        """What a trainable weight is called in checkpoints and adapters."""
        owner, _, attribute = name.rpartition(".")
        prefix = PEFT_PREFIX if self.adapter and self.adapter.r else ""
        return f"{prefix}{their_name(self.shape, owner)}.{PEFT_ENDINGS.get(attribute, attribute)}"

    def turned(self, name: str, values: Tensor) -> Tensor:
        """From our layout to the stored one, or back."""
        owner, _, attribute = name.rpartition(".")
        transposed = getattr(self.model.get_submodule(owner), "transposed", False)
        return values.T if attribute == "weight" and transposed else values

    def tied_keys(self) -> dict[str, str]:
        """PEFT wants a tied head under its own key too: that key, and the one whose tensor it repeats."""
        first = {weight: name for name, weight in self.trainable().items()}
        pairs = ((name, first[weight]) for name, weight in self.trainable(tied_too=True).items())
        return {self.key(name): self.key(original) for name, original in pairs if name != original}

    def start_from(self, weights: dict[str, Tensor], source: str) -> None:
        weights = dict(weights)
        if SCORE not in self.trainable():  # a checkpoint's value head, which is of no use here
            weights.pop(self.key(SCORE), None)
        for name, weight in self.trainable().items():
            values = weights.pop(self.key(name), weight if name == SCORE else None)
            if values is None or self.turned(name, values).shape != weight.shape:
                raise InputError(
                    f"{source}: its {self.key(name)} is missing or does not fit this model. Check --model.name."
                )
            weight.data = self.turned(name, values) if name.endswith(("weight", "bias")) else values.float()
        for key, original in self.tied_keys().items():
            (twin,) = (weight for name, weight in self.trainable().items() if self.key(name) == original)
            if key in weights and not torch.equal(weights.pop(key).float(), twin.float()):
                raise InputError(f"{source} has untied the head from the embedding. Merge it with PEFT, and use that.")
        for key in weights:
            raise InputError(f"{source}: its {key} does not fit this model. Check --model.name.")

    def adapter_config(self, base: Repository) -> str | None:
        """The text of PEFT's adapter_config.json. None if all weights are trained."""
        if not (adapter := self.adapter) or not adapter.r:
            return None
        modules = weighted_modules(self.model)
        short = sorted({layer.rpartition(".")[2] for layer in adapter.layers})
        in_every_block = bool(short) and match_targets(modules, short) == adapter.layers
        trained = {their_name(self.shape, name.rpartition(".")[0]): name for name in self.trainable()}
        trained = {module: name for module, name in trained.items() if name != SCORE or self.classifies}
        with_rows = [module for module, name in trained.items() if name.endswith(".rows")]
        settings = {
            "peft_type": "LORA",
            "task_type": "SEQ_CLS" if self.classifies else "CAUSAL_LM",
            "base_model_name_or_path": base.location(),
            "revision": base.revision if base.pinned else None,
            "r": adapter.r,
            "lora_alpha": int(adapter.alpha) if adapter.alpha % 1 == 0 else adapter.alpha,
            "lora_dropout": adapter.dropout,
            "use_rslora": adapter.rslora,
            "target_modules": short if in_every_block else adapter.layers,
            "modules_to_save": [module for module in trained if module not in (*adapter.layers, *with_rows)] or None,
            "trainable_token_indices": dict.fromkeys(with_rows, adapter.tokens) or None,
            "ensure_weight_tying": any(key.endswith(".weight") for key in self.tied_keys()),
            "fan_in_fan_out": any(getattr(module, "transposed", False) for module in modules.values()),
            "bias": "none",
            "inference_mode": True,
        }
        return json.dumps(settings, indent=2) + "\n"


def assemble(run: Run, hook: Hooks, checkpoint: Path | None = None, training: bool = True) -> Network:
    """The base and what is trained on it: fresh, from --model.adapter, or from a checkpoint. Reads no base weight."""
    config, origin = run.config, run.origin
    tokenizer, supplied = origin.tokenizer, hook("build_model")
    if "gemma" in str(origin.settings.get("model_type")) and (config.precision, run.dtype) == ("auto", torch.float16):
        raise InputError("Gemma's activations overflow in fp16, and this card has no bf16. Use --precision fp32.")
    vocabulary = tokenizer.model_config.get("vocab_size", 0)
    if supplied and tokenizer.trained_ids:
        raise InputError("Tokens can be added only to the built-in decoder. Leave out --lora.tokens and .chat-tokens.")
    model = (
        supplied[0]
        if supplied
        else skeleton(dataclasses.replace(read_architecture(origin.settings, origin.base.name), vocabulary=vocabulary))
    )
    head = config.objective.head(run) if training else origin.head
    classifies = bool(head and head.classifies)
    if origin.head and not classifies:
        raise InputError(f"{(origin.adapter or origin.base).name} is a classifier. Give the --task that made it.")
    if head:
        model.score, model.head = Score(len(head.labels), model.shape.width), None if classifies else model.head
    modules, source = weighted_modules(model), origin.adapter
    if checkpoint and (checkpoint / "adapter_config.json").exists():
        source = Repository(str(checkpoint), "the checkpoint")
    adapter, start = None, mapped(checkpoint.glob("weights-*")) if checkpoint else {}
    if source:
        adapter, start = read_adapter(source, modules, config.lora.dropout)
        in_full = any(isinstance(modules[name], Embedding) for name in adapter.modules)
        if set(tokenizer.trained_ids) - set(adapter.tokens) and not in_full:
            raise InputError(f"{source.name} has no rows for the tokens to be trained. Merge it, and train on that.")
    elif training:
        adapter = fresh_adapter(config, modules, tokenizer.trained_ids)
        if not adapter.r and config.quant.type != "none":
            raise InputError("--lora.r 0 trains all weights, so none can be quantised. Use a dense model as it is.")

    if origin.is_blank:
        initialise(model, config.seed)
    elif not supplied:
        map_weights(model, origin.base, origin.settings.get("vocab_size", vocabulary))
    if origin.head and model.score and PEFT_PREFIX + SCORE not in start:  # the base's own
        model.score.weight.data = mapped(weight_files(origin.base)).get(SCORE, torch.empty(0)).float()
        if len(model.score.weight) != len(origin.head.labels):
            raise InputError(f"{origin.base.name} lacks a {SCORE} for its labels. Name a whole sequence classifier.")
    for name, layer in modules.items():
        if not isinstance(layer, Linear):
            continue
        if adapter and name in adapter.modules and layer.scale_count:
            raise InputError(f"{name} is stored quantised, so it can't be trained in full. Name the original model.")
        if not (
            layer.scale_count or origin.settings.get("quantization_config") or (adapter and name in adapter.modules)
        ):
            layer.quant, layer.double_quant = config.quant.type, config.quant.double
        layer.compute_dtype = DTYPES.get(config.quant.compute_dtype) if layer.quant != "none" else None
    from_files = model.shape.family not in FAMILIES or not (supplied or origin.is_blank)
    network = Network(model, model.shape, adapter, from_files, classifies)
    trained_on = origin.record.get("fingerprints", {}).get("model")
    if trained_on and network.from_files and trained_on != fingerprint(origin.base, True) and not run.rank:
        print(f"warning: {origin.base.name} is not, or no longer, the base that the adapter had.", file=sys.stderr)
    if adapter:
        lora.inject(modules, adapter, config.seed)
    if start or source:
        network.start_from(start, f"--model.adapter {source.name}" if source else str(checkpoint))
    return network


@torch.no_grad()
def merged(network: Network) -> Iterator[tuple[str, Tensor]]:
    """Every tensor of the model with its adapter merged in, by its Hugging Face name. A tied head is left out."""
    seen = set()
    for name, weight in network.model.state_dict(keep_vars=True).items():
        owner, _, attribute = name.rpartition(".")
        if attribute not in PEFT_ENDINGS and weight not in seen and (name != SCORE or network.classifies):
            module = network.model.get_submodule(owner)
            values = module.merged() if attribute == "weight" and isinstance(module, Linear | Embedding) else weight
            seen.add(weight)
            yield their_key(network.shape, name), network.turned(name, values.detach())
