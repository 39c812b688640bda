"""Tiny models, made-up rows, and ways to run the trainer."""

import contextlib
import copy
import functools
import importlib
import itertools
import json
import os
import random
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import peft
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from loratrain import checkpoint, data, pretrained, train
from loratrain.arguments import parse
from loratrain.launch.cli import COMMANDS
from loratrain.launch.preview import highlight
from loratrain.plugins import Hooks, Run, _loading
from loratrain.prepare.chat import BUILT_IN
from loratrain.prepare.dataset import prepare
from loratrain.prepare.examples import Example
from loratrain.prepare.origin import Origin

import tiny_models
from services import free_ports
from tiny_models import SIZES

ROOT = Path(__file__).parents[1]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k" / "train.jsonl"
MISHAP = ROOT / "tests" / "mishap.py"
MEETING = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", *MEETING, "--nproc-per-node"]
CPU = torch.device("cpu")
WORDS = ["the", "a", "cat", "dog", "sees", "likes", "red", "small", "house", "tree", "yes", "no", "runs", "sleeps"]
SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIAL += ["<|eot_id|>", "<start_of_turn>", "<end_of_turn>", "<|user|>", "<|assistant|>", "<|end|>", "<|im_sep|>"]

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5000.0, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA_OLD_ROPE = {
    "rope_theta": 5e4,
    "rope_local_base_freq": 300.0,
    "rope_scaling": {"rope_type": "linear", "factor": 4.0},
}
PHI_OLD_ROPE = {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 128, "rope_theta": 5e3}
PHI_OLD_ROPE["rope_scaling"] = {
    "type": "longrope",
    "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    "long_factor": [1.0, 2.0, 3.0, 5.0, 8.0, 9.0],
}
FOREIGN = {
    "gemma2": lambda: transformers.Gemma2Config(**SIZES, head_dim=16, sliding_window=24, final_logit_softcapping=3.0),
    "neox": lambda: transformers.GPTNeoXConfig(**SIZES),
}
MODELS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "llama3": lambda: transformers.LlamaConfig(**SIZES, head_dim=32, rope_parameters=dict(LLAMA3_ROPE)),
    "llama-biased": lambda: transformers.LlamaConfig(
        **SIZES, attention_bias=True, mlp_bias=True, rope_parameters={"rope_type": "linear", "factor": 2.0}
    ),
    "qwen2": lambda: transformers.Qwen2Config(**SIZES, sliding_window=16, use_sliding_window=False),
    "qwen2-window": lambda: transformers.Qwen2Config(
        **SIZES, sliding_window=16, use_sliding_window=True, max_window_layers=1
    ),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES, head_dim=32, tie_word_embeddings=True),
    "mistral": lambda: transformers.MistralConfig(**SIZES, sliding_window=24, head_dim=8),
    "gemma3": lambda: transformers.Gemma3TextConfig(
        **SIZES, head_dim=32, query_pre_attn_scalar=48, sliding_window=24, sliding_window_pattern=2, **GEMMA_OLD_ROPE
    ),
    "phi3": lambda: transformers.Phi3Config(**SIZES, sliding_window=40, pad_token_id=1, eos_token_id=1),
    "phi4": lambda: transformers.Phi3Config(**SIZES, pad_token_id=1, eos_token_id=1, **copy.deepcopy(PHI_OLD_ROPE)),
    "gpt2": lambda: transformers.GPT2Config(
        vocab_size=400,
        n_embd=64,
        n_layer=2,
        n_head=4,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
        bos_token_id=0,
        eos_token_id=1,
    ),
}


def sources():
    """The product's Python files, by the packages that pyproject.toml lists."""
    packages = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    return [path for package in packages for path in sorted(ROOT.joinpath(*package.split(".")[1:]).glob("*.py"))]


