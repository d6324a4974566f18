"""Compare a GGUF in llama.cpp with the recording of the trained model: its predictions and its token ids."""

import statistics
import time
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from tune_magics.errors import TuneError
from tune_magics.records.examples import Message
from tune_magics.records.export import Agreement, Verification
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.convert.vocabulary import PROBE
from tune_magics.worker.export.tensors import Floats
from tune_magics.worker.export.verify.recording import (
    Behaviour,
    Recording,
    ReferenceCase,
    agreement,
    fits_in_memory,
    kl,
    rows_to_compare,
)
from tune_magics.worker.infer.llama import Session, Vocabulary, open_session
from tune_magics.worker.text.image_tokens import encode_with_images

NOT_EXPORTED = (
    "No GGUF was kept, because it would not answer as the trained model does. "
    "`--quant none --merged` exports safetensors, and `--converter auto` tries llama.cpp's own converter."
)


@dataclass(frozen=True)
class _Outcome:
    divergences: NDArray[np.float64]
    agreements: NDArray[np.bool_]
    equal: bool
    stops: bool
    trained_stops: bool
    prompt_seconds: float
    step_seconds: list[float]


def measure(
    path: Path,
    recording: Recording,
    progress: Callable[[int, int], None],
    *,
    prompt_ids_match: bool,
    qlora: bool,
) -> Verification:
    outcomes, fits = [], fits_in_memory(path.stat().st_size)
    behaviours = rows_to_compare(recording, path.stat().st_size)
    with open_session(path, _longest(recording), sight=recording.sight) as session:
        for seen in behaviours:
            _require_images_alike(session, recording.cases[seen.case], prompt_ids_match)
        session.feed(recording.stop_ids[:1])  # Pages the file in before anything is timed.
        for done, seen in enumerate(behaviours):
            progress(done, len(behaviours))
            outcomes.append(_run_case(session, recording, seen, stepwise=fits))
    steps = [seconds for outcome in outcomes for seconds in outcome.step_seconds]
    return Verification(
        rows=len(outcomes),
        held_out=recording.held_out,
        prompt_ids_match=prompt_ids_match,
        kl_divergence=float(np.concatenate([outcome.divergences for outcome in outcomes]).mean()),
        top_token_agreement=float(np.concatenate([outcome.agreements for outcome in outcomes]).mean()),
        answers_equal=statistics.fmean(outcome.equal for outcome in outcomes),
        stops=statistics.fmean(outcome.stops for outcome in outcomes),
        trained_stops=statistics.fmean(outcome.trained_stops for outcome in outcomes),
        tokens_per_second=1 / statistics.median(steps),
        seconds_to_first_token=statistics.median(outcome.prompt_seconds for outcome in outcomes),
        qlora=qlora,
    )


def compare(
    path: Path, recording: Recording, progress: Callable[[int, int], None], lora: Path | None = None
) -> Agreement:
    """The predictions alone, which take one pass a row."""
    with open_session(path, _longest(recording), lora, recording.sight) as session:

        def last_logits(ids: list[int], count: int) -> Floats:
            session.rewind()
            return session.feed(ids, count)

        return agreement(recording, rows_to_compare(recording, path.stat().st_size), last_logits, progress)


def _require_images_alike(session: Session, case: ReferenceCase, words_match: bool) -> None:
    """We place an image's tokens ourselves. llama.cpp's own programs must come to the same prompt."""
    if session.projector and words_match:
        found, wanted = (
            session.projector.own_ids(case.prompt_text),
            [max(token, -1) for token in case.prompt_ids],
        )
        if found != wanted:
            raise TuneError(
                f"llama.cpp makes {len(found):,} tokens of a prompt with images, and training made {len(wanted):,}: "
                f"{_describe(session.vocabulary, found, wanted)}.",
                NOT_EXPORTED,
            )


def _longest(recording: Recording) -> int:
    cases = [(recording.cases[seen.case], seen.greedy_limit) for seen in recording.behaviours]
    return max(len(case.prompt_ids) + max(len(case.answer_ids), limit) for case, limit in cases) + 1


def _run_case(session: Session, recording: Recording, seen: Behaviour, stepwise: bool) -> _Outcome:
    case, ends = recording.cases[seen.case], session.vocabulary.ends_generation
    session.rewind()
    started = time.perf_counter()
    first = session.feed(case.prompt_ids)
    prompt_seconds = time.perf_counter() - started

    answer, step_seconds = (_generate if stepwise else _replay)(session, seen, int(first.argmax()))

    scored = len(seen.top_ids)
    if session.rewind(len(case.prompt_ids)):
        logits = np.concatenate([first, session.feed(case.answer_ids[:-1], scored)])[-scored:]
    else:
        logits = session.feed(case.prompt_ids + case.answer_ids[:-1], scored)
    best = logits.argmax(-1)

    # Where an answer cannot be followed to its end, the end of the row's own answer stands in.
    long = len(case.answer_ids) > seen.greedy_limit or not stepwise
    stopped, trained_stopped = ends(answer[-1]), seen.greedy_ids[-1] in recording.stop_ids
    return _Outcome(
        divergences=kl(seen, logits),
        agreements=best == seen.top_ids[:, 0],
        equal=answer == seen.greedy_ids
        or (stopped and trained_stopped and answer[:-1] == seen.greedy_ids[:-1]),
        stops=stopped or (long and ends(int(best[-1]))),
        trained_stops=trained_stopped or (long and int(seen.top_ids[-1, 0]) in recording.stop_ids),
        prompt_seconds=prompt_seconds,
        step_seconds=step_seconds,
    )


