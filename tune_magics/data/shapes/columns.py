"""Decide which column plays which role, and settle on one kind of example for all the rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tune_magics.data.rows import GENERATED_BY, PASSAGE, Cells, listed
from tune_magics.data.sensitive import printable, quote
from tune_magics.data.shapes.choices import label_at, labelled_choices
from tune_magics.data.shapes.containers import first_answer
from tune_magics.data.shapes.names import (
    ARTICLE_NAMES,
    CAPTION_NAMES,
    CHOICES_NAMES,
    FAULT_NAMES,
    IMAGE_NAMES,
    REASONING_NAME,
    ROLES,
    VERDICT_NAMES,
    fold,
    is_bookkeeping,
    names,
    role_of,
    verdict,
)
from tune_magics.data.shapes.profile import Profile
from tune_magics.data.shapes.ranking import (
    ColumnChoice,
    Reading,
    UnclearColumns,
    ask_for_columns,
    is_aside,
    names_an_answer,
    only_reading,
    ranked_readings,
)
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.records.examples import ExampleKind

_ANSWER_KEYS = names(
    "answer_key correct_answer correct_option correct_choice correct answer_idx answer_index cop"
)
_LISTS_ANSWERS = names("answers ideal")
_MAY_LIST_ANSWERS = names("answer responses outputs")
_ANSWER_ROLES = ("response", "reference", "label", "chosen", "rejected", "text")

_CONTEXT = ("system", "history", "messages", "prompt", "input", "choices", "tools")
_ROLES_BY_KIND: dict[ExampleKind, tuple[str, ...]] = {
    "fill-in": ("prefix", "middle", "suffix"),
    "preference": (*_CONTEXT, "chosen", "rejected"),
    "feedback": (*_CONTEXT, "response", "reasoning", "label"),
    "conversation": (*_CONTEXT, "response", "reasoning"),
    "prompt": (*_CONTEXT, "reference"),
    "text": ("text",),
}


@dataclass(frozen=True)
class ColumnRoles:
    kind: ExampleKind
    columns: dict[str, str]
    """The column of each role."""
    has_labels: bool = False
    """The answers come from a column of class labels."""
    lists_answers: bool = False
    """The answer's column lists accepted answers, of which the first is taken."""
    first_choice: int | None = None
    """Set if the answers are positions among the choices: the number of the first."""
    is_guess: bool = False
    """The columns' content decided, since their names did not."""

    @property
    def answer_role(self) -> str:
        return "reference" if self.kind == "prompt" else "response"

    def values(self, cells: Cells) -> dict[str, Any]:
        """A row's cells by role."""
        values = {role: cells.get(name) for role, name in self.columns.items()}
        if "label" in values and fold(self.columns["label"]) in FAULT_NAMES:
            is_bad = verdict(values["label"])
            values["label"] = values["label"] if is_bad is None else not is_bad
        if self.lists_answers:
            values[self.answer_role] = first_answer(values[self.answer_role])
        if self.first_choice is not None:
            values[self.answer_role] = label_at(
                values["choices"], values[self.answer_role], self.first_choice
            )
        return values

    @property
    def shape(self) -> str:
        names = "/".join(printable(name).strip().lower() for name in self.columns.values())
        if self.has_labels:
            return f"labelled {'images' if 'image' in self.columns else 'text'} ({names})"
        prefix = {"preference": "preference pairs", "feedback": "good/bad answers"}.get(self.kind)
        if self.kind == "conversation" and fold(self.columns.get("messages", "")) == "conversations":
            prefix = "ShareGPT"
        return f"{prefix} ({names})" if prefix else names


class Ambiguous(Exception):
    """No reading of the columns is plausible, or more than one is."""

    def __init__(self, reason: str, *readings: Reading, is_open: bool = False) -> None:
        self.is_open = is_open
        """The names say too little, so the columns' content may decide."""
        self.reason = reason
        self.readings = readings


