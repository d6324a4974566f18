"""How a tokenizer cuts text before merging, and which of llama.cpp's ways is the same.

A GGUF only names its split rule, and a wrong name still loads and answers plausibly. So each rule is
rebuilt here and tried on text that tells them apart. Verification then repeats the test in llama.cpp itself.
"""

import json
import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from tune_magics.worker.export.stored import damaged, read_json

Pipeline = dict[str, Any]
"""The content of a tokenizer.json."""

SpacePrefix = Literal["nowhere", "everywhere", "start"]

PROBE = (
    "It's 12:45, I'LL pay $1234567.89 (or   3 × 1000)!\n\n  def camelCaseName(x):\n\treturn a/b.\n/usr\r\n"
    "We've naïve café crème, 日本語の文, привет мир and 🙂...  done \n"
)

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORD = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+"
_CASED_WORD = rf"{_LEAD}(?:{_UPPER}*{_LOWER}+|{_UPPER}+{_LOWER}*)"
_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = _WORD + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACE

# llama.cpp's name: (patterns applied in turn, whether a word that is in the vocabulary skips merging).
SPLIT_RULES = {
    "gpt-2": ([_GPT2], False),
    "smollm": ([r"\p{N}", _GPT2], False),
    "llama-bpe": ([_LLAMA3], True),
    "dbrx": ([_LLAMA3], False),
    "qwen2": ([_WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACE], False),
    "gpt-4o": ([_CASED_WORD + _CONTRACTION + r"?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACE], False),
    "tekken": ([_CASED_WORD + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACE], True),
}


def is_sentencepiece(pipeline: Pipeline) -> bool:
    return bool(pipeline["model"].get("byte_fallback"))


def split_rule(pipeline: Pipeline) -> str | None:
    """llama.cpp's name for this byte-level tokenizer's rule, if it has one."""
    pieces = _pieces(pipeline, PROBE)
    same = [name for name, (patterns, _) in SPLIT_RULES.items() if _split(patterns, PROBE) == pieces]
    skips_merges = bool(pipeline["model"].get("ignore_merges"))
    return min(same, key=lambda name: SPLIT_RULES[name][1] != skips_merges, default=None)


def space_prefix(tokenizer: Tokenizer, prompts: Sequence[str]) -> SpacePrefix:
    """Where llama.cpp must add a space to read prompts as this SentencePiece tokenizer does.

    llama.cpp adds one at the start and after every special token, or nowhere. transformers has ways in
    between, so the right choice depends on the chat template, and the run's own prompts decide.
    """
    wanted = [tokenizer.encode(prompt, add_special_tokens=False).ids for prompt in prompts]
    imitation = Tokenizer.from_str(tokenizer.to_str())
    imitation.pre_tokenizer = pre_tokenizers.Sequence([])

    def matches(choice: SpacePrefix) -> int:
        steps = [normalizers.Prepend("▁")] if choice == "everywhere" else []
        imitation.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", "▁")])
        lead = " " if choice == "start" else ""
        found = [imitation.encode(lead + prompt, add_special_tokens=False).ids for prompt in prompts]
        return sum(map(operator.eq, found, wanted))

    return max(get_args(SpacePrefix), key=matches)


def tokenizer_obstacle(folder: Path) -> str | None:
    path = folder / "tokenizer.json"
    if not path.exists():
        # transformers builds a BPE tokenizer from either of these, and training saves the result.
        known = (folder / "tokenizer.model").exists() or (folder / "merges.txt").exists()
        return None if known else "no tokenizer.json"
    pipeline = read_json(path)
    if "model" not in pipeline:
        raise damaged(path, "it describes no tokenizer")
    if "merges" not in pipeline["model"]:
        return f"a {pipeline['model'].get('type', 'non-BPE')} tokenizer"
    if is_sentencepiece(pipeline):
        if [piece.removeprefix("▁") for piece in _pieces(pipeline, PROBE)] != [PROBE.replace(" ", "▁")]:
            return "a SentencePiece tokenizer that splits or rewrites text"
    elif split_rule(pipeline) is None:
        return "a tokenizer whose rule for splitting text is unknown"
    return None


def _pieces(pipeline: Pipeline, text: str) -> list[str]:
    steps = {key: pipeline.get(key) for key in ("normalizer", "pre_tokenizer")}
    bare = Tokenizer.from_str(json.dumps(steps | {"model": {"type": "BPE", "vocab": {}, "merges": []}}))
    if bare.normalizer is not None:
        text = bare.normalizer.normalize_str(text)
    if bare.pre_tokenizer is None:
        return [text]
    return [piece for piece, _ in bare.pre_tokenizer.pre_tokenize_str(text)]


def _split(patterns: list[str], text: str) -> list[str]:
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return [piece for piece, _ in pre_tokenizers.Sequence([*splits, to_bytes]).pre_tokenize_str(text)]
