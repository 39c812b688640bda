"""For tests/gpu.sh: tiny models on the card, against the plain fp32 path on the CPU."""

import contextlib
import functools
import importlib.metadata
import importlib.util
import io
import itertools
import json
import time

import numpy as np
import torch
import transformers
from stored_formats import in_fp8, in_mxfp4

from loratrain import data, fused, lora, tuning
from loratrain.fused import checks
from loratrain.launch.bench import trace
from loratrain.plugins.cuda_graphs._tokens import TokenReplayer
from loratrain.sampling import Decoding, decode, generate

import helpers
from objectives import task_flags

PLAIN = "--device cpu --precision fp32 --speed.no-fused --speed.attention eager --speed.no-share-prefix"
NF4, STILL = "--quant.type nf4", "--optim.lr 0"  # fp16 skips steps while its scale settles, so nothing may move
FP32, BF16, TRITON = "--precision fp32", "--precision bf16", "--speed.kernels triton --max-steps 2"
GRAPHS = f"{BF16} --plugins cuda_graphs"
LONG_ROWS = "--tile-tokens 128 --checkpoint-layers all --offload-activations"
MAIN = [  # name, flags of both runs, flags of the run on the card, relative tolerance, what it needs
    ("fp32", "", f"{FP32} --speed.kernels torch", 1e-4, ""),
    ("eager attention", "", f"{FP32} --speed.attention eager", 1e-4, ""),
    ("kernels fp32", TRITON, FP32, 1e-4, "triton"),
    ("kernels nf4 bf16", f"{NF4} {TRITON}", f"{BF16} --checkpoint-layers 1", 5e-2, "triton bitsandbytes"),
    ("bf16 flash", "", f"{BF16} --speed.attention flash", 5e-2, "flash"),
    ("nf4", NF4, FP32, 1e-2, "bitsandbytes"),
    ("sliding windows", "--model.name {scratch}/gemma3 --model.adapter None", BF16, 5e-2, ""),
    ("long shared prefix", "--data.system " + "cat," * 100 + " --micro-tokens 900", BF16, 5e-2, ""),
    ("tiles and offloading", "", f"{FP32} {LONG_ROWS}", 1e-4, ""),
    ("tiles and offloading, fsdp nf4 bf16", NF4, f"{BF16} {LONG_ROWS} --backend fsdp", 5e-2, "bitsandbytes card"),
    ("graphs", "", GRAPHS, 5e-2, "flash"),
    ("graphs nf4", NF4, f"{GRAPHS} --speed.no-share-prefix", 5e-2, "flash bitsandbytes"),
    ("fsdp nf4 bf16", NF4, f"{BF16} --backend fsdp", 5e-2, "bitsandbytes"),
]
DORA_AND_MUON = "--model.adapter None --lora.dora --lora.plus 4 --optim.type muon"
MORE = [
    ("checkpointed layers", "", f"{FP32} --checkpoint-layers all", 1e-4, ""),
    ("deterministic", "", f"{FP32} --deterministic", 1e-4, ""),
    ("tf32", "", f"{FP32} --speed.tf32", 1e-2, ""),
    ("bf16 sdpa", "", f"{BF16} --speed.attention sdpa", 5e-2, ""),
    ("bf16, no shared prefix", "", f"{BF16} --speed.no-share-prefix", 5e-2, ""),
    ("fp16", STILL, "--precision fp16", 1e-2, ""),
    ("graphs fp16", STILL, "--precision fp16 --plugins cuda_graphs", 1e-2, "flash"),
    ("graphs, sliding windows", "--model.name {scratch}/gemma3 --model.adapter None", GRAPHS, 5e-2, "flash"),
    ("int8", "--quant.type int8", FP32, 1e-2, ""),
    ("all weights bf16", "--lora.r 0 --model.adapter None", BF16, 5e-2, ""),
    ("8-bit optimizer", "--optim.type adamw8bit", FP32, 1e-2, "bitsandbytes"),
    ("dora and muon", DORA_AND_MUON, FP32, 1e-4, ""),
    ("dora and muon, graphs", DORA_AND_MUON, GRAPHS, 5e-2, "flash"),
    ("dora and muon, fsdp offload", DORA_AND_MUON, f"{FP32} --backend fsdp --fsdp.cpu-offload", 1e-4, ""),
    ("fsdp", "", f"{FP32} --backend fsdp", 1e-4, ""),
    ("fsdp offload", "", f"{FP32} --backend fsdp --fsdp.cpu-offload", 1e-4, ""),
    ("zero2", "", f"{FP32} --backend deepspeed", 1e-4, "deepspeed"),
    ("zero3 bf16", "", f"{BF16} --backend deepspeed --deepspeed.stage 3", 5e-2, "deepspeed"),
    ("nf4 bf16 compiled", NF4, f"{BF16} --compile.mode on", 5e-2, "bitsandbytes triton card"),
]

