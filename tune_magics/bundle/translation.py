"""Learns every form of a chat template, then looks for conversations on which what it learnt is wrong."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from tune_magics.bundle.jinja_prompt import JinjaPrompt
from tune_magics.bundle.layout import Layout, Render, conversation, learn_layout
from tune_magics.specs.model import ChatFormat

_REASONED_ANSWER = "<think>\nSome reasoning.\n</think>\nAn answer."
_PADDING = "\n \t\u00a0\u3000\r\n"
_ODD_TEXT = "A \"b\" \\ {{ c }} <d> & 'É'\n\n\n  f\r\ng\t日本語"

# What the learnt layout must get right. Each is tried with and without a system message.
_CHECKS = {
    "a single question": ("Be brief.", "Why?"),
    "a conversation of several turns": ("Be brief.", "Why?", "So.", "How?"),
    "a long conversation": ("Be brief.", *(f"Turn {number}." for number in range(9))),
    "a conversation that the assistant opens": ("Be brief.", "Hello.", "Why?", "So.", "How?"),
    "messages with white space around them": tuple(f"{_PADDING}{word}{_PADDING}" for word in "abcdef"),
    "messages with line breaks, quotes or markup": (_ODD_TEXT,) * 4,
}


@dataclass(frozen=True)
class Mode:
    """The template with its thinking switch, if it has one, in one position."""

    default: Layout
    """Without a system message. The training system prompt, or the template's own, is part of its text."""
    with_system: Layout


@dataclass(frozen=True)
class Translation:
    trained: Mode | None
    """None: the template is beyond translation."""
    unthinking: Mode | None = None
    """For a model that was trained to think, and is asked not to."""
    thinks: bool = False
    """Whether answers open with reasoning in `<think>` tags, which Ollama can show apart."""
    keeps_reasoning: bool = False
    """Whether the reasoning of earlier answers stays in the prompt."""
    limits: tuple[str, ...] = ()
    """Where Ollama's prompt will differ from the training format, a sentence each."""


def translate(chat_format: ChatFormat) -> Translation:
    render = JinjaPrompt(chat_format)
    trained = _learn_mode(render)
    if trained is None:
        limit = (
            "This chat template could not be written for Ollama, so the Modelfile has no TEMPLATE and Ollama "
            "will answer badly until you add one. llama.cpp and `%tune serve` use the template in the GGUF."
        )
        return Translation(None, limits=(limit,))
    limits = [*_differences(render, trained), *_ignored_switches(render, trained, chat_format.template)]

    cue_opens_reasoning = trained.default.render(conversation(None, "Why?")).rstrip().endswith("<think>")
    thinks = cue_opens_reasoning or (bool(chat_format.thinking) and "<think>" in chat_format.template)
    unthinking = None
    if chat_format.thinking:
        render_unthinking = partial(render, enable_thinking=False)
        if unthinking := _learn_mode(render_unthinking):
            limits += _differences(render_unthinking, unthinking)
    after_reasoning = render(conversation(None, "Why?", _REASONED_ANSWER, "How?")) or ""
    return Translation(
        trained,
        unthinking,
        thinks=thinks,
        keeps_reasoning=_REASONED_ANSWER in after_reasoning,
        limits=tuple(dict.fromkeys(limits)),
    )


def _learn_mode(render: Render) -> Mode | None:
    default = learn_layout(render, with_system=False)
    return Mode(default, learn_layout(render, with_system=True) or default) if default else None


def _differences(render: Render, mode: Mode) -> Iterator[str]:
    if render(conversation("Be brief.", "Why?")) is None:
        yield "This chat template refuses a system message, so Ollama will leave yours out."
    wrong = [
        label
        for label, (system, *turns) in _CHECKS.items()
        if _differs(render, mode, None, *turns) or _differs(render, mode, system, *turns)
    ]
    if wrong:
        yield (
            f"Ollama's prompt will differ from the training format for {'; for '.join(wrong)}. "
            "llama.cpp and `%tune serve` use the exact template."
        )


def _ignored_switches(render: Render, mode: Mode, template: str) -> Iterator[str]:
    """Some templates look for words, such as /no_think, in the system message."""
    sought = dict.fromkeys(re.findall(r"""["']([^"'\s]+)["']\s+in\s""", template))
    if not _differs(render, mode, "Be brief.", "Why?") and (
        switches := [f"`{word}`" for word in sought if _differs(render, mode, f"Be {word} brief.", "Why?")]
    ):
        yield f"In a system message sent to Ollama, these are text and not switches: {', '.join(switches)}."


def _differs(render: Render, mode: Mode, system: str | None, *turns: str) -> bool:
    messages = conversation(system, *turns)
    layout = mode.default if system is None else mode.with_system
    return render(messages) not in (None, layout.render(messages))
