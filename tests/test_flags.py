"""Every flag has an effect: two runs that differ in it alone leave something different behind."""

import collections
import contextlib
import dataclasses
import io
import itertools
import json
import re
import shlex
from pathlib import Path

import pytest
import torch

from loratrain import InputError
from loratrain.config import Config
from loratrain.config_keys import flatten, name_of
from loratrain.plugins import Plugin, Task
from loratrain.plugins._finding import built_in, load
from loratrain.plugins.trackers._tracker import Tracker

import helpers
from helpers import ROOT, write_rows
from objectives import task_flags

# Under the flags before the colon, each setting after it is tried alone.
TRIED = """
: batch_size=3 max_steps=2 precision=bf16 seed=1 eval_every=1 save_every=1 log_every=2 without=report
: tile_tokens=9
: micro_tokens=9 checkpoint_layers=1 device=cuda model.revision=main model.adapter={adapter} model.name={qwen3}
: lora.r=2 lora.alpha=4 lora.dropout=0.5 lora.targets=q_proj lora.rslora=true lora.full_modules=norm lora.tokens=<x>
: lora.chat_tokens=true quant.type=nf4 optim.lr=0.1 optim.schedule=linear optim.warmup=0.9 optim.clip=1e-9
: optim.weight_decay=9 optim.beta1=0.1 optim.beta2=0.1 optim.eps=1 speed.threads=2 speed.attention=eager
: speed.kernels=triton model.rope_factor=4
: lora.dora=true lora.plus=4 optim.type=muon
optim.type=muon: optim.momentum=0.5
data.path=[pairs.csv,splits/test.jsonl]: data.weights=[1,3]
task=pretrain data.max_length=100 max_steps=None: pretrain.keep_rest=true
: data.max_length=30 data.max_samples=9 data.shuffle=false data.seed=1 data.chat_template=llama3 data.system=yes
: data.stream=true data.val_path=pairs.csv data.test_path=pairs.csv data.path=pairs.csv split.val=0.5 split.test=0.5
: export.what=both export.gguf=f16 memory.limit_gb=0.01 clock.save_minutes=1e-9 clock.limit_minutes=1e-9
lora.r=0: optim.type=adamw8bit export.dtype=fp16
max_steps=None: epochs=0.3
quant.type=nf4: quant.double=false quant.compute_dtype=bf16
model.name=None scratch.width=16 scratch.layers=1: scratch.width=32 scratch.heads=1 scratch.layers=2 scratch.length=99
model.name=None scratch.width=16 scratch.layers=1: scratch.vocabulary=512 data.tokenizer={llama}
data.path=pairs.csv: data.format=text data.columns.input=other data.columns.target=other data.columns.system=other
data.path=pairs.csv: data.template={{other}} data.response_template={{other}} data.file_type=lines data.encoding=cp1251
data.path=pairs.csv split.val=0.5: split.stratify=size
data.path=pairs.csv split.val=0.5 split.stratify=size: split.bins=2
data.chat_template={options}: data.chat_options=mood=glad
data.val_path=splits: data.val_split=test
data.test_path=splits: data.test_split=validation
plugins=samples samples.prompts=cat: samples.system=dog samples.prompts=dog samples.max_tokens=1
plugins=early_stop eval_every=1 early_stop.patience=1: early_stop.mode=max early_stop.min_gain=9 early_stop.metric=lr
plugins=folder_store folder_store.path=.: folder_store.run_name=other folder_store.final=false
task=dpo: dpo.beta=1 dpo.label_smoothing=0.3 dpo.loss=ipo dpo.loss=simpo dpo.loss=orpo
task=dpo dpo.loss=simpo: dpo.simpo_gamma=2
task=kto: kto.beta=1 kto.desirable_weight=2 kto.undesirable_weight=2
task=regression: regression.scaling=standard regression.scaling=none
task=dpo data.path=pairs.csv data.columns.chosen=response data.columns.rejected=text: data.columns.chosen=other
task=dpo data.path=pairs.csv data.columns.chosen=response data.columns.rejected=text: data.columns.rejected=other
task=classification: classification.label_smoothing=0.3 data.columns.label=size
task=distill: distill.teacher={qwen3} distill.quant=nf4 distill.loss=reverse_kl distill.temperature=2
task=distill distill.loss=jsd: distill.beta=0.1 distill.answers=student
task=distill distill.answers=student distill.max_tokens=9: distill.max_tokens=3
task=grpo: grpo.samples=2 grpo.max_tokens=3 grpo.temperature=2 grpo.passes=1 grpo.clip=1e-6 grpo.kl=1 grpo.scale=false
task=grpo: grpo.loss=grpo grpo.loss=dr_grpo grpo.loss=gspo grpo.mask_truncated=true grpo.kl_correction=true
task=grpo: grpo.clip_high=1e-6 grpo.minibatches=2
task=ppo: ppo.clip_high=1e-6 ppo.minibatches=2
task=ppo: ppo.samples=2 ppo.max_tokens=3 ppo.temperature=2 ppo.passes=1 ppo.clip=1e-6 ppo.kl=1 ppo.value_weight=9
"""
# These leave the numbers alone, and change what is computed on the way.
COMPUTED = """
: speed.fused=false speed.share_prefix=false backend=fsdp
task=grpo: grpo.at_a_time=1
task=ppo: ppo.at_a_time=1
task=distill distill.answers=student distill.max_tokens=9: distill.at_a_time=1
"""
CASES = [
    (line.partition(": ")[0], setting, table is COMPUTED)
    for table in (TRIED, COMPUTED)
    for line in table.strip().splitlines()
    for setting in line.partition(": ")[2].split()
]
# Only a hosted service could show these, so it is only checked that they are read.
FOR_A_SERVICE = (
    r"(wandb|wandb_store|comet)\.(project|entity|group|tags|workspace)|hub\.(repo|public)|s3\.(endpoint|region)"
)
FOR_A_SERVICE += r"|mlflow\.experiment|email\.sender|tensorboard\.dir"


