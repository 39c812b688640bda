"""`loratrain sweep FILE [FLAGS...]`: runs a W&B sweep file's trials on this machine."""

import argparse
import contextlib
import fcntl
import json
import re
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from loratrain import InputError, Preempted, RunError, printable, user_path
from loratrain.arguments import parse
from loratrain.config import Config, differences, dotted, flag
from loratrain.launch import jobs
from loratrain.launch.sweep.space import MOST_TRIALS, Space
from loratrain.launch.sweep.trials import Trial, check_metric, read_all, summarise
from loratrain.plugins._services import require
from loratrain.prepare.dataset import prepare
from loratrain.prepare.encoding import read_json
from loratrain.prepare.outputs import IN_A_SWEEP, is_sweep
from loratrain.prepare.storage import key, write_json
from loratrain.redaction import safe_settings

DEFAULT_COUNT = 20
# These may change while a sweep goes on: its trials stay comparable.
FREE = r"backend|device|micro_tokens|checkpoint_layers|(save|log)_every|output_dir|(fsdp|deepspeed|speed|clock)\..*"


def main(argv: Sequence[str], prog: str) -> None:
    about = "Search settings, as a W&B sweep file says. All other flags are those of training, and go to each trial."
    parser = argparse.ArgumentParser(prog, description=about, allow_abbrev=False)
    parser.add_argument("file", type=Path, help="the sweep file; see examples/sweep.yaml")
    parser.add_argument(
        "--count", type=int, help=f"trials in all. Default: run_cap, the whole grid, or {DEFAULT_COUNT}"
    )
    parser.add_argument("--parallel", type=int, help="trials at a time. Default: as many as there are GPUs for, or 1")
    parser.add_argument("--ranks", type=int, default=1, help="of each trial")
    parser.add_argument("--trial", type=int, help="run only this one, from 0, as a SLURM array's task does")
    parser.add_argument("--retry", action="store_true", help="run the failed trials again")
    parser.add_argument("--list", action="store_true", help="print each trial's settings, and run none")
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help"):
        raise InputError(f"Name the sweep file first: {prog} FILE [FLAGS...]")
    options, flags = parser.parse_known_args(argv)
    if any(number is not None and number < 1 for number in (options.count, options.parallel, options.ranks)):
        raise InputError("--count, --parallel and --ranks must be at least 1.")
    Sweep(options, flags)()


