"""Samples answers to the held-out rows, and scores them against the rows' own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from types import ModuleType
from typing import TYPE_CHECKING

from loratrain import InputError, limits, printable, suggestion
from loratrain.config import Config
from loratrain.plugins import Plugin, Run
from loratrain.plugins._direction import CUT_OFF
from loratrain.plugins.score import _questions, _saved
from loratrain.plugins.score._replies import Reply, ReplyReader
from loratrain.plugins.score._scorers import BUILT_IN, Scorer, Scores
from loratrain.prepare.dataset import TITLES, Rows
from loratrain.prepare.mixture import of_source, without_source

if TYPE_CHECKING:
    from loratrain.plugins.score._answering import Sampler

LEAST_TOKENS = 64  # that an answer gets by default
# By other results, or as the start of their names.
TAKEN_NAMES = ("loss", "perplexity", "step", "rows", "scored", "answers", "against_base", "base", "val", "test")


@dataclass
class Score(Plugin):
    """Scores sampled answers at each validation, on the test rows, and in `loratrain eval`."""

    by: tuple[str, ...] = ("exact",)
    """One or more of exact, number, json, tool_calls, and FILE.py[:NAME] with a function score(answer, expected)."""
    max_rows: int | None = limits(200, 1)
    """The most rows of a split that are scored: a fixed random sample. None scores them all."""
    max_tokens: int | None = limits(None, 1)
    """The longest answer. Default: half as long again as the longest of the rows' own, and at least 64."""
    temperature: float = limits(0.0, 0)
    """0 is greedy."""
    at_a_time: int = limits(32, 1)
    """Answers that a rank samples at once. Changes memory and speed."""

    @functools.cached_property
    def scorers(self) -> list[Scorer]:
        modules: dict[Path, ModuleType] = {}
        scorers = [_load_scorer(choice, modules) for choice in dict.fromkeys(self.by)]
        if not scorers:
            raise InputError(f"--score.by names no scorer. Give {', '.join(BUILT_IN)} or FILE.py.")
        taken = list(TAKEN_NAMES)
        for scorer in scorers:
            if scorer.name in taken:
                raise _taken(scorer.name)
            taken.append(scorer.name)
        return scorers

    def has_metric(self, metric: str) -> bool:
        """By its name in `loratrain eval`, which has no val_ or test_."""
        metric = without_source(metric)
        return metric == CUT_OFF or any(scorer.has_metric(metric) for scorer in self.scorers)

    # --- Before the weights load ---

    def plan(self, run: Run, splits: Mapping[str, Rows]) -> None:
        """Chooses the questions of each split, and has the scorers look at them."""
        from loratrain.plugins.score._answering import Sampler

        head = run.task.head(run)
        if run.task.joins_rows or (head and head.classifies):
            raise InputError(f"--task {run.config.task} has no answers to score. Leave out the score plugin.")
        if not splits:
            raise InputError("The score plugin needs held-out rows. Raise --split.val, or give --data.val-path.")
        needs_answers = any(scorer.needs_answers for scorer in self.scorers)
        self.questions: dict[str, list[_questions.Question]] = {}
        self.samplers: dict[str, Sampler] = {}
        for split, rows in splits.items():
            found = _questions.choose(rows, run.dataset.encoder, self.max_rows, needs_answers)
            max_tokens = self.max_tokens or _room_for(found.chosen, run)
            self._announce(run, split, found, max_tokens)
            self.questions[split] = found.chosen
            self.samplers[split] = Sampler(found.chosen, max_tokens, self.temperature, self.at_a_time)

        every_question = [question for questions in self.questions.values() for question in questions]
        for scorer in self.scorers:
            for notice in scorer.plan(every_question):
                run.log(f"notice: {notice}")
        self.has_warned_of_cuts = False

    def _announce(self, run: Run, split: str, found: _questions.Questions, max_tokens: int) -> None:
        rows = f"{TITLES[split]} rows" if split in TITLES else "rows"
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in found.left_out.items())
        if not found.chosen:
            raise InputError(f"None of the {rows} can be scored: {reasons}. Mend that, or leave out the score plugin.")
        names = ", ".join(scorer.name for scorer in self.scorers)
        is_a_sample = len(found.chosen) + found.left_out.total() < found.rows
        count = f"{len(found.chosen):,} of the {found.rows:,} {rows}" + (" (--score.max-rows)" if is_a_sample else "")
        run.log(f"Scoring {count} by {names}, with answers of up to {max_tokens:,} tokens.")
        if reasons:
            run.log(f"notice: some {rows} can't be scored: {reasons}.")
        if too_long := sum(question.expected_tokens > max_tokens for question in found.chosen):
            run.log(f"warning: {too_long:,} of the rows' own answers are longer than --score.max-tokens {max_tokens}.")

    def plan_training(self, run: Run) -> None:
        """Also tells the memory plan of the cache, which is why it comes before any on_plan."""
        splits = {"val": run.dataset.val, "test": run.dataset.test}
        self.plan(run, {split: rows for split, rows in splits.items() if rows})
        if run.rank == 0:
            _saved.refuse_foreign(run.folder)
        cache_bytes = max(sampler.cache_bytes(run) for sampler in self.samplers.values())
        run.reserved["a lower --score.at-a-time"] = cache_bytes

    # --- Scoring: all ranks call these together ---

    def metrics_in_training(self, run: Run, split: str, is_cancelled: Callable[[], bool]) -> Scores | None:
        """Of the model as it is now, whose answers are saved. None if it is cancelled."""
        records = self.records(run, split, is_cancelled)
        if records is None:
            return None
        step = run.result["exported_step"] if split == "test" else run.step
        if run.rank == 0:
            path = _saved.write(run.folder, f"{split}-step-{step:06d}", records)
            files = run.result.setdefault("answers", {}).setdefault(split, {})
            files[str(step)] = path.name
        return self.means(records) | self.means_by_source(records, getattr(run.dataset, split))

    def records(self, run: Run, split: str, is_cancelled: Callable[[], bool]) -> list[_saved.Record] | None:
        """Each question with its answer and its scores. `is_cancelled` is asked before each pass and each score."""
        questions = self.questions[split]
        sampler = self.samplers[split]
        sampled = sampler.answers(run, is_cancelled)
        if sampled is None:
            return None
        read = ReplyReader(run.dataset.encoder)
        answers = [read(question.prompt, tokens) for question, tokens in zip(questions, sampled, strict=True)]
        all_scores = self._score_on_rank_0(run, questions, answers, is_cancelled)
        if all_scores is None:
            return None

        cut_off = sum(not answer.has_ended for answer in answers)
        if cut_off and not (self.has_warned_of_cuts and run.trains):
            self.has_warned_of_cuts = True
            run.log(
                f"notice: {cut_off:,} of {len(answers):,} answers had not ended after {sampler.max_tokens:,} tokens "
                f"(--score.max-tokens), and are scored as they are. The metric {CUT_OFF} is their share."
            )
        return [
            {
                "row": question.row,
                "prompt": question.prompt_text,
                "expected": question.expected.text if question.expected else None,
                "answer": answer.text,
                "cut_off": not answer.has_ended,
                "scores": scores,
            }
            for question, answer, scores in zip(questions, answers, all_scores, strict=True)
        ]

    def _score_on_rank_0(
        self, run: Run, questions: Sequence[_questions.Question], answers: list[Reply], is_cancelled: Callable[[], bool]
    ) -> list[Scores] | None:
        """So a function sees all rows in order, whatever the ranks. Its failure is raised on all, which then save."""
        from loratrain.backends.ranks import from_rank

        all_scores: list[Scores] = []
        failure = None
        for question, answer in zip(questions, answers, strict=True):
            if is_cancelled():
                return None
            run.passes_done += 1
            if run.rank == 0 and not failure:
                try:
                    all_scores.append(self._scores(answer, question))
                except InputError as error:
                    failure = str(error)
        if failure := from_rank(0, failure):
            advice = " Mend it, and the same command goes on from here." if run.trains else ""
            raise InputError(printable(failure) + advice)
        return list(from_rank(0, all_scores))

    def _scores(self, answer: Reply, question: _questions.Question) -> Scores:
        scores: Scores = {}
        for scorer in self.scorers:
            more = scorer(answer.final, question)
            refuse_same_names(more, scores)
            scores |= more
        return scores

    def means(self, records: Sequence[_saved.Record]) -> Scores:
        """Each over the rows that have such a score. NaN for a scorer that has left out every row."""
        values: dict[str, list[float]] = {}
        for record in records:
            for name, score in record["scores"].items():
                values.setdefault(name, []).append(score)
        means = {name: fmean(scores) for name, scores in values.items()}
        for scorer in self.scorers:
            if not any(map(scorer.has_metric, values)):
                means[scorer.name] = math.nan
        return means | {CUT_OFF: fmean(record["cut_off"] for record in records)}

    def means_by_source(self, records: Sequence[_saved.Record], rows: Rows) -> Scores:
        """Under --data.weights. A source of which --score.max-rows has taken no row has none."""
        means: Scores = {}
        for source, span in rows.spans().items():
            if own := [record for record in records if record["row"] in span]:
                means |= of_source(source, self.means(own))
        return means


