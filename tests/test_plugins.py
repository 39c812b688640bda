"""Dropped-in files, their flags and their hooks."""

import re
from pathlib import Path

import pytest

from loratrain import InputError
from loratrain.config import parse

from helpers import ROOT, curve, result, saved_steps, train_here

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
    train_here(*tiny, "--plugins", "spy.py")
    seen = Path("seen").read_text().split()
    assert [hook.startswith("on_save") for hook in seen[seen.index("on_step:1") :]].count(True) == 2
    assert " ".join(hook for hook in seen if not hook.startswith("on_save")) == (
        "on_setup:0 build_model:0 on_plan:0 on_model:0 on_optimizer:0 on_start:0 on_eval:0 on_step:1 on_step:2 "
        "on_step:3 on_stop:3 on_eval:3 choose_export:3 build_export:3 on_export:3 on_end:3"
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
