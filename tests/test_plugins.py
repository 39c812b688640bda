"""Dropped-in files, their flags and their hooks."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from loratrain import InputError
from loratrain.arguments import parse
from loratrain.plugins import HOOKS, Hooks, Run

from helpers import CPU, ROOT, adapter_weights, curve, result, saved_steps, train_here

HEADER = "from dataclasses import dataclass\nfrom loratrain.plugins import HOOKS, Plugin\n"


def plugin(path, body):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(
        f"{HEADER}@dataclass\nclass Mine(Plugin):\n" + "".join(f"    {line}\n" for line in body.splitlines())
    )
    return path


def test_the_plugin_in_the_docs_stops_a_run(tiny):
    Path("stop_at.py").write_text(
        re.search(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    )
    assert result(train_here(*tiny, "--plugins", "./stop_at.py"))["status"] == "finished"
    run = train_here(*tiny, "--plugins", "./stop_at.py", "--stop-at.loss", 100, "--fresh")
    assert (result(run)["status"], result(run)["step"]) == ("early_stopped", 1)
    assert (run / "adapter" / "adapter_model.safetensors").exists()


def test_the_task_in_the_docs_trains_with_a_flag_of_its_own(tiny):
    Path("focal.py").write_text(
        re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    )
    plain = curve(train_here(*tiny), "loss")
    assert curve(train_here(*tiny, "--fresh", "--task", "./focal.py", "--focal.gamma", 0), "loss") == plain
    run = train_here(*tiny, "--fresh", "--task", "./focal.py")
    assert curve(run, "loss")[0] < curve(run, "cross_entropy")[0] == plain[0]


def test_hooks_come_in_order_and_a_plugin_can_ask_for_a_save(tiny):
    Path("spy.py").write_text(
        f"{HEADER}class Spy(Plugin):\n    pass\n"
        "def spy(hook):\n"
        "    def record(self, run, *rest):\n"
        "        print(f'{hook}:{run.step}', file=open('seen', 'a'))\n"
        "        if hook in ('on_save', 'on_export'):\n"
        "            assert (rest[0] / 'adapter_model.safetensors').exists()\n"
        "        if hook == 'on_step' and run.step == 1:\n"
        "            run.request_save()\n"
        "    return record\n"
        "for hook in HOOKS:\n    setattr(Spy, hook, spy(hook))\n"
    )
    train_here(*tiny, "--plugins", "spy.py", "--micro-tokens", 9999)
    seen = Path("seen").read_text().split()
    assert [hook.startswith("on_save") for hook in seen[seen.index("on_step:1") :]].count(True) == 2
    assert " ".join(hook for hook in seen if not hook.startswith("on_save")) == (
        "on_setup:0 build_model:0 on_plan:0 on_model:0 build_optimizer:0 on_optimizer:0 on_start:0 "
        "build_metrics:0 on_eval:0 on_pass:0 on_gradients:0 on_step:1 on_pass:1 on_gradients:1 on_step:2 "
        "on_pass:2 on_gradients:2 on_step:3 on_stop:3 build_metrics:3 on_eval:3 choose_export:3 build_export:3 "
        "on_export:3 on_end:3"
    )
    assert saved_steps("run") == [1, 3]


def test_an_error_is_fatal_unless_the_plugin_is_best_effort(tiny, tmp_path, capsys):
    body = "def on_step(self, run, metrics): 1 / 0\ndef on_end(self, run, status): print('ended as', status)"
    with pytest.raises(ZeroDivisionError):
        train_here(*tiny, "--plugins", plugin("strict.py", body))
    assert result(tmp_path / "run")["status"] == "failed"
    assert "ended as failed" in capsys.readouterr().out
    assert len(curve(train_here(*tiny, "--plugins", plugin("lenient.py", f"best_effort = True\n{body}")), "loss")) == 3
    assert capsys.readouterr().err.count("plugin lenient failed") == 1


def test_a_plugin_may_supply_the_network(tiny, llama):
    body = f"def build_model(self, run):\n    import helpers\n    return helpers.our_model({str(llama)!r}, nf4=True)"
    supplied = curve(train_here(*tiny, "--plugins", plugin("network.py", body)), "loss")
    assert supplied == curve(train_here(*tiny, "--quant.type", "nf4", "--fresh"), "loss")
    assert supplied != curve(train_here(*tiny, "--fresh"), "loss")


def test_a_weight_that_could_not_be_saved_may_not_be_trained(tiny):
    thaw = plugin("thaw.py", "def on_model(self, run, model): model.norm.weight.requires_grad_()")
    with pytest.raises(InputError, match=r"norm\.weight trainable"):
        train_here(*tiny, "--plugins", thaw)


def test_a_local_plugin_comes_before_a_built_in_and_may_require_a_flag():
    plugin("plugins/samples.py", "bucket: str\nsizes: tuple[int, ...] = (1,)")
    Path("c.yaml").write_text("plugins: [samples]\nsamples: {sizes: [2, 3]}")
    assert vars(parse(["--config", "c.yaml", "--samples.bucket", "b"]).samples) == {"bucket": "b", "sizes": (2, 3)}
    with pytest.raises(InputError, match=r"--samples\.bucket"):
        parse(["--config", "c.yaml"])


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        ("typo.py", "def on_stepp(self, run, metrics): pass", r"on_stepp is not a hook.*Did you mean on_step\?"),
        ("lora.py", "pass", "--lora, which is taken"),
        ("broken.py", "import absent_package", "line 5: the plugin does not load.*absent_package"),
        ("2fast.py", "pass", "Rename it"),
    ],
)
def test_a_faulty_plugin_is_refused_at_load(name, body, message):
    with pytest.raises(InputError, match=message):
        parse(["--plugins", plugin(name, body)])


def test_without_leaves_a_default_plugin_out(tiny, capsys):
    assert not (train_here(*tiny, "--without", "metrics", "--log-every", 2) / "metrics.jsonl").exists()
    lines = re.findall(
        r"^step (\d)/3  loss [\d.]+  [\d,]+ tokens/s  [\d:]+ left$", capsys.readouterr().out, re.MULTILINE
    )
    assert lines == ["2", "3"]


@pytest.mark.parametrize(
    ("metric", "body"),
    [
        ("val_skill", "def on_eval(self, run, metrics): metrics['val_skill'] = -abs(run.step - 1)"),
        pytest.param(
            "skill", "def on_eval(self, run, metrics): return {'skill': -abs(run.step - 1)}", marks=pytest.mark.slow
        ),
        pytest.param(
            "skill",
            "def on_step(self, run, metrics): return {'skill': run.own_weights()[0].new_tensor(1 - run.step)}",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_metric_that_a_plugin_adds_is_logged_and_chooses_the_best_whatever_the_order(tiny, metric, body):
    flags = ["--plugins", "export_best", "keep_best", "early_stop", plugin("skill.py", body)]
    flags += [word for name in ("export-best", "keep-best", "early-stop") for word in (f"--{name}.metric", metric)]
    run = train_here(*tiny, *flags, "--max-steps", 9, "--eval-every", 1, "--save-every", 1, "--batch-size", 2)
    assert curve(run, metric)[-4:] == [0, -1, -2, -3]
    assert (result(run)["status"], result(run)["exported_step"], saved_steps(run)) == ("early_stopped", 1, [1, 3, 4])
    first = load_file(run / "checkpoints/step-000001/adapter_model.safetensors")
    torch.testing.assert_close(adapter_weights(run), first, atol=0, rtol=0)
    assert json.loads((run / "adapter/loratrain.json").read_text())["metrics"][metric] == 0


def hooks_of(*files):
    config = parse(["--plugins", *files])
    hooks = Hooks(Run(config, Path("run"), 0, 1, CPU, torch.float32, None))
    hooks.plugins = {Path(file).stem: hooks.plugins[Path(file).stem] for file in files}
    return hooks


def test_whatever_a_hook_returns_has_its_effect_or_is_an_error():
    body = "\n".join(f"def {hook}(self, *arguments): return self.answer" for hook in HOOKS)
    hooks = hooks_of(plugin("one.py", body), plugin("two.py", body))
    one, two = hooks.plugins.values()
    one.answer, two.answer = True, None
    for hook in HOOKS:
        hooks.misuse = None
        with pytest.raises(InputError, match=f"plugin one, {hook} returned a value of type bool"):
            hooks(hook, {})
            raise hooks.misuse  # as the loop does, once it has saved
    one.answer = "nowhere"
    for hook in ("choose_export", "build_export"):
        with pytest.raises(InputError, match=f"{hook} returned nowhere"):
            hooks(hook)
    one.answer = str(ROOT / "tests/format-1/run")
    assert hooks("choose_export") == [ROOT / "tests/format-1/run"]
    two.answer = ROOT / "tests/format-1/run/checkpoints/step-000002"
    with pytest.raises(InputError, match="one and two each answer choose_export"):
        hooks("choose_export")
    one.answer, two.answer = torch.nn.Identity(), torch.nn.Identity()
    with pytest.raises(InputError, match="one and two each answer build_model"):
        hooks("build_model")
    two.answer = None
    assert hooks("on_model", one.answer) == [], "the model that it was given"


def test_a_plugin_may_use_its_metrics_as_scratch():
    body = (
        "def on_step(self, run, metrics):\n    metrics.pop('loss')\n    metrics.update(step=0, lr=9, host='a', more=2)"
    )
    metrics = {"step": 5, "loss": 1.0, "lr": 0.1}
    hooks_of(plugin("own.py", body))("on_step", metrics)
    assert metrics == {"step": 5, "loss": 1.0, "lr": 0.1, "more": 2.0}


def test_a_result_that_is_refused_costs_no_step(tiny):
    late = plugin("late.py", "def on_step(self, run, metrics): return 'stop' if run.step == 2 else None")
    with pytest.raises(InputError, match=r"on_step returned a value of type str.*request_stop"):
        train_here(*tiny, "--plugins", late)
    assert (result("run")["status"], saved_steps("run"), Path("run/adapter").exists()) == ("failed", [2], False)


def test_on_pass_gets_each_batch_and_its_sums(tiny):
    body = (
        "loss = 0\ntokens = 0\n"
        "def on_pass(self, run, batch, outputs):\n"
        "    assert not outputs['loss'].requires_grad\n"
        "    self.loss += outputs['loss']\n"
        "    self.tokens += len(batch.targets)\n"
        "def on_step(self, run, metrics):\n"
        "    return {'mean': self.loss / self.tokens}"
    )
    run = train_here(*tiny, "--max-steps", 1, "--micro-tokens", 200, "--plugins", plugin("passes.py", body))
    assert curve(run, "mean") == pytest.approx(curve(run, "loss"))


def test_a_helper_that_has_the_name_of_a_later_hook_is_left_alone():
    helpers = "def build_metrics(self, rows): 1 / 0\ndef build_optimizer(self): 1 / 0\ndef _build_metrics(self): pass"
    hooks = hooks_of(plugin("old.py", helpers), plugin("flagged.py", "build_metrics: bool = True"))
    assert hooks("build_metrics") == hooks("build_optimizer", {}) == []
    assert not hooks.implemented
    assert [notice.partition(" is not called")[0] for notice in hooks.notices()] == [
        "in the plugin old, build_optimizer",
        "in the plugin old, build_metrics",
    ]


def test_built_metrics_get_the_prefix_of_a_validation_and_replace_none():
    hooks = hooks_of(plugin("more.py", "def build_metrics(self, run): return {'a': 1, 'val_b': 2, 'loss': 3}"))
    assert hooks.more_metrics(taken=["val_loss"]) == {"val_a": 1, "val_b": 2}
    assert "plugin more, build_metrics returned a second val_loss" in str(hooks.misuse)
    with pytest.raises(InputError, match="only in on_gradients"):
        hooks.run.get_gradients()
