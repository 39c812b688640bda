"""`loratrain pipeline MANIFEST`: fetch, validate, split, train, store, test, tag, tell.

The store and git say what is done, so a pipeline that is run again, here or elsewhere, goes on where it was.
"""

import itertools
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from loratrain import InputError, Preempted, RunError
from loratrain.checkpoint.ownership import refuse_foreign
from loratrain.launch import jobs
from loratrain.launch.pipeline import cleanup
from loratrain.launch.pipeline import manifest as manifests
from loratrain.launch.pipeline.bundle import Bundle, check_credentials, check_files
from loratrain.launch.pipeline.machines import Machines, hours_left, say
from loratrain.launch.pipeline.state import State, controlling
from loratrain.launch.pipeline.tagging import Tagger
from loratrain.launch.pipeline.worker import REPORT
from loratrain.launch.providers import Fault, Machine, Unavailable
from loratrain.launch.providers.local import Local
from loratrain.plugins._services import SUCCESSES, cause, final_metrics, redacted
from loratrain.plugins.notify._notifier import EVENTS, Message, Notifier
from loratrain.plugins.stores._uploads import stored_checkpoints
from loratrain.prepare.dataset import prepare
from loratrain.prepare.storage import write_json
from loratrain.redaction import in_each_text

TRAINED_FILES = ("checkpoints", "adapter", "model", "metrics.jsonl", "report.html", "config.yaml", "result.json")


def main(argv: Sequence[str], prog: str) -> None:
    manifest = manifests.read(argv, prog)
    check_files(manifest)
    if manifest.check or manifest.dry_run:
        validate(manifest)
        return (
            show_plan(manifest) if manifest.dry_run else say(f"{manifest.name}: the manifest and the data are sound.")
        )
    folder = manifest.folder()
    refuse_foreign(folder)
    try:
        (folder / "pipeline").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None
    with controlling(folder, patience=1) as is_alone:
        if not is_alone:
            raise InputError(f"Another pipeline is running in {folder}. `loratrain status` shows how far it is.")
        left = {machine.name for machine in Machine.all()}  # by a controller that was killed
        try:
            for part in (*manifest.sections(Notifier).values(), *manifest.providers().values()):
                part.check()
            Pipeline(manifest)()
        finally:  # also if this start is refused
            for machine in (one for one in Machine.all() if one.name in left and one.run == str(folder)):
                cleanup.release(machine, State.read(folder))


def validate(manifest: manifests.Manifest) -> str:
    """Fetches, tokenises and splits the data. Returns the recipe."""
    for notice in manifest.notices():
        say(f"notice: {notice}")
    dataset = prepare(manifest)
    say("\n".join(dataset.report))
    if manifest.output.test and not dataset.test:
        raise InputError("No rows are held out for the test. Raise split.test, or set output.test to false.")
    return manifest.recipe(dataset.fingerprint())


def show_plan(manifest: manifests.Manifest) -> None:
    state = State.read(manifest.folder()) or State(manifest.folder(), manifest.name)
    compute, rates, costs = manifest.compute, [0.0], []
    say(f"\nThe plan for {manifest.name}, in {manifest.folder()}:")
    for number, (name, provider) in enumerate(manifest.providers().items(), 1):
        try:
            provider.check()
            rates.append(hourly := provider.hourly())
            hours = max(
                0, min(hours_left(provider, state.spent(name), hourly), hours_left(compute, state.spent(), hourly))
            )
            costs.append(hourly and hourly * hours)
            limit = f"at most {hours:.3g} h and ${costs[-1]:.2f}" if hours < math.inf else "no time limit"
            say(f"  {number}. Train on {name}: ${hourly:.2f} an hour, {limit}.")
            try:
                check_credentials(manifest, provider, 3600 * hours)
            except Unavailable as error:
                say(f"     It would be passed over: {error}.")
        except (InputError, Unavailable, Fault) as error:
            rates.append(math.inf)
            costs.append(provider.max_dollars or math.inf)
            say(f"  {number}. Train on {name}, whose price is not known: {str(error).rstrip('.')}.")
    steps = [
        f"store the {manifest.output.what.replace('both', 'adapter and the full')} model in {manifest.shelf.plugin}"
    ]
    steps += ["test it"] * manifest.output.test + [f"tag {manifest.name}"] * manifest.is_tagged
    say(f"  Then {', '.join(steps + ['push'] * manifest.tag.push)}.")
    by_time = max(rates) and max(rates) * hours_left(compute, state.spent(), 0)
    most = max(0, min(sum(costs), by_time, (compute.max_dollars or math.inf) - state.spent()[1]))
    say(
        f"It can cost at most ${most:.2f}."
        if most < math.inf
        else "Its cost has no known bound. Set compute.max_dollars."
    )