@functools.cache
def tiny_tokenizer():
    """Byte-level BPE that adds BOS to plain text and trims its offsets, as the awkward real ones do."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([" " + " ".join(WORDS), "user\nassistant\nsystem"], trainer)
    bos = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.post_processor = tokenizers.processors.Sequence([tokenizers.processors.ByteLevel(trim_offsets=True), bos])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        chat_template=BUILT_IN["chatml"],
    )


def save_model(name, folder):
    torch.manual_seed(0)
    config = (MODELS | FOREIGN | tiny_models.MODELS)[name.removesuffix("-bf16")]()
    model = their_class(config).from_config(config)
    with torch.no_grad():  # large weights, and no norm at 1 or bias at 0, behind which a fault could hide
        for key, weight in model.named_parameters():
            weight.normal_(1.0 if weight.ndim == 1 and key.endswith(("weight", "scale")) else 0.0, 0.15)
        for key, values in model.named_buffers():
            if key.endswith("scalar"):
                values.uniform_(0.5, 1.5)
    model.generation_config.eos_token_id = [1, SPECIAL.index("<|im_end|>")]
    model = model.bfloat16() if name.endswith("-bf16") else model  # as real ones are stored
    model.save_pretrained(folder, max_shard_size="150KB" if name == "qwen2" else "1GB")
    tiny_tokenizer().save_pretrained(folder)


def shape_file(name):
    return str(ROOT / "examples" / f"{name}-shape.json")


def save_adapter(model_folder, folder, **options):
    """A PEFT adapter whose B is not 0."""
    torch.manual_seed(1)
    options = {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(their_model(model_folder), peft.LoraConfig(**options))
    for key, weight in model.named_parameters():
        if "lora_B" in key:
            weight.data.normal_(0, 0.03)
    model.save_pretrained(folder)
    return folder


def their_class(config):
    """With a tower, the class that the config names, and not that of its text model."""
    has_tower = config.get_text_config() is not config
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def their_model(name, **options):
    config = transformers.AutoConfig.from_pretrained(name)
    return their_class(config).from_pretrained(name, dtype=torch.float32, **options)


def our_model(name, adapter=None, nf4=False, dropout=0.0, dtype=torch.float32, flags=(), **options):
    flags = ["--model.name", name, "--model.adapter", adapter, "--lora.dropout", dropout, *flags]
    run = Run(parse(words(["--quant.type", "nf4" if nf4 else "none", *flags])), Path(), 0, 1, CPU, dtype, None)
    run.origin = Origin(run.config)
    model = _loading.assemble(run, Hooks(run), training=False).model
    pretrained.materialise(model.modules(), dtype, CPU, CPU)
    model.configure(dtype=dtype, **{"fast": True, "attention": "sdpa", "checkpoint_layers": 0} | options)
    return model


def gradients(model, batch):
    torch.manual_seed(0)
    scores = model.train()(batch)
    (scores * torch.linspace(0.5, 1.5, len(scores), device=scores.device)).sum().backward()
    return {"scores": scores.detach()} | {name: w.grad for name, w in model.named_parameters() if w.requires_grad}


def assert_close(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert (actual[name] - expected[name]).norm() <= tolerance * expected[name].norm(), name
        assert expected[name].norm() > 0, name


def kept_bytes(model, batch):
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.train()(batch)
    return sum(size for address, size in kept.items() if address not in weights)


def command(capsys, *arguments):
    """Runs a loratrain command in this process, and returns what it printed."""
    capsys.readouterr()
    with same_environment():
        importlib.import_module(COMMANDS[arguments[0]][0]).main(words(arguments[1:]), f"loratrain {arguments[0]}")
    return capsys.readouterr().out


def their_loss(model, examples):
    """The mean over all trained tokens."""
    total = count = 0
    for row in examples:
        tokens = torch.tensor(row.tokens).long()[None]
        loss = model.eval()(tokens, labels=tokens.masked_fill(~torch.tensor(row.trained), -100)).loss.item()
        total, count = total + loss * row.trained.sum(), count + row.trained.sum()
    return total / count


def example(tokens, first_trained=1):
    return Example(np.array(tokens, dtype=np.int32), np.arange(len(tokens)) >= first_trained)


def random_examples(lengths, prefix=0, seed=0):
    """Rows that open with the same `prefix` tokens, and are trained from about their middle."""
    chance = np.random.default_rng(seed)
    opening = chance.integers(400, size=prefix).tolist()
    return [example(opening + chance.integers(400, size=n).tolist(), prefix + 1 + n // 2) for n in lengths]


@torch.no_grad()
def our_logits(model, tokens):
    return model.eval()(data.pack([example([*tokens, 0])]), logits=True)


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]}


def uneven_chats(count):
    chance = random.Random(0)

    def text(*lengths):
        return " ".join(chance.choices(WORDS, k=chance.choice(lengths)))

    opening = "the small red cat sees a dog runs "
    return [
        chat(opening + text(1, 4, 20), text(1, 2, 10, 100), *[text(3), text(5)] * (n % 4 == 0)) for n in range(count)
    ]


def write_rows(path, rows):
    Path(path).write_bytes(jsonl(rows))
    return path


def words(flags):
    return [str(flag) for flag in flags]


def prepared(*flags):
    return prepare(parse(words(["--split.val", 0, "--data.no-shuffle", *flags])))


@contextlib.contextmanager
def same_environment():
    before = dict(os.environ)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def train_here(*flags):
    """Trains in this process, and returns the run folder."""
    with same_environment():
        run = train.join(parse(words(flags)), train.meet())
        train.Trainer(run)()
    return run.folder


def launch(*command, **options):
    """Runs to the end. On a time-out torchrun gets SIGTERM, so that it ends its ranks."""
    with subprocess.Popen(
        words(command), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    ) as process:
        try:
            output = process.communicate(timeout=900)[0]
        except subprocess.TimeoutExpired:
            process.terminate()
            raise
    return subprocess.CompletedProcess(command, process.returncode, output)


def torchrun(ranks, *command, **options):
    return launch(*TORCHRUN, ranks, *command, **options)


def curve(folder, name):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line[name] for line in lines if name in line]


def result(folder):
    return json.loads((Path(folder) / "result.json").read_text())


def adapter_weights(folder):
    """Or the model's, where all weights were trained."""
    adapter = Path(folder) / "adapter" / "adapter_model.safetensors"
    return load_file(adapter if adapter.exists() else Path(folder) / "model" / "model.safetensors")


