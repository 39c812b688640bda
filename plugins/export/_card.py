"""All that goes beside an export's weights: tokenizer, processor, generation config, model card and record."""

import json
import re
from pathlib import Path
from typing import Any

import safetensors
import yaml

from loratrain.plugins.export import _exports, _processor, _servers
from loratrain.prepare.encoding import read_json
from loratrain.prepare.examples import Encoder
from loratrain.prepare.model_config import has_tower, stored_format
from loratrain.prepare.origin import RECORD, Origin
from loratrain.prepare.rope_factor import BASE_CONFIG
from loratrain.prepare.storage import write_json
from loratrain.redaction import safe_settings

# By (whether it is an adapter, whether it is a classifier).
USAGE = {
    (False, False): "model = transformers.AutoModelForCausalLM.from_pretrained(THIS_FOLDER)\n",
    (False, True): "model = transformers.AutoModelForSequenceClassification.from_pretrained(THIS_FOLDER)\n",
    (True, False): (
        "model = peft.AutoPeftModelForCausalLM.from_pretrained(THIS_FOLDER{options})\n"
        "model.generation_config = transformers.GenerationConfig.from_pretrained(THIS_FOLDER)\n"
    ),
    (True, True): (
        'names = json.load(open(f"{{THIS_FOLDER}}/loratrain.json"))["head"]["id2label"]\n'
        "model = peft.AutoPeftModelForSequenceClassification.from_pretrained(THIS_FOLDER, id2label=names{options})\n"
    ),
}
NO_CLASS = "transformers has no sequence classifier for this family. Run it with `loratrain predict THIS_FOLDER`."
# AutoModelForCausalLM refuses some models with a tower, and loads others without it, where no adapter's key would fit.
LOAD_BASE = (
    "config = peft.PeftConfig.from_pretrained(THIS_FOLDER)\n"
    "base = transformers.{name}.from_pretrained(config.base_model_name_or_path, revision=config.revision{options})\n"
)
READ_LABELS = 'names = json.load(open(f"{THIS_FOLDER}/loratrain.json"))["head"]["id2label"]\n'
READ_BASE_CONFIG = 'extended = transformers.AutoConfig.from_pretrained(f"{{THIS_FOLDER}}/{file}"{options})\n'
LOAD_ADAPTER = "model = peft.PeftModel.from_pretrained(base, THIS_FOLDER)\n"
LOAD_GENERATION_CONFIG = "model.generation_config = transformers.GenerationConfig.from_pretrained(THIS_FOLDER)\n"
LOAD_PROCESSOR = "processor = transformers.AutoProcessor.from_pretrained(THIS_FOLDER)\n"
# A hook and not a bias, which a model in half precision would round.
ADD_MEAN = "model.score.register_forward_hook(lambda head, inputs, values: values.double() + {mean!r})\n"
WITHOUT_MEAN = "The head has no bias, so the last line adds the labels' mean. Elsewhere, add {mean!r} to each value."
QUANTISATION_CONFIGS = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}
IN_TEXT_CLASS = "base_model.model.model.layers."  # how the keys begin of an adapter for the text model alone


def describe(folder: Path, origin: Origin, encoder: Encoder, record: dict[str, Any]) -> None:
    if "settings" in record:  # an earlier version may have saved them with less left out
        record = record | {"settings": safe_settings(record["settings"])}
    templates = {name: template.source for name, template in encoder.templates.items()}
    encoder.tokenizer.save(folder, templates)
    _processor.save(folder, _processor.find(origin), templates)
    if "head" not in record:
        generation = dict(origin.base.json("generation_config.json"))
        generation.pop("_from_model_config", None)
        generation["eos_token_id"] = sorted(encoder.stop_tokens())
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    (folder / "README.md").write_text(_model_card(folder, origin, record), encoding="utf-8")
    if "format_version" in record:  # an adapter from elsewhere has none
        write_json(folder / RECORD, record | {"files": _exports.checksums(folder)})


