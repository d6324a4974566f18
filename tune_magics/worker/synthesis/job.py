"""The job behind `synth`. Attempts are numbered and recorded at once, so that it can go on after any of them."""

import random
import re
from collections.abc import Sequence

from tune_magics.data import read_checked
from tune_magics.errors import TuneError
from tune_magics.specs.base import Message, Reporter
from tune_magics.specs.options.chat import Sampling
from tune_magics.store.runs import read_examples
from tune_magics.store.synthesis import Attempt, SynthFolder
from tune_magics.worker.synthesis.teachers import Writer, open_teacher

SHOWN_SEEDS = 4
ATTEMPTS_PER_ROW = 5
INVENT = "Write one new message of the same kind, unlike the earlier ones. Write nothing else."
UNFIT = {
    "duplicate": "a duplicate",
    "conflict": "a duplicate",
    "near-duplicate": "a near duplicate",
    "garbled-text": "garbled",
    "secret": "held a likely secret",
}


def synthesise(folder: SynthFolder, reporter: Reporter) -> None:
    job, author = folder.job, Author(folder)
    most = ATTEMPTS_PER_ROW * job.rows if job.grows else len(author.given)
    teacher = open_teacher(job, reporter)
    while True:
        _drop_unfit(folder, author.given if job.grows else [])
        tried = {attempt.number for attempt in folder.attempts()}
        waiting = [number for number in range(most) if number not in tried]
        kept = len(folder.kept())
        if kept >= job.rows or not waiting:
            return
        while kept < job.rows and waiting:
            reporter.phase(f"Writing rows ({kept:,} of {job.rows:,})", kept, job.rows)
            numbers, waiting = waiting[: teacher.batch_size], waiting[teacher.batch_size :]
            attempts = author.attempt(teacher, numbers)
            folder.record(attempts)
            kept += sum(not attempt.dropped for attempt in attempts)


class Author:
    """What to ask a teacher, and what to make of its replies."""

    def __init__(self, folder: SynthFolder) -> None:
        self._job = folder.job
        self.given: list[list[Message]] = [row["messages"] for _, _, row in read_examples(folder.given_file)]

    def attempt(self, teacher: Writer, numbers: Sequence[int]) -> list[Attempt]:
        if not self._job.grows:
            prompts: dict[int, list[Message]] = {number: self.given[number] for number in numbers}
        else:
            invented = teacher.replies([self._inviting(n) for n in numbers], self._sampling(1.0, numbers[0]))
            prompts = {
                number: [*_split(self._seeds(number)[0])[0], _turn("user", text)]
                for number, reply in zip(numbers, invented, strict=True)
                if (text := _cleaned(reply))
            }
        chats = [self._asking(number, prompt) for number, prompt in prompts.items()]
        answers = dict(zip(prompts, teacher.replies(chats, self._sampling(0.0, numbers[0])), strict=True))
        return [self._judged(number, prompts.get(number), answers.get(number)) for number in numbers]

    def _sampling(self, usual_temperature: float, number: int) -> Sampling:
        writing = self._job.writing
        return Sampling(
            temperature=usual_temperature if writing.temperature is None else writing.temperature,
            max_tokens=writing.max_tokens,
            seed=random.Random(f"{writing.seed} {number}").getrandbits(31),
        )

    def _seeds(self, number: int) -> list[list[Message]]:
        chance = random.Random(f"{self._job.writing.seed} {number}")
        return chance.sample(self.given, min(SHOWN_SEEDS, len(self.given)))

    def _inviting(self, number: int) -> list[Message]:
        """The seeds' prompts stand as the teacher's own earlier replies, which even a small model imitates."""
        request = _turn("user", " ".join(filter(None, [INVENT, self._job.writing.instructions])))
        shown = [_turn("assistant", _split(seed)[1][0]["content"]) for seed in self._seeds(number)]
        return [turn for reply in shown for turn in (request, reply)] + [request]

    def _asking(self, number: int, prompt: list[Message]) -> list[Message]:
        system, turns = _split(prompt)
        labels = self._job.labels and f"Answer with exactly one of: {', '.join(self._job.labels)}."
        guidance = [*(turn["content"] for turn in system), self._job.writing.instructions, labels]
        opening = "\n\n".join(part for part in guidance if part)
        shown = (
            [turn for seed in self._seeds(number) for turn in _split(seed)[1][:2]] if self._job.grows else []
        )
        return [*([_turn("system", opening)] if opening else []), *shown, *turns]

    def _judged(self, number: int, prompt: list[Message] | None, reply: str | None) -> Attempt:
        answer = _cleaned(reply)
        if prompt is None or not answer:
            return Attempt(number=number, dropped="empty, or cut off at --max-tokens")
        if self._job.labels and answer not in self._job.labels:
            return Attempt(number=number, dropped="not one of the seeds' labels")
        return Attempt(number=number, messages=[*prompt, _turn("assistant", answer)])


def _drop_unfit(folder: SynthFolder, seeds: list[list[Message]]) -> None:
    """By the same check as any data gets."""
    kept = folder.kept()
    if not kept:
        return
    chats = [*seeds, *(attempt.messages for attempt in kept)]
    try:
        data = read_checked([{"messages": chat} for chat in chats])
    except TuneError:
        folder.record(Attempt(number=attempt.number, dropped="unusable") for attempt in kept)
        return
    reasons = {
        problem.line: UNFIT.get(problem.code, "unusable")
        for problem in data.problems
        if problem.code in UNFIT or problem.severity == "error"
    }
    folder.record(
        Attempt(number=attempt.number, dropped=reasons[line])
        for line, attempt in enumerate(kept, len(seeds) + 1)
        if line in reasons
    )


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def _split(chat: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system turn, if there is one, and the rest."""
    start = chat[0]["role"] == "system"
    return chat[:start], chat[start:]


def _cleaned(reply: str | None) -> str:
    return re.sub(r"(?s)\A\s*<think>.*?</think>", "", reply or "").strip()
