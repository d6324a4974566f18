"""Write a translation as the Go template that Ollama runs."""

from collections.abc import Callable
from itertools import pairwise

from tune_magics.bundle import go_tools
from tune_magics.bundle.go_code import Lines, action, block, cases, choice, refusal, text
from tune_magics.bundle.quoting import go_string
from tune_magics.bundle.segments import Placeholder, Segment, Trim
from tune_magics.bundle.tool_layout import Step
from tune_magics.bundle.translation import Mode, PromptLayout, Translation

_SOURCES = {
    "system": "$.System",
    "turn": "$message.Content",
    "text": "$message.Content",
    "thinking": "$message.Thinking",
    "name": "$call.Function.Name",
}
_IS_LAST = "eq $i $lastQuestion"


def go_template(translation: Translation, trained_system: str | None) -> str | None:
    if translation.trained is None:
        return None
    writer = _Writer(translation, translation.trained)
    # Ollama passes the Modelfile's SYSTEM as a system message, and the default layout already holds it.
    own_system = f"and .System (ne .System {go_string(trained_system)})" if trained_system else ".System"
    lines = [
        *action(f"$ownSystem := {own_system}"),
        *action('$previous := ""'),
        *action("$lastQuestion := -1"),
        *block("range $i, $_ := .Messages", block('if eq .Role "user"', action("$lastQuestion = $i"))),
        *block("range $i, $message := .Messages", writer.message()),
        *writer.cue(),
        *writer.trimmers(),
        *writer.image_margins(),
    ]
    if translation.tools:
        # Ollama learns what opens a call from the first bare text under a test of `.ToolCalls`.
        lines.insert(0, "{{- if and false .ToolCalls }}" + translation.call_tag + "{{ end }}")
        lines += go_tools.tool_templates(translation.tools)
    return "\n".join(lines)


