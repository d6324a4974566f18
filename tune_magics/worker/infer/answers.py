"""The job behind `eval`, `predict` and `review`: one model's answers to one set of rows.

Rows wait on disk and are answered a part at a time. Each answer is recorded at once, so the job resumes.
"""

import functools
import itertools
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer

from tune_magics.base_models.download import model_folder
from tune_magics.base_models.hosted import HostedModel
from tune_magics.data.api_messages import api_messages
from tune_magics.data.spool import Spool
from tune_magics.records.base import Reporter
from tune_magics.records.examples import (
    Conversation,
    Example,
    Located,
    Prompt,
    Text,
    per_answer,
    read_examples,
    tools_of,
    turns_of,
)
from tune_magics.records.images import IMAGES_FOLDER
from tune_magics.records.jobs import Answer, AnswersRequest
from tune_magics.records.models import ImageFormat
from tune_magics.scoring.choosing import schema_check
from tune_magics.scoring.metrics import said
from tune_magics.store.folders import AnswersFolder
from tune_magics.store.ownership import remove_own
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.infer.constraints import CLOSING_TOKENS, Constraint, json_grammar
from tune_magics.worker.infer.decoding import Predictor, Question
from tune_magics.worker.infer.predictors import open_predictor
from tune_magics.worker.infer.questions import answer_all
from tune_magics.worker.text.corpus import LONGEST_TEXT_WINDOW, renderer_for
from tune_magics.worker.text.rendering import Renderer, TemplateRefusal, TokenSequence, Turn
from tune_magics.worker.vision.seeing import show_images

OPEN_ANSWER_TOKENS, MOST_ANSWER_TOKENS, GENERAL_ANSWER_TOKENS = 256, 1024, 32
SMALL_LABEL_SET_TOKENS = 64
# Beside generated answers, a search among more labels than this is given up if it grows costly.
ALWAYS_SEARCHED_LABELS, SEARCH_TOKENS = 100, 2048
ROWS_AT_ONCE = 1024


def answer_rows(folder: AnswersFolder, reporter: Reporter) -> None:
    job = folder.job
    if job.endpoint:
        _ask_endpoint(folder, HostedModel(job.endpoint, job.key_variable), reporter)
        return
    codec = _codec(folder, reporter)
    grammar = None if job.json_schema is None else json_grammar(job.json_schema)
    rows = Questions(codec, read_examples(folder.rows_file), job.max_tokens if job.generate else 0, reporter)
    general = Questions(codec, read_examples(folder.general_file), GENERAL_ANSWER_TOKENS, reporter)
    labels = _label_ids(codec, job)
    longest = max(rows.longest + CLOSING_TOKENS * bool(grammar), general.longest)
    longest = min(longest, codec.context) + max(map(len, labels.values()), default=0)
    allowance = SEARCH_TOKENS if job.generate and len(labels) > ALWAYS_SEARCHED_LABELS else math.inf

    log, total = AnswerLog(folder.partial_file), len(rows) + len(general)
    activity = "Answering with the base model" if job.untrained else "Answering"
    with (
        _predictor(job, rows.sample() or general.sample(), longest, codec.images, reporter) as predictor,
        log.appending() as record,
    ):
        for first, group in ((0, rows), (len(rows), general)):
            waiting = [index for index in range(len(group)) if first + index not in log]
            for start in range(0, len(waiting), ROWS_AT_ONCE):
                reporter.phase(activity, len(log), total)
                part = {index: group[index] for index in waiting[start : start + ROWS_AT_ONCE]}
                choices = labels if group is rows and not log.lacks_a_label(len(rows)) else {}
                answers = _answers(predictor, codec, part, choices, allowance)
                if job.json_schema is not None and group is rows:
                    answers = _held_to_schema(answers, job.json_schema, predictor, codec, part)
                for index, answer in answers:
                    record(first + index, answer)
                    reporter.phase(activity, len(log), total)
    # A score over only the rows that were quick to search would flatter the model.
    dropped = {"likeliest": None, "confidence": None} if log.lacks_a_label(len(rows)) else {}
    _finish(folder, (log[index].model_copy(update=dropped) for index in range(total)))


def _finish(folder: AnswersFolder, answers: Iterable[Answer]) -> None:
    folder.write_answers(answers)
    folder.partial_file.unlink()
    remove_own(folder.path, IMAGES_FOLDER)  # Only the answers are read again.


