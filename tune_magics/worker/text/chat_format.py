"""Settle a model's chat template once, so that training and every runtime build the same prompts.

Each choice is written into the template itself as a Jinja preamble. It then travels in the saved
tokenizer and the GGUF, and no caller has to remember an argument.
"""

import json
import re
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

from tune_magics.base_models.vision import VISIONS, Vision
from tune_magics.errors import TuneError
from tune_magics.records.examples import Message
from tune_magics.records.jobs import ChatTemplate, Formatting
from tune_magics.records.models import ChatFormat, ImageFormat

# Some templates write today's date into the prompt, which would change it after training.
PINNED_DATE = datetime(2025, 1, 1)

# For base models. It uses no new token, because an adapter cannot teach an embedding that was never trained.
PLAIN_TEMPLATE = r"""{%- for message in messages -%}
{{- '### ' + (message['role'] | capitalize) + ':\n' + message['content'] -}}
{{- (eos_token if message['role'] == 'assistant' else '') + '\n\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '### Assistant:\n' -}}{%- endif -%}"""

CHATML_TEMPLATE = r"""{%- for message in messages -%}
{{- '<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\n' -}}{%- endif -%}"""

NAMED_TEMPLATES = {"plain": PLAIN_TEMPLATE, "chatml": CHATML_TEMPLATE}
# How the families spell the tokens that open and close a turn.
TURN_MARKER = re.compile(r"<[|｜][^\s<>]+>|<\w+\|>|<(?:start|end)_of_turn>|\[/?(?:INST|SYSTEM_PROMPT)]")

DEFAULT_SYSTEM = """{%- if messages[0]['role'] != 'system' -%}
{%- set messages = [{'role': 'system', 'content': VALUE}] + messages -%}
{%- endif -%}"""

DEFAULT_THINKING = "{%- if enable_thinking is not defined -%}{%- set enable_thinking = VALUE -%}{%- endif -%}"
# llama.cpp's server, and so newer Ollama, turns thinking on unasked. It alone hands a template today's date.
NO_THINKING_IN_LLAMA_CPP = "{%- if date_string is defined -%}{%- set enable_thinking = false -%}{%- endif -%}"

SYSTEM_IN_FIRST_TURN = r"""{%- if messages[0]['role'] == 'system' and messages | length > 1 -%}
{%- set opening = messages[0]['content'] + '\n\n' + messages[1]['content'] -%}
{%- set messages = [{'role': 'user', 'content': opening}] + messages[2:] -%}
{%- endif -%}"""

STRINGS_AS_PARTS = """{%- set typed = namespace(turns=[]) -%}
{%- for turn in messages -%}
{%- set parts = [{'type': 'text', 'text': turn['content']}] if turn['content'] is string else turn['content'] -%}
{%- set typed.turns = typed.turns + [{'role': turn['role'], 'content': parts}] -%}
{%- endfor -%}
{%- set messages = typed.turns -%}"""

JOINED = "{{- whole_prompt.replace(VALUE + ' <__media', VALUE + '<__media') -}}"
WITH_MARGINS = """{%- for piece in whole_prompt.split('<__media') -%}
{%- set ends = piece.split('__>') -%}
{{- piece if loop.first else VALUE + '<__media' + ends[0] + '__>' + VALUE + (ends[1:] | join('__>')) -}}
{%- endfor -%}"""

# The Hermes convention, which Ollama and llama.cpp both know.
TOOLS_AS_TEXT = r"""{%- set flat = namespace(turns=[], text='') -%}
{%- if tools -%}
{%- set flat.text = 'You can call these tools:\n<tools>' -%}
{%- for tool in tools -%}{%- set flat.text = flat.text + '\n' + (tool | tojson) -%}{%- endfor -%}
{%- set flat.text = flat.text + '\n</tools>\nTo call one, answer with:\n<tool_call>\n' -%}
{%- set flat.text = flat.text + '{"name": NAME, "arguments": OBJECT}\n</tool_call>' -%}
{%- if messages[0]['role'] == 'system' -%}
{%- set flat.text = messages[0]['content'] + '\n\n' + flat.text -%}
{%- set messages = messages[1:] -%}
{%- endif -%}
{%- set flat.turns = [{'role': 'system', 'content': flat.text}] -%}
{%- endif -%}
{%- for turn in messages -%}
{%- set flat.text = turn['content'] or '' -%}
{%- for call in turn['tool_calls'] or [] -%}
{%- set given = call['function']['arguments'] -%}
{%- set flat.text = flat.text + ('\n' if flat.text else '') + '<tool_call>\n{"name": "' -%}
{%- set flat.text = flat.text + call['function']['name'] + '", "arguments": ' -%}
{%- set flat.text = flat.text + (given if given is string else given | tojson) + '}\n</tool_call>' -%}
{%- endfor -%}
{%- if turn['role'] == 'tool' -%}
{%- set flat.text = '<tool_response>\n' + flat.text + '\n</tool_response>' -%}
{%- if not loop.first and messages[loop.index0 - 1]['role'] == 'tool' -%}
{%- set flat.text = flat.turns[-1]['content'] + '\n' + flat.text -%}
{%- set flat.turns = flat.turns[:-1] -%}
{%- endif -%}
{%- endif -%}
{%- set speaker = 'user' if turn['role'] == 'tool' else turn['role'] -%}
{%- set flat.turns = flat.turns + [{'role': speaker, 'content': flat.text}] -%}
{%- endfor -%}
{%- set messages = flat.turns -%}
{%- set tools = none -%}"""

