"""Any causal model that transformers knows, in place of the built-in decoder."""

from __future__ import annotations

import importlib.util
from dataclasses import dataclass
from typing import TYPE_CHECKING

from loratrain import InputError
from loratrain.plugins import Plugin, Run

if TYPE_CHECKING:
    import torch


@dataclass
class Transformers(Plugin):
    """Takes the network from transformers. Adapters, quantisation, backends and export stay the same."""

    trust_remote_code: bool = False
    """Run the Python files that come with the model. Read them first, and pin --model.revision."""

    def build_model(self, run: Run) -> torch.nn.Module:
        if not importlib.util.find_spec("transformers"):
            raise InputError('This plugin needs transformers. In the checkout, run: pip install ".[transformers]"')
        import transformers

        from loratrain import pretrained
        from loratrain.plugins.transformers._foreign import Foreign, adopt_tables

        base, settings = run.origin.base, run.origin.settings
        needs_its_code = "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
        if needs_its_code and not self.trust_remote_code:
            raise InputError(f"{base.name} brings code of its own. To run it, add --transformers.trust-remote-code.")
        if settings.get("quantization_config"):
            raise InputError(
                f"{base.name} is stored quantised. With this plugin, name the original, with --quant.type."
            )
        pretrained.weight_files(base)  # refuses pickles
        transformers.logging.disable_progress_bar()
        try:
            network, report = transformers.AutoModelForCausalLM.from_pretrained(
                base.folder if base.folder.is_dir() else base.name,
                revision=base.revision,
                dtype="auto",
                use_safetensors=True,
                trust_remote_code=self.trust_remote_code,
                output_loading_info=True,
            )
        except (ValueError, OSError, KeyError, ImportError) as error:
            raise InputError(f"transformers cannot load {base.name}: {str(error).splitlines()[0]}") from error
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random values
            raise InputError(f"{base.name} lacks the weight {missing[0]}. It must hold a causal language model.")
        if run.origin.adapter_changes_tables:
            rows = len(network.get_input_embeddings().weight)
            adopt_tables(network, run.origin.tokenizer.model_config.get("vocab_size", rows))
        model = Foreign(network)
        sizes = [weight.numel() for block in model.blocks for weight in block.parameters() if weight.ndim > 2]
        if sizes and run.config.quant.type != "none":
            run.log(f"notice: {sum(sizes):,} weights, as of experts, are in no linear layer, and stay unquantised.")
        return model