@pytest.fixture(scope="module")
def traces(tmp_path_factory, talker, models, chats):
    folder, numbers, known = tmp_path_factory.mktemp("flags"), itertools.count(), {}
    rows = "".join(f"café {n},the cat {n},a dog {n % 7},{n % 9}\n" for n in range(30))
    (folder / "pairs.csv").write_text(f"prompt,response,other,size,text\n{rows.replace(chr(10), ',tree' + chr(10))}")
    (folder / "splits").mkdir()
    for number, split in enumerate(("validation", "test")):
        write_rows(folder / "splits" / f"{split}.jsonl", helpers.uneven_chats(50)[41 + 3 * number :][:3])
    names = {"llama": talker, "qwen3": models("qwen3"), "adapter": helpers.save_adapter(talker, folder / "adapter")}
    names["options"] = folder / "options.jinja"
    names["options"].write_text("{{ mood }}{% for turn in messages %}{{ turn.content }}</s>{% endfor %}")

    def trace(settings, with_operations):
        if (settings, with_operations) in known:
            return known[settings, with_operations]
        task = re.search(r"task=(\w+)", settings)
        flags = task_flags(task[1], folder) if task else ["--data.path", chats, "--batch-size", 4, "--optim.lr", 0.01]
        flags += ["--model.name", talker, "--max-steps", 4, "--output-dir", run := Path(f"run-{next(numbers)}")]
        said, profile = io.StringIO(), torch.profiler.profile()
        with contextlib.chdir(folder), contextlib.redirect_stdout(said):
            try:
                with profile if with_operations else contextlib.nullcontext():
                    helpers.train_here(*flags, *shlex.split(settings.format(**names)))
            except InputError as error:
                assert not re.search("Unknown|must be", str(error))
                return "refused"
            finally:
                torch.set_num_threads(1)
            found = {name: helpers.curve(run, name) for name in ("step", "loss", "grad_norm", "val_loss", "tokens")}
            found["result"] = {key: helpers.result(run).get(key) for key in ("status", "chosen", "test", "samples")}
            found["result"]["chosen"].pop("estimated_peak_bytes")  # which counts this process's own memory
            found["files"] = sorted(str(path.relative_to(run)) for path in run.rglob("*"))
            found["sizes"] = [path.stat().st_size for path in sorted(run.glob("*/*.safetensors"))]
            found["stored"] = json.dumps(helpers.result(run).get("stored")).replace(run.name, "")
        found["lines"] = said.getvalue().count("tokens/s")
        found["operations"] = with_operations and collections.Counter(event.name for event in profile.events())
        return known.setdefault((settings, with_operations), found)

    return trace


@pytest.mark.soak
@pytest.mark.parametrize(("context", "setting", "with_operations"), CASES)
def test_it_changes_the_run(traces, context, setting, with_operations):
    before = traces(context, with_operations)
    assert before != "refused"
    after = traces(f"{context} {setting}", with_operations)
    assert after != before
    assert (after == "refused") == setting.startswith(("device", "model.revision", "memory"))


@pytest.mark.soak
@pytest.mark.parametrize("with_operations", [False, True])
def test_a_setting_without_effect_would_be_noticed(traces, with_operations):
    traces("notes=warm", with_operations)
    assert traces("notes=a", with_operations) == traces("notes=b", with_operations)


def test_every_flag_is_tried_here_or_by_a_test_of_its_own():
    """A flag that several plugins inherit needs to be tried with one of them."""
    spellings = {key: [key] for key in flatten(Config())}
    inherited = collections.defaultdict(list)
    for kind in (Plugin, Task):
        for name in built_in(kind):
            for spec in dataclasses.fields(load(name, kind)):
                inherited[id(spec)].append(key := f"{name}.{name_of(spec)}")
                spellings[key] = inherited[id(spec)]
    for spec in dataclasses.fields(Tracker):
        inherited[id(spec)].append(f"diary.{spec.name}")  # the tracker in test_trackers.py
    tests = " ".join(path.read_text() for path in (ROOT / "tests").glob("*.py")).replace("-", "_")
    tests = tests.replace(".no_", ".")
    untried = [
        key for key, names in spellings.items() if not any(re.search(rf"{re.escape(x)}\b", tests) for x in names)
    ]
    for key in untried:
        plugin, _, name = key.partition(".")
        assert re.fullmatch(FOR_A_SERVICE, key), " ".join(untried)
        assert f"self.{name}" in built_in(Plugin)[plugin].read_text()
