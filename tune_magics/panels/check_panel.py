"""The result of `check`: a static report, and under it a browser for the rows."""

import difflib
import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tune_magics.panels.display import display_mode
from tune_magics.panels.markup import fragment, present
from tune_magics.panels.row_browser import show_rows
from tune_magics.specs.base import Example
from tune_magics.specs.data import DataSummary, Finding, Problem
from tune_magics.specs.tokens import TokenReport, TokenView

SHOWN_CHARACTERS = 4000
SHOWN_TOKENS = 3000
KIND_NAMES = {
    "conversation": "conversations",
    "text": "plain text",
    "fill-in": "fill in the middle",
    "prompt": "prompts",
}


@dataclass(frozen=True)
class RowView:
    place: str
    parts: list[tuple[str, str]]
    """Each turn's role, or each field's name, with its text."""
    sequences: list[TokenView] | None
    problems: list[Problem]


@dataclass(frozen=True)
class CheckView:
    summary: DataSummary
    findings: list[Finding]
    tokens: TokenReport | None
    notes: list[str]
    flagged: Mapping[str, Sequence[int]]
    row: Callable[[int], RowView]
    row_count: int
    """The rows that can be shown, which include those that the model cannot be trained on."""

    @property
    def facts(self) -> list[tuple[str, str]]:
        columns = (role if role == name else f"{role}={name}" for role, name in self.summary.columns.items())
        special_shape, bracket, _ = self.summary.shape.partition(" (")
        shape = special_shape if bracket else KIND_NAMES.get(self.summary.kind, self.summary.kind)
        facts = [("Read as", f"{shape} ({', '.join(columns)})")]
        if self.summary.kind == "feedback":
            facts.append(
                ("Answers", ", ".join(f"{rows:,} {verdict}" for verdict, rows in self.summary.labels.items()))
            )
        if tokens := self.tokens:
            limit = f"--max-length {tokens.suggested_max_length} is suggested"
            if tokens.max_length != tokens.suggested_max_length:
                limit += f"; this report assumes {tokens.max_length}"
            facts += [
                ("Model", f"{tokens.model}, which ends an answer with {tokens.stop_token}"),
                ("Length", limit),
            ]
        return facts


def parts_of(example: Example, mask: Callable[[str], str]) -> list[tuple[str, str]]:
    parts = []
    for key, value in example.items():
        if key == "tools" or not isinstance(value, list):
            parts.append((key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)))
            continue
        for turn in value:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", [])]
            label = turn["role"] if key in ("messages", "prompt") else key
            parts.append((label, "\n".join(filter(None, [turn["content"], *calls]))))
    masked = ((label, mask(text)) for label, text in parts)
    return [(label, text[:SHOWN_CHARACTERS] + "…" * (len(text) > SHOWN_CHARACTERS)) for label, text in masked]


def masked_tokens(view: TokenView, mask: Callable[[str], str]) -> TokenView:
    """Blank out the tokens that spell a secret, which may span several."""
    text = "".join(view.pieces)
    masked = mask(text)
    if masked == text:
        return view
    words, masked_words = (re.findall(r"\w+|\W", version) for version in (text, masked))
    changes = difflib.SequenceMatcher(None, words, masked_words, autojunk=False).get_opcodes()
    shown = "".join(
        word if change == "equal" else "•" * len(word)
        for change, start, end, _, _ in changes
        for word in words[start:end]
    )
    ends = itertools.accumulate(map(len, view.pieces), initial=0)
    return TokenView(pieces=[shown[start:end] for start, end in itertools.pairwise(ends)], marks=view.marks)


def show_check(view: CheckView) -> None:
    browsable = display_mode() == "widget"
    present("check", "check", view=view, row=view.row(0), browsable=browsable, shown_tokens=SHOWN_TOKENS)
    if browsable:
        groups = {"All rows": range(view.row_count)} | {
            f.title: view.flagged.get(f.code, ()) for f in view.findings
        }
        show_rows(
            "check",
            groups,
            lambda index: fragment("row.html", row=view.row(index), shown_tokens=SHOWN_TOKENS),
        )