KINDS = {  # the tiny model that has each
    "experts": "qwen3_moe",
    "sinks": "gpt_oss",
    "linear attention": "qwen3_5_moe",
    "shared keys": "gemma4-e2b",
    "convolutions": "lfm2",
}
SHORT = "--model.adapter None --max-steps 2 --batch-size 3 --split.val 0.04"
HALF = f"{BF16} --speed.kernels triton --checkpoint-layers 1"
for kind, model in KINDS.items():
    MODEL = f"--model.name {{scratch}}/{model} {SHORT}"
    MAIN.append((f"{kind}, kernels nf4 bf16", f"{MODEL} {NF4}", HALF, 5e-2, "triton bitsandbytes card"))
    MORE.append((f"{kind}, kernels fp32", MODEL, f"{FP32} --speed.kernels triton", 1e-4, "triton card"))
    MORE.append((f"{kind}, torch fp32", MODEL, f"{FP32} --speed.kernels torch", 1e-4, ""))
MXFP4, FP8 = (f"--model.name {{scratch}}/{name} {SHORT}" for name in ("mxfp4", "fp8"))
MORE += [
    ("stored in mxfp4, torch fp32", MXFP4, f"{FP32} --speed.kernels torch", 1e-4, ""),
    ("stored in mxfp4, kernels bf16", MXFP4, HALF, 5e-2, "triton card"),
    ("stored in fp8, fsdp offload", FP8, f"{FP32} --backend fsdp --fsdp.cpu-offload", 1e-4, ""),
    ("stored in fp8, nf4 bf16", f"{FP8} {NF4}", BF16, 5e-2, "bitsandbytes"),
]
REAL_SHAPES = ["llama-3.1-8b", "qwen3-30b-a3b", "gpt-oss-20b", "qwen3.5-0.8b"]


