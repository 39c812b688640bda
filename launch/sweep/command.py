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
from loratrain.config import Config
from loratrain.config_keys import differences, dotted, flag
from loratrain.launch import jobs
from loratrain.launch.sweep.ranking import summarise
from loratrain.launch.sweep.space import MOST_TRIALS, Space
from loratrain.launch.sweep.trials import Trial, check_metric, read_all
from loratrain.plugins._direction import lower_is_better
from loratrain.plugins._services import require
from loratrain.plugins.score import in_use, refuse_unscored
from loratrain.prepare.dataset import prepare
from loratrain.prepare.encoding import read_json
from loratrain.prepare.outputs import IN_A_SWEEP, is_sweep
from loratrain.prepare.storage import key, write_json
from loratrain.redaction import safe_settings

DEFAULT_COUNT = 20
# Where one of these varies, the trials don't all have the same rows.
CHANGES_THE_DATA = r"task|model\.|scratch\.|split\.|data\."
# These may change while a sweep goes on: its trials stay comparable.
FREE = (
    r"backend|device|micro_tokens|checkpoint_layers|tile_tokens|offload_activations|context_parallel"
    r"|(save|log)_every|output_dir|(fsdp|deepspeed|speed|clock)\..*"
)


def main(argv: Sequence[str], prog: str) -> None:
    if argv and argv[0].startswith("-") and argv[0] not in ("-h", "--help"):
        raise InputError(f"Name the sweep file first: {prog} FILE [FLAGS...]")
    options, flags = _parser(prog).parse_known_args(argv)
    if any(number is not None and number < 1 for number in (options.count, options.parallel, options.ranks)):
        raise InputError("--count, --parallel and --ranks must be at least 1.")
    sweep = Sweep(options, flags)
    sweep()


def _parser(prog: str) -> argparse.ArgumentParser:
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
    return parser