def _ask_endpoint(folder: AnswersFolder, model: HostedModel, reporter: Reporter) -> None:
    """Its tokens cannot be counted here, so by default every answer gets the most room."""
    limits = {
        folder.rows_file: folder.job.max_tokens or MOST_ANSWER_TOKENS,
        folder.general_file: GENERAL_ANSWER_TOKENS,
    }
    log, total = AnswerLog(folder.partial_file), sum(1 for file in limits for _ in read_examples(file))
    rows = enumerate((row.example, limit) for file, limit in limits.items() for row in read_examples(file))
    waiting = ((index, *row) for index, row in rows if index not in log)

    def ask(index: int, example: Example, limit: int) -> tuple[int, Answer]:
        if not (turns := turns_of(per_answer(example)[0])):
            return index, Answer(skipped="An endpoint is asked conversations, and this is plain text.")
        return index, model.answer(api_messages(turns[:-1]), tools_of(example), limit)

    with ThreadPoolExecutor(model.batch_size) as pool, log.appending() as record:
        while part := list(itertools.islice(waiting, 4 * model.batch_size)):
            for index, answer in pool.map(ask, *zip(*part, strict=True)):
                record(index, answer)
                reporter.phase("Asking the endpoint", len(log), total)
    _finish(folder, (log[index] for index in range(total)))


@dataclass(frozen=True)
class Codec:
    """How one model's rows become tokens, and its tokens text."""

    last_turn: Callable[[Example], Turn]
    decode: Callable[[list[int]], str]
    stop_ids: list[int]
    context: int
    thinks: bool
    for_constraints: Callable[[], Any]
    images: ImageFormat | None = None


def _codec(folder: AnswersFolder, reporter: Reporter) -> Codec:
    job = folder.job
    if job.gguf and not job.run:
        from tune_magics.worker.infer.gguf_engine import open_tokenizer

        own, context = open_tokenizer(job.gguf)
        thinks = "<think>" in own.template
        return Codec(own.last_turn, own.decode, own.stop_ids, context, thinks, lambda: own.for_constraints)
    base = model_folder(job.model, reporter, weights=False)
    config = loading.load_config(base, job)
    if job.run:
        run = RunFolder(job.run)
        renderer = Renderer(loading.load_tokenizer(run.weights, job), run.chat_format)
    else:
        located = list(read_examples(folder.rows_file))
        images = loading.image_format_for(located, config, job)
        renderer = renderer_for(loading.load_tokenizer(base, job), located, images=images)

    @functools.cache
    def for_constraints() -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(renderer.tokenizer, eos_token=renderer.stop_ids[0])

    decode, thinks = renderer.tokenizer.decode, bool(renderer.format.thinking)
    context, images = loading.context_of(config), renderer.format.images
    return Codec(renderer.last_turn, decode, renderer.stop_ids, context, thinks, for_constraints, images)


class Questions:
    """A question for each row, or the reason why it cannot be asked."""

    def __init__(
        self, codec: Codec, rows: Iterable[Located], max_tokens: int | None, reporter: Reporter
    ) -> None:
        self._context, self._spool = codec.context, Spool()
        longest_prompt, longest_expected, is_open = 0, 0, False
        for _, _, example in rows:
            reporter.phase("Tokenising")
            self._spool.append(pickle.dumps(question := _question(codec, example)))
            is_open |= isinstance(example, Prompt)
            if isinstance(question, Question):
                longest_prompt = max(longest_prompt, len(question.prompt))
                longest_expected = max(longest_expected, len(question.expected))
        if max_tokens is None:
            # Room to be wrong at some length, without waiting for a base model that never stops.
            max_tokens = OPEN_ANSWER_TOKENS if is_open else min(2 * longest_expected + 8, MOST_ANSWER_TOKENS)
            max_tokens = MOST_ANSWER_TOKENS if codec.thinks else max_tokens
        self._max_tokens = max_tokens
        self.longest = max(1, longest_prompt + max(longest_expected, max_tokens))

    def __len__(self) -> int:
        return len(self._spool)

    def __getitem__(self, index: int) -> Question | str:
        question: Question | str = pickle.loads(self._spool[index])
        if isinstance(question, str):
            return question
        return replace(question, max_tokens=min(question.max_tokens, self._max_tokens))

    def sample(self) -> list[Question]:
        usable = (self[index] for index in range(len(self)))
        return list(itertools.islice((item for item in usable if isinstance(item, Question)), 2))


def _question(codec: Codec, example: Example) -> Question | str:
    """With as many tokens to answer in as the context leaves."""
    try:
        turn = codec.last_turn(example)
    except TemplateRefusal as refusal:
        return f"The template refuses it: {str(refusal)[:200]}"
    if (room := codec.context - len(turn.prompt_ids)) < 1:
        return f"The prompt is longer than the model's {codec.context:,} tokens."
    if isinstance(example, Text):
        return Question(turn.prompt_ids, turn.answer_ids[: min(room, LONGEST_TEXT_WINDOW)], 0)
    return Question(turn.prompt_ids, [] if isinstance(example, Prompt) else turn.answer_ids[:room], room)


def _label_ids(codec: Codec, job: AnswersRequest) -> dict[str, list[int]]:
    def ids(label: str) -> list[int]:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": label}]
        return codec.last_turn(Conversation(messages)).answer_ids

    labels = {label: ids(label) for label in job.labels}
    # A model that never learned the labels favours none, so the search would visit them all for every row.
    too_slow = job.labels_if_quick and sum(map(len, labels.values())) > SMALL_LABEL_SET_TOKENS
    return {} if too_slow else labels


