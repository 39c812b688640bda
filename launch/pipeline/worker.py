"""The steps that run on the machine once loratrain is installed: python -m loratrain.launch.pipeline.worker STEP."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from loratrain import RunError
from loratrain.arguments import parse
from loratrain.config import Config
from loratrain.launch import cli, jobs, node
from loratrain.plugins import Run
from loratrain.plugins.stores._store import Store
from loratrain.prepare.storage import write_json, write_text
from loratrain.redaction import hidden_on_console

REPORT = "test.json"


class Worker:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.job = json.loads((folder / "job.json").read_bytes())
        self.flags = ["--config", str(folder / "settings.yaml")]

    def check(self) -> None:
        """That the GPUs compute, and in which precision."""
        settings = dict(self.job["settings"])
        count = 0
        if settings.get("device") != "cpu" and jobs.cards():
            import torch

            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            for number in range(count):
                card = torch.cuda.get_device_properties(number)
                torch.ones(8, device=f"cuda:{number}").sum().item()
                print(f"GPU {number}: {card.name}, {card.total_memory / 1e9:.0f} GB")
            if count and settings.get("precision") == "bf16" and not torch.cuda.is_bf16_supported(False):
                print("notice: this card has no bf16, so it trains in fp16.")
                settings["precision"] = "fp16"
        if count < self.job["gpus"]:
            remedy = f"To use it as it is, give its provider `gpus: {count}`."
            raise RunError(f"The machine has {count} working GPU(s), and needs {self.job['gpus']}. {remedy}")
        self.write_settings(settings)

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_text(self.folder / "settings.yaml", yaml.safe_dump(settings, allow_unicode=True))

    def train(self) -> None:
        node.main(self.flags, "loratrain pipeline")

    def publish(self) -> None:
        config: Config = parse(self.flags)
        if self.job["settings"]["export.what"] == "both" and not (config.folder() / "model").exists():
            (config.folder() / "result.json").unlink()  # the adapter alone came from the store, so export again
            status = subprocess.run([sys.executable, "-m", __spec__.name, "train"]).returncode
            if status:
                sys.exit(status)
        nothing: Any = None  # no device, dtype or other rank is needed
        run = Run(config, config.folder(), 0, 1, nothing, nothing, nothing, result=jobs.result_in(config.folder()))
        run.step = run.result["step"]
        run.total_steps = run.result["total_steps"]
        store = self.open_store(run)
        self.store_model(run, store, self.job["version"], run.result["status"])
        if self.job["test"]:
            self.store_report(run, store)

    def store_report(self, run: Run, store: Store) -> None:
        """Scores each stored result on the test split, unless an earlier attempt has."""
        name = f"{self.job['version']}-report"
        if store.persist("ask", lambda: store.marker(name)):
            return
        stored = run.result["stored"][store.plugin]
        report = {stored[kind]: self.score(run, store, kind, stored[kind]) for kind in stored.keys() - {"place"}}
        with tempfile.TemporaryDirectory() as scratch:
            write_json(Path(scratch, REPORT), dict(sorted(report.items())))
            store.persist("store the report in", lambda: store.upload(name, Path(scratch), store.id))

    def open_store(self, run: Run) -> Store:
        store: Store = next(iter(run.config.sections(Store).values()))
        store.on_setup(run)
        return store

    def store_model(self, run: Run, store: Store, version: str, status: str) -> None:
        path = run.folder / "adapter" / "adapter_config.json"
        if self.job["base"] and path.exists():  # the adapter names the user's base, not this machine's copy of it
            write_json(path, json.loads(path.read_bytes()) | {"base_model_name_or_path": self.job["base"]})
        store.version = version
        run.result["recipe"] = self.job["recipe"]
        store.publish(run, status)
        shutil.rmtree(store.outbox, ignore_errors=True)

    def score(self, run: Run, store: Store, kind: str, name: str) -> Any:
        """What the store gives back, loaded as a user would load it."""
        from loratrain.launch import evaluate

        with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
            store.persist("read the model from", lambda: store.download(store.marker(name), Path(scratch, kind)))
            shutil.copy(self.folder / "settings.yaml", Path(scratch, "config.yaml"))
            shutil.copy(run.folder / "result.json", scratch)
            base = [f"model.name={run.config.model.name}"] if kind == "adapter" and self.job["base"] else []
            flags = [scratch, *base, "--only", "test", "--output-dir", str(run.folder)]  # which gets any answers
            output = evaluate.score(flags, "loratrain pipeline")
        metrics = {key: value for key, value in output.items() if isinstance(value, int | float)}
        print(f"The stored {name} on the test split: {json.dumps(metrics)}")
        return metrics

    def rescue(self) -> None:
        """On the controller: exports and stores the newest checkpoint, which for an adapter reads no weights."""
        from loratrain import train
        from loratrain.backends.ranks import meet
        from loratrain.plugins import _checkpoints, _setup

        here = {"device": "cpu", "backend": "ddp", "output_dir": str(self.folder / "run")}
        self.write_settings(self.job["settings"] | here)
        run = train.join(parse(self.flags), meet())
        store = self.open_store(run)
        trainer = train.Trainer(run)
        trainer.plan()
        found, _ = _checkpoints.find(run, trainer.folder)
        if not found or not found.state["step"]:
            raise RunError("The store has no checkpoint of this version.")
        trainer.folder.begin(found, _setup.sources(run))
        run.step = found.state["step"]
        run.result = found.state["result"] | run.result
        trainer.hook("build_export", found.path)
        self.store_model(run, store, f"{self.job['version']}-step-{run.step}", "preempted")
        write_json(self.folder / "rescued.json", {"name": store.version})


if __name__ == "__main__":
    with hidden_on_console(), cli.one_message():
        getattr(Worker(Path(os.environ["LORATRAIN_JOB"])), sys.argv[1])()
