"""All that goes beside an export's weights: the tokenizer, the generation config, the model card and the record."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from loratrain.plugins.export import _exports
from loratrain.prepare.examples import Encoder
from loratrain.prepare.origin import RECORD, Origin
from loratrain.prepare.storage import write_json
from loratrain.redaction import safe_settings

# By (whether it is an adapter, whether it is a classifier).
USAGE = {
    (False, False): "model = transformers.AutoModelForCausalLM.from_pretrained(THIS_FOLDER)\n",
    (False, True): "model = transformers.AutoModelForSequenceClassification.from_pretrained(THIS_FOLDER)\n",
    (True, False): (
        "model = peft.AutoPeftModelForCausalLM.from_pretrained(THIS_FOLDER)\n"
        "model.generation_config = transformers.GenerationConfig.from_pretrained(THIS_FOLDER)\n"
    ),
    (True, True): (
        'names = json.load(open(f"{THIS_FOLDER}/loratrain.json"))["head"]["id2label"]\n'
        "model = peft.AutoPeftModelForSequenceClassification.from_pretrained(THIS_FOLDER, id2label=names)\n"
    ),
}


def describe(folder: Path, origin: Origin, encoder: Encoder, record: dict[str, Any]) -> None:
    if "settings" in record:  # an earlier version may have saved them with less left out
        record = record | {"settings": safe_settings(record["settings"])}
    encoder.tokenizer.save(folder, {name: template.source for name, template in encoder.templates.items()})
    if "head" not in record:
        generation = dict(origin.base.json("generation_config.json"))
        generation.pop("_from_model_config", None)
        generation["eos_token_id"] = sorted(encoder.stop_tokens())
        (folder / "generation_config.json").write_text(json.dumps(generation, indent=2) + "\n")
    is_adapter = (folder / "adapter_config.json").exists()
    (folder / "README.md").write_text(_model_card(origin, record, is_adapter), encoding="utf-8")
    if "format_version" in record:  # an adapter from elsewhere has none
        write_json(folder / RECORD, record | {"files": _exports.checksums(folder)})


def _model_card(origin: Origin, record: dict[str, Any], is_adapter: bool) -> str:
    classifies = "head" in record
    header = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-classification" if classifies else "text-generation",
        "tags": ["loratrain"],
    }
    if not origin.base.folder.is_dir() and "model.name" not in origin.config.as_typed:
        header["base_model"] = origin.base.name
    parts = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {'A LoRA adapter' if is_adapter else 'A model'} from loratrain",
        f"```python\n{USAGE[is_adapter, classifies]}```",
    ]
    if is_adapter and record["quant"]["type"] != "none":
        quant = record["quant"]["type"]
        parts.append(f"It was trained on a base in {quant}. `loratrain merge` merges it into that same base.")
    for title in ("metrics", "fingerprints", "settings"):
        if record.get(title):
            parts.append(f"## {title.capitalize()}\n\n{_fenced_yaml(record[title])}")
    return "\n\n".join(parts) + "\n"


def _fenced_yaml(values: Any) -> str:
    text = yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
    longest = max(map(len, re.findall("`+", text)), default=0)  # a run's notes may have backticks of their own
    fence = "`" * max(3, longest + 1)
    return f"{fence}yaml\n{text}{fence}"