class _Writer:
    def __init__(self, translation: Translation, trained: Mode) -> None:
        self._translation, self._trained = translation, trained
        self._trims: set[tuple[Trim, Trim]] = set()

    def message(self) -> Lines:
        remember = action("$previous = .Role")
        question = choice(
            "$previous",
            choice(_IS_LAST, self._part("last_question"), self._part("middle_question")),
            choice(_IS_LAST, self._part("only_question"), self._part("first_question")),
        )
        answer = choice(
            "lt $i $lastQuestion",
            self._varying(lambda layout: self._answer(layout.answer)),
            self._varying(lambda layout: self._segment(_before_unfinished_answer(layout)))
            + action(".Content"),
        )
        roles, with_tools = "system, user and assistant", {}
        if self._translation.tools:
            roles, with_tools = "system, user, assistant and tool", self._tool_messages()
            after_tools = {
                f'eq $previous "{previous}"': choice(
                    _IS_LAST, self._step(Step(previous, "user")), self._step(Step(previous, "user", False))
                )
                for previous in ("call", "tool")
            }
            question = cases(after_tools, question)
            unfinished = self._step(Step("tool", "cue")) + action(".Content")
            after_result = choice(
                "lt $i $lastQuestion", self._step(Step("tool", "assistant", False)), unfinished
            )
            answer = choice('eq $previous "tool"', after_result, answer)
        # Ollama drops old messages one by one when the context is full, which can leave an answer in front.
        greeting = self._varying(
            lambda layout: self._segment(layout.greeting) + remember if layout.greeting else []
        )
        branches = {
            "eq .Role $previous": action(
                'print "\\n\\n" .Content'
            ),  # Two turns of one speaker around a system message.
            'eq .Role "user"': question + remember,
            'eq .Role "assistant"': choice("$previous", answer + remember, greeting),
            'ne .Role "system"': refusal(f"this model takes only {roles} messages"),
        }
        return cases(with_tools | branches, [])

    def cue(self) -> Lines:
        cues = {'eq $previous "user"': self._part("cue")}
        if self._translation.tools:
            cues |= {
                f'eq $previous "{previous}"': self._step(Step(previous, "cue"))
                for previous in ("call", "tool")
            }
        return cases(cues, [])

    def _tool_messages(self) -> dict[str, Lines]:
        """Calls and results whose question Ollama has dropped are dropped too."""

        def first_call(*known: object) -> Lines:
            tests = ['eq $previous "tool"', "gt $i $lastQuestion", "$message.Content", "$message.Thinking"]
            if len(known) == 3 + self._translation.thinks:
                return self._step(Step("tool" if known[0] else "user", "call", *map(bool, known[1:])))
            return choice(tests[len(known)], first_call(*known, True), first_call(*known, False))

        assert self._translation.tools
        call = choice("$n", self._step(Step("call", "call")), first_call())
        call += go_tools.arguments(self._translation.tools.arguments)
        calls = block("range $n, $call := .ToolCalls", call) + action('$previous = "call"')
        results = {
            f'eq $previous "{previous}"': self._step(Step(previous, "tool")) + action('$previous = "tool"')
            for previous in ("call", "tool")
        }
        return {
            ".ToolCalls": choice("$previous", calls, []),
            'eq .Role "tool"': cases(
                results | {"$previous": refusal("a tool's result must follow its call")}, []
            ),
        }

    def _varying(self, write: Callable[[PromptLayout], Lines]) -> Lines:
        """Asks about thinking, tools and the system prompt only where they change the text."""

        def by_mode(mode: Mode) -> Lines:
            own = choice("$ownSystem", write(mode.with_system), write(mode.default))
            return choice("$.Tools", by_mode(mode.with_tools), own) if mode.with_tools else own

        if not (unthinking := self._translation.unthinking):
            return by_mode(self._trained)
        return choice("and $.IsThinkSet (not $.Think)", by_mode(unthinking), by_mode(self._trained))

    def _part(self, name: str) -> Lines:
        return self._varying(lambda layout: self._segment(getattr(layout, name)))

    def _step(self, step: Step) -> Lines:
        refused = refusal(f"this model's template has no {step.kind} after a {step.previous}")
        return self._varying(
            lambda layout: self._segment(layout.steps[step]) if step in layout.steps else refused
        )

    def _answer(self, segment: Segment) -> Lines:
        """Ollama learns a model's reasoning tags from the bare text around `.Thinking`, shown or not."""
        reasoning = []
        if self._translation.thinks:
            shown = ".Thinking" if self._translation.keeps_reasoning else "false"
            tagged = action(f"if {shown}")[0] + '<think>{{ "\\n" }}{{ .Thinking }}</think>{{ end }}'
            reasoning = [tagged, *choice(shown, text("\n"), [])]
        return self._segment(segment[:-1]) + reasoning + self._segment(segment[-1:])

    def _segment(self, segment: Segment) -> Lines:
        lines: Lines = []
        vision = self._translation.vision
        for piece, following in pairwise([*segment, ""]):
            is_turn = isinstance(following, Placeholder) and following.source == "turn"
            if not isinstance(piece, str):
                has_margins = vision and vision.margin and piece.source == "turn"
                spaced = action('template "images" $message.Content') if has_margins else []
                lines += choice("$message.Images", spaced, self._fill(piece)) if spaced else self._fill(piece)
            elif is_turn and vision and vision.joined_to and piece.endswith(f"{vision.joined_to} "):
                lines += text(piece[:-1]) + block(
                    f"if not ({_opens_with_image('$message.Content')})", text(" ")
                )
            else:
                lines += text(piece)
        return lines

    def image_margins(self) -> Lines:
        """Ollama opens a message with [img-0], [img-1] and so on."""
        if not (vision := self._translation.vision) or not vision.margin:
            return []
        tag = (
            text(vision.margin)
            + action("slice . 0 7")
            + text(vision.margin)
            + action('template "images" (slice . 7)')
        )
        return block(
            'define "images"',
            choice(f'and ({_opens_with_image(".")}) (eq (slice . 6 7) "]")', tag, action(".")),
        )

    def _fill(self, placeholder: Placeholder) -> Lines:
        if placeholder.source == "arguments":
            return []  # They end every call, so they are written once for all.
        if placeholder.source == "tools" and self._translation.tools:
            return go_tools.definitions(self._translation.tools)
        source = _SOURCES[placeholder.source]
        if placeholder.as_json:  # Its quotes are part of the text around it.
            return action(f'$quoted := printf "%q" {source}') + action(
                "slice $quoted 1 (len (slice $quoted 1))"
            )
        if not (name := _trimmer_name(placeholder.left, placeholder.right)):
            return action(source)
        self._trims.add((placeholder.left, placeholder.right))
        return action(f'template "{name}" {source}')

    def trimmers(self) -> Lines:
        """Ollama gives templates no trim function, so these drop one character and call themselves."""
        lines = []
        for left, right in sorted(self._trims):
            name = _trimmer_name(left, right)
            # Strings are sliced by the byte, and `len (slice . N)` stands in for the missing subtraction.
            ends = [(f"slice . 0 {n}", f"slice . {n}", n, chars) for n, chars in _by_width(left).items()]
            for n, chars in _by_width(right).items():
                ends.append((f"slice . (len (slice . {n}))", f"slice . 0 (len (slice . {n}))", n, chars))
            branches = {
                f"and (ge (len .) {width}) (eq ({end}) {' '.join(map(go_string, chars))})": action(
                    f'template "{name}" ({rest})'
                )
                for end, rest, width, chars in ends
            }
            lines += block(f'define "{name}"', cases(branches, action(".")))
        return lines


def _opens_with_image(content: str) -> str:
    return f'and (ge (len {content}) 7) (eq (slice {content} 0 5) "[img-")'


def _before_unfinished_answer(layout: PromptLayout) -> Segment:
    """Ollama continues a final assistant message. Mistral's cue lacks the space that opens its answers."""
    opening, cue = layout.answer[:-1], layout.cue
    match opening, cue:
        case (str(opening_text),), (str(cue_text),) if opening_text.startswith(cue_text):
            return opening
    return cue


def _trimmer_name(left: Trim, right: Trim) -> str:
    sides = {"leading": left, "trailing": right}
    trimmed = " or ".join(f"{side} {trim}" for side, trim in sides.items() if trim != "nothing")
    return trimmed and f"no {trimmed}"


def _by_width(trim: Trim) -> dict[int, list[str]]:
    """The characters that Python strips, by their length in UTF-8."""
    if trim != "spaces":
        return {1: ["\n"]} if trim == "newlines" else {}
    spaces = [char for char in map(chr, range(0x10000)) if char.isspace()]
    return {width: [char for char in spaces if len(char.encode()) == width] for width in (1, 2, 3)}
