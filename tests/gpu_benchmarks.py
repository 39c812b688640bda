"""For tests/gpu.sh: speed and memory with random weights in real models' shapes, against transformers + PEFT."""

import contextlib
import functools
import gc
import gzip
import json
import random
import re
import shutil
import time

import peft
import torch
import transformers

from loratrain import InputError
from loratrain.launch.bench.measure import run_loratrain

import helpers

SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SIZES += ("num_key_value_heads", "tie_word_embeddings")
SHAPES = {
    "Llama-3.1-8B": ("llama", 128256, 4096, 14336, 32, 32, 8, False),
    "Llama-3.1-8B with a window": ("mistral", 128256, 4096, 14336, 32, 32, 8, False),
    "Qwen2.5-0.5B": ("qwen2", 151936, 896, 4864, 24, 14, 2, True),
    "tiny": ("qwen2", 400, 64, 128, 2, 4, 2, True),
}
FROM_FILES = {"Qwen3.5-0.8B": "qwen3.5-0.8b", "Qwen3-30B-A3B": "qwen3-30b-a3b"}
BATCH, WARM_STEPS, STEPS = 16, 3, 7  # the second step is profiled, and the third pays for writing that
LONG_ROW = 32768
CHOSEN = ("attention", "triton_kernels", "micro_tokens", "checkpoint_layers", "tile_tokens", "offloaded_layers")
SHORT_STEPS = 60  # the first half, in which most graphs are recorded, is not timed


