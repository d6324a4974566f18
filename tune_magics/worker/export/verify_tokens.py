"""Check that llama.cpp turns conversations into the token ids of training."""

import unicodedata
from collections.abc import Sequence
from itertools import zip_longest

from tokenizers import Tokenizer

from tune_magics.errors import TuneError
from tune_magics.specs.base import Message
from tune_magics.worker.export.recording import Case
from tune_magics.worker.export.runtime import Vocabulary
from tune_magics.worker.export.splitting import PROBE

NOT_EXPORTED = (
    "No GGUF was kept, because it would not answer as the trained model does. "
    "`--quant none --merged` exports safetensors, and `--converter PATH` tries llama.cpp's own converter."
)


def require_stop(vocabulary: Vocabulary, terminator: int) -> None:
    if not vocabulary.ends_generation(terminator):
        name = vocabulary.text(terminator)
        raise TuneError(f"llama.cpp would not stop at {name}, which ends an answer.", NOT_EXPORTED)


def require_prompt(vocabulary: Vocabulary, case: Case) -> bool:
    """Fail unless the prompt gets the ids of training. False if it does only once its text is tidied."""

    def matches(text: str) -> bool:
        # A chat's BOS comes from its template. That of plain text is added, unless it is spelled out.
        choices = (False, True) if case.messages is None else (False,)
        return any(vocabulary.tokenize(text, add_bos) == case.prompt_ids for add_bos in choices)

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
    difference = _describe(vocabulary, vocabulary.tokenize(text), case.prompt_ids)
    raise TuneError(f"llama.cpp's tokenizer gives other token ids for a prompt: {difference}.", NOT_EXPORTED)


def probe_difference(vocabulary: Vocabulary, tokenizer: Tokenizer) -> str | None:
    """How the two tokenizers differ on digits, spaces and scripts that the run's prompts may lack."""
    wanted = tokenizer.encode(PROBE, add_special_tokens=False).ids
    # The space prefix was chosen to suit the prompts, so it may not suit this text.
    found = [vocabulary.tokenize(PROBE), vocabulary.tokenize(" " + PROBE)]
    return None if wanted in found else _describe(vocabulary, found[0], wanted)


def _render(vocabulary: Vocabulary, case: Case, messages: list[Message] | None) -> str:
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
