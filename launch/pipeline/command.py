"""`loratrain pipeline MANIFEST`: fetch, validate, split, train, store, test, tag, tell.

The store and git say what is done, so a pipeline that is run again, here or elsewhere, goes on where it was.
"""

import functools
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError, Preempted, RunError
from loratrain.checkpoint.ownership import refuse_foreign
from loratrain.launch import jobs
from loratrain.launch.pipeline import cleanup, gate
from loratrain.launch.pipeline import manifest as manifests
from loratrain.launch.pipeline.bundle import Bundle, check_files
from loratrain.launch.pipeline.machines import Machines, say
from loratrain.launch.pipeline.plan import show_plan
from loratrain.launch.pipeline.state import State, controlling
from loratrain.launch.pipeline.tagging import Tagger
from loratrain.launch.pipeline.worker import REPORT
from loratrain.launch.providers import Machine
from loratrain.launch.providers.local import Local
from loratrain.plugins._services import SUCCESSES, Result, final_metrics, redacted
from loratrain.plugins.notify._notifier import EVENTS, Message, Notifier, describe_error
from loratrain.plugins.stores._uploads import stored_checkpoints
from loratrain.prepare.dataset import prepare
from loratrain.prepare.storage import write_json
from loratrain.redaction import in_each_text

TRAINED_FILES = ("checkpoints", "adapter", "model", "metrics.jsonl", "report.html", "config.yaml", "result.json")


def main(argv: Sequence[str], prog: str) -> None:
    manifest = manifests.read(argv, prog)
    check_files(manifest)
    if manifest.dry_run:
        validate(manifest)
        show_plan(manifest)
    elif manifest.check:
        validate(manifest)
        say(f"{manifest.name}: the manifest and the data are sound.")
    else:
        _run(manifest)


def _run(manifest: manifests.Manifest) -> None:
    folder = manifest.folder()
    refuse_foreign(folder)
    try:
        (folder / "pipeline").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None
    with controlling(folder, patience=1) as is_alone:
        if not is_alone:
            raise InputError(f"Another pipeline is running in {folder}. `loratrain status` shows how far it is.")
        orphans = {machine.name for machine in Machine.of_run(folder)}  # of a controller that was killed
        try:
            for notifier in manifest.sections(Notifier).values():
                notifier.check()
            for provider in manifest.providers().values():
                provider.check()
            Pipeline(manifest)()
        finally:  # also if this start is refused
            for machine in Machine.of_run(folder):
                if machine.name in orphans:
                    cleanup.release(machine, State.read(folder))


def validate(manifest: manifests.Manifest) -> str:
    """Fetches, tokenises and splits the data. Returns the recipe."""
    for notice in manifest.notices():
        say(f"notice: {notice}")
    conditions = gate.conditions(manifest.output.gate, manifest.output.test)
    dataset = prepare(manifest)
    say("\n".join(dataset.report))
    if manifest.output.test and not dataset.test:
        raise InputError("No rows are held out for the test. Raise split.test, or set output.test to false.")
    gate.check_plan(conditions, manifest, manifest.output.test, has_validation=bool(dataset.val))
    return manifest.recipe(dataset.fingerprint())


def _state_to_go_on_from(manifest: manifests.Manifest) -> State:
    """The folder's, or a new one after a rejection."""
    folder = manifest.folder()
    state = State.read(folder)
    if state and state.name != manifest.name and state.attempts:
        raise InputError(f"{folder} holds {state.name}. Choose another output_dir, or leave it out.")
    if state and state.name == manifest.name and state.status != "rejected":
        return state
    return State(folder, manifest.name)


