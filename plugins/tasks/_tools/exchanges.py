"""Samples answers in which the model calls tools: a turn, its calls, their results, and the next turn.

An answer's tokens only grow: by those that are sampled, and after a calling turn by those that the template puts
before the next reply. Its text is read for the calls and the rewards, and is never tokenised.
"""

import sys
from collections.abc import Generator, Sequence

import numpy as np

from loratrain import InputError, printable
from loratrain.backends.ranks import from_all_ranks, max_over_ranks
from loratrain.data import NOT_YET, Step
from loratrain.plugins import Plugin, Run
from loratrain.plugins._services import redacted
from loratrain.plugins.tasks import _sampling
from loratrain.plugins.tasks._answers import Exchange
from loratrain.plugins.tasks._tools.formats import Call, Malformed
from loratrain.plugins.tasks._tools.template import ToolTemplate, call_id, calling_turn, result_turn
from loratrain.plugins.tasks._tools.toolbox import Toolbox
from loratrain.plugins.tasks._tools.workers import Job, Workers
from loratrain.prepare.examples import Example
from loratrain.prepare.layouts import Conversation
from loratrain.prepare.turn_ends import any_of

CALLS, FAILURES, MALFORMED = "tools/calls", "tools/failures", "tools/malformed"
NOT_OFFERED = "not offered"  # a kind of failure
SECONDS_BETWEEN_VOTES = 1.0  # while tools run
MOST_CHARACTERS_A_TOKEN = 256  # so that a vast result is known not to fit without tokenising it