class Sweep:
    def __init__(self, options: argparse.Namespace, flags: list[str]) -> None:
        self.options = options
        self.space = Space.read(user_path(options.file))
        self.flags = [*self.space.flags, *flags]
        constants = {key: 0.0 for key in self.space.parameters if key not in self.space.varied}
        self.base = [*self.flags, *Trial(0, constants, self.space.settings(constants)).flags()]
        self.config: Config = parse(self.base)  # what all trials have in common
        if self.config.fresh or self.config.resume or "output_dir" in self.space.parameters:
            raise InputError("Each trial has its own folder, and resumes. To start again, choose another --output-dir.")
        self.output: Path = self._output_folder()
        self.count: int = self._trial_count()
        if self.space.method == "bayes" and (options.list or options.trial is not None):
            raise InputError("Bayesian search learns from each trial, so --list and --trial need grid or random.")
        if options.trial is not None and not 0 <= options.trial < self.count:
            raise InputError(f"--trial {options.trial}: this sweep has trials 0 to {self.count - 1}.")
        self.trials: dict[int, Trial] = {}
        self.data: dict[str, str] = {}  # its fingerprint, where all trials have the same rows

    def _output_folder(self) -> Path:
        if self.config.output_dir:
            return user_path(self.config.output_dir)
        digest = key(self.space.content, self.config.folder())
        return Path("runs", f"{self.options.file.stem}-{digest[:8]}")

    def _trial_count(self) -> int:
        wanted: int | None = self.options.count or self.space.cap
        if self.space.method == "grid":
            size = self.space.grid_size()
            count = min(wanted or size, size)
        else:
            count = wanted or DEFAULT_COUNT
        if not 0 < count <= MOST_TRIALS:
            raise InputError(f"That is {count:,} trials, and the limit is {MOST_TRIALS:,}. Give --count.")
        return count

    def __call__(self) -> None:
        if self.options.list:
            for number in range(self.count):
                print(printable(" ".join(self.new_trial(number).words())))
            return
        self.check()
        cards = jobs.cards_for(self.config.device)
        parallel = self.options.parallel or max(1, len(cards) // self.options.ranks)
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
        only = self.options.trial
        if only is not None and self.trials[only].error:
            raise RunError(f"Trial {only} has failed: {self.trials[only].error}")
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
            sections_vary = "task" in space.parameters or "plugins" in space.parameters  # another trial may know it
            if str(error).startswith("Unknown setting") and not sections_vary:
                raise InputError(f"{self.options.file}: {error}") from None
        together = self.config.context_parallel
        if self.options.ranks % together and "context_parallel" not in space.varied:
            raise InputError(f"--context-parallel {together} must divide each trial's ranks. Add --ranks {together}.")
        self._find_score()
        for notice in space.notices:
            print(f"notice: {notice}")
        if not any(re.match(CHANGES_THE_DATA, key) for key in space.varied):
            self._prepare_data()

    def _find_score(self) -> None:
        """A score's bare name, such as exact, stands for the validation's."""
        space = self.space
        scoring = in_use(self.config)
        name = re.sub(r"^(best_val|val|test)_", "", space.metric)
        if not any(re.match(r"plugins|without|task|score\.", key) for key in space.varied):
            refuse_unscored(name, self.config)
        if not scoring or not scoring.has_metric(name):
            return
        if name == space.metric:
            space.metric = f"val_{name}"
        if space.sign > 0 and not lower_is_better(name):
            print(f"warning: the lowest {space.metric} will rank first. For the highest, add `goal: maximize`.")

    def _prepare_data(self) -> None:
        dataset = prepare(self.config)
        print("\n".join(dataset.report))
        self.data = {"content of the data": dataset.fingerprint()}
        metric = self.space.metric
        for part, rows in (("val", dataset.val), ("test", dataset.test)):
            if metric.removeprefix("best_").startswith(f"{part}_") and not rows:
                raise InputError(f"{metric} needs rows to be scored on. Raise {flag(f'split.{part}')}.")

    @contextlib.contextmanager
    def locked(self, name: str, shared: bool = False, wait: bool = False) -> Iterator[None]:
        """By flock, since a FileLock can't be shared, as it must be among the tasks of a SLURM array."""
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        if not wait:
            mode |= fcntl.LOCK_NB
        with contextlib.ExitStack() as stack:
            try:
                self.output.mkdir(parents=True, exist_ok=True)
                file = stack.enter_context((self.output / name).open("a+"))
                fcntl.flock(file, mode)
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
            write_json(path, {"format_version": 1, "settings": now})
            return
        before = safe_settings(read_json(path)["settings"])
        if changed := differences(before, now):
            raise InputError(
                f"{self.output} holds a sweep with another {', '.join(changed)}. Change that back, or choose another "
                "--output-dir."
            )

    def badness(self, trial: Trial) -> float | None:
        """Its score, with the sign that makes lower better."""
        score = trial.score(self.output, self.space.metric)
        return None if score is None else self.space.sign * score

    def new_trial(self, number: int) -> Trial:
        seen = []
        if self.space.method == "bayes":
            seen = [(trial.point, self.badness(trial)) for trial in self.trials.values()]
        point = self.space.point(number, self.config.seed, seen)
        return Trial(number, point, self.space.settings(point))

    def is_good_enough(self, trial: Trial) -> bool:
        badness = self.badness(trial)
        if badness is None or self.space.target is None:
            return False
        return badness <= self.space.sign * self.space.target

    def run(self, numbers: list[int], free: list[dict[str, str]], heard: list[int]) -> bool:
        """`free` has a share of the machine for each trial that may run at a time. False if trials are left to do."""
        waiting = [number for number in numbers if not self._has_ended(number)]
        running: dict[jobs.Job, tuple[Trial, dict[str, str]]] = {}
        was_preempted = False
        reached_target = self.options.trial is None and any(map(self.is_good_enough, self.trials.values()))
        print(f"{len(waiting)} of {len(numbers)} trial(s) to run, {len(free)} at a time, in {self.output}.", flush=True)

        def may_start_another() -> bool:
            return bool(waiting) and not (heard or was_preempted or reached_target)

        while running or may_start_another():
            while free and may_start_another():
                number = waiting.pop(0)
                if number not in self.trials:
                    self.trials[number] = self.new_trial(number)
                trial = self.trials[number]
                share = free.pop()
                running[self.start(trial, share)] = (trial, share)
            time.sleep(0.1)
            jobs.pass_on(heard, list(running))
            exited = [job for job in running if job.process.poll() is not None]
            for job in exited:
                trial, share = running.pop(job)
                free.append(share)
                if job.exit_status() == Preempted.exit_status:
                    was_preempted = True
                    continue
                self._record(trial, job)
                if self.is_good_enough(trial):
                    reached_target = True
        return reached_target or not (waiting or was_preempted)

    def _has_ended(self, number: int) -> bool:
        trial = self.trials.get(number)
        if trial is None:
            return False
        if trial.error:
            return not self.options.retry
        return trial.is_done(self.output)

    def _record(self, trial: Trial, job: jobs.Job) -> None:
        """Prints the score of a trial whose job has exited, or saves its error."""
        if job.exit_status() == 0 and trial.is_done(self.output):
            check_metric(self.space.metric, self.trials.values(), self.output)
            score = trial.score(self.output, self.space.metric)
            shown = "None" if score is None else f"{score:.6g}"
            print(f"trial {trial.number}: {self.space.metric} {shown}")
        else:
            trial.error = job.error()
            trial.save(self.output)
            print(printable(f"trial {trial.number} has failed, and the others go on: {trial.error}"))

    def start(self, trial: Trial, share: dict[str, str]) -> jobs.Job:
        folder = trial.folder(self.output)
        trial.error = ""
        trial.save(self.output)
        print(printable(f"trial {trial.number}: {' '.join(trial.words())}"), flush=True)
        command = [*jobs.train_command(self.options.ranks), *self.flags, *trial.flags()]
        command += jobs.own_folder(self.config, folder)
        if self.options.ranks > 1 and not self.config.speed.threads:  # or each would take the whole machine's share
            command += ["--speed.threads", share["OMP_NUM_THREADS"]]
        return jobs.Job(command, folder.with_suffix(".log"), share)
