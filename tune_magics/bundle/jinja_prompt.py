"""The training template, rendered as transformers renders it but without importing transformers."""

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tune_magics.specs.base import Message
from tune_magics.specs.model import ChatFormat


class JinjaPrompt:
    """Turns a conversation into the text that Ollama must hand to its tokenizer."""

    def __init__(self, chat_format: ChatFormat) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        # Dates are pinned already, but Llama 3.2 writes another one unless this function exists.
        environment.globals["strftime_now"] = datetime.now().strftime
        self.template = environment.from_string(chat_format.template)
        self.chat_format = chat_format

    def __call__(self, messages: Sequence[Message], **variables: Any) -> str | None:
        """None where the template refuses the conversation."""
        try:
            text = self.template.render(
                messages=list(messages),
                tools=None,
                add_generation_prompt=True,
                bos_token=self.chat_format.bos_token,
                eos_token=self.chat_format.eos_token,
                **variables,
            )
        except Exception:  # A template is someone else's program, and may fail in any way.
            return None
        # The GGUF of such a model tells Ollama's tokenizer to add BOS, which would make two.
        return text.removeprefix(self.chat_format.bos_token) if self.chat_format.adds_bos else text


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)