class ToolUse:
    def __init__(self, run: Run, toolbox: Toolbox, turns: int, seconds: float, workers: int) -> None:
        self.toolbox = toolbox
        self.flag = toolbox.flag
        self.turns = turns
        self.warnings: dict[str, str] = {}  # the first of each kind on this rank, by kind
        self.warned: set[str] = set()
        self.workers = Workers({name: tool.source() for name, tool in toolbox.tools.items()}, workers, seconds)
        run.cleanup.callback(self.workers.close)

        trial = Job(Call("", {}))
        self.workers.submit([trial])
        self.workers.work(float("inf"))
        if trial.failure:
            raise InputError(
                f"{self.flag}: the tools do not load in a process of their own ({trial.failure}): "
                f"{redacted(trial.text).rstrip('.')}. Make sure that several processes can import them at once."
            )
        for name in run.config.sections(Plugin).keys() & {"samples", "score"}:
            run.log(f"notice: the {name} plugin carries out no tool call: its answers end with the first one.")

    def answers(
        self, run: Run, prompts: Sequence[Example], draws: np.ndarray, temperature: float, at_a_time: int
    ) -> Generator[Step, None, list[Exchange]]:
        """To this rank's prompts. All ranks go through each round together, until none has an answer that goes on."""
        self.encoder = run.dataset.encoder
        self.template = ToolTemplate(self.encoder, self.flag)
        self.control_tokens = any_of(self.encoder.tokenizer.control)
        max_tokens = draws.shape[1]
        exchanges = [Exchange(counts=dict.fromkeys((CALLS, FAILURES, MALFORMED), 0)) for _ in prompts]
        unfinished = list(range(len(prompts)))

        for turn in range(self.turns + 1):
            contexts = [_with_answer(prompts[number], exchanges[number]) for number in unfinished]
            room = [max_tokens - len(exchanges[number].tokens) for number in unfinished]
            # Each place in an answer has its own random number, so no turn repeats another's.
            later_draws = np.zeros((len(unfinished), max(room, default=1)))
            for row, number in enumerate(unfinished):
                later_draws[row, : room[row]] = draws[number, -room[row] :]
            sampled = yield from _sampling.answers(run, contexts, later_draws, temperature, at_a_time, max_tokens=room)

            jobs: dict[int, list[Job]] = {}
            for number, reply in zip(unfinished, sampled, strict=True):
                calls = self.add_turn(exchanges[number], reply)
                if calls and turn < self.turns and len(exchanges[number].tokens) < max_tokens:  # else it is cut off
                    jobs[number] = [self.job_for(call, prompts[number]) for call in calls]
            yield from self.carry_out(run, [job for of_one in jobs.values() for job in of_one])

            unfinished = []
            for number, done in jobs.items():
                if self.add_results(exchanges[number], prompts[number], done, max_tokens):
                    unfinished.append(number)
            if not max_over_ranks([len(unfinished)])[0]:
                break
        self.print_warnings(run)
        return exchanges

    def add_turn(self, exchange: Exchange, reply: _sampling.Sampled) -> list[Call]:
        """Returns its calls. A turn that was cut off has none."""
        exchange.add_sampled(reply.tokens, reply.entropy, self.encoder)
        said = exchange.text
        calls: list[Call] = []
        try:
            if exchange.ended:
                said, calls = self.template.format.parse(exchange.text, self.toolbox.takes_text)
        except Malformed:
            exchange.counts[MALFORMED] += 1
        content = self.control_tokens.sub("", said)
        if not calls:
            exchange.turns.append({"role": "assistant", "content": content})
            return []

        earlier = exchange.counts[CALLS]
        ids = [call_id(earlier + number) for number in range(len(calls))]
        exchange.turns.append(calling_turn(content.strip(), calls, ids))
        exchange.text = said.strip()
        exchange.ended = False  # it waits for the results
        return calls

    def job_for(self, call: Call, prompt: Example) -> Job:
        assert prompt.row
        job = Job(call)
        if call.name not in prompt.row["tools"]:
            job.fail(NOT_OFFERED, f"Tool {call.name} not found.")
        return job

    def carry_out(self, run: Run, jobs: list[Job]) -> Generator[Step, None, None]:
        """Meanwhile the run can save and stop, and the watchdog sees life: each call has a limit of its own."""
        self.workers.submit([job for job in jobs if not job.failure])
        while max_over_ranks([int(not self.workers.work(SECONDS_BETWEEN_VOTES))])[0]:
            yield NOT_YET
            run.passes_done += 1

    def add_results(self, exchange: Exchange, prompt: Example, jobs: list[Job], max_tokens: int) -> bool:
        """Returns whether the answer goes on. If the results leave no room for a reply, it ends with its calls."""
        assert prompt.row
        exchange.counts[CALLS] += len(jobs)
        exchange.counts[FAILURES] += sum(bool(job.failure) for job in jobs)
        results = []
        for job, call in zip(jobs, exchange.turns[-1]["tool_calls"], strict=True):
            text = self.error_result(job) if job.failure else job.text
            results.append(result_turn(_encodable(job.call.name), call["id"], _encodable(text)))

        room = max_tokens - len(exchange.tokens)
        chat = Conversation(prompt.row["messages"], list(prompt.row["tools"].values()), options=prompt.row["options"])
        try:
            is_vast = sum(len(result["content"]) for result in results) > room * MOST_CHARACTERS_A_TOKEN
            tokens = [] if is_vast else self.template.after_calls(chat, results)
            if is_vast or len(tokens) >= room:
                longer = self.flag.removesuffix("tools") + "max-tokens"
                raise InputError(f"They leave no room for a reply in {longer} {max_tokens}.")
            self.encoder.example(tokens, np.zeros(len(tokens), bool))  # refuses a token that the model has no row for
        except InputError as error:
            self.warnings.setdefault(str(error)[:30], f"an answer ends without its tools' results. {error}")
            return False
        exchange.add_context(tokens)
        exchange.turns += results
        return True

    def error_result(self, job: Job) -> str:
        """What the model reads of a failure, which is also noted for the user."""
        error = redacted(job.text)  # before it is cut or quoted, after which a secret would not be found
        if job.failure != NOT_OFFERED:  # that is the model's fault, and it makes up names without end
            warning = f"the tool {job.call.name} failed ({job.failure}): {error[:200]!r}. The model is told so"
            self.warnings.setdefault(f"{job.call.name} {job.failure}", f"{warning}, and {FAILURES} counts these.")
        return str({"error": error})  # as TRL words it

    def print_warnings(self, run: Run) -> None:
        """Each kind once a run, whichever rank met it."""
        for of_one_rank in from_all_ranks(self.warnings):
            for kind, warning in of_one_rank.items():
                if kind not in self.warned and run.rank == 0:
                    print(printable(f"warning: {warning}"), file=sys.stderr)
                self.warned.add(kind)
        self.warnings = {}


def _with_answer(prompt: Example, exchange: Exchange) -> Example:
    if not exchange.tokens:  # the same object, by which sampling knows a group
        return prompt
    tokens = np.concatenate([prompt.tokens, exchange.tokens], dtype=np.int32)
    return Example(tokens, np.zeros(len(tokens), bool))


def _encodable(text: str) -> str:
    """Half of a surrogate pair, as from a file's name or from JSON, can't be tokenised."""
    return text.encode(errors="replace").decode()