QUESTION: Message = {"role": "user", "content": "probe_question"}
ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
CALLED = {"name": "look_up", "arguments": {"key": "probe_argument"}}
TOOL_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00000", "type": "function", "function": CALLED}],
}


def apply_formatting(tokenizer: Any, formatting: Formatting) -> dict[int, list[int]]:
    """Give the tokenizer its template and new tokens. Returns each token to learn, with the ids that spelled it."""
    markers = _set_template(tokenizer, formatting.chat_template) if formatting.chat_template else []
    if not (markers or formatting.add_tokens):
        return {}
    from tokenizers import AddedToken

    control = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    if taken := [token for token in formatting.add_tokens if token in control]:
        raise TuneError(
            f"{taken[0]} is one of this model's control tokens, which llama.cpp and Ollama never print.",
            "Leave it out of --add-tokens, or spell your token in another way.",
        )
    pieces = {
        text: tokenizer.encode(text, add_special_tokens=False) for text in (*markers, *formatting.add_tokens)
    }
    # Adding a word that is one token already would only split the longer words that contain it.
    new = [text for text, ids in pieces.items() if len(ids) != 1 or ids == [tokenizer.unk_token_id]]
    tokenizer.add_tokens([AddedToken(text, normalized=False, special=text in markers) for text in new])
    numbers = dict(zip(new, tokenizer.convert_tokens_to_ids(new), strict=True))
    return {numbers[text] if text in numbers else ids[0]: ids or [0] for text, ids in pieces.items()}


def _set_template(tokenizer: Any, template: ChatTemplate) -> list[str]:
    """Returns the markers of turns that the tokenizer has no token for."""
    opening = "{{- bos_token -}}" if _adds_bos(tokenizer) else ""
    tokenizer.chat_template = template.text or opening + NAMED_TEMPLATES[template.name]
    turns = [QUESTION, ANSWER, QUESTION]
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except (TemplateError, TypeError) as error:
        raise TuneError(
            f"The chat template {template.name} cannot show a conversation with this tokenizer: {error}",
            "Mend the template, or choose another, such as --chat-template chatml.",
        ) from None
    text += _try_render(tokenizer, tokenizer.chat_template, [{"role": "system", "content": "a"}, *turns[:2]])
    known = tokenizer.get_added_vocab()
    return [marker for marker in dict.fromkeys(TURN_MARKER.findall(text)) if marker not in known]


def _adds_bos(tokenizer: Any) -> bool:
    return bool(tokenizer.bos_token) and tokenizer.encode("a")[0] == tokenizer.bos_token_id


