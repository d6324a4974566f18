"""The options that decide how examples become tokens, and the chat template that one of them names."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from tune_magics.base_models.hub import resolve_model
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.base import Reporter
from tune_magics.records.examples import LossOn
from tune_magics.records.jobs import ChatTemplate, Formatting
from tune_magics.verbs.options import Options, Words, comma_list, path_as_text

BUILT_IN = ("chatml", "plain")
LARGEST_TEMPLATE_BYTES = 5_000_000  # A tokenizer_config.json also lists every added token.
TEMPLATE_ADVICE = (
    "Give chatml, plain, a name from TRL's collection such as qwen3, llama3_2 or gemma3, a .jinja file, "
    "or a model whose template to take."
)


def _distinct_tokens(tokens: tuple[str, ...]) -> tuple[str, ...]:
    if not all(token.strip() for token in tokens):
        raise ValueError("should have no empty token")
    return tuple(dict.fromkeys(tokens))


class FormatOptions(Options, frozen=True):
    add_tokens: Annotated[
        tuple[str, ...], BeforeValidator(comma_list), AfterValidator(_distinct_tokens), Words.JOINED
    ] = Field(default=(), max_length=100_000)
    """New tokens, such as "<plan>,</plan>". Their embeddings are trained, and every export has them."""
    chat_template: Annotated[str | None, BeforeValidator(path_as_text)] = None
    """Use this template in place of the model's: chatml, plain, one of TRL's such as qwen3, a file or a model."""
    loss_on: LossOn = "answers"
    """What gets loss in a conversation: every answer, only the last, or all of it, prompts included."""
    image_size: int | None = Field(default=None, ge=32, le=8192)
    """The size in pixels that images are scaled to, or the nearest that the model takes. Default: 512; on a GPU, 896."""


def formatting_of(options: FormatOptions) -> Formatting:
    template = None if options.chat_template is None else _find_template(options.chat_template)
    return Formatting(
        add_tokens=options.add_tokens,
        chat_template=template,
        loss_on=options.loss_on,
        image_size=options.image_size,
    )


def is_template_name(name: str) -> bool:
    return _bare(name) in map(_bare, [*BUILT_IN, *_trl_templates()])


def _find_template(given: str) -> ChatTemplate:
    if "{{" in given or "{%" in given:
        return ChatTemplate(name="custom", text=given)
    if os.path.isfile(path := Path(given).expanduser()):  # noqa: PTH113
        return ChatTemplate(name=path.name, text=_read(path))
    if _bare(given) in BUILT_IN:
        return ChatTemplate(name=_bare(given))
    collection = _trl_templates()
    # Unsloth writes llama-3.1 and qwen-2.5 where TRL has llama3_1 and qwen2_5.
    if known := next((file for name, file in collection.items() if _bare(name) == _bare(given)), None):
        return ChatTemplate(name=known.stem, text=_read(known))
    if given.endswith((".jinja", ".j2", ".json", ".txt")) or not ("/" in given or os.path.isdir(path)):  # noqa: PTH112
        suggestion = did_you_mean(given, [*BUILT_IN, *collection])
        raise TuneError(f"There is no chat template or file {given[:200]!r}.{suggestion}", TEMPLATE_ADVICE)
    return _template_of_model(given)


def _template_of_model(name: str) -> ChatTemplate:
    from tune_magics.base_models.download import model_folder

    folder = Path(name).expanduser()
    if not folder.is_dir():
        folder = model_folder(resolve_model(name), _Silent(), weights=False)
    for file in (
        folder / "chat_template.jinja",
        folder / "chat_template.json",
        folder / "tokenizer_config.json",
    ):
        if file.exists():
            return ChatTemplate(name=Path(name).name, text=_read(file))
    raise TuneError(f"{name} has no chat template.", TEMPLATE_ADVICE)


def _trl_templates() -> dict[str, Path]:
    """Found without importing TRL. Its training variants only add marks for its own masks."""
    package = importlib.util.find_spec("trl")
    files = (
        Path(package.origin).with_name("chat_templates").glob("*.jinja") if package and package.origin else []
    )
    return {file.stem: file for file in sorted(files) if not file.stem.endswith("_training")}


def _bare(name: str) -> str:
    return re.sub(r"[-_. ]", "", name.lower())


def _read(file: Path) -> str:
    """A Jinja file, or a tokenizer's JSON, which may hold several templates by name."""
    try:
        if file.stat().st_size > LARGEST_TEMPLATE_BYTES:
            raise ValueError("it is far too large")
        text: Any = file.read_text(encoding="utf-8-sig")
        if file.suffix == ".json":
            text = json.loads(text).get("chat_template")
            if isinstance(text, list):
                text = {entry["name"]: entry["template"] for entry in text}.get("default")
    except (OSError, ValueError, AttributeError, KeyError, TypeError) as error:
        raise TuneError(f"Could not read a chat template from {file}: {error}.", TEMPLATE_ADVICE) from None
    if not isinstance(text, str) or "messages" not in text:
        raise TuneError(f"{file} holds no chat template, which is Jinja over `messages`.", TEMPLATE_ADVICE)
    return text


class _Silent(Reporter):
    def phase(self, label: str, done: float | None = None, total: float | None = None) -> None:
        pass

    def notice(self, message: str) -> None:
        pass