class Pipeline:
    def __init__(self, manifest: manifests.Manifest) -> None:
        self.manifest, self.store, self.folder = manifest, manifest.shelf, manifest.folder()
        state = State.read(self.folder)
        if state and state.name != manifest.name and state.attempts:
            raise InputError(f"{self.folder} holds {state.name}. Choose another output_dir, or leave it out.")
        is_new = not state or state.status == "rejected" or state.name != manifest.name
        self.state = State(self.folder, manifest.name) if is_new or not state else state
        self.tagger = Tagger(manifest.tag) if manifest.is_tagged else None
        self.notifiers: list[Notifier] = list(manifest.sections(Notifier).values())
        self.facts: dict[str, Any] = {}

    def __call__(self) -> None:
        manifest, state, status = self.manifest, self.state, "failed"
        if self.tagger and (state.tagging != manifest.name or state.status in SUCCESSES):
            self.tagger.refuse_if_taken(manifest.name)
        elif state.status in SUCCESSES:
            self.check_recipe(validate(manifest), self.connect())
            return say(f"Nothing to do: {manifest.name} has ended as {state.status}. Raise the version for another.")
        state.save(status="")
        say(f"{manifest.name}, in {self.folder}. `loratrain status`, `approve` and `reject` take that folder.")
        try:
            status = self.steps()
        except BaseException as error:
            status = "preempted" if isinstance(error, Preempted | KeyboardInterrupt) else "failed"
            self.facts["error"] = redacted(str(error))[:1000] if isinstance(error, RunError) else cause(error)
            raise
        finally:
            self.end(status)
        if status == "rejected":
            raise RunError(
                f"{manifest.name} is rejected: nothing is published, and its checkpoints have left the store."
            )

    def steps(self) -> str:
        manifest, state, outcome = self.manifest, self.state, "done"
        self.recipe = validate(manifest)
        is_stored = self.check_recipe(self.recipe, self.connect())
        if state.found is None:
            state.save(found=self.ask(self.store.names))
        if not is_stored or (manifest.output.test and not self.marker(f"{manifest.stored_as}-report")):
            state.save(phase=state.phase.replace("tagging", "starting"))  # that was of the model so far
            with jobs.signals_heard() as heard:
                machines = Machines(manifest, state, self.recipe, heard, self.tell_of_move)
                outcome = machines()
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
        if vars(self.store).get("path") == str(Path(manifests.DEFAULT_FOLDER).absolute()):
            Path(manifests.DEFAULT_FOLDER).mkdir(exist_ok=True)
        with self.store.refusing():
            self.store.place = self.store.patiently(lambda: self.store.connect(self.manifest.name))
            self.store.probe()
        return self.stored_json(self.manifest.stored_as, "result.json")

    def ask(self, question: Any) -> Any:
        return self.store.persist("reach", question)

    def marker(self, name: str) -> dict[str, Any]:
        """Empty unless the store has verified every file of that item."""
        return dict(self.ask(lambda: self.store.marker(name)))

    def stored_json(self, name: str, file: str) -> dict[str, Any]:
        if not (marker := self.marker(name)):
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            self.ask(lambda: self.store.download(marker | {"files": {file: marker["files"][file]}}, Path(scratch)))
            return dict(json.loads(Path(scratch, file).read_bytes()))

    def check_recipe(self, recipe: str, result: dict[str, Any]) -> bool:
        """Whether all of this version's model is stored."""
        name = self.manifest.stored_as
        if result and result.get("recipe") != recipe:
            raise InputError(f"{self.store.place} has a {name} from other data or settings. Raise the version.")
        has_two = result and self.manifest.output.what == "both" and self.marker(name)["is_adapter"]
        return bool(result) and not (has_two and not self.marker(f"{name}-merged"))

    def release_machines(self) -> None:
        for machine in Machine.all():
            if machine.run == str(self.folder):
                machine.note(is_settled=True)
                cleanup.release(machine, self.state)

    # --- The ways to end ---

    def reject(self) -> str:
        self.release_machines()
        items = [
            item
            for item in self.ask(lambda: stored_checkpoints(self.store))
            if str(item) not in (self.state.found or ())
        ]
        ours = {item.run for item in items if self.marker(str(item)).get("folder_name") == self.manifest.name}
        for item in (item for item in items if item.run in {*ours, self.state.progress.get("run_id")}):
            self.ask(lambda item=item: self.store.discard(str(item)))
        if present := [self.folder / name for name in TRAINED_FILES if (self.folder / name).exists()]:
            aside = next(path for n in itertools.count(1) if not (path := self.folder / f"rejected-{n}").exists())
            aside.mkdir()
            for path in present:  # or the next start would go on from them
                path.rename(aside / path.name)
        return "rejected"

    def rescue(self, reasons: str) -> None:
        """No provider is left, so the newest checkpoint is stored as a model of its own."""
        if not any(item.step for item in self.ask(lambda: stored_checkpoints(self.store))):
            raise RunError(f"No provider is left, and nothing was trained. {reasons}.")
        shutil.rmtree(scratch := self.folder / "pipeline" / "rescue", ignore_errors=True)
        scratch.mkdir(mode=0o700)
        bundle = Bundle(self.manifest, Local(), self.recipe)
        write_json(scratch / "job.json", bundle.job("", "local", None))
        command = [sys.executable, "-m", "loratrain.launch.pipeline.worker", "rescue"]
        if subprocess.run(command, env=os.environ | bundle.secrets() | {"LORATRAIN_JOB": str(scratch)}).returncode:
            raise RunError(f"No provider is left, and the model so far could not be stored. {reasons}.")
        step = self.finish(json.loads((scratch / "rescued.json").read_bytes())["name"])["step"]
        shutil.rmtree(scratch)
        raise Preempted(
            f"No provider is left, so step {step:,} is stored, untested. {reasons}. The same command goes on."
        )

    def finish(self, version: str) -> dict[str, Any]:
        """Describes and tags what is stored. Returns its result."""
        manifest, is_whole = self.manifest, version == self.manifest.stored_as
        result = self.stored_json(version, "result.json")
        markers = {name: marker for name in (version, f"{version}-merged") if (marker := self.marker(name))}
        tested = self.stored_json(f"{version}-report", REPORT).get(version, {})
        metrics = final_metrics(result) | {f"test_{name}": value for name, value in tested.items()}
        self.facts |= {"step": result["step"], "total_steps": result["total_steps"], "metrics": metrics}
        self.facts["location"] = f"{self.store.place}/{version}"
        say(f"The model is {self.facts['location']}.")
        if self.tagger:
            name = f"{manifest.tag.prefix}-{version}"
            about = {key: self.facts[key] for key in ("location", "step", "total_steps", "metrics")}
            about |= {"status": result["status"], "fingerprints": result["fingerprints"]}
            about["sha256"] = {item: marker["files"] for item, marker in markers.items()}
            proof = next(
                checksum for file, checksum in markers[version]["files"].items() if file.endswith("safetensors")
            )

            def download(folder: Path) -> None:
                self.ask(lambda: self.store.download(markers[version], folder))

            self.state.save(tagging=name)
            text = f"{name}\n\n{redacted(yaml.safe_dump(about, sort_keys=False))}"
            self.tagger.tag(name, text, proof, download if is_whole else None)
            self.facts["tag"] = name
            say(f"Tagged {name}{', and pushed it' * manifest.tag.push}.")
        return result

    def end(self, status: str) -> None:
        progress, (hours, dollars) = self.state.progress, self.state.spent()
        facts = {"status": status, "step": progress.get("step", 0), "total_steps": progress.get("total_steps")}
        facts |= self.facts | {"hours": round(hours, 4), "dollars": round(dollars, 4)}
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