def texts(dataset, split="train"):
    """Each example's text, with what is trained in ⟦brackets⟧."""
    return [highlight(row, dataset.encoder.tokenizer, colour=False) for row in getattr(dataset, split)]


def exchange(prompt, reply, system=None):
    """What `texts` gives for one exchange under the tiny models' template."""
    opening = f"<|im_start|>system\n{system}<|im_end|>\n" if system else ""
    return f"{opening}<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n⟦{reply}<|im_end|>⟧\n"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def saved_steps(folder):
    return list(checkpoint.listed(Path(folder)))


def assert_same_run(run, unbroken):
    """Bit for bit, and with each step in metrics.jsonl once."""
    torch.testing.assert_close(adapter_weights(run), adapter_weights(unbroken), atol=0, rtol=0)
    for name in ("step", "loss", "grad_norm", "lr", "val_loss"):
        assert curve(run, name) == curve(unbroken, name), name


def many_runs(ranks, folder, runs):
    """Trains each list of flags in turn, in one launch."""
    plan = Path(folder) / "plan.json"
    plan.write_text(json.dumps([words(flags) for flags in runs]))
    command = [ROOT / "tests" / "many_runs.py", plan]
    done = torchrun(ranks, *command, cwd=folder) if ranks > 1 else launch(sys.executable, *command, cwd=folder)
    assert done.returncode == 0, done.stdout[-6000:]
    return done.stdout


def two_nodes(ranks_each, *node_flags):
    """Two torchruns that meet on loopback. Returns their exit statuses."""
    (port,) = free_ports(1)
    meeting = f"--nnodes 2 --nproc-per-node {ranks_each} --master-addr 127.0.0.1 --master-port {port}"
    command = [sys.executable, "-m", "torch.distributed.run", *meeting.split(), "--node-rank"]
    nodes = [
        subprocess.Popen(words([*command, node, ROOT / "train.py", *flags])) for node, flags in enumerate(node_flags)
    ]
    try:
        return [node.wait(600) for node in nodes]
    finally:
        for node in nodes:
            node.terminate()


def trained_texts(dataset, number=0):
    row = dataset.train[number]
    runs = itertools.groupby(zip(row.tokens.tolist(), row.trained, strict=True), key=lambda pair: pair[1])
    return [dataset.encoder.tokenizer.decode([token for token, _ in run]) for trained, run in runs if trained]


def whole_text(dataset, number=0):
    return dataset.encoder.tokenizer.decode(dataset.train[number].tokens.tolist())
