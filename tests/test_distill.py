"""--task distill against TRL, transformers and PEFT, and what it refuses."""

import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from trl.experimental.gkd import GKDTrainer
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from loratrain import InputError, data, pretrained
from loratrain.fused.divergence import COPIES_OF_LOGITS, LazyLogits, compare, divergence, divergence_reference
from loratrain.launch.lighthouse import Lighthouse
from loratrain.plugins._direction import lower_is_better
from loratrain.plugins.tasks.distill import Distill

import helpers
from helpers import SIZES, assert_close, command, curve, result, save_adapter, their_model, train_here, write_rows
from objectives import prompts, task_flags

BETAS = {"forward_kl": 0.0, "reverse_kl": 1.0, "jsd": 0.3}
OWN_ANSWERS = ["--distill.answers", "student", "--distill.max-tokens", 8]


# --- The operation ---


def heads(positions=300, vocabulary=2048):
    """More positions than a chunk has."""
    torch.manual_seed(0)
    student = LazyLogits(torch.randn(positions, 16, requires_grad=True), torch.randn(vocabulary, 16) / 2, cap=4.0)
    return student, LazyLogits(torch.randn(positions, 24), torch.randn(vocabulary, 24) / 2, cap=6.0)


def gradients_of(values, weights):
    scales = torch.linspace(0.5, 1.5, len(values))
    return {"values": values.detach()} | dict(enumerate(torch.autograd.grad(values @ scales, weights)))


@pytest.mark.parametrize("beta", BETAS.values())
@pytest.mark.parametrize("head", ["frozen", "trained", "adapted", "padded"])
def test_values_and_gradients_equal_trls_formula(beta, head):
    student, teacher = heads()
    weights = [student.hidden]
    if head == "trained":
        weights.append(student.table.requires_grad_())
    if head == "adapted":
        student.adapter = torch.randn(300, 2, requires_grad=True), torch.randn(2048, 2, requires_grad=True)
        weights += student.adapter
    if head == "padded":
        teacher.table = teacher.table[:2000]

    def logits(lazy):
        product = lazy.hidden @ lazy.table.T + (lazy.adapter[0] @ lazy.adapter[1].T if lazy.adapter else 0)
        return lazy.cap * torch.tanh(product / lazy.cap)[:, : len(teacher.table)]

    theirs = GKDTrainer.generalized_jsd_loss(logits(student), logits(teacher), None, beta, 1.7, "none").sum(-1)
    expected = gradients_of(theirs, weights)
    for ours in (divergence, divergence_reference):
        assert_close(gradients_of(ours(student, teacher, beta, 1.7), weights), expected, 1e-5)


@pytest.mark.parametrize("beta", BETAS.values())
def test_and_those_of_trls_distillation_trainer(beta):
    student, teacher = heads(positions=40)
    weights = [student.hidden, student.table.requires_grad_()]
    caps = {"student_final_logit_softcapping": 4.0, "teacher_final_logit_softcapping": 6.0}
    tensors = student.hidden[None], teacher.hidden[None], student.table, teacher.table, torch.ones(1, 40)
    theirs, *_ = _chunked_divergence_loss(*tensors, beta, temperature=2.0, **caps)
    ours = divergence(student, teacher, beta, 2.0).mean()
    assert_close(gradients_of(ours[None], weights), gradients_of(theirs[None], weights), 1e-5)


