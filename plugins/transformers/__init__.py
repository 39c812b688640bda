"""Any causal model that transformers knows, in place of the built-in decoder."""

from __future__ import annotations

import copy
import importlib.util
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from loratrain import InputError
from loratrain.plugins import Plugin, Run
from loratrain.prepare.model_config import has_tower
from loratrain.prepare.rope_factor import full_layers_rope, rope_type

if TYPE_CHECKING:
    import torch

IN_TEXT_CLASS = ("model.layers.", "model.embed_tokens.", "model.norm.")  # how names begin with no tower around them


@dataclass
class Transformers(Plugin):
    """Takes the network from transformers. Adapters, quantisation, backends and export stay the same."""

    trust_remote_code: bool = False
    """Run the Python files that come with the model. Read them first, and pin --model.revision."""

    def __post_init__(self) -> None:
        self.checkpoint_names: set[str] | None = None  # read once: rank 0 alone builds the model again, to export

    def build_model(self, run: Run) -> torch.nn.Module:
        if not importlib.util.find_spec("transformers"):
            raise InputError('This plugin needs transformers. In the checkout, run: pip install -e ".[transformers]"')
        from loratrain.plugins.transformers._foreign import Foreign, adopt_tables
        from loratrain.plugins.transformers._layout import Layout
        from loratrain.pretrained.weights import mapped, weight_files

        self.check(run)
        stored = mapped(weight_files(run.origin.base))  # refuses pickles
        network, towers = self.text_model(run, stored)
        layout = Layout(network, stored, towers or {})
        if run.origin.adapter_changes_tables:
            rows = len(network.get_input_embeddings().weight)
            adopt_tables(network, run.origin.tokenizer.model_config.get("vocab_size", rows))
        return Foreign(network, layout, has_tower=towers is not None)

    def check(self, run: Run) -> None:
        import transformers

        base, settings = run.origin.base, run.origin.settings
        needs_its_code = "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING
        if needs_its_code and not self.trust_remote_code:
            raise InputError(f"{base.name} brings code of its own. To run it, add --transformers.trust-remote-code.")
        if settings.get("quantization_config"):
            raise InputError(
                f"{base.name} is stored quantised. With this plugin, name the original, with --quant.type."
            )
        if run.origin.adapter and run.origin.peft.get("target_parameters"):
            raise InputError(
                f"{run.origin.adapter.name} has adapters on experts (target_parameters), which only a built-in family "
                "takes. Leave out --plugins transformers, or merge it with PEFT and use that."
            )

    def text_model(self, run: Run, stored: Iterable[str]) -> tuple[Any, dict[str, torch.Tensor] | None]:
        """The network, and the tensors that were taken out of it. None for those if its class has no tower."""
        import transformers

        from loratrain.plugins.transformers import _earlier, _towers

        settings = run.origin.settings
        if not has_tower(settings):
            return self.load(run, transformers.AutoModelForCausalLM), None
        if self.checkpoint_names is None and run.trains:
            self.checkpoint_names = _earlier.names_in_checkpoints(run)
        resumed = (self.checkpoint_names or set()) if run.trains else set()
        if _towers.has_text_class(settings) and any(name.startswith(IN_TEXT_CLASS) for name in (*resumed, *stored)):
            return self.load(run, transformers.AutoModelForCausalLM), None
        network = self.load(run, _towers.whole_class(settings))
        _towers.check_causal(network, run.origin.base.name)
        trained_in_full = [name for name in resumed | _earlier.names_in_adapter(run) if ".lora_" not in name]
        return network, _towers.detach_towers(network, trained_in_full)

    def load(self, run: Run, model_class: Any) -> Any:
        import transformers

        base = run.origin.base
        had_bars = transformers.logging.is_progress_bar_enabled()
        transformers.logging.disable_progress_bar()
        source = base.folder if base.folder.is_dir() else base.name
        options: dict[str, Any] = {"revision": base.revision, "trust_remote_code": self.trust_remote_code}
        is_extended = run.origin.rope_factor != 1
        try:
            if is_extended:
                stored = transformers.AutoConfig.from_pretrained(source, **options)
                options["config"] = type(stored).from_dict(copy.deepcopy(run.origin.settings))
            network, report = model_class.from_pretrained(
                source, dtype="auto", use_safetensors=True, output_loading_info=True, **options
            )
        except (ValueError, OSError, KeyError, ImportError) as error:
            raise InputError(f"transformers cannot load {base.name}: {str(error).splitlines()[0]}") from error
        finally:
            if had_bars and not run.owns_process:
                transformers.logging.enable_progress_bar()
        if missing := sorted(report["missing_keys"]):  # transformers would fill them with random values
            raise InputError(f"{base.name} lacks the weight {missing[0]}. It must hold a causal language model.")
        if is_extended and not _has_rope_of(network, rope_type(full_layers_rope(run.origin.text_settings))):
            raise InputError(f"transformers does not scale the RoPE of {base.name}. Leave out --model.rope-factor.")
        return network

    def on_model(self, run: Run, model: Any) -> None:
        """Says what of the model is left as it is."""
        name = run.origin.base.name
        if model.shape.has_tower:
            run.log(f"notice: Only the text model of {name} is trained. A merged model keeps its tower as it is.")
        elif has_tower(run.origin.settings):
            run.log(
                f"notice: the checkpoint or the weights are named for {type(model.network).__name__}, which is the "
                f"text model of {name} alone. The run goes on so, and its adapter loads onto that class only."
            )
        if count := sum(weight.numel() for weight in model.expert_weights() if not weight.requires_grad):
            unquantised = "" if run.config.quant.type == "none" else ", and stay unquantised"
            run.log(
                f"notice: with --plugins transformers, the experts' {count:,} weights get no adapters{unquantised}: "
                "--lora.targets, --lora.expert-r and --quant.type have no effect on them."
            )


def _has_rope_of(network: Any, kind: str) -> bool:
    """transformers' rotary modules name their kind, or one for each type of layer."""
    named = [getattr(module, "rope_type", None) for module in network.modules()]
    return any(kind in own.values() if isinstance(own, dict) else own == kind for own in named)