def require_known_roles(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in ROLES:
            hint = f' Did you mean "{role_of(role)}"?' if role_of(role) else did_you_mean(role, ROLES, quote)
            raise TuneError(
                f"--columns has the unknown role {quote(role)}.{hint}",
                f"Write ROLE=COLUMN. The roles are {', '.join(ROLES)}.",
            )


def choose_layouts(
    profile: Profile,
    given: Mapping[str, str],
    prompts_suffice: bool = False,
    has_several_sources: bool = False,
) -> tuple[ColumnRoles, dict[tuple[str, ...], ColumnRoles]]:
    """The layout of most rows, and the layout for each combination of keys.

    Rows may name their columns differently, but all give one kind of example. Rows that would give another
    are read in the main layout, and so are reported for what they lack. If `prompts_suffice`, a prompt beside
    unclear columns is read alone. Among several sources, one that has none of the given columns is read by its names.
    """
    for name in given.values():
        if name and _find_column(name, list(profile.columns)) is None:
            raise UnclearColumns(
                f"There is no column {quote(name)}.{did_you_mean(name, profile.columns, quote)}",
                f"The columns are {listed(profile.columns)}.",
                ColumnChoice.of(profile, ranked_readings(list(profile.columns), profile)),
            )
    layouts, doubts = {}, []
    votes: Counter[ExampleKind] = Counter()
    for keys, rows in profile.key_sets.most_common():
        applies = not has_several_sources or any(_find_column(name, keys) for name in given.values() if name)
        own = given if applies else {role: name for role, name in given.items() if not name}
        try:
            layouts[keys] = _recognised(keys, profile, own, prompts_suffice)
            votes[layouts[keys].kind] += rows
        except Ambiguous as doubt:
            doubts.append((rows, doubt, keys))
    if not layouts or sum(rows for rows, doubt, _ in doubts if doubt.readings) > votes.total():
        _, first, keys = doubts[0]
        readings = first.readings or (ranked_readings(keys, profile, given) if given else ())
        raise ask_for_columns(first.reason, readings, profile)

    kind = votes.most_common(1)[0][0]
    # A row that lacks its answer or label is a broken row of the fuller kind, however many there are.
    if kind == "prompt" and not any("reference" in layout.columns for layout in layouts.values()):
        kind = next((other for other, _ in votes.most_common() if other not in ("prompt", "text")), kind)
    if kind == "text" and any(layout.has_labels for layout in layouts.values()):
        kind = "conversation"
    if kind == "conversation" and votes["feedback"]:
        kind = "feedback"
    fitting = {keys: layout for keys, layout in layouts.items() if layout.kind == kind}
    referenced = (layout for layout in fitting.values() if "reference" in layout.columns)
    main = next(referenced, next(iter(fitting.values())))
    if "reference" in main.columns:
        fitting = {keys: layout for keys, layout in fitting.items() if "reference" in layout.columns}
    return main, {keys: fitting.get(keys, main) for keys in profile.key_sets}


def _recognised(
    keys: Sequence[str], profile: Profile, given: Mapping[str, str], prompts_suffice: bool
) -> ColumnRoles:
    of_text = {role: name for role, name in given.items() if role != "image"}
    asks = bool(given.get("prompt") or given.get("messages")) or any(
        (role_of(key) in ("prompt", "messages") or profile.columns[key].form == "turns")
        and (role_of(key) or "messages") not in given
        for key in keys
    )
    if (image := _image_column(keys, profile, given, asks)) is None:
        return _of_text(keys, profile, of_text, prompts_suffice)
    rest = [key for key in keys if key != image]
    layout = (
        _of_text(rest, profile, of_text, prompts_suffice)
        if asks
        else _captions(image, rest, profile, of_text)
    )
    return replace(layout, columns={"image": image} | layout.columns)


def _image_column(keys: Sequence[str], profile: Profile, given: Mapping[str, str], asks: bool) -> str | None:
    """Beside a prompt, a column counts only under a name such as `image`. Any other may say where a row came from."""
    if "image" in given:
        return _find_column(given["image"], keys) if given["image"] else None
    found = [
        key
        for key in keys
        if profile.columns[key].image_cells > profile.columns[key].forms.total() / 2
        and key not in given.values()
        and (fold(key) in IMAGE_NAMES or not (asks or role_of(key)))
    ]
    return min(found, key=lambda key: is_bookkeeping(key) or fold(key) not in IMAGE_NAMES, default=None)


def _captions(image: str, keys: Sequence[str], profile: Profile, given: Mapping[str, str]) -> ColumnRoles:
    """The image is the whole question."""
    columns, roles = profile.columns, ("response", "label", "text", "reference")
    answers = [_find_column(given[role], keys) or given[role] for role in roles if given.get(role)]
    if not answers and "response" not in given:
        free = [key for key in keys if key not in given.values() and not columns[key].image_cells]
        answers = [key for key in free if role_of(key) in roles or fold(key) in CAPTION_NAMES] or [
            key for key in free if not (role_of(key) or is_bookkeeping(key)) and columns[key].filled
        ]
    if len(answers) > 1:
        readings = [{"image": image, "response": key} for key in answers[:4]]
        raise Ambiguous("More than one column could be the answer to each image.", *readings)
    system = given.get("system", next((key for key in keys if role_of(key) == "system"), ""))
    context = {"system": system} if system else {}
    if not answers:
        return ColumnRoles("prompt", context)
    has_labels = bool(given.get("label")) or role_of(answers[0]) == "label"
    return ColumnRoles("conversation", context | {"response": answers[0]}, has_labels)


def _of_text(
    keys: Sequence[str], profile: Profile, given: Mapping[str, str], prompts_suffice: bool
) -> ColumnRoles:
    try:
        return _Recognition(keys, profile, given).layout()
    except Ambiguous as doubt:
        if doubt.is_open and not given and (reading := only_reading(keys, profile)):
            return replace(_Recognition(keys, profile, reading).layout(), is_guess=True)
        asks = [key for key in keys if role_of(key) in ("prompt", "messages")]
        if not (prompts_suffice and len(asks) == 1) or given.keys() & _ANSWER_ROLES:
            raise
    bare = dict.fromkeys(_ANSWER_ROLES, "") | {role_of(asks[0]) or "": asks[0]}
    return _Recognition(keys, profile, bare | dict(given)).layout()


def _find_column(name: str, keys: Sequence[str]) -> str | None:
    if name in keys:
        return name
    return next((key for key in keys if key.strip().casefold() == name.strip().casefold()), None)


class _Recognition:
    """Starts from the role that each name suggests, and moves columns to the roles that they play here."""

    def __init__(self, keys: Sequence[str], profile: Profile, given: Mapping[str, str]) -> None:
        self._profile = profile
        self._columns, self._given = profile.columns, given
        self._named = {role: _find_column(name, keys) or name for role, name in given.items() if name}
        taken = {part for name in self._named.values() for part in (name, name.partition(".")[0])}
        self._free = [key for key in keys if key not in taken]
        self._found = {role: [name] for role, name in self._named.items()}
        self._unknown: list[str] = []
        for key in self._free:
            if key == GENERATED_BY or (key == PASSAGE and GENERATED_BY in keys):
                continue
            role = self._suggested_role(key)
            if role and role not in given:
                self._found.setdefault(role, []).append(key)
            elif not role and not is_bookkeeping(key):
                self._unknown.append(key)
        self._has_labels = False

    def layout(self) -> ColumnRoles:
        kind = self._kind()
        self._settle_context(kind)
        roles = _ROLES_BY_KIND[kind]
        if unused := [role for role in self._named if role in self._found and role not in roles]:
            raise Ambiguous(f"The role {unused[0]} does not go with the other columns.")
        rivals = {role: self._filled(self._found[role]) for role in roles if self._found.get(role)}
        first = {role: names[0] for role, names in rivals.items()}
        for role, keys in rivals.items():
            if len(keys) > 1:
                readings = [first | {role: key} for key in keys]
                if role == "response" and fold(keys[-1]) == "solution" and "reasoning" not in first:
                    readings.append(first | {"reasoning": keys[-1]})
                raise Ambiguous(f"More than one column could be the {role}.", *readings)
        layout = ColumnRoles(kind, first, self._has_labels)
        if (answers := first.get(layout.answer_role)) not in self._columns:
            return layout
        first_choice = self._first_choice(first["choices"], answers) if "choices" in first else None
        return replace(layout, lists_answers=self._lists_answers(layout, answers), first_choice=first_choice)

    def _settle_context(self, kind: ExampleKind) -> None:
        """Find what a question depends on, and the reasoning that leads to its answer."""
        if kind in ("text", "fill-in"):
            return
        spare = [
            key for key in self._free if role_of(key) in (None, "text") and [key] != self._found.get("prompt")
        ]
        found: dict[str, list[str]] = {}
        if "prompt" in self._found:
            found["choices"] = list(filter(self._are_choices, spare))
            found["input"] = list(filter(self._is_article, spare))
        # Beside a label or a verdict, reasoning is the labeller's.
        if kind == "conversation" and not self._has_labels:
            found["reasoning"] = list(filter(self._is_reasoning, spare))
        for role, keys in found.items():
            if keys and role not in self._given:
                self._found.setdefault(role, keys)

    def _is_article(self, key: str) -> bool:
        """Beside an instruction, a document is as often where the row came from."""
        is_question = fold(self._found["prompt"][0]) in ("question", "query", "q")
        is_named = fold(key) in ARTICLE_NAMES if is_question else fold(key) == "article"
        return is_named and self._columns[key].form == "text"

    def _is_reasoning(self, key: str) -> bool:
        """Not a switch or an effort, such as "on" or "high"."""
        column = self._columns[key]
        is_written = column.form == "text" or column.answer_lists > 0
        is_setting = all(sample.isalpha() and sample.isascii() for sample in column.samples)
        return bool(REASONING_NAME.fullmatch(fold(key))) and is_written and not is_setting

    def _are_choices(self, key: str) -> bool:
        column = self._columns[key]
        is_listed = column.choice_lists or (fold(key) == "choices" and column.form == "text")
        return fold(key) in CHOICES_NAMES and bool(is_listed)

    def _first_choice(self, choices: str, answers: str) -> int | None:
        """Positions count from 0, unless none is 0 and one is as high as the number of choices."""
        column = self._columns[answers]
        numbers = [
            int(value) for value in column.short_values if value.strip().isdecimal() and len(value) < 3
        ]
        if (
            not numbers
            or len(numbers) < len(column.short_values)
            or column.short_values.total() < column.filled
        ):
            return None
        rows = [
            (labelled_choices(row.get(choices)) or {}, row.get(answers)) for row in self._profile.first_rows
        ]
        if all(answer in options.values() for options, answer in rows if answer):
            return None  # The choices are numbers themselves.
        return int(min(numbers) > 0 and max(numbers) >= max(len(options) for options, _ in rows))

    def _lists_answers(self, layout: ColumnRoles, key: str) -> bool:
        """A list is either several accepted answers or the one answer. Naming its column says that it is the answer."""
        column, role = self._columns[key], layout.answer_role
        if role in self._named or column.answer_lists <= column.forms.total() / 2:
            return False
        if fold(key) in _LISTS_ANSWERS:
            return True
        if fold(key) in _MAY_LIST_ANSWERS or (column.has_one_each and role_of(key) == "response"):
            reason = f"{quote(key)} holds lists. Is the first item the answer, or is the whole list, as JSON?"
            path = f"{key}.text.0" if column.samples[0].startswith("{") else f"{key}.0"
            raise Ambiguous(reason, layout.columns | {role: path}, layout.columns)
        return False

    def _suggested_role(self, key: str) -> str | None:
        role, column = role_of(key), self._columns[key]
        if column.form == "turns" and role in (None, "text"):
            return "messages"
        if role == "messages" and column.form == "text" and fold(key) not in ("messages", "conversations"):
            return "text"
        if fold(key) == "accepted" and column.holds_verdicts():
            return None
        return role

    def _filled(self, names: list[str]) -> list[str]:
        return [name for name in names if name in self._columns and self._columns[name].filled] or names[:1]

    def _has(self, *roles: str) -> bool:
        return not self._found.keys().isdisjoint(roles)

    def _offers(self, *roles: str) -> bool:
        """The row has all these roles, and the user did not ask for another kind of answer."""
        asked = self._named.keys() & {"middle", "chosen", "rejected", "response", "reference", "text"}
        if "text" in asked and len(self._named) > 1:
            asked.remove("text")  # Beside other roles it names the prompt.
        return all(map(self._has, roles)) and (not asked or not asked.isdisjoint(roles))

    def _kind(self) -> ExampleKind:
        if self._offers("prefix", "suffix", "response") and not self._has("middle"):
            self._found["middle"] = self._found.pop("response")
            return "fill-in"
        if self._offers("middle") and self._has("prefix", "suffix"):
            return "fill-in"
        if self._named.keys() == {"text"}:
            return "text"
        self._settle_prompt()
        if self._offers("chosen", "rejected") or self._has_rejected_beside_answer():
            return "preference"
        if not self._has("prompt", "messages"):
            return self._plain_text()
        keys = [key for key in self._unknown if fold(key) in _ANSWER_KEYS and "response" not in self._given]
        if keys and not self._has("response", "reference") and any(map(self._are_choices, self._unknown)):
            self._found["response"] = keys
        if self._turns_hold_the_answer():
            self._found.pop("response", None)
        elif self._offers("response"):
            self._settle_response()
        elif self._offers("reference"):
            return "prompt"
        elif not self._has("messages"):
            return self._labels_or_bare_prompts()
        elif self._turns_only_ask():
            return self._prompts_in_turns()
        if "label" not in self._given:
            self._found["label"] = [] if self._has_labels else self._verdict_columns()
        return "feedback" if self._found.get("label") else "conversation"

    def _has_rejected_beside_answer(self) -> bool:
        """ms-swift's pairs: the row's own answer is the chosen one."""
        if self._has("chosen") or "chosen" in self._given or not self._has("rejected"):
            return False
        key = self._found["rejected"][0]
        is_meant = fold(key) in ("rejectedresponse", "rejectedmessages") and "response" not in self._named
        if "rejected" not in self._named and not (is_meant and self._columns[key].filled):
            return False
        if self._turns_hold_the_answer():
            return True
        if self._has("response") and self._has("prompt", "messages"):
            self._found["chosen"] = self._found.pop("response")
        return self._has("chosen")

    def _turns_only_ask(self) -> bool:
        column = self._columns.get(self._found["messages"][0])
        if column is None or column.form != "turns" or column.answered:
            return False
        return not column.has_answers or any(fold(key) == "target" for key in self._found.get("label", ()))

    def _prompts_in_turns(self) -> ExampleKind:
        """Rows for reinforcement learning, in which a label is the expected value."""
        if labels := self._found.pop("label", None):
            self._found["reference"] = labels
            return "prompt"
        others = [key for key in self._unknown if self._columns[key].filled]
        answers = list(filter(names_an_answer, others))
        if len(answers) == 1 and "reference" not in self._given:
            self._found["reference"] = answers
        elif others and "messages" not in self._named:
            turns = {"messages": self._found["messages"][0]}
            others.sort(key=lambda key: not names_an_answer(key))
            readings = [turns | {"reference": key} for key in others[:3]]
            raise Ambiguous(
                "The turns have no answer, and it is not clear which column has.", *readings, turns
            )
        return "prompt"

    def _settle_prompt(self) -> None:
        found = self._found
        if "messages" in found and "prompt" in found:
            is_pair = "messages" not in self._named and self._offers("chosen", "rejected")
            del found["messages" if "prompt" in self._named or is_pair else "prompt"]
        if self._has("prompt", "messages") or not self._has("response", "label", "reference", "chosen"):
            return
        prose = [
            key
            for key in self._unknown
            if self._columns[key].form == "text" and not self._columns[key].is_closed_set
        ]
        if self._has("input", "text"):
            found["prompt"] = found.pop("input" if "input" in found and "text" not in self._named else "text")
        elif "label" in found and len(prose) == 1:
            found["prompt"] = prose

    def _plain_text(self) -> ExampleKind:
        if not self._has("text"):
            raise Ambiguous("It is not clear which column is the prompt and which the answer.", is_open=True)
        columns = self._columns
        rivals = [key for key in self._unknown if columns[key].may_be_labels or columns[key].form == "text"]
        if rivals := rivals + self._found.get("input", []):
            text = self._found["text"][0]
            readings = self._ranked([text, *rivals], {})[:3]
            reason = f"The column {quote(readings[0]['response'])} may hold the answer to each text."
            raise Ambiguous(reason, *readings, {"text": text}, is_open=True)
        return "text"

    def _ranked(self, keys: Sequence[str], given: Mapping[str, str]) -> list[Reading]:
        readings = [
            reading for reading in ranked_readings(keys, self._profile, given) if "response" in reading
        ]
        return readings or [{"prompt": keys[0], "response": keys[1]}]

    def _turns_hold_the_answer(self) -> bool:
        if not self._has("messages") or self._named.keys() & {"response", "reference"}:
            return False
        column = self._columns.get(self._found["messages"][0])
        return column is not None and column.answered > column.forms.total() / 2

    def _settle_response(self) -> None:
        responses = self._found["response"]
        if "response" not in self._named:
            responses += [name for name in self._found.get("reference", ()) if fold(name) == "solution"]
        self._has_labels = self._are_labels(responses[0])

    def _labels_or_bare_prompts(self) -> ExampleKind:
        prompt = {"prompt": self._found["prompt"][0]}
        if labels := self._found.pop("label", None):
            if "label" not in self._named and (rivals := self._rivals_of_label(labels[0])):
                readings = [prompt | {"response": key} for key in [*rivals[:3], labels[0]]]
                raise Ambiguous(
                    f"Both {quote(rivals[0])} and {quote(labels[0])} could be the answer.", *readings
                )
            spelled_out = [name for name in labels if fold(name) in ("labeltext", "labelname")]
            self._found["response"] = spelled_out or labels
            self._has_labels = "label" in self._named or self._are_labels(labels[0])
            return "conversation"
        answers = [*self._found.get("text", ()), *self._found.get("chosen", ()), *self._unknown]
        if answers and "prompt" not in self._named:
            readings = self._ranked([prompt["prompt"], *answers], prompt)[:3]
            raise Ambiguous("It is not clear which column is the answer.", *readings, prompt, is_open=True)
        return "prompt"

    def _rivals_of_label(self, label: str) -> list[str]:
        """A topic or a tag often only sorts rows whose answer is elsewhere."""
        only_sorts = fold(label) in ("topic", "tag", "category")
        return [
            key
            for key in self._unknown
            if [key] != self._found["prompt"]
            and self._columns[key].is_prose
            and not is_aside(key)
            and (
                names_an_answer(key)
                or (only_sorts and self._columns[key].filled > 0.9 * self._columns[label].filled)
            )
        ]

    def _are_labels(self, name: str) -> bool:
        if fold(name) == "target":  # It names free text as often as a class.
            return name in self._columns and self._columns[name].is_closed_set
        return role_of(name) == "label"

    def _verdict_columns(self) -> list[str]:
        saying_bad = [key for key in self._unknown if self._columns[key].says_bad]
        candidates = {
            key: self._columns[key] for key in self._free if fold(key) in VERDICT_NAMES or key in saying_bad
        }
        if verdicts := [
            key for key, column in candidates.items() if column.holds_verdicts(typos=fold(key) == "label")
        ]:
            return verdicts
        for key, column in candidates.items():
            if column.says_bad or (fold(key) == "label" and (column.verdicts or column.scores)):
                roles = filter(self._has, ("messages", "prompt", "response"))
                reading = {role: self._found[role][0] for role in roles}
                reason = f"The column {quote(key)} may mark answers as good or bad, but holds other values."
                raise Ambiguous(reason, reading | {"label": ""}, reading | {"label": key})
        return []