class LiveBytes(TorchDispatchMode):
    """The most that the tensors made within it hold at a time."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        output = function(*arguments, **(options or {}))
        if isinstance(output, torch.Tensor):
            storage = output.untyped_storage()
            self.live[torch.multiprocessing.reductions.StorageWeakRef(storage)] = storage.nbytes()
        self.live = {storage: size for storage, size in self.live.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self.live.values()))
        return output


@pytest.mark.parametrize("how", ["frozen", "trained", "validation"])
def test_only_a_chunk_of_the_logits_exists_and_the_plan_knows_how_often(how):
    student, teacher = heads(positions=4 * 256)
    student.table.requires_grad_(how == "trained")
    with LiveBytes() as counted:
        if how == "validation":
            compare(student, teacher, torch.zeros(4 * 256, dtype=torch.long), 0.3, 2.0)
        else:
            divergence(student, teacher, 0.3, 2.0).sum().backward()
    assert COPIES_OF_LOGITS - 3 < counted.peak / (256 * 2048 * 4) <= COPIES_OF_LOGITS


# --- Runs ---


def saved(name, config):
    with mock.patch.dict(helpers.MODELS, {name: lambda: config}):
        helpers.save_model(name, name)
    return name


@pytest.fixture
def flags(talker, models, chats):
    given = ["--task", "distill", "--model.name", talker, "--distill.teacher", models("llama3"), "--data.path", chats]
    return [*given, "--data.max-samples", 10, "--split.val", 0.3, "--batch-size", 4, "--max-steps", 1, "--lora.r", 4]


def their_logits(model, rows):
    return torch.cat([model(torch.tensor(row.tokens).long()[None]).logits[0, :-1][row.scored()] for row in rows])


def trained_on(*flags):
    """The run folder, and the examples of its training passes."""
    examples = []
    with mock.patch.object(Distill, "on_pass", lambda self, run, batch, outputs: examples.extend(batch.examples)):
        return train_here(*flags), examples


@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
@pytest.mark.parametrize(
    ("student", "targets", "teacher", "loss", "more"),
    [
        ("llama", "all-linear", "wide and padded", "forward_kl", []),
        ("granite", ["q_proj", "lm_head"], "adapted", "jsd", []),  # a divisor
        ("gemma4-everything", ["q_proj"], "qwen3_5", "reverse_kl", []),  # a cap, and a teacher that shares no prefix
        ("llama", "all-linear", "gemma4-everything", "jsd", OWN_ANSWERS),
    ],
)
def test_a_step_equals_trl_on_transformers_models(flags, models, student, targets, teacher, loss, more):
    if teacher == "wide and padded":
        teacher = saved("teacher", transformers.Qwen2Config(**SIZES | {"hidden_size": 96, "vocab_size": 448}))
        theirs = their_model(teacher)
    elif teacher == "adapted":
        teacher = save_adapter(models("llama3"), "teacher", target_modules=["v_proj", "lm_head"])
        theirs = peft.PeftModel.from_pretrained(their_model(models("llama3")), teacher)
    else:
        theirs = their_model(teacher := models(teacher))
    adapter = save_adapter(models(student), "adapter", target_modules=targets)
    flags += ["--model.name", models(student), "--model.adapter", adapter, "--distill.teacher", teacher, *more]
    flags += ["--distill.loss", loss, "--distill.beta", 0.3, "--distill.temperature", 1.5]
    with mock.patch("loratrain.plugins.tasks._teacher.TILE_TOKENS", 50):
        run, rows = trained_on(*flags)

    model = peft.PeftModel.from_pretrained(their_model(models(student)), adapter, is_trainable=True)
    with torch.no_grad():
        taught = their_logits(theirs, rows)[:, :400]
    expected = GKDTrainer.generalized_jsd_loss(their_logits(model, rows), taught, None, BETAS[loss], 1.5)
    expected.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters() if weight.requires_grad])
    assert curve(run, "loss") + curve(run, "grad_norm") == pytest.approx([expected.item(), norm.item()], rel=1e-4)

    held_out = list(helpers.prepared(*flags, "--distill.answers", "data", "--data.shuffle").val)
    with torch.no_grad():
        logits, taught = their_logits(model, held_out), their_logits(theirs, held_out)
    expected = {
        "val_loss": GKDTrainer.generalized_jsd_loss(logits, taught[:, :400], None, BETAS[loss], 1.5),
        "val_kl": GKDTrainer.generalized_jsd_loss(logits, taught[:, :400], None, 0.0),
        "val_agreement": (logits.argmax(-1) == taught.argmax(-1)).float().mean(),
        "val_cross_entropy": torch.nn.functional.cross_entropy(logits, data.pack(held_out).targets),
    }
    for name, value in expected.items():
        assert curve(run, name)[0] == pytest.approx(value.item(), rel=1e-4), name
        assert lower_is_better(name) == (name != "val_agreement")


@pytest.mark.parametrize(
    "more", [[], ["--distill.loss", "jsd", "--quant.type", "nf4", "--distill.quant", "nf4", *OWN_ANSWERS]], ids=len
)
def test_a_model_distilled_from_itself_starts_at_0(flags, talker, more):
    run = train_here(*flags, "--distill.teacher", talker, *more)
    assert abs(curve(run, "loss")[0]) < 1e-6
    assert curve(run, "grad_norm")[0] < 1e-4
    assert curve(run, "val_agreement")[0] == 1


@pytest.mark.slow
def test_trained_token_rows_get_the_references_gradients(flags):
    flags += ["--lora.chat-tokens", "--max-steps", 2, "--optim.lr", 0.01]
    fused, plain = (
        train_here(*flags, more, "--output-dir", more[2:]) for more in ("--speed.fused", "--speed.no-fused")
    )
    for name in ("loss", "grad_norm", "val_loss"):
        np.testing.assert_allclose(curve(fused, name), curve(plain, name), rtol=1e-4)


def test_a_student_may_sample_rows_that_the_teachers_table_lacks(flags):
    student = saved("student", transformers.LlamaConfig(**SIZES | {"vocab_size": 800}))
    run, rows = trained_on(*flags, "--model.name", student, *OWN_ANSWERS)
    assert max(row.tokens.max() for row in rows) >= 400
    assert result(run)["status"] == "finished"


@pytest.mark.slow
def test_validation_has_sfts_cross_entropy_whoever_answers(flags, talker, chats):
    held_out = helpers.uneven_chats(45)[40:]
    flags += ["--data.val-path", write_rows("val.jsonl", held_out), "--distill.temperature", 2]
    sft = train_here("--model.name", talker, "--data.path", chats, "--data.val-path", "val.jsonl", "--max-steps", 1)
    expected = pytest.approx(curve(sft, "val_loss")[0], rel=1e-5)
    assert curve(train_here(*flags), "val_cross_entropy")[0] == expected

    write_rows("val.jsonl", [*held_out, *(helpers.chat(row["prompt"]) for row in prompts(3))])
    assert curve(train_here(*flags, *OWN_ANSWERS), "val_cross_entropy")[0] == expected

    flags += ["--data.val-path", write_rows("prompts.jsonl", prompts(3)), "--optim.lr", 0]
    run = train_here(*flags, *OWN_ANSWERS)
    before, after = curve(run, "val_kl")
    assert (before, curve(run, "val_cross_entropy")) == (after, [])


@pytest.mark.slow
def test_eval_gives_the_runs_validation_and_a_run_can_teach(flags, capsys):
    run = train_here(*flags, "--optim.lr", 0.02, "--quant.type", "nf4", "--output-dir", "first")
    scores = json.loads(command(capsys, "eval", run, "--only", "val"))
    for name in ("loss", "kl", "agreement", "cross_entropy"):
        assert scores[name] == pytest.approx(curve(run, f"val_{name}")[-1], rel=1e-4)
    scores = json.loads(command(capsys, "eval", run, "--only", "val", "--distill.teacher", run))
    assert abs(scores["kl"]) < 1e-6  # with its adapter, and in NF4 as it was trained
    with pytest.raises(InputError, match=r"--distill.teacher first/adapter lies where this run writes"):
        train_here(*flags, "--distill.teacher", run, "--output-dir", run, "--fresh")


@pytest.mark.slow
def test_a_stream_of_prompts_resumes_onto_the_same_answers(flags):
    flags += [*OWN_ANSWERS, "--data.stream", "--max-steps", 3, "--optim.lr", 0.01, "--save-every", 2]
    unbroken = train_here(*flags, "--output-dir", "unbroken")
    resumed = train_here(*flags, "--resume", unbroken / "checkpoints" / "step-000002", "--output-dir", "resumed")
    for name in ("loss", "grad_norm", "length"):
        assert curve(resumed, name) == curve(unbroken, name)[2:]


def test_a_resume_needs_the_same_teacher_wherever_it_lies(flags, models):
    flags += ["--distill.teacher", shutil.copytree(models("llama3"), "teacher"), "--output-dir", "run"]
    train_here(*flags)
    adapter = save_adapter("teacher", "adapter")
    for other in (["--distill.teacher", adapter], ["--distill.quant", "int8"]):
        with pytest.raises(InputError, match=f"another run, whose task differs: {other[0]} was"):
            train_here(*flags, *other)
    shutil.copytree(models("qwen3"), "teacher", dirs_exist_ok=True)
    with pytest.raises(InputError, match="another run, whose task differs: the content of a file"):
        train_here(*flags, "--max-steps", 2)
    assert result(train_here(*flags, "--distill.teacher", models("llama3"), "--max-steps", 2))["step"] == 2


@pytest.mark.slow
def test_it_trains_in_bf16_on_a_mixture_with_diloco_and_scores(flags, chats):
    other = write_rows("other.jsonl", [helpers.chat(row["prompt"], row["wanted"]) for row in prompts(10)])
    flags += [*OWN_ANSWERS, "--data.path", chats, other, "--data.weights", 1, 1, "--precision", "bf16"]
    assert "the model's own answers are trained" in "".join(map(str, helpers.prepared(*flags).report))
    flags += ["--plugins", "diloco", "score", "--score.max-tokens", 2, "--diloco.min-replicas", 1]
    with Lighthouse("127.0.0.1:0").serving() as address:
        run = train_here(*flags, "--diloco.lighthouse", address)
    assert result(run)["status"] == "finished"
    assert sum("cross_entropy" in name for name in result(run)["last"]) == 3  # of each source, and of both


def edited(folder, file, change):
    shutil.copytree(folder, "edited")
    settings = json.loads(Path("edited", file).read_text())
    change(settings)
    Path("edited", file).write_text(json.dumps(settings))
    return ["--distill.teacher", "edited"]


def swap_two_ids(tokenizer):
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]


REFUSED = {
    "There is no teacher": lambda _: ["--distill.teacher", "None"],
    "--distill.teacher ./nowhere can't be read": lambda _: ["--distill.teacher", "./nowhere"],
    r"another vocabulary: 2 token\(s\) differ. For one, 'a'": lambda at: edited(at, "tokenizer.json", swap_two_ids),
    "can't be read: --distill.revision v2": lambda _: ["--distill.revision", "v2"],  # of a folder
    "'<new>' is .* in the student's, and missing": lambda _: ["--lora.tokens", "<new>"],
    "the transformers plugin brings a network": lambda _: ["--plugins", "transformers"],
    "no built-in family": lambda at: edited(at, "config.json", lambda config: config.update(model_type="gpt_neox")),
    "Add --data.max-length 64": lambda at: edited(at, "config.json", lambda x: x.update(max_position_embeddings=64)),
    "is a classifier": lambda at: edited(
        at, "config.json", lambda config: config.update(architectures=["LlamaForSequenceClassification"])
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_does_not_suit_is_refused_before_any_weight_is_read(flags, llama, message):
    with mock.patch.object(pretrained, "materialise", None), pytest.raises(InputError, match=message):
        train_here(*flags, *REFUSED[message](llama), "--output-dir", "run")
    assert not Path("run").exists()


def test_settings_without_effect_get_a_notice(flags, capsys):
    with pytest.raises(InputError, match=r"What would help: .*--distill.quant nf4"):
        train_here(*flags, "--distill.beta", 0.1, "--distill.at-a-time", 2, "--memory.limit-gb", 0.01)
    said = capsys.readouterr().out
    assert "--distill.beta has no effect" in said
    assert "--distill.at-a-time has no effect" in said


@pytest.mark.slow
def test_the_plan_reserves_a_teacher_of_which_it_has_only_the_config(capsys):
    Path("8b").mkdir()
    shutil.copy(helpers.shape_file("llama-3.1-8b"), "8b/config.json")
    flags = ["--task", "distill", "--model.name", "8b", "--distill.teacher", "8b", "--card", "h100", "--json"]
    dense, small = (json.loads(command(capsys, "plan", *flags, "--distill.quant", x))["bytes"] for x in ("none", "nf4"))
    assert 2 * 8.03e9 < dense["reserved"] < 2 * 8.03e9 + 4e9
    assert dense["reserved"] - small["reserved"] == pytest.approx(6.98e9 * (2 - 4.127 / 8), rel=0.01)


# --- On ranks ---

ZERO3 = "--backend deepspeed --deepspeed.config zero3.json"
VARIANTS = {
    "nf4": "--quant.type nf4 --distill.quant nf4",
    "own answers": "--distill.answers student --distill.max-tokens 6 --distill.loss reverse_kl",
    "all weights": "--lora.r 0 --optim.lr 1e-3 --optim.eps 1e-5 --distill.loss jsd",
    "head adapter": "--model.adapter adapter --batch-size 1",  # and a rank with no row
}
LAYOUTS = [(variant, layout) for variant in VARIANTS for layout in ("--backend fsdp", ZERO3)]
LAYOUTS += [("own answers", "--backend ddp"), ("nf4", "--context-parallel 2")]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|tie_word_embeddings)")
def test_two_ranks_equal_one_process_and_resume_its_checkpoint(talker):
    zero3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
    Path("zero3.json").write_text(json.dumps({"zero_optimization": zero3}))
    save_adapter(talker, "adapter", target_modules=["q_proj", "lm_head"])
    common = [*task_flags("distill"), "--model.name", talker, "--max-steps", 3, "--save-every", 2]
    flags = {variant: [*common, *more.split()] for variant, more in VARIANTS.items()}
    for variant in VARIANTS:
        train_here(*flags[variant], "--micro-tokens", 9999, "--output-dir", variant)

    cases = [*LAYOUTS, ("nf4", f"{ZERO3} --resume nf4/checkpoints/step-000002")]
    runs = [
        [*flags[variant], *layout.split(), "--micro-tokens", 60, "--output-dir", f"run-{number}"]
        for number, (variant, layout) in enumerate(cases)
    ]
    helpers.many_runs(2, Path.cwd(), runs)
    for number, (variant, layout) in enumerate(cases):
        for name in ("loss", "grad_norm", "val_loss", "val_cross_entropy", "tokens"):
            expected = curve(variant, name)[-1:] if "--resume" in layout else curve(variant, name)
            np.testing.assert_allclose(curve(f"run-{number}", name), expected, rtol=1e-4, err_msg=f"{variant} {layout}")
