"""The tokenizer, as training used it, in GGUF metadata."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer

from tune_magics.errors import TuneError
from tune_magics.specs.base import Reporter
from tune_magics.specs.model import ChatFormat
from tune_magics.worker.export.recording import Case
from tune_magics.worker.export.splitting import (
    PROBE,
    Pipeline,
    is_sentencepiece,
    space_prefix,
    split_rule,
)
from tune_magics.worker.export.stored import damaged, read_json

BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
NEVER_MERGED = -1e9


def load_tokenizer(folder: Path) -> Tokenizer:
    """The saved tokenizer. The base's file may differ, because transformers rebuilds some by their class."""
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise damaged(path, error) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def vocabulary_keys(folder: Path, size: int) -> dict[str, Any]:
    """The tokens and how to find them in text, padded to the `size` of the embedding."""
    pipeline = read_json(folder / "tokenizer.json")
    tokens, types = _tokens(pipeline, size)
    merges = [pair.split(" ") if isinstance(pair, str) else pair for pair in pipeline["model"]["merges"]]
    keys: dict[str, Any] = {"tokens": tokens, "token_type": types}
    if is_sentencepiece(pipeline):
        # llama.cpp makes the best-scoring token first, and transformers applies the earliest merge first.
        scores: dict[str, float] = {}
        for left, right in merges:
            scores.setdefault(left + right, -float(len(scores)))
        keys |= {
            "model": "llama",
            "pre": "default",
            "scores": [scores.get(token, NEVER_MERGED) for token in tokens],
        }
        if "<unk>" in tokens:
            keys["unknown_token_id"] = tokens.index("<unk>")
    else:
        keys |= {"model": "gpt2", "pre": split_rule(pipeline), "merges": [" ".join(pair) for pair in merges]}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def _tokens(pipeline: Pipeline, size: int) -> tuple[list[str], list[int]]:
    sentencepiece, vocab = is_sentencepiece(pipeline), pipeline["model"]["vocab"]
    known = {
        index: (text, TokenType.BYTE if sentencepiece and BYTE_TOKEN.fullmatch(text) else TokenType.NORMAL)
        for text, index in vocab.items()
    }
    if max(known) >= size:
        raise TuneError(
            f"The tokenizer has {max(known) + 1:,} tokens, but the model's embedding has only {size:,} rows.",
            "Use the tokenizer that belongs to this model.",
        )
    for added in pipeline["added_tokens"]:
        text = added["content"]
        # Gemma lists runs of "▁" here. They stand for spaces only as normal tokens.
        if added["special"] or not (sentencepiece and "▁" in text and text in vocab):
            known[added["id"]] = (text, TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    # Added tokens past the embedding, such as Gemma's image token, are dropped: training never met them.
    entries = [known.get(index, (f"[PAD{index}]", TokenType.UNUSED)) for index in range(size)]
    return [text for text, _ in entries], [int(kind) for _, kind in entries]


def chat_keys(
    tokenizer: Tokenizer, chat: ChatFormat, cases: Sequence[Case], reporter: Reporter
) -> dict[str, Any]:
    """The template, and the tokens that start a prompt and end an answer."""
    found = [tokenizer.token_to_id(token) for token in chat.stop_tokens]
    if not found or found[0] is None:
        raise TuneError(
            "Answers were not trained to end with one token of the vocabulary, so a GGUF would never stop.",
            "Train with a chat template that ends each turn with a special token.",
        )
    stops = list(dict.fromkeys(index for index in found if index is not None))
    bos = tokenizer.token_to_id(chat.bos_token) if chat.bos_token else None
    # Runtimes fill these two names from the ids below, where EOS has become the turn terminator.
    pinned = "".join(
        f"{{% set {name} = {json.dumps(text, ensure_ascii=False)} %}}\n"
        for name, text in (("bos_token", chat.bos_token), ("eos_token", chat.eos_token))
    )
    keys = {
        "bos_token_id": stops[0] if bos is None else bos,  # Left out, it would be an arbitrary token.
        "eos_token_id": stops[0],
        "eot_token_id": stops[0],
        "eos_token_ids": stops,  # Ollama's own engine reads this one.
        "add_bos_token": chat.adds_bos and all(case.prompt_ids[:1] == [bos] for case in cases),
        "add_eos_token": False,
    }
    if len(stops) > 1:
        keys["eom_token_id"] = stops[1]
    if getattr(tokenizer.model, "byte_fallback", False):
        prefix = space_prefix(tokenizer, [case.prompt_text for case in cases] or [chat.bos_token + PROBE])
        keys["add_space_prefix"] = prefix == "everywhere"
        if prefix == "start":
            pinned = "{{ ' ' }}" + pinned
            reporter.notice(
                "This tokenizer puts a space before the prompt, which the GGUF's chat template now writes. "
                "With another template, as in Ollama, the prompt's first token differs from training."
            )
    return {"tokenizer.chat_template": pinned + chat.template} | {
        f"tokenizer.ggml.{key}": value for key, value in keys.items()
    }


def safe_model_name(name: str, tokenizer: Tokenizer) -> str:
    """`general.name`, which llama.cpp searches for words that switch on quirks of tokenization.

    With "phi3" in it, space after a special token is dropped, as Phi-3's tokenizer does. Other
    vocabularies then tokenize wrongly or fail to load.
    """
    name = re.sub(
        r"(?i)(phi)-?(3)|(modern)-(bert)", lambda match: " ".join(filter(None, match.groups())), name
    )
    strips = any(token.rstrip for token in tokenizer.get_added_tokens_decoder().values())
    needed = ("<unk>", "<s>", "</s>", "<|endoftext|>")
    return f"{name} (phi3)" if strips and all(tokenizer.token_to_id(t) is not None for t in needed) else name
