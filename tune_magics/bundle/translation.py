"""Work out a Jinja chat template's layout, so that it can be written as Ollama's Go template.

The template is rendered with markers in place of the messages, which shows what surrounds each one.
The layout is then checked on other conversations, and each difference is reported as a limit.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tune_magics.base_models.vision import VISIONS, Vision
from tune_magics.bundle.segments import Render, Segment, marker, segments
from tune_magics.bundle.tool_layout import (
    TOOLS,
    Step,
    ToolSyntax,
    call_tag,
    learn_steps,
    learn_syntax,
    parser_for,
)
from tune_magics.records.examples import Message
from tune_magics.records.models import ChatFormat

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
class PromptLayout:
    """A prompt is one segment for each message, then the cue."""

    only_question: Segment
    first_question: Segment
    middle_question: Segment
    last_question: Segment
    answer: Segment
    greeting: Segment | None
    """An answer that opens the conversation. None where the template refuses one."""
    cue: Segment
    """What follows the last question and asks the model to speak."""
    steps: dict[Step, Segment] = field(default_factory=dict)
    """The segments around tool calls and their results."""

    def render(self, messages: Sequence[Message]) -> str:
        """What the Go template makes of alternating turns that end in a question."""
        system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        turns = [message for message in messages if message["role"] != "system"]
        parts = []
        for index, turn in enumerate(turns):
            is_last = index == len(turns) - 1
            if turn["role"] == "assistant":
                segment = self.answer if index else self.greeting or ()
            elif index:
                segment = self.last_question if is_last else self.middle_question
            else:
                segment = self.only_question if is_last else self.first_question
            parts.append(_fill(segment, system, turn["content"]))
        return "".join(parts) + _fill(self.cue, system, "")


@dataclass(frozen=True)
class Mode:
    """The template with its thinking switch, if it has one, in one position."""

    default: PromptLayout
    """Without a system message. The training system prompt, or the template's own, is part of its text."""
    with_system: PromptLayout
    with_tools: "Mode | None" = None
    """For a request that offers tools."""


@dataclass(frozen=True)
class Translation:
    trained: Mode | None
    """None: the template could not be translated."""
    unthinking: Mode | None = None
    """For a model that was trained to think, and is asked not to."""
    thinks: bool = False
    """Whether answers open with reasoning in `<think>` tags, which Ollama can show apart."""
    keeps_reasoning: bool = False
    """Whether the reasoning of earlier answers stays in the prompt."""
    limits: tuple[str, ...] = ()
    """Where Ollama's prompt will differ from the training format, a sentence each."""
    tools: ToolSyntax | None = None
    """None: the Go template refuses tools."""
    call_tag: str = ""
    vision: Vision | None = None
    directives: dict[str, str] = field(default_factory=dict)
    """For the Modelfile: Ollama's built-in `PARSER` of answers, and its `RENDERER` of prompts."""

    @property
    def tool_limit(self) -> str:
        if self.tools or "RENDERER" in self.directives:
            return (
                "Ollama sorts the fields of tools and drops some, such as `default`, so its prompts with tools can "
                "differ in those from training. llama.cpp and `%tune serve` repeat them exactly."
            )
        return "Ollama refuses tools for this chat template. For tools, use `%tune serve` or llama.cpp."


def is_gemma4(chat_format: ChatFormat) -> bool:
    """Ollama writes Gemma 4's prompts by itself, BOS included, whatever template it is given."""
    return "<|turn>" in chat_format.template