class Checks:
    """`main` and `more` give each check as its name, what it needs, and a function that returns figures or None."""

    def __init__(self, scratch, device):
        self.scratch, self.device, self.references = scratch, device, {}
        transformers.logging.disable_progress_bar()
        for name in ("llama", "gemma3", *KINDS.values()):
            helpers.save_model(name, scratch / name)
        in_mxfp4(scratch / "gpt_oss", scratch / "mxfp4")
        in_fp8(scratch / "qwen3_moe", scratch / "fp8", [16, 16])
        helpers.save_adapter(scratch / "llama", scratch / "adapter")
        helpers.write_rows(scratch / "tiny.jsonl", helpers.uneven_chats(60))

    def machine(self):
        def describe():
            packages = [name for name in ("torch", "triton", "bitsandbytes") if importlib.util.find_spec(name)]
            card = torch.cuda.get_device_name() if self.device == "cuda" else "a rehearsal on a CPU"
            return {"device": card} | {name: importlib.metadata.version(name) for name in packages}

        return "machine", "", describe

    def main(self):
        return [
            *(
                (f"start-up checks at {name}", "card triton bitsandbytes", functools.partial(self.start_up, name))
                for name in REAL_SHAPES
            ),
            *self.curves(MAIN),
            ("sdpa in blocks", "card", self.sdpa_in_blocks),
            ("generation", "", self.generation),
            ("generation in bf16", "bf16", self.generation_in_bf16),
            ("groups from graphs, on 4-bit codes", "card bf16 bitsandbytes", self.groups_from_graphs),
            ("resume", "", self.resume),
            ("dpo", "", functools.partial(self.objective, "dpo", BF16, 1e-1)),
            ("dpo with graphs", "flash", functools.partial(self.objective, "dpo", GRAPHS, 1e-1)),
            ("grpo", "", functools.partial(self.objective, "grpo", FP32, 1e-2)),  # bf16 would sample other tokens
            ("no waiting for the card inside a pass", "flash triton", self.no_waiting),
            *self.for_each_kind("no waiting", "flash triton", self.no_waiting),
            ("offloading large inputs", "card", self.offloading),
            ("past 2^31 elements", "card triton", self.huge),
        ]

    def more(self):
        return [
            *self.curves(MORE),
            *self.for_each_kind("generation", "", self.generation),
            ("8-bit optimizer resumes exactly", "bitsandbytes", self.exact_resume),
            ("two ranks on one card", "flash", self.two_ranks_on_one_card),
            ("two ranks over NCCL", "two-cards", self.two_ranks),
        ]

    def curves(self, table):
        return [(name, needs, functools.partial(self.curve, *check)) for name, *check, needs in table]

    def for_each_kind(self, name, needs, check):
        return [(f"{kind}, {name}", needs, functools.partial(check, model)) for kind, model in KINDS.items()]

    def flags(self, *more):
        text = "--model.name {scratch}/llama --model.adapter {scratch}/adapter --data.path {scratch}/tiny.jsonl"
        text += " --max-steps 6 --micro-tokens 300 --batch-size 8 --optim.schedule constant --optim.warmup 0"
        return [word.format(scratch=self.scratch) for word in " ".join([text, *more]).split()]

    def train(self, flags, folder):
        with contextlib.redirect_stdout(io.StringIO()) as said:
            run = helpers.train_here(*flags, "--output-dir", self.scratch / folder)
        fallbacks = [line for line in said.getvalue().splitlines() if "failed its check" in line]
        assert not fallbacks, fallbacks  # its curve would be right, and prove nothing about the kernel
        if "cuda_graphs" in flags:
            assert helpers.result(run)["cuda_graphs"]["replayed_passes"]
        return run

    def compare(self, run, flags, tolerance, names=("loss", "grad_norm", "val_loss")):
        """Call it after the card's run, which starts the process group: that must have NCCL."""
        key = tuple(map(str, flags))
        if key not in self.references:
            folder = f"reference-{len(self.references)}"
            self.references[key] = self.train([*flags, *PLAIN.split(), "--fresh"], folder)
        for name in names:
            found = np.array(helpers.curve(run, name), float)
            expected = np.array(helpers.curve(self.references[key], name))
            counted = np.isfinite(found) if helpers.curve(run, "loss_scale") else np.full(len(found), True)
            assert counted[-1], f"{name} never became finite"
            np.testing.assert_allclose(found[counted], expected[counted], rtol=tolerance, err_msg=name)
        return {name: helpers.result(run)["chosen"][name] for name in ("attention", "triton_kernels")}

    def curve(self, shared, own, tolerance):
        run = self.train(self.flags(shared, own, f"--device {self.device} --fresh"), "run")
        return self.compare(run, self.flags(shared), tolerance)

    def resume(self):
        flags = self.flags(FP32, f"--device {self.device}")
        self.train([*flags, "--max-steps", 3], "resumed")
        return self.compare(self.train(flags, "resumed"), self.flags(), 1e-4, ("loss", "grad_norm"))

    def exact_resume(self):
        flags = self.flags(FP32, f"--device {self.device} --deterministic --optim.type adamw8bit")
        flags += ["--model.adapter", None, "--lora.r", 64]  # large enough to be kept in 8 bits
        self.train([*flags, "--max-steps", 3], "8-bit-resumed")
        found, expected = (self.train(flags, folder) for folder in ("8-bit-resumed", "8-bit"))
        torch.testing.assert_close(helpers.adapter_weights(found), helpers.adapter_weights(expected), atol=0, rtol=0)

    def objective(self, task, precision, tolerance):
        flags = [*self.flags(), *task_flags(task, self.scratch), "--max-steps", 2, "--optim.lr", 1e-4]
        run = self.train([*flags, *precision.split(), "--device", self.device], task)
        return self.compare(run, flags, tolerance, ("grad_norm", "tokens"))

    def two_ranks(self):
        backends = ["ddp", "fsdp"]
        if importlib.util.find_spec("deepspeed"):
            backends.append("deepspeed --deepspeed.stage 3")
        self.on_two_ranks("many_runs.py", {f"{FP32} --backend {name}": 1e-4 for name in backends})

    def two_ranks_on_one_card(self):
        self.on_two_ranks("one_card.py", {FP32: 1e-4, GRAPHS: 5e-2})

    def on_two_ranks(self, script, tolerances):
        plan = [self.flags(own, f"--fresh --output-dir {{scratch}}/ranks-{n}") for n, own in enumerate(tolerances)]
        (self.scratch / "plan.json").write_text(json.dumps(plan))
        done = helpers.torchrun(2, helpers.ROOT / "tests" / script, self.scratch / "plan.json")
        assert done.returncode == 0, done.stdout[-3000:]
        for flags, tolerance in zip(plan, tolerances.values(), strict=True):
            self.compare(flags[-1], self.flags(), tolerance)

    def adapted(self, name, **options):
        adapter = self.scratch / "adapter"
        if name != "llama":
            flags = self.flags(f"--model.name {{scratch}}/{name} --model.adapter None --max-steps 1 --batch-size 1")
            adapter = (
                self.train([*flags, "--device", self.device, "--speed.kernels", "torch"], f"of-{name}") / "adapter"
            )
        return helpers.our_model(self.scratch / name, adapter, **options)

    def with_kernels(self, name="llama", **options):
        model = self.adapted(name, **options).to(self.device)
        if importlib.util.find_spec("triton") and (self.device == "cuda" or name == "llama"):  # interpreting is slow
            tuning.use_kernels(model, frozenset(self.suitable_kernels(model)))
        return model

    def suitable_kernels(self, model):
        device = torch.device(self.device)
        return [name for name in tuning.useful_kernels(model) if checks.suits(name, device, model.dtype)]

    def generation(self, name="llama"):
        plain = self.adapted(name, fast=False, attention="eager")
        prompts = [row.tokens.tolist() for row in helpers.random_examples([5, 40, 17])]
        found = list(generate(self.with_kernels(name), plain.shape, prompts, 8, [], torch.device(self.device)))
        assert found == list(generate(plain, plain.shape, prompts, 8, [], helpers.CPU))

    def groups_from_graphs(self):
        plain = self.adapted("llama", nf4=True, fast=False, attention="eager")
        model = self.with_kernels(nf4=True, dtype=torch.bfloat16, attention="sdpa")
        for layer in lora.linears(dict(model.named_modules())).values():
            layer.decode_by("codes")
        prompts = [row.tokens.tolist() for row in helpers.random_examples([5, 40, 17, 9]) for _ in range(4)]
        limits = [3 + 7 * number % 30 for number in range(len(prompts))]

        def logits_of(model, device):
            seen = []

            def choose(logits, rows):
                seen.append(logits.cpu())
                return torch.tensor(rows) + len(seen)

            decoding = Decoding(model, plain.shape, prompts, limits, [], device, choose, at_a_time=12)
            while not decoding.is_done():
                decoding.advance()
            return {"logits": torch.cat(seen)}

        failures = []
        replayer = TokenReplayer(model, torch.bfloat16, failures.append)
        helpers.assert_close(logits_of(replayer, torch.device(self.device)), logits_of(plain, helpers.CPU), 5e-2)
        assert not failures

    def generation_in_bf16(self):
        """By the logits: of two tokens that are nearly as likely, bf16 may take the other."""
        plain = self.adapted("llama", fast=False, attention="eager")
        model = self.with_kernels(dtype=torch.bfloat16, attention="flash" if self.device == "cuda" else "sdpa")
        prompts = [row.tokens.tolist() for row in helpers.random_examples([5, 40, 17])]

        def logits_of(model, device):
            seen = []

            def choose(logits, rows):
                seen.append(logits.cpu())
                return torch.tensor(rows) + 10 * len(seen)

            list(decode(model, plain.shape, prompts, 8, [], device, choose))
            return {"logits": torch.cat(seen)}

        helpers.assert_close(logits_of(model, torch.device(self.device)), logits_of(plain, helpers.CPU), 5e-2)

    def no_waiting(self, name="llama"):
        model = self.with_kernels(name, dtype=torch.bfloat16, attention="flash")
        self.runs_without_waiting(model)
        model.configure(dtype=torch.bfloat16, fast=True, attention="flash", checkpoint_layers=99)
        model.configure_long_rows(tile_tokens=64, offloaded_layers=99)
        self.runs_without_waiting(model)

    def runs_without_waiting(self, model):
        rows = helpers.random_examples([9, 30, 5], prefix=90)
        batch = data.pack(rows, model.shape.can_share_prefix(200)).to(torch.device("cuda", 0))
        model(batch).sum().backward()  # which compiles the kernels
        torch.cuda.set_sync_debug_mode("error")
        try:
            model(batch).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    def offloading(self):
        """Copies of many pieces, which take long enough that a missing wait would show."""
        rows = helpers.random_examples([500] * 1000)
        batch = data.pack(rows).to(torch.device("cuda", 0))
        found = []
        for offloaded_layers in (0, 99, 99):  # the last finds used memory on both sides
            model = self.adapted("llama", checkpoint_layers=99).to(self.device)
            model.configure_long_rows(tile_tokens=2**16, offloaded_layers=offloaded_layers)
            found.append(helpers.gradients(model, batch))
            helpers.assert_close(found[-1], found[0])

    def start_up(self, name):
        """Returns the seconds that each check takes, compiling included."""
        has_bf16, seconds = torch.cuda.is_bf16_supported(False), {}
        device, dtype = torch.device("cuda", 0), torch.bfloat16 if has_bf16 else torch.float16
        model = trace.weightless_model(*trace.run_of(trace.Trace(helpers.shape_file(name), quant="nf4")))
        for kernel, cases in tuning.wanted_kernels(model).items():
            if checks.suits(kernel, device, dtype) and (has_bf16 or kernel != "flash"):
                started = time.perf_counter()
                for sizes in cases:
                    checks.check(kernel, checks.Shapes(device, dtype, **sizes))
                seconds[kernel] = round(time.perf_counter() - started, 1)
        return seconds

    def sdpa_in_blocks(self):
        for dtype, size in itertools.product((torch.float32, torch.float16, torch.bfloat16), (64, 100, 512)):
            sizes = {"heads": 8, "kv_heads": 2, "head_size": size, "sinks": size == 64}
            checks.check_sdpa_in_blocks(checks.Shapes(torch.device("cuda", 0), dtype, **sizes))

    def huge(self):
        x = torch.randn(2**19 + 8, 4096, device="cuda", dtype=torch.float16)
        norm = fused.TritonRmsNorm(1e-5)
        for operation in (lambda rows: norm.forward(rows, x[0]), lambda rows: fused.triton_swiglu.forward(rows, rows)):
            assert torch.equal(operation(x)[-8:], operation(x[-8:]))
