"""Check that llama.cpp turns conversations into the token ids of training."""

import unicodedata
from itertools import zip_longest
from pathlib import Path

from tokenizers import Tokenizer

from tune_magics.errors import TuneError
from tune_magics.specs.base import Message
from tune_magics.worker.export.recording import Case, Recording
from tune_magics.worker.export.runtime import Vocabulary, open_vocabulary
from tune_magics.worker.export.splitting import PROBE

NOT_EXPORTED = (
    "No GGUF was kept, because it would not answer as the trained model does. "
    "`--merged` exports safetensors, and `--converter PATH` tries llama.cpp's own converter."
)


def check_tokens(path: Path, recording: Recording, tokenizer: Tokenizer) -> int:
    """Fail unless prompts become the ids of training. Returns how many did only once their text was tidied."""
    with open_vocabulary(path) as vocabulary:
        if not vocabulary.ends_generation(recording.stop_ids[0]):
            terminator = tokenizer.id_to_token(recording.stop_ids[0])
            raise TuneError(f"llama.cpp would not stop at {terminator}, which ends an answer.", NOT_EXPORTED)

        def render(case: Case, messages: list[Message]) -> str:
            try:
                return vocabulary.chat_formatter(messages=messages, tools=case.tools).prompt
            except Exception as error:  # A template can raise anything.
                raise TuneError(f"The chat template fails in llama.cpp: {error}", NOT_EXPORTED) from None

        untidy = 0
        for case in recording.cases:
            plain = case.messages is None
            text = case.prompt_text if case.messages is None else render(case, case.messages)
            # A chat's BOS comes from its template. That of plain text is added, unless it is spelled out.
            ids = vocabulary.tokenize(text)
            if plain and ids != case.prompt_ids:
                ids = vocabulary.tokenize(text, add_bos=True)
            if ids == case.prompt_ids:
                continue
            if text.removeprefix(" ") != case.prompt_text.removeprefix(" "):
                raise _other_text(text, case.prompt_text)
            # Some tokenizers compose accents or drop space beside special tokens, and llama.cpp cannot.
            if case.messages is not None:
                text = render(case, [_stripped(turn) for turn in case.messages])
            text = unicodedata.normalize("NFC", text)
            if case.prompt_ids not in (vocabulary.tokenize(text), vocabulary.tokenize(text, add_bos=plain)):
                raise _other_ids("a prompt", ids, case.prompt_ids, vocabulary)
            untidy += 1

        # The space prefix was chosen for the prompts, so the probe may differ in just that.
        ids = vocabulary.tokenize(PROBE)
        wanted = tokenizer.encode(PROBE, add_special_tokens=False).ids
        if ids[4 - len(wanted) :] != wanted[4:]:
            raise _other_ids("a sample of digits, spaces and scripts", ids, wanted, vocabulary)
    return untidy


def _stripped(turn: Message) -> Message:
    return turn | {"content": turn["content"].strip()} if isinstance(turn.get("content"), str) else turn


def _other_text(text: str, wanted: str) -> TuneError:
    place = next(index for index, (a, b) in enumerate(zip_longest(text, wanted)) if a != b)
    near = slice(max(0, place - 20), place + 30)
    return TuneError(
        f"In llama.cpp the chat template gives {text[near]!r} where training had {wanted[near]!r}.",
        NOT_EXPORTED,
    )


def _other_ids(what: str, ids: list[int], wanted: list[int], vocabulary: Vocabulary) -> TuneError:
    place = next(index for index, (a, b) in enumerate(zip_longest(ids, wanted)) if a != b)
    theirs, ours = ([vocabulary.text(token) for token in row[place : place + 4]] for row in (ids, wanted))
    return TuneError(
        f"llama.cpp's tokenizer gives other token ids for {what}: "
        f"{theirs} from token {place}, where training had {ours}.",
        NOT_EXPORTED,
    )