def runtime_adds_bos(chat_format: ChatFormat) -> bool:
    return chat_format.adds_bos and not is_gemma4(chat_format)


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
        self._template = environment.from_string(chat_format.template)
        self._chat_format = chat_format

    def __call__(self, messages: Sequence[Message], **variables: Any) -> str | None:
        """None where the template refuses the conversation."""
        try:
            text = self._template.render(
                messages=list(messages),
                add_generation_prompt=True,
                bos_token=self._chat_format.bos_token,
                eos_token=self._chat_format.eos_token,
                **{"tools": None} | variables,
            )
        except Exception:  # A template is someone else's program, and may fail in any way.
            return None
        # The GGUF of such a model tells Ollama's tokenizer to add BOS, which would make two.
        return text.removeprefix(self._chat_format.bos_token) if runtime_adds_bos(self._chat_format) else text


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

    if form := chat_format.images:
        limits += filter(None, [VISIONS[form.projector].limit.format(size=form.size)])

    cue_opens_reasoning = trained.default.render(conversation(None, "Why?")).rstrip().endswith("<think>")
    thinks = cue_opens_reasoning or (bool(chat_format.thinking) and "<think>" in chat_format.template)
    renders: list[Callable[..., str | None]] = [render]
    modes = [trained]
    if chat_format.thinking and (unthinking := _learn_mode(partial(render, enable_thinking=False))):
        renders.append(partial(render, enable_thinking=False))
        modes.append(unthinking)
        limits += _differences(renders[1], unthinking)

    syntax, tag, directives = learn_syntax(partial(render, tools=TOOLS)), "", {}
    equipped = [
        _with_tools(mode, own, syntax, thinks) for mode, own in zip(modes, renders, strict=True) if syntax
    ]
    if syntax and all(equipped):
        modes = list(filter(None, equipped))
        layout = (modes[0].with_tools or modes[0]).default
        tag = call_tag(layout.steps, layout.cue)
        directives = {"PARSER": parser} if (parser := parser_for(syntax, layout.steps, thinks)) else {}
    else:
        syntax = None
    if is_gemma4(chat_format):
        closes_thought = (render(conversation(None, "Why?"), enable_thinking=False) or "").endswith(
            "<channel|>"
        )
        directives = {
            "RENDERER": "gemma4-large" if closes_thought else "gemma4-small",
            "PARSER": "gemma4" if chat_format.thinking else "gemma4-no-thinking",
        }
    after_reasoning = render(conversation(None, "Why?", _REASONED_ANSWER, "How?")) or ""
    return Translation(
        modes[0],
        modes[1] if modes[1:] else None,
        thinks=thinks,
        keeps_reasoning=_REASONED_ANSWER in after_reasoning,
        limits=tuple(dict.fromkeys(limits)),
        tools=syntax,
        call_tag=tag,
        directives=directives,
        vision=VISIONS[chat_format.images.projector] if chat_format.images else None,
    )


def _with_tools(
    mode: Mode, render: Callable[..., str | None], syntax: ToolSyntax, thinks: bool
) -> Mode | None:
    marked = syntax.marked(partial(render, tools=TOOLS))
    offered = _learn_mode(marked)
    if not offered or any(
        _differs(marked, offered, system, "Why?", "So.", "How?") for system in (None, "Be brief.")
    ):
        return None
    steps = learn_steps(marked, [], thinks)
    if not {Step("user", "call"), Step("call", "tool"), Step("tool", "cue")} <= steps.keys():
        return None
    after_system = learn_steps(marked, conversation(marker("system")), thinks) or steps

    def stepping(own: Mode) -> Mode:
        return Mode(replace(own.default, steps=steps), replace(own.with_system, steps=after_system))

    return replace(stepping(mode), with_tools=stepping(offered))


def _learn_mode(render: Render) -> Mode | None:
    default = _learn_layout(render, with_system=False)
    return Mode(default, _learn_layout(render, with_system=True) or default) if default else None


def _learn_layout(render: Render, with_system: bool) -> PromptLayout | None:
    """None where the template refuses these conversations, or drops, repeats or reorders their turns."""
    single, greeted, long = (_probe(render, with_system, turn_count) for turn_count in (1, 2, 5))
    if single is None or long is None:
        return None
    return PromptLayout(
        only_question=single[0],
        first_question=long[0],
        answer=long[1],
        middle_question=long[2],
        last_question=long[4],
        greeting=greeted[0] if greeted else None,
        cue=single[1],
    )


def _probe(render: Render, with_system: bool, turn_count: int) -> list[Segment] | None:
    """One segment for each turn, then the cue."""
    markers = [marker("turn", index) for index in range(turn_count)]
    return segments(render, conversation(marker("system") if with_system else None, *markers), markers)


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


def conversation(system: str | None, *turns: str) -> list[Message]:
    """Alternating turns, of which the last is the user's."""
    messages = [
        {"role": "user" if (len(turns) - index) % 2 else "assistant", "content": text}
        for index, text in enumerate(turns)
    ]
    return messages if system is None else [{"role": "system", "content": system}, *messages]


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _fill(segment: Segment, system: str, content: str) -> str:
    texts = {"system": system, "turn": content, "tools": marker("tools")}
    return "".join(piece if isinstance(piece, str) else piece.fill(texts[piece.source]) for piece in segment)