def build_chat_format(
    tokenizer: Any,
    system: str | None = None,
    thinking: bool = False,
    tools: bool = False,
    images: ImageFormat | None = None,
) -> ChatFormat:
    """`system`, `thinking`, `tools` and `images` describe the training data."""
    if tokenizer.eos_token is None:
        raise TuneError(
            "This model's tokenizer has no end-of-text token, so the model could never learn to stop.",
            "Choose a text-generation model, or set eos_token in its tokenizer_config.json.",
        )
    adds_bos = _adds_bos(tokenizer)
    if tokenizer.chat_template:
        template = _portable(tokenizer.get_chat_template(tools=[{}] if tools else None))
    else:
        template = ("{{- bos_token -}}" if adds_bos else "") + PLAIN_TEMPLATE

    if images:
        template = _spacing_images(template, VISIONS[images.projector])
    if "['type']" in template and ANSWER["content"] not in _try_render(
        tokenizer, template, [QUESTION, ANSWER]
    ):
        template = _preceded(template, STRINGS_AS_PARTS)
    has_thinking_switch = "enable_thinking" in template
    if has_thinking_switch:
        template = _preceded(
            template, DEFAULT_THINKING + ("" if thinking else NO_THINKING_IN_LLAMA_CPP), thinking
        )
    if not _shows_system(tokenizer, template):
        template = _preceded(template, SYSTEM_IN_FIRST_TURN)
    if tools and not _shows_tools(tokenizer, template):
        template = _preceded(template, TOOLS_AS_TEXT)
    terminator = _terminator(tokenizer, template)
    hand_over = _call_terminator(tokenizer, template, terminator) if tools else []
    if system is not None:
        template = _preceded(template, DEFAULT_SYSTEM, system)
    return ChatFormat(
        template=template,
        system=system,
        thinking=thinking if has_thinking_switch else None,
        bos_token=tokenizer.bos_token or "",
        eos_token=tokenizer.eos_token,
        adds_bos=adds_bos,
        stop_tokens=tuple(dict.fromkeys([terminator, *hand_over, tokenizer.eos_token])),
        images=images,
    )


def _spacing_images(template: str, vision: Vision) -> str:
    """We and llama.cpp give a template an image as a mark in a string. It then writes what a typed part gives."""
    if vision.margin:
        spacing = WITH_MARGINS.replace("VALUE", json.dumps(vision.margin))
    elif vision.joined_to:
        spacing = JOINED.replace("VALUE", json.dumps(vision.joined_to))
    else:
        return template
    return "{%- set whole_prompt -%}{{- '' }}" + template.removesuffix("\n") + "{% endset -%}" + spacing


def _portable(template: str) -> str:
    """Pin the date, and drop the `generation` tags that only transformers understands."""
    template = re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""",
        lambda call: json.dumps(PINNED_DATE.strftime(call[2])),
        template,
    )
    template = re.sub(
        "strftime_now is defined|not date_string is defined|date_string is not defined", "true", template
    )
    template = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", template)


def _preceded(template: str, preamble: str, value: object = None) -> str:
    # A JSON string is also a Jinja string, in which braces are only text.
    preamble = preamble.replace("VALUE", json.dumps(value, ensure_ascii=False))
    return preamble + "{{- '' }}" + template  # The empty output keeps the template's leading whitespace.


def _try_render(tokenizer: Any, template: str, messages: list[Message], **options: Any) -> str:
    try:
        return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
    except (TemplateError, TypeError):
        return ""


def _shows_system(tokenizer: Any, template: str) -> bool:
    messages = [{"role": "system", "content": "probe_system"}, QUESTION]
    return "probe_system" in _try_render(tokenizer, template, messages, add_generation_prompt=True)


def _shows_tools(tokenizer: Any, template: str) -> bool:
    argument = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": argument, "required": ["key"]}
    function = {"name": "look_up", "description": "probe_definition", "parameters": parameters}
    messages: list[Message] = [
        QUESTION,
        TOOL_CALL,
        {"role": "tool", "tool_call_id": "call00000", "name": "look_up", "content": "probe_result"},
    ]
    tools = [{"type": "function", "function": function}]
    text = _try_render(tokenizer, template, messages, tools=tools, add_generation_prompt=True)
    return all(marker in text for marker in ("probe_definition", "probe_argument", "probe_result"))


def _call_terminator(tokenizer: Any, template: str, terminator: str) -> list[str]:
    """Gemma 4 hands over to a tool with a token of its own, and leaves the turn open."""
    text = _try_render(tokenizer, template, [QUESTION, TOOL_CALL])
    trailer = text.partition("probe_argument")[2].rstrip()
    closers = [token for token in tokenizer.get_added_vocab() if trailer.endswith(token)]
    return [] if terminator in trailer else closers[:1]


def _terminator(tokenizer: Any, template: str) -> str:
    """The token that the template puts after an answer. In Gemma and Phi it is not the EOS token."""
    _, found, trailer = _try_render(tokenizer, template, [QUESTION, ANSWER]).partition(ANSWER["content"])
    if not found:
        raise TuneError(
            "This model's chat template cannot show a question and its answer.",
            "Choose a text chat model, or a copy of this one with a working chat_template.jinja.",
        )
    closers = [token for token in tokenizer.get_added_vocab() if token.strip() and token in trailer]
    return min(closers, key=lambda token: (trailer.index(token), -len(token)), default=tokenizer.eos_token)