def _answers(
    predictor: Predictor,
    codec: Codec,
    part: Mapping[int, Question | str],
    labels: Mapping[str, list[int]],
    allowance: float = math.inf,
) -> Iterator[tuple[int, Answer]]:
    yield from ((index, Answer(skipped=item)) for index, item in part.items() if isinstance(item, str))
    usable = {index: item for index, item in part.items() if isinstance(item, Question)}
    indices = list(usable)
    for place, answer in answer_all(
        predictor, list(usable.values()), codec.stop_ids, codec.decode, labels, allowance
    ):
        yield indices[place], answer


def _held_to_schema(
    answers: Iterable[tuple[int, Answer]],
    schema: dict[str, Any],
    predictor: Predictor,
    codec: Codec,
    part: Mapping[int, Question | str],
) -> Iterator[tuple[int, Answer]]:
    """An answer that follows the schema by itself stays. A constraint would also force its order of keys on it."""
    follows, grammar = schema_check(schema), json_grammar(schema)
    again: dict[int, Question] = {}
    overran: set[int] = set()

    def constrained(index: int, question: Question) -> Question:
        constraint = functools.cache(
            lambda: Constraint(codec.for_constraints(), grammar, question.max_tokens)
        )

        def choose(ids: list[int], distribution: Any) -> int:
            if len(ids) > question.max_tokens:
                overran.add(index)
            return int(constraint().masked(ids, distribution).argmax())

        room = min(question.max_tokens + CLOSING_TOKENS, codec.context - len(question.prompt))
        return replace(question, max_tokens=room, choose=choose)

    for index, answer in answers:
        if isinstance(question := part[index], str) or follows(said(answer)):
            yield index, answer
        else:
            again[index] = constrained(index, question)
    for index, answer in _answers(predictor, codec, again, {}):
        yield index, answer.model_copy(update={"stopped": answer.stopped and index not in overran})


class AnswerLog:
    """The answers so far, by their row's index. They are held as JSON, which is many times smaller."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._answers: dict[int, bytes] = {}
        self._first_unlabelled = math.inf
        for line in path.read_bytes().split(b"\n") if path.exists() else ():
            with suppress(ValueError):  # Cut off by a kill.
                index, stored = line.split(b" ", 1)
                self._keep(int(index), Answer.model_validate_json(stored))

    @contextmanager
    def appending(self) -> Iterator[Callable[[int, Answer], object]]:
        with self._path.open("ab", buffering=0) as file:
            yield lambda index, answer: file.write(b"\n%d %b" % (index, self._keep(index, answer)))

    def lacks_a_label(self, rows: int) -> bool:
        """Whether one of the first `rows` was answered without a likeliest label."""
        return self._first_unlabelled < rows

    def __len__(self) -> int:
        return len(self._answers)

    def __contains__(self, index: int) -> bool:
        return index in self._answers

    def __getitem__(self, index: int) -> Answer:
        return Answer.model_validate_json(self._answers[index])

    def _keep(self, index: int, answer: Answer) -> bytes:
        if answer.likeliest is None and not answer.skipped:
            self._first_unlabelled = min(self._first_unlabelled, index)
        self._answers[index] = answer.model_dump_json(exclude_defaults=True).encode()
        return self._answers[index]


def _predictor(
    job: AnswersRequest,
    questions: Sequence[Question],
    longest: int,
    images: ImageFormat | None,
    reporter: Reporter,
) -> AbstractContextManager[Predictor]:
    if job.gguf:
        from tune_magics.worker.infer.llama import open_gguf_predictor

        return open_gguf_predictor(job.gguf, longest)
    sample = [TokenSequence.of(q.prompt, q.expected or q.prompt) for q in questions]
    model = _load(job, reporter).requires_grad_(False)
    if images and job.run is None:
        show_images(model, loading.image_features(job, images, reporter))
    return open_predictor(model, sample, longest)


def _load(job: AnswersRequest, reporter: Reporter) -> Any:
    if job.run is None:
        return loading.load_plain(job, reporter)
    run = RunFolder(job.run)
    model, _ = loading.load_trained(run, reporter, job.untrained)
    if job.strength != 1:
        _weaken(model, run, job.strength, reporter)
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            layer.merge()  # Otherwise peft copies the whole matrix for every token.
    # Without peft's wrapper. The adapter's layers stay in the model.
    return model.get_base_model() if hasattr(model, "get_base_model") else model


@torch.no_grad()
def _weaken(model: Any, run: RunFolder, strength: float, reporter: Reporter) -> None:
    """Keep only a share of what training changed."""
    if run.has_adapter:
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.scale_layer(strength)
        return
    base, _ = loading.load_trained(run, reporter, untrained=True)
    for trained, before in zip(model.parameters(), base.parameters(), strict=True):
        if trained.shape == before.shape:  # Added tokens have no earlier rows to go back to.
            trained.lerp_(before, 1 - strength)
