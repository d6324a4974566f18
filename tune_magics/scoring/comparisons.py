"""Compare one answer with the expected one."""

import functools
import json
import math
import re
import string
from collections import Counter
from collections.abc import Iterator
from typing import Any

from tune_magics.records.examples import Tools
from tune_magics.scoring.replies import REASONING_TAGS, Call, tool_calls_in

NOT_JSON = object()
_NUMBER = re.compile(r"(?:(?<![\w.])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?|-?\.\d+")
_REASONING_END = re.compile("|".join(map(re.escape, REASONING_TAGS.values())))
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+")  # Chinese and Japanese have no spaces.


def final_answer(text: str) -> str:
    """An answer without its reasoning and its outer space."""
    return _REASONING_END.split(text)[-1].strip()


def as_label(text: str) -> str:
    return " ".join(text.casefold().replace("_", " ").split()).strip(" .!\"'`*")


def contains(answer: str, expected: str) -> bool:
    """As whole words, so that "no" is not found in "north", nor 4 in 42."""
    return bool(re.search(rf"(?<!\w){re.escape(expected.casefold())}(?!\w)", answer.casefold()))


def token_f1(answer: str, expected: str) -> float:
    """SQuAD's: on lower-case words, without punctuation and articles."""
    ours, theirs = (
        Counter(
            word for word in text.lower().translate(_NO_PUNCTUATION).split() if word not in ("a", "an", "the")
        )
        for text in (answer, expected)
    )
    if not ours or not theirs:
        return float(ours == theirs)
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total())


def rouge_l(answer: str, expected: str) -> float:
    return _rouge().score(expected, answer)["rougeL"].fmeasure


def chrf(answer: str, expected: str) -> float:
    return _chrf().sentence_score(answer, [expected]).score / 100


def last_number(text: str) -> float | None:
    numbers = _NUMBER.findall(text.replace("\u2212", "-"))
    return float(numbers[-1].replace(",", "")) if numbers else None


def same_number(answer: str, expected: str) -> bool | None:
    ours, theirs = last_number(answer), last_number(expected)
    return None if theirs is None else ours is not None and math.isclose(ours, theirs, rel_tol=1e-9)


def parse_json(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return NOT_JSON


def field_match(answer: str, expected: str) -> float | None:
    """The share of the expected fields that the answer has with the same value."""
    theirs = parse_json(expected)
    if not isinstance(theirs, dict | list):
        return None
    ours, wanted = dict(_fields(parse_json(answer))), dict(_fields(theirs))
    return sum(path in ours and _same_value(ours[path], value) for path, value in wanted.items()) / len(
        wanted
    )


def same_calls(answer: str, expected: list[Call], tools: Tools | None = None) -> bool:
    """In any order. Where no call is expected, none may be made."""
    made = tool_calls_in(answer, tools)
    return len(made) == len(expected) and all(made.count(call) == expected.count(call) for call in expected)


def _fields(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            yield from _fields(inner, (*path, key))
    else:
        yield path, value


def _same_value(ours: Any, theirs: Any) -> bool:
    return ours == theirs and isinstance(ours, bool) == isinstance(theirs, bool)  # In Python, True == 1.


@functools.cache
def _rouge() -> Any:
    from types import SimpleNamespace

    from rouge_score.rouge_scorer import RougeScorer

    # Its own tokenizer drops every letter outside ASCII. On ASCII, this one gives the same words.
    return RougeScorer(
        ["rougeL"], tokenizer=SimpleNamespace(tokenize=lambda text: _WORD.findall(text.lower()))
    )


@functools.cache
def _chrf() -> Any:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF()


def edit_distance(answer: str, expected: str) -> int:
    """Levenshtein's, by Myers' algorithm (1999): a column of the table is two integers of rises and falls."""
    places: dict[str, int] = {}
    for place, character in enumerate(expected):
        places[character] = places.get(character, 0) | 1 << place
    whole = (1 << len(expected)) - 1
    rises, falls = whole, 0
    for character in answer:
        same = places.get(character, 0) | falls
        diagonal = ((same & rises) + rises) ^ rises | same
        grows, shrinks = (falls | ~(diagonal | rises)) << 1 | 1, (diagonal & rises) << 1
        rises, falls = (shrinks | ~(diagonal | grows)) & whole, diagonal & grows & whole
    return len(answer) + rises.bit_count() - falls.bit_count()