def in_use(config: Config) -> Score | None:
    return next(iter(config.sections(Score).values()), None)


def refuse_unscored(metric: str, config: Config) -> None:
    """For a built-in scorer's name, where nothing in the run can give it."""
    from loratrain.plugins._loading import has_only_built_ins

    plugin = in_use(config)
    if metric in BUILT_IN and not (plugin and plugin.has_metric(metric)) and has_only_built_ins(config):
        raise InputError(f"No metric {metric}. Add --plugins score --score.by {metric}.")


def refuse_same_names(scores: Scores, others: Mapping[str, float]) -> None:
    for name in scores:
        if name in others:
            raise _taken(name)


def _taken(name: str) -> InputError:
    return InputError(f"--score.by: the name {name} is taken by another metric. Rename the function, or its file.")


def _load_scorer(choice: str, modules: dict[Path, ModuleType]) -> Scorer:
    from loratrain.plugins.score._function import Function
    from loratrain.prepare.functions import names_a_function

    name = choice.replace("-", "_")
    if name in BUILT_IN:
        return BUILT_IN[name]()
    if not names_a_function(choice):
        raise InputError(
            f"--score.by {choice}: no such scorer.{suggestion(choice, BUILT_IN)} Give {', '.join(BUILT_IN)} or FILE.py."
        )
    return Function(choice, modules)


def _room_for(questions: Sequence[_questions.Question], run: Run) -> int:
    """Tokens for an answer. A task that samples has a limit of its own, and its rows may hold only a result."""
    longest = max((question.expected_tokens for question in questions), default=0)
    _, sampled_by_the_task = run.task.growth
    return max(LEAST_TOKENS, math.ceil(1.5 * longest), sampled_by_the_task)