def _step(session: Session, token: int) -> tuple[int, float]:
    started = time.perf_counter()
    following = int(session.feed([token]).argmax())
    return following, time.perf_counter() - started


def _generate(session: Session, seen: Behaviour, first: int) -> tuple[list[int], list[float]]:
    """The greedy answer, and the seconds of each step. Even an answer of one token takes a step to time."""
    answer, seconds = [first], []
    while True:
        following, elapsed = _step(session, answer[-1])
        seconds.append(elapsed)
        if session.vocabulary.ends_generation(answer[-1]) or len(answer) == seen.greedy_limit:
            return answer, seconds
        answer.append(following)


def _replay(session: Session, seen: Behaviour, first: int) -> tuple[list[int], list[float]]:
    """The greedy answer up to where it leaves the trained one, in two passes instead of one a token."""
    second, elapsed = _step(session, seen.greedy_ids[0])
    rest = seen.greedy_ids[1:-1]
    choices = [first, second, *session.feed(rest, len(rest)).argmax(-1).tolist()]
    answer = []
    for choice, trained in zip(choices, seen.greedy_ids, strict=False):
        answer.append(choice)
        if choice != trained:
            break
    return answer, [elapsed]


def require_stop(vocabulary: Vocabulary, terminator: int) -> None:
    if not vocabulary.ends_generation(terminator):
        name = vocabulary.text(terminator)
        raise TuneError(f"llama.cpp would not stop at {name}, which ends an answer.", NOT_EXPORTED)


def require_prompt(vocabulary: Vocabulary, case: ReferenceCase, images: ImageFormat | None = None) -> bool:
    """Fail unless the prompt gets the ids of training. False if it does only once its text is tidied."""

    def tokenize(text: str, add_bos: bool = False) -> list[int]:
        return encode_with_images(text, images, lambda piece: vocabulary.tokenize(piece, add_bos))

    def matches(text: str) -> bool:
        # A chat's BOS comes from its template. That of plain text is added, unless it is spelled out.
        choices = (False, True) if case.messages is None else (False,)
        return any(tokenize(text, add_bos) == case.prompt_ids for add_bos in choices)

    text = _render(vocabulary, case, case.messages)
    if matches(text):
        return True
    if text.removeprefix(" ") != case.prompt_text.removeprefix(" "):
        place = _first_difference(text, case.prompt_text)
        near = slice(max(0, place - 20), place + 30)
        raise TuneError(
            f"In llama.cpp the chat template gives {text[near]!r} "
            f"where training had {case.prompt_text[near]!r}.",
            NOT_EXPORTED,
        )
    # Some tokenizers compose accents, or drop space beside special tokens, and llama.cpp cannot.
    stripped = case.messages and [_stripped(turn) for turn in case.messages]
    if matches(unicodedata.normalize("NFC", _render(vocabulary, case, stripped))):
        return False
    difference = _describe(vocabulary, tokenize(text), case.prompt_ids)
    raise TuneError(f"llama.cpp's tokenizer gives other token ids for a prompt: {difference}.", NOT_EXPORTED)


def probe_difference(vocabulary: Vocabulary, tokenizer: Tokenizer) -> str | None:
    """How the two tokenizers differ on digits, spaces and scripts that the run's prompts may lack."""
    wanted = tokenizer.encode(PROBE, add_special_tokens=False).ids
    # The space prefix was chosen to suit the prompts, so it may not suit this text.
    found = [vocabulary.tokenize(PROBE), vocabulary.tokenize(" " + PROBE)]
    return None if wanted in found else _describe(vocabulary, found[0], wanted)


def _render(vocabulary: Vocabulary, case: ReferenceCase, messages: list[Message] | None) -> str:
    if messages is None:
        return case.prompt_text
    try:
        return vocabulary.chat_formatter(messages=messages, tools=case.tools).prompt
    except Exception as error:  # A template can raise anything.
        raise TuneError(f"The chat template fails in llama.cpp: {error}", NOT_EXPORTED) from None


def _stripped(turn: Message) -> Message:
    return turn | {"content": turn["content"].strip()} if isinstance(turn.get("content"), str) else turn


def _first_difference(found: Sequence[object], wanted: Sequence[object]) -> int:
    return next(index for index, (a, b) in enumerate(zip_longest(found, wanted)) if a != b)


def _describe(vocabulary: Vocabulary, ids: list[int], wanted: list[int]) -> str:
    place = _first_difference(ids, wanted)
    found, trained = ([vocabulary.text(token) for token in row[place : place + 4]] for row in (ids, wanted))
    return f"{found} where training had {trained}"
