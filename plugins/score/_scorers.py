"""The built-in scorers. Each gives a row's scores by name, and leaves out those that the row can't have."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from loratrain import InputError
from loratrain.plugins._direction import JSON_FIELD
from loratrain.plugins.score._calls import Call, calls_in
from loratrain.plugins.score._json import is_same, loads
from loratrain.plugins.score._questions import Question
from loratrain.redaction import hidden

MOST_FIELDS = 20  # that get a metric each
FIELD_DEPTH = 4  # an object below that is one value
FENCED = re.compile(r"```\w*\s(.*)```", re.DOTALL)
NUMBER = re.compile(
    r"""
    (?:(?<![A-Za-z\d)%])                                         # not the dash of 10-5, but a sign after Chinese
       (?P<minus>[-\N{MINUS SIGN}\N{EN DASH}])(?:\\?[$€£])?)?
    (?P<digits>
        (?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?               # 1,234.5
        |(?<![\w.])\.\d+                                         # .5, and not the end of a sentence
    )
    (?:(?P<exponent>[eE][-+]?\d{1,3})\b|/(?P<divisor>[1-9]\d*)(?![.,]?\d))?
    """,
    re.VERBOSE,
)
LATEX_FRACTION = re.compile(r"(?<!\d)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# A range, a date, a time, a decimal comma or a mixed fraction, with no digit after it.
ENDS_IN_PARTS = re.compile(r"(?<!\d)\d+(?:(?:[-:]\d+)+|(?:[./]\d+){2,}|,\d\d?| \d+/\d+)(?=\D*\Z)")

Scores = dict[str, float]


class Scorer:
    name: str  # of its main metric. Any others begin with it
    needs_answers = True

    def plan(self, questions: Sequence[Question]) -> list[str]:
        """Sees all questions before any is answered. Refuses them if it can score none, and returns notices."""
        return []

    def has_metric(self, metric: str) -> bool:
        return metric == self.name

    def __call__(self, answer: str, question: Question) -> Scores:
        assert question.expected
        return self.compare(answer, question.expected.final)

    def compare(self, answer: str, expected: str) -> Scores:
        raise NotImplementedError

    def count_lacking(self, has_it: list[bool], what: str) -> list[str]:
        if not any(has_it):
            raise InputError(f"--score.by {self.name}: no held-out row's answer holds {what}. Choose another scorer.")
        lacking = has_it.count(False)
        return [f"{self.name} leaves out {lacking:,} row(s) whose answer does not hold {what}."] if lacking else []


def _expected_texts(questions: Sequence[Question]) -> list[str]:
    return [question.expected.final for question in questions if question.expected]


class Exact(Scorer):
    name = "exact"

    def compare(self, answer: str, expected: str) -> Scores:
        return {"exact": float(answer == expected)}


class Number(Scorer):
    name = "number"

    def plan(self, questions: Sequence[Question]) -> list[str]:
        texts = _expected_texts(questions)
        notices = self.count_lacking([last_number(text) is not None for text in texts], "a number")
        if in_parts := [found[0] for found in map(ENDS_IN_PARTS.search, texts) if found]:
            notices.append(
                f"{len(in_parts):,} row(s) end with a value such as {in_parts[0]}, of which number compares only the "
                "last part. Use exact, or a function of your own."
            )
        return notices

    def compare(self, answer: str, expected: str) -> Scores:
        wanted = last_number(expected)
        return {} if wanted is None else {"number": float(last_number(answer) == wanted)}


def last_number(text: str) -> Decimal | None:
    text = LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ","))  # {,} is LaTeX's thousands separator
    matches = list(NUMBER.finditer(text))
    if not matches:
        return None
    last = matches[-1]
    value = Decimal(("-" if last["minus"] else "") + last["digits"].replace(",", "") + (last["exponent"] or ""))
    return value / Decimal(last["divisor"]) if last["divisor"] else value


class Json(Scorer):
    name = "json"

    def __init__(self) -> None:
        self.metrics: dict[tuple[str, ...], str] = {}  # by a field's keys

    def plan(self, questions: Sequence[Question]) -> list[str]:
        values = [_json_in(_unfenced(text)) for text in _expected_texts(questions)]
        notices = self.count_lacking([value is not NOT_JSON for value in values], "JSON")
        counts = Counter(keys for value in values for keys in _fields(value))
        self.metrics = {}
        for keys, _ in counts.most_common(MOST_FIELDS):
            self.metrics[keys] = unique_name(JSON_FIELD + metric_name("_".join(keys)), list(self.metrics.values()))
        if len(counts) > MOST_FIELDS:
            notices.append(f"of the answers' {len(counts):,} JSON fields, the {MOST_FIELDS} most common get a metric.")
        return notices

    def has_metric(self, metric: str) -> bool:
        is_a_field = metric in self.metrics.values() if self.metrics else metric.startswith(JSON_FIELD)
        return metric in ("json", "json_valid") or is_a_field

    def compare(self, answer: str, expected: str) -> Scores:
        wanted = _json_in(_unfenced(expected))
        if wanted is NOT_JSON:
            return {}
        given = _json_in(_unfenced(answer) if FENCED.fullmatch(expected) else answer)
        scores = {"json": float(is_same(given, wanted)), "json_valid": float(given is not NOT_JSON)}
        wanted_fields = _fields(wanted)
        given_fields = _fields(given)
        for keys, metric in self.metrics.items():
            if keys in wanted_fields:
                scores[metric] = float(is_same(given_fields.get(keys, NOT_JSON), wanted_fields[keys]))
        return scores


NOT_JSON = object()  # since null is JSON


def _json_in(text: str) -> Any:
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def _unfenced(text: str) -> str:
    fenced = FENCED.fullmatch(text)
    return fenced[1] if fenced else text


def _fields(value: Any, keys: tuple[str, ...] = ()) -> dict[tuple[str, ...], Any]:
    """An object's values by their keys, with those of the objects in it. A list is one value."""
    if not isinstance(value, dict) or not value or len(keys) == FIELD_DEPTH:
        return {keys: value} if keys else {}
    fields: dict[tuple[str, ...], Any] = {}
    for key, inner in value.items():
        fields |= _fields(inner, (*keys, key))
    return fields


class ToolCalls(Scorer):
    name = "tool_calls"

    def plan(self, questions: Sequence[Question]) -> list[str]:
        has_calls = [bool(calls_in(text)) for text in _expected_texts(questions)]
        if not any(has_calls):
            raise InputError(
                "--score.by tool_calls: no held-out row's last reply is a tool call in a markup that it knows. "
                "End the rows with the call that is to be scored, or give a function of your own."
            )
        without = has_calls.count(False)
        return (
            [f"{without:,} row(s) end with no tool call: their answers are right if they make none."] if without else []
        )

    def has_metric(self, metric: str) -> bool:
        return metric in ("tool_calls", "tool_calls_names")

    def compare(self, answer: str, expected: str) -> Scores:
        given = calls_in(answer)
        wanted = calls_in(expected)
        has_the_names = sorted(call.name for call in given) == sorted(call.name for call in wanted)
        has_the_calls = has_the_names and all(_count(call, given) == _count(call, wanted) for call in wanted)
        return {"tool_calls": float(has_the_calls), "tool_calls_names": float(has_the_names)}


def _count(call: Call, calls: list[Call]) -> int:
    return sum(other.name == call.name and is_same(other.arguments, call.arguments) for other in calls)


def metric_name(text: str) -> str:
    """Users' text as a part of a name that flags, files and every tracker take."""
    return re.sub(r"\W+", "_", hidden(text)).strip("_")[:40] or "unnamed"


def unique_name(name: str, taken: Sequence[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)


BUILT_IN: dict[str, type[Scorer]] = {kind.name: kind for kind in (Exact, Number, Json, ToolCalls)}