def _model_card(folder: Path, origin: Origin, record: dict[str, Any]) -> str:
    from loratrain.families.base import FAMILIES, has_classifier_class

    is_adapter = (folder / "adapter_config.json").exists()
    classifies = "head" in record
    is_whole = has_tower(origin.settings) and not classifies and not (is_adapter and _is_for_text_class(folder))
    if is_whole:
        usage = _usage_with_tower(folder, origin, record, is_adapter)
    elif (folder / BASE_CONFIG).exists():  # AutoPeftModel can't hand the base a config
        model_class = "AutoModelForSequenceClassification" if classifies else "AutoModelForCausalLM"
        usage = _base_then_adapter(folder, origin, record, model_class)
    else:
        usage = USAGE[is_adapter, classifies].format(options=_base_options(origin))
    mean = record["head"].get("label_mean") if classifies else None
    if mean:
        usage += ADD_MEAN.format(mean=mean)
    task = "image-text-to-text" if is_whole and origin.settings.get("vision_config") else "text-generation"
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if classifies else task,
        "tags": ["loratrain"],
    }
    if not origin.base.folder.is_dir() and "model.name" not in origin.config.as_typed:
        header["base_model"] = origin.base.name
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {'A LoRA adapter' if is_adapter else 'A model'} from loratrain",
        NO_CLASS if classifies and not has_classifier_class(origin.settings) else f"```python\n{usage}```",
    ]
    if mean and has_classifier_class(origin.settings):
        parts.append(WITHOUT_MEAN.format(mean=mean))
    if classifies and origin.settings.get("model_type") not in FAMILIES:
        parts.append("If transformers has no sequence classifier for this family, use `loratrain predict THIS_FOLDER`.")
    if is_whole:
        parts.append("It was trained on text only.")
    if is_adapter and (ranks := _ranks_of_experts(read_json(folder / "adapter_config.json"))):
        parts.append(f"Each expert has adapters of rank {' or '.join(map(str, ranks))}, in PEFT's `target_parameters`.")
    if is_adapter and record["quant"]["type"] != "none":
        quant = record["quant"]["type"]
        parts.append(f"It was trained on a base in {quant}. `loratrain merge` merges it into that same base.")
    if is_adapter and (obstacles := _servers.obstacles(folder)):
        parts.append(" ".join([*obstacles, "For those, merge it with `loratrain merge`."]))
    for title in ("metrics", "fingerprints", "settings"):
        if record.get(title):
            parts.append(f"## {title.capitalize()}\n\n{_fenced_yaml(record[title])}")
    return "\n\n".join(parts) + "\n"


def _base_options(origin: Origin) -> str:
    """On a card transformers would keep these formats, in layers of its own that PEFT can't adapt."""
    name = QUANTISATION_CONFIGS.get(stored_format(origin.settings) or "")
    return f", quantization_config=transformers.{name}(dequantize=True)" if name else ""


def _is_for_text_class(adapter: Path) -> bool:
    keys = safetensors.safe_open(adapter / "adapter_model.safetensors", "numpy").keys()
    return any(key.startswith(IN_TEXT_CLASS) for key in keys)


def _usage_with_tower(folder: Path, origin: Origin, record: dict[str, Any], is_adapter: bool) -> str:
    model_class = _class_with_tower(origin.settings)
    if is_adapter:
        code = _base_then_adapter(folder, origin, record, model_class)
    else:
        code = f"model = transformers.{model_class}.from_pretrained(THIS_FOLDER)\n"
    has_processor = any((folder / name).exists() for name in _processor.SETTINGS)
    return code + LOAD_PROCESSOR if has_processor else code


def _base_then_adapter(folder: Path, origin: Origin, record: dict[str, Any], model_class: str) -> str:
    classifies = "head" in record
    code = READ_LABELS if classifies else ""
    options = _base_options(origin)
    if (folder / BASE_CONFIG).exists():
        code += READ_BASE_CONFIG.format(file=BASE_CONFIG, options=", id2label=names" if classifies else "")
        options += ", config=extended"
    code += LOAD_BASE.format(name=model_class, options=options)
    base_vocabulary = origin.text_settings.get("vocab_size")
    if base_vocabulary and record["vocabulary"] != base_vocabulary:
        code += f"base.resize_token_embeddings({record['vocabulary']})\n"
    return code + LOAD_ADAPTER + ("" if classifies else LOAD_GENERATION_CONFIG)


def _class_with_tower(settings: dict[str, Any]) -> str:
    own_code = settings.get("auto_map", {})  # whose classes are reached only through the Auto ones
    if "AutoModelForCausalLM" in own_code and "AutoModelForImageTextToText" not in own_code:
        return "AutoModelForCausalLM"
    named: str = (settings.get("architectures") or [""])[0]
    return named if named.isidentifier() and not own_code else "AutoModelForImageTextToText"


def _ranks_of_experts(settings: dict[str, Any]) -> list[int]:
    """From an adapter_config.json, in which the first pattern that matches a parameter's name gives its rank."""
    patterns = settings.get("rank_pattern") or {}
    ranks = set()
    for name in settings.get("target_parameters") or ():
        if "experts" in name.split("."):  # or else it is a router
            matching = (rank for pattern, rank in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
            ranks.add(next(matching, settings["r"]))
    return sorted(ranks)


def _fenced_yaml(values: Any) -> str:
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    longest = max(map(len, re.findall("`+", text)), default=0)  # a run's notes may have backticks of their own
    fence = "`" * max(3, longest + 1)
    return f"{fence}yaml\n{text}{fence}"