class Sweep:
    def __init__(self, options: argparse.Namespace, flags: list[str]) -> None:
        self.options, self.space = options, Space.read(user_path(options.file))
        space = self.space
        self.flags = [*space.flags, *flags]
        constants = {key: 0.0 for key, parameter in space.parameters.items() if len(parameter.values) == 1}
        self.base = [*self.flags, *Trial(0, constants, space.settings(constants)).flags()]
        self.config: Config = parse(self.base)
        if self.config.fresh or self.config.resume or "output_dir" in space.parameters:
            raise InputError("Each trial has its own folder, and resumes. To start again, choose another --output-dir.")
        self.output: Path = user_path(self.config.output_dir or "")
        if not self.config.output_dir:
            self.output = Path("runs", f"{options.file.stem}-{key(space.content, self.config.folder())[:8]}")
        self.count: int = options.count or space.cap or (space.grid_size() if space.method == "grid" else DEFAULT_COUNT)
        self.count = min(self.count, space.grid_size()) if space.method == "grid" else self.count
        if not 0 < self.count <= MOST_TRIALS:
            raise InputError(f"That is {self.count:,} trials, and the limit is {MOST_TRIALS:,}. Give --count.")
        if space.method == "bayes" and (options.list or options.trial is not None):
            raise InputError("Bayesian search learns from each trial, so --list and --trial need grid or random.")
        if options.trial is not None and not 0 <= options.trial < self.count:
            raise InputError(f"--trial {options.trial}: this sweep has trials 0 to {self.count - 1}.")
        self.trials: dict[int, Trial] = {}
        self.data: dict[str, str] = {}  # its fingerprint, where all trials have the same rows

    def __call__(self) -> None:
        if self.options.list:
            return print("\n".join(printable(" ".join(self.new_trial(n).words())) for n in range(self.count)))
        self.check()
        cards = len(jobs.cards()) * (self.config.device != "cpu")
        parallel = self.options.parallel or max(1, cards // self.options.ranks)
        numbers = range(self.count) if self.options.trial is None else [self.options.trial]
        shares = jobs.shares(min(parallel, len(numbers)), self.options.ranks, self.config.device)
        with self.locked(".lock", shared=self.options.trial is not None), jobs.signals_heard() as heard:
            with self.locked(".writing", wait=True):
                self.claim()
            self.trials = read_all(self.output)
            check_metric(self.space.metric, self.trials.values(), self.output)
            complete = self.run(list(numbers), shares, heard)
            with self.locked(".writing", wait=True):  # of an array's tasks, the last one's summary has them all
                table, has_best = summarise(self.space, self.output)
        print(f"\n{table}\n")
        if not complete:
            raise Preempted("The sweep has stopped. Run the same command to go on.")
        if self.options.trial is not None and (error := self.trials[self.options.trial].error):
            raise RunError(f"Trial {self.options.trial} has failed: {error}")
        if not has_best:
            raise RunError("No trial has a score. Mend the cause above, and add --retry.")
        print(f"The plot is {self.output / 'sweep.svg'}. Train the best with --config {self.output / 'best.yaml'}")

    def check(self) -> None:
        """What would fail every trial, and the data, which the trials then find in the cache."""
        space = self.space
        if space.method == "bayes":
            require("optuna", "sweep", "Bayesian search")
        try:
            parse([*self.flags, *self.new_trial(0).flags()])
        except InputError as error:
            if str(error).startswith("Unknown setting") and not {"task", "plugins"} & space.parameters.keys():
                raise InputError(f"{self.options.file}: {error}") from None
        varied = {key for key, parameter in space.parameters.items() if len(parameter.values) != 1}
        for notice in space.notices:
            print(f"notice: {notice}")
        if not any(re.match(r"task|model\.|scratch\.|split\.|data\.", key) for key in varied):
            dataset = prepare(self.config)
            print("\n".join(dataset.report))
            self.data = {"content of the data": dataset.fingerprint()}
            for part, rows in (("val", dataset.val), ("test", dataset.test)):
                if space.metric.removeprefix("best_").startswith(f"{part}_") and not rows:
                    raise InputError(f"{space.metric} needs rows to be scored on. Raise {flag(f'split.{part}')}.")

    @contextlib.contextmanager
    def locked(self, name: str, shared: bool = False, wait: bool = False) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                self.output.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((self.output / name).open("a+"))
                fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            except OSError as error:
                why = "another sweep is using it" if isinstance(error, BlockingIOError) else error.strerror
                raise InputError(f"Cannot write to {self.output}: {why}. Choose another --output-dir.") from None
            yield

    def claim(self) -> None:
        """Refuses to rank trials beside those of another sweep, and to write over files that are not a sweep's."""
        settings = {key: value for key, value in dotted(self.config.saved()).items() if not re.fullmatch(FREE, key)}
        now = safe_settings(json.loads(json.dumps(settings | self.space.content | self.data)))
        path = self.output / "sweep.json"
        if not is_sweep(self.output):
            taken = sorted(item.name for item in self.output.iterdir() if IN_A_SWEEP.fullmatch(item.name))
            if taken:
                raise InputError(
                    f"{self.output} holds no sweep, and one would write over its {', '.join(taken[:3])}. "
                    "Choose another --output-dir."
                )
            return write_json(path, {"format_version": 1, "settings": now})
        before = safe_settings(read_json(path)["settings"])
        if changed := differences(before, now):
            raise InputError(
                f"{self.output} holds a sweep with another {', '.join(changed)}. Change that back, or choose another "
                "--output-dir."
            )

    def badness(self, trial: Trial) -> float | None:
        score = trial.score(self.output, self.space.metric)
        return None if score is None else self.space.sign * score

    def new_trial(self, number: int) -> Trial:
        seen = [(x.point, self.badness(x)) for x in self.trials.values() if self.space.method == "bayes"]
        point = self.space.point(number, self.config.seed, seen)
        return Trial(number, point, self.space.settings(point))

    def is_good_enough(self, trial: Trial) -> bool:
        badness, target = self.badness(trial), self.space.target
        return badness is not None and target is not None and badness <= self.space.sign * target

    def run(self, numbers: list[int], free: list[dict[str, str]], heard: list[int]) -> bool:
        """False if trials are left to do."""
        known = self.trials
        ended = {n for n, x in known.items() if x.is_done(self.output) or (x.error and not self.options.retry)}
        waiting, stopped = [number for number in numbers if number not in ended], False
        reached = any(map(self.is_good_enough, known.values())) and self.options.trial is None
        running: dict[jobs.Job, tuple[Trial, dict[str, str]]] = {}
        print(f"{len(waiting)} of {len(numbers)} trial(s) to run, {len(free)} at a time, in {self.output}.", flush=True)
        while running or (waiting and not (heard or stopped or reached)):
            while waiting and free and not (heard or stopped or reached):
                number, share = waiting.pop(0), free.pop()
                trial = known[number] = known.get(number) or self.new_trial(number)
                running[self.start(trial, share)] = trial, share
            time.sleep(0.1)
            jobs.pass_on(heard, list(running))
            for job in [job for job in running if job.process.poll() is not None]:
                trial, share = running.pop(job)
                free.append(share)
                if job.exit_status() == 0 and trial.is_done(self.output):
                    check_metric(self.space.metric, known.values(), self.output)
                    score = trial.score(self.output, self.space.metric)
                    print(f"trial {trial.number}: {self.space.metric} {score if score is None else f'{score:.6g}'}")
                    reached |= self.is_good_enough(trial)
                elif job.exit_status() == Preempted.exit_status:
                    stopped = True
                else:
                    trial.error = job.error()
                    trial.save(self.output)
                    print(printable(f"trial {trial.number} has failed, and the others go on: {trial.error}"))
        return reached or not (waiting or stopped)

    def start(self, trial: Trial, share: dict[str, str]) -> jobs.Job:
        trial.error, folder = "", trial.folder(self.output)
        trial.save(self.output)
        print(printable(f"trial {trial.number}: {' '.join(trial.words())}"), flush=True)
        command = [*jobs.train_command(self.options.ranks), *self.flags, *trial.flags()]
        command += jobs.own_folder(self.config, folder)
        if self.options.ranks > 1 and not self.config.speed.threads:  # or each would take the whole machine's share
            command += ["--speed.threads", share["OMP_NUM_THREADS"]]
        return jobs.Job(command, folder.with_suffix(".log"), share)