class Pipeline:
    def __init__(self, manifest: manifests.Manifest) -> None:
        self.manifest = manifest
        self.store = manifest.shelf
        self.folder = manifest.folder()
        self.state = _state_to_go_on_from(manifest)
        self.tagger = Tagger(manifest.tag) if manifest.is_tagged else None
        self.notifiers: list[Notifier] = list(manifest.sections(Notifier).values())
        self.facts: dict[str, Any] = {}  # for the last notification, and outcome.json

    def __call__(self) -> None:
        manifest = self.manifest
        state = self.state
        has_succeeded = state.status in SUCCESSES
        was_tagging = state.tagging == manifest.name and not has_succeeded  # so a tag of that name may be ours
        if self.tagger and not was_tagging:
            self.tagger.refuse_if_taken(manifest.name)
        elif has_succeeded:
            self.check_recipe(validate(manifest), self.connect())
            say(f"Nothing to do: {manifest.name} has ended as {state.status}. Raise the version for another.")
            return

        state.save(status="")
        say(f"{manifest.name}, in {self.folder}. `loratrain status`, `approve` and `reject` take that folder.")
        status = "failed"
        try:
            status = self.steps()
        except BaseException as error:
            status = "preempted" if isinstance(error, Preempted | KeyboardInterrupt) else "failed"
            self.facts["error"] = describe_error(error)
            raise
        finally:
            self.end(status)
        if status == "rejected":
            raise RunError(
                f"{manifest.name} is rejected: nothing is published, and its checkpoints have left the store."
            )

    def steps(self) -> str:
        """Those that are still to be done. Returns the status."""
        manifest = self.manifest
        state = self.state
        self.recipe = validate(manifest)
        is_stored = self.check_recipe(self.recipe, self.connect())
        if state.found is None:
            state.save(found=self.ask(self.store.names))

        outcome = "done"
        if not is_stored or (manifest.output.test and not self.marker(f"{manifest.stored_as}-report")):
            if state.phase == "tagging":  # that was of a rescued model
                state.phase = "starting"
            state.save()
            with jobs.signals_heard() as heard:
                machines = Machines(manifest, state, self.recipe, heard, self.tell_of_move)
                outcome = machines()  # trains, stores and tests

        if not state.close_decisions("tagging"):
            return self.reject()
        if outcome == "exhausted":
            try:
                self.rescue("; ".join(f"{name}: {why}" for name, why in machines.reasons.items()))
            finally:
                state.save(phase="starting")
        self.release_machines()
        if not self.check_recipe(self.recipe, self.stored_json(manifest.stored_as, "result.json")):
            raise RunError(f"The machine stored the model, but {self.store.place} lacks it. Both must see one store.")
        return str(self.finish(manifest.stored_as)["status"])

    # --- The store ---

    def connect(self) -> dict[str, Any]:
        """Returns the stored version's result, if there is one."""
        default_folder = Path(manifests.DEFAULT_FOLDER).absolute()
        if vars(self.store).get("path") == str(default_folder):
            default_folder.mkdir(exist_ok=True)
        with self.store.refusing():
            self.store.place = self.store.with_asked_pauses(lambda: self.store.connect(self.manifest.name))
            self.store.probe()
        return self.stored_json(self.manifest.stored_as, "result.json")

    def ask(self, question: Callable[[], Result]) -> Result:
        """A call to the store, with retries."""
        return self.store.persist("reach", question)

    def marker(self, name: str) -> dict[str, Any]:
        """Empty unless the store has verified every file of that item."""
        return self.ask(lambda: self.store.marker(name))

    def stored_json(self, name: str, file: str) -> dict[str, Any]:
        """One file of an item; empty if the item is not whole."""
        marker = self.marker(name)
        if not marker:
            return {}
        only_that_file = marker | {"files": {file: marker["files"][file]}}
        with tempfile.TemporaryDirectory() as scratch:
            self.ask(lambda: self.store.download(only_that_file, Path(scratch)))
            return dict(json.loads(Path(scratch, file).read_bytes()))

    def check_recipe(self, recipe: str, result: dict[str, Any]) -> bool:
        """Refuses a stored result of another recipe. Returns whether all of this version's model is stored."""
        if not result:
            return False
        name = self.manifest.stored_as
        if result.get("recipe") != recipe:
            raise InputError(f"{self.store.place} has a {name} from other data or settings. Raise the version.")
        if self.manifest.output.what == "both" and self.marker(name)["is_adapter"]:
            return bool(self.marker(f"{name}-merged"))
        return True

    def release_machines(self) -> None:
        for machine in Machine.of_run(self.folder):
            machine.note(is_settled=True)
            cleanup.release(machine, self.state)

    # --- The ways to end ---

    def reject(self) -> str:
        self.release_machines()
        self._discard_our_checkpoints()
        self._move_trained_files_aside()
        return "rejected"

    def _discard_our_checkpoints(self) -> None:
        """Not those that the store had before, nor another run's."""
        there_before = self.state.found or []
        items = [item for item in self.ask(lambda: stored_checkpoints(self.store)) if str(item) not in there_before]
        our_runs = {item.run for item in items if self.marker(str(item)).get("folder_name") == self.manifest.name}
        for item in items:
            if item.run in our_runs or item.run == self.state.progress.get("run_id"):
                self.ask(functools.partial(self.store.discard, str(item)))

    def _move_trained_files_aside(self) -> None:
        """Or the next start would go on from them."""
        paths = [self.folder / name for name in TRAINED_FILES if (self.folder / name).exists()]
        if not paths:
            return
        candidates = (self.folder / f"rejected-{number}" for number in itertools.count(1))
        aside = next(folder for folder in candidates if not folder.exists())
        aside.mkdir()
        for path in paths:
            path.rename(aside / path.name)

    def rescue(self, reasons: str) -> None:
        """No provider is left, so the newest checkpoint is stored as a model of its own."""
        if not any(item.step for item in self.ask(lambda: stored_checkpoints(self.store))):
            raise RunError(f"No provider is left, and nothing was trained. {reasons}.")
        scratch = self.folder / "pipeline" / "rescue"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700)
        bundle = Bundle(self.manifest, Local(), self.recipe)
        write_json(scratch / "job.json", bundle.job("", "local", None))
        command = [sys.executable, "-m", "loratrain.launch.pipeline.worker", "rescue"]
        environment = os.environ | bundle.secrets() | {"LORATRAIN_JOB": str(scratch)}
        if subprocess.run(command, env=environment).returncode:
            raise RunError(f"No provider is left, and the model so far could not be stored. {reasons}.")
        version = json.loads((scratch / "rescued.json").read_bytes())["name"]
        step = self.finish(version)["step"]
        shutil.rmtree(scratch)
        raise Preempted(
            f"No provider is left, so step {step:,} is stored, untested. {reasons}. The same command goes on."
        )

    def finish(self, version: str) -> dict[str, Any]:
        """Describes and tags what is stored. Returns its result."""
        result = self.stored_json(version, "result.json")
        tested = self.stored_json(f"{version}-report", REPORT).get(version, {})
        self.facts |= {
            "step": result["step"],
            "total_steps": result["total_steps"],
            "metrics": final_metrics(result) | {f"test_{name}": value for name, value in tested.items()},
            "location": f"{self.store.place}/{version}",
        }
        say(f"The model is {self.facts['location']}.")
        if version == self.manifest.stored_as:  # a rescued model is untested, and its tag says so
            output = self.manifest.output
            gate.enforce(gate.conditions(output.gate, output.test), self.facts["metrics"], self.manifest.name)
        if self.tagger:
            self._tag(self.tagger, version, result)
        return result

    def _tag(self, tagger: Tagger, version: str, result: dict[str, Any]) -> None:
        name = f"{self.manifest.tag.prefix}-{version}"
        marker = self.marker(version)
        about = {key: self.facts[key] for key in ("location", "step", "total_steps", "metrics")}
        about["status"] = result["status"]
        about["fingerprints"] = result["fingerprints"]
        about["sha256"] = {version: marker["files"]}
        if merged := self.marker(f"{version}-merged"):
            about["sha256"][f"{version}-merged"] = merged["files"]
        message = f"{name}\n\n{redacted(yaml.safe_dump(about, sort_keys=False))}"
        weights_checksum = next(checksum for file, checksum in marker["files"].items() if file.endswith("safetensors"))

        def download(folder: Path) -> None:
            self.ask(lambda: self.store.download(marker, folder))

        self.state.save(tagging=name)
        is_rescued = version != self.manifest.stored_as  # and so gets no DVC pointer
        tagger.tag(name, message, weights_checksum, None if is_rescued else download)
        self.facts["tag"] = name
        say(f"Tagged {name}, and pushed it." if self.manifest.tag.push else f"Tagged {name}.")

    def end(self, status: str) -> None:
        """Tells the notifiers, and writes outcome.json."""
        progress = self.state.progress
        hours, dollars = self.state.spent()
        facts = {"status": status, "step": progress.get("step", 0), "total_steps": progress.get("total_steps")}
        facts |= self.facts
        facts |= {"hours": round(hours, 4), "dollars": round(dollars, 4)}
        lines = [f"{name}: {value}" for name, value in facts.items() if name != "metrics" and value is not None]
        lines += [f"{name}: {value:.6g}" for name, value in facts.get("metrics", {}).items()]
        self.tell(EVENTS[status], status.replace("_", " "), "\n".join(lines), facts)
        for notifier in self.notifiers:
            notifier.wait_for_delivery()
        write_json(self.folder / "pipeline" / "outcome.json", in_each_text(redacted, facts))
        self.state.save(status=status)

    def tell_of_move(self, before: str, now: str, why: str) -> None:
        self.tell("provider_change", f"moved from {before} to {now}", why, {"from": before, "to": now})

    def tell(self, event: str, what: str, text: str, facts: dict[str, Any]) -> None:
        name = self.manifest.name
        for notifier in self.notifiers:
            notifier.notify(Message(event, f"loratrain: {name} {what}", text, {"run": name} | facts))