class Benchmarks:
    """`main` and `more` give each as its name, what it needs, and a function that returns its figures."""

    def __init__(self, scratch, device, figures):
        self.scratch, self.device, self.figures = scratch, device, figures
        self.dtype = torch.float32
        if device == "cuda":
            self.dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(False) else torch.float16
        chance, shorter = random.Random(0), 1 if device == "cuda" else 20

        def text(shortest, longest):
            return " ".join(chance.choices(helpers.WORDS, k=chance.randint(shortest, longest) // shorter))

        rows = [helpers.chat(text(100, 600), text(200, 1000)) for _ in range(BATCH * STEPS)]
        self.rows = helpers.write_rows(scratch / "long.jsonl", rows)
        rows = [helpers.chat(text(30, 100), text(50, 200)) for _ in range(BATCH * SHORT_STEPS)]
        self.short = helpers.write_rows(scratch / "short.jsonl", rows)

    def main(self):
        name = "Llama-3.1-8B" if self.device == "cuda" else "tiny"
        long_row = functools.partial(self.long_row, name)
        return [
            *self.pair(name, "LoRA", ""),
            *self.pair(name, "QLoRA", "bitsandbytes"),
            (f"benchmark {name} long row, offloaded", "bitsandbytes", lambda: long_row("--offload-activations")),
            (f"benchmark {name} long row", "card bitsandbytes", long_row),
        ]

    def pair(self, name, method, needs):
        """Two entries, so that our figures stand whatever becomes of the peer."""
        quant = "nf4" if method == "QLoRA" else "none"
        return [
            (f"benchmark {name} {method}", needs, functools.partial(self.ours, name, method, "--quant.type", quant)),
            (f"benchmark {name} {method} against PEFT", needs, functools.partial(self.against_peft, name, method)),
        ]

    def more(self):
        """A small model, where launches count for most; and what the kernels and compiling are each worth."""
        name, without = "Qwen2.5-0.5B", ["--speed.kernels", "torch", "--compile.mode"]
        return [
            *self.pair(name, "LoRA", "card"),
            *self.pair("Qwen3.5-0.8B", "LoRA", "card"),
            self.pair("Qwen3-30B-A3B", "QLoRA", "card bitsandbytes")[0],  # the peer can't quantise experts
            (f"benchmark {name} short rows", "card", functools.partial(self.short_rows, name, "short")),
            (
                f"benchmark {name} short rows with graphs",
                "flash",
                functools.partial(self.short_rows, name, "graphs", "--plugins", "cuda_graphs"),
            ),
            (f"benchmark {name} torch", "card", functools.partial(self.ours, name, "torch", *without, "off")),
            (
                f"benchmark {name} compiled",
                "card triton",
                functools.partial(self.ours, name, "compiled", *without, "on"),
            ),
            (
                "benchmark of the longest row",
                "flash bitsandbytes",
                functools.partial(self.longest_row, "Llama-3.1-8B with a window"),
            ),
        ]

    def flags(self, name):
        if name in FROM_FILES:
            config = transformers.AutoConfig.from_pretrained(helpers.shape_file(FROM_FILES[name]))
        else:
            family, *sizes = SHAPES[name]
            config = transformers.AutoConfig.for_model(family, **dict(zip(SIZES, sizes, strict=True)))
        folder = self.scratch / name
        config.save_pretrained(folder)
        helpers.tiny_tokenizer().save_pretrained(folder)
        return ["--model.name", folder, "--data.path", self.rows, "--split.val", 0, "--data.no-shuffle"]

    def short_rows(self, name, variant, *more):
        return self.ours(name, variant, "--data.path", self.short, *more, warm_steps=SHORT_STEPS // 2)

    def long_row(self, name, *more):
        """QLoRA in tiles, on one row a step. The second step is timed."""
        tokens = LONG_ROW if self.device == "cuda" else 512
        return self.one_row_a_step(name, tokens, 2, "--checkpoint-layers", "all", "--tile-tokens", tokens // 4, *more)

    def longest_row(self, name, too_long=2**21, *more):
        """The one that a refusal names. A window takes the same memory, and spares it a quarter of an hour."""
        try:
            return self.one_row_a_step(name, too_long, 1, *more)
        except InputError as refusal:
            (tokens,) = re.findall(r"--data.max-length (\d+)", str(refusal))
        return self.one_row_a_step(name, int(tokens), 1, *more)

    def one_row_a_step(self, name, tokens, steps, *more):
        chance = random.Random(0)
        rows = [{"text": " ".join(chance.choices(helpers.WORDS, k=tokens))} for _ in range(steps)]
        file = helpers.write_rows(self.scratch / "long-rows.jsonl", rows)
        flags = ["--data.path", file, "--data.max-length", tokens, "--batch-size", 1, "--quant.type", "nf4", "--fresh"]
        run = self.scratch / f"{name}-long-row"
        figures = self.measure(name, run, [*flags, *more], [], warm_steps=steps - 1)
        return {"tokens": helpers.curve(run, "tokens")[-1]} | figures

    def ours(self, name, variant, *more, warm_steps=WARM_STEPS):
        run = self.scratch / f"{name}-{variant}"
        figures = self.measure(name, run, [*more, "--batch-size", BATCH, "--profile.steps", 2], ["profile"], warm_steps)
        (trace,) = run.glob("profile/*.json")
        shutil.copy(trace.with_suffix(".txt"), self.figures / f"profile-{run.name}.txt")
        (self.figures / f"profile-{run.name}.json.gz").write_bytes(gzip.compress(trace.read_bytes(), 1))
        return figures

    def measure(self, name, run, more, plugins, warm_steps):
        gc.collect()
        torch.cuda.empty_cache()
        flags = [*self.flags(name), *more, "--device", self.device]
        plugins = [helpers.ROOT / "tests/random_weights.py", *plugins]
        measured = run_loratrain(flags, run, plugins=plugins, warm_steps=warm_steps)
        chosen = helpers.result(run)["chosen"]
        return {
            "tokens_per_s": round(measured.tokens_per_s),
            "share_of_matrix_rate": round(measured.floor_share, 3),
            "peak_gb": round(measured.peak_bytes / 1e9, 2),
            "planned_gb": round(chosen["estimated_peak_bytes"] / 1e9, 2),
            "start_s": round(measured.start_s, 1),
            "chosen": {key: chosen[key] for key in CHOSEN},
        }

    def against_peft(self, name, method):
        ours = json.loads((self.figures / "results.json").read_text())[f"benchmark {name} {method}"]
        rows = list(helpers.prepared(*self.flags(name)).train)
        theirs = 0.0
        with contextlib.suppress(torch.OutOfMemoryError):
            theirs = self.peer_speed(self.peer(name, method), rows)
        if not theirs:
            return {"peft_tokens_per_s": "it does not fit on this card"}
        figures = {"peft_tokens_per_s": round(theirs)}
        if "figures" in ours:
            figures["times_peft"] = round(ours["figures"]["tokens_per_s"] / theirs, 2)
        return figures

    def peer(self, name, method):
        with torch.device(self.device):
            config = transformers.AutoConfig.from_pretrained(self.scratch / name)
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        if method == "QLoRA":
            for path, layer in list(base.model.named_modules()):
                if isinstance(layer, torch.nn.Linear):
                    base.model.set_submodule(path, self.in_four_bits(layer))
            base.is_loaded_in_4bit = True  # PEFT chooses its layers by this
        return peft.get_peft_model(base, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()

    def in_four_bits(self, layer):
        import bitsandbytes as bnb

        options = {"compute_dtype": self.dtype, "quant_type": "nf4", "device": "meta"}
        quantised = bnb.nn.Linear4bit(layer.in_features, layer.out_features, layer.bias is not None, **options)
        quantised.weight = bnb.nn.Params4bit(layer.weight.data, quant_type="nf4", module=quantised).to(self.device)
        quantised.bias = layer.bias
        return quantised

    def peer_speed(self, model, rows):
        """The fastest of several micro-batch sizes, with rows sorted by length so that little is padding."""
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, fused=True)

        def padded(tensors, value):
            return torch.nn.utils.rnn.pad_sequence(tensors, True, value).to(self.device)

        def step(examples, size):
            examples = sorted(examples, key=lambda row: len(row.tokens))
            for start in range(0, BATCH, size):
                part = examples[start : start + size]
                tokens = [torch.tensor(row.tokens).long() for row in part]
                labels = [torch.where(torch.tensor(row.trained), x, -100) for x, row in zip(tokens, part, strict=True)]
                # Padded on the right under a causal mask, so no attention mask slows its kernel.
                with torch.autocast(self.device, self.dtype, enabled=self.device == "cuda"):
                    model(input_ids=padded(tokens, 0), labels=padded(labels, -100), use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0).item()
            optimizer.step()
            optimizer.zero_grad()

        fastest, timed = 0.0, rows[WARM_STEPS * BATCH :]
        for size in (2, 4, 8):
            try:
                step(rows[:BATCH], size)
                started = time.perf_counter()
                for start in range(0, len(timed), BATCH):
                    step(timed[start : start + BATCH], size)
                fastest = max(fastest, sum(len(row.tokens) for row in timed) / (time.perf_counter() - started))
            except torch.OutOfMemoryError:
                break
        return fastest
