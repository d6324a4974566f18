"""Decide which column plays which role, from all the rows and from what the user said."""

import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tune_magics.data.names import ROLES, VERDICT_NAMES, fold, is_bookkeeping, role_of
from tune_magics.data.profile import Profile
from tune_magics.data.rows import did_you_mean, listed
from tune_magics.data.sensitive import mask, quote
from tune_magics.errors import TuneError
from tune_magics.specs.data import ExampleKind

_CONTEXT = ("system", "history", "messages", "prompt", "input", "tools")
_ROLES_BY_KIND: dict[ExampleKind, tuple[str, ...]] = {
    "fill-in": ("prefix", "middle", "suffix"),
    "preference": (*_CONTEXT, "chosen", "rejected"),
    "feedback": (*_CONTEXT, "response", "label"),
    "conversation": (*_CONTEXT, "response"),
    "prompt": (*_CONTEXT, "reference"),
    "text": ("text",),
}


@dataclass(frozen=True)
class Layout:
    kind: ExampleKind
    columns: dict[str, str]
    """The column of each role."""
    has_labels: bool = False
    """The answers come from a column of class labels."""

    @property
    def shape(self) -> str:
        names = "/".join(name.strip().lower() for role, name in self.columns.items())
        if self.has_labels:
            return f"labelled text ({mask(names)})"
        prefix = {"preference": "preference pairs", "feedback": "good/bad answers"}.get(self.kind)
        if self.kind == "conversation" and fold(self.columns.get("messages", "")) == "conversations":
            prefix = "ShareGPT"
        return mask(f"{prefix} ({names})" if prefix else names)


class Ambiguous(Exception):
    def __init__(self, reason: str, *readings: Mapping[str, str]) -> None:
        self.reason = reason
        self.readings = readings


def require_known_roles(columns: Mapping[str, str]) -> None:
    for role in columns:
        if role not in ROLES:
            hint = f' Did you mean "{role_of(role)}"?' if role_of(role) else did_you_mean(role, ROLES)
            raise TuneError(
                f"--columns has the unknown role {quote(role)}.{hint}",
                f"Write ROLE=COLUMN. The roles are {', '.join(ROLES)}.",
            )


def choose_layouts(
    profile: Profile, given: Mapping[str, str]
) -> tuple[Layout, dict[tuple[str, ...], Layout]]:
    """The layout of most rows, and the layout for each combination of keys.

    Rows may name their columns differently, but all give one kind of example. Rows that would give another
    are read in the main layout, and so are reported for what they lack.
    """
    for name in given.values():
        if name and _find(name, list(profile.columns)) is None:
            raise TuneError(
                f"There is no column {quote(name)}.{did_you_mean(name, profile.columns)}",
                f"The columns are {listed(profile.columns)}.",
            )
    layouts, doubts = {}, []
    votes: Counter[ExampleKind] = Counter()
    for keys, rows in profile.key_sets.most_common():
        try:
            layouts[keys] = _recognise(keys, profile, given)
            votes[layouts[keys].kind] += rows
        except Ambiguous as doubt:
            doubts.append((rows, doubt))
    if not layouts or sum(rows for rows, doubt in doubts if doubt.readings) > votes.total():
        raise _ask_for_columns(doubts[0][1], profile)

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


def _find(name: str, keys: Sequence[str]) -> str | None:
    if name in keys:
        return name
    return next((key for key in keys if key.strip().casefold() == name.strip().casefold()), None)


def _recognise(keys: Sequence[str], profile: Profile, given: Mapping[str, str]) -> Layout:
    chosen = {role: _find(name, keys) or name for role, name in given.items() if name}
    free = [key for key in keys if key not in chosen.values()]
    found: dict[str, list[str]] = {}
    for key in free:
        role = _role_by_name_and_content(key, profile)
        if role and role not in given:
            found.setdefault(role, []).append(key)
    for role, names in found.items():
        found[role] = [name for name in names if profile.columns[name].filled] or names[:1]
    found |= {role: [name] for role, name in chosen.items()}

    kind, has_labels = _settle_kind(found, chosen, free, profile)
    if kind == "conversation" and "label" not in given and not has_labels:
        found["label"] = _verdict_columns(found, free, profile)
    if kind == "conversation" and found.get("label") and not has_labels:
        kind = "feedback"
    if unused := [role for role in chosen if role in found and role not in _ROLES_BY_KIND[kind]]:
        raise Ambiguous(f"The role {unused[0]} does not go with the other columns.")
    roles = {role: found[role] for role in _ROLES_BY_KIND[kind] if found.get(role)}
    first = {role: names[0] for role, names in roles.items()}
    for role, names in roles.items():
        if len(names) > 1:
            raise Ambiguous(
                f"More than one column could be the {role}.", *(first | {role: name} for name in names)
            )
    return Layout(kind, first, has_labels)


def _role_by_name_and_content(key: str, profile: Profile) -> str | None:
    role, form = role_of(key), profile.columns[key].form
    if form == "turns" and role in (None, "text"):
        return "messages"
    if role == "messages" and form in ("text", "number") and fold(key) not in ("messages", "conversations"):
        return "text"
    return (
        None if role == "chosen" and profile.columns[key].holds_verdicts and fold(key) == "accepted" else role
    )


def _settle_kind(
    found: dict[str, list[str]], chosen: Mapping[str, str], free: Sequence[str], profile: Profile
) -> tuple[ExampleKind, bool]:
    """The kind of example, and whether its answers are labels. Gives the columns their final roles."""

    def offers(*roles: str) -> bool:
        """The row has these roles, and the user did not ask for another kind of answer."""
        asked = chosen.keys() & {"middle", "chosen", "rejected", "response", "reference", "text"}
        return all(role in found for role in roles) and (not asked or not asked.isdisjoint(roles))

    if offers("middle") and found.keys() & {"prefix", "suffix"}:
        return "fill-in", False
    if offers("prefix", "suffix", "response"):
        found["middle"] = found.pop("response")
        return "fill-in", False
    if chosen.keys() == {"text"}:
        return "text", False
    if "messages" in found and "prompt" in found:
        keep_prompt = "prompt" in chosen or ("messages" not in chosen and offers("chosen", "rejected"))
        del found["messages" if keep_prompt else "prompt"]
    if not found.keys() & {"prompt", "messages"}:
        answered = found.keys() & {"response", "label", "reference", "chosen"}
        if source := next((role for role in ("input", "text") if role in found and answered), None):
            found["prompt"] = found.pop(source)
    if offers("chosen", "rejected"):
        return "preference", False

    others = [key for key in free if role_of(key) is None and not is_bookkeeping(key)]
    others = [key for key in others if key not in found.get("messages", ())]
    prose = [
        key
        for key in others
        if profile.columns[key].form == "text" and not profile.columns[key].is_closed_set
    ]
    if not found.keys() & {"prompt", "messages"} and "label" in found and len(prose) == 1:
        found["prompt"] = prose
    if not found.keys() & {"prompt", "messages"}:
        rivals = [
            key for key in others if profile.columns[key].is_closed_set or profile.columns[key].form == "text"
        ]
        if "text" not in found or "response" in found:
            raise Ambiguous("It is not clear which column is the prompt and which the answer.")
        if rivals:
            text = found["text"][0]
            reason = f"The column {quote(rivals[0])} may hold the answer to each text."
            raise Ambiguous(reason, {"prompt": text, "response": rivals[0]}, {"text": text})
        return "text", False

    if offers("response"):
        if "response" not in chosen:
            found["response"] += [name for name in found.get("reference", ()) if fold(name) == "solution"]
        return "conversation", role_of(found["response"][0]) == "label" and _are_labels(
            found["response"], profile
        )
    if offers("reference"):
        return "prompt", False
    if "messages" in found:
        return "conversation", False
    if "label" in found:
        labels = found.pop("label")
        found["response"] = [name for name in labels if fold(name) in ("labeltext", "labelname")] or labels
        return "conversation", _are_labels(found["response"], profile)
    answers = [*found.get("text", ()), *found.get("chosen", ()), *others]
    if answers and "prompt" not in chosen:
        prompt = {"prompt": found["prompt"][0]}
        raise Ambiguous(
            "It is not clear which column is the answer.", prompt | {"response": answers[0]}, prompt
        )
    return "prompt", False


def _are_labels(names: Sequence[str], profile: Profile) -> bool:
    """`target` names free text as often as it names a class."""
    column = profile.columns.get(names[0])
    return column is not None and (column.is_closed_set or fold(names[0]) != "target")


def _verdict_columns(found: Mapping[str, list[str]], free: Sequence[str], profile: Profile) -> list[str]:
    candidates = [key for key in free if fold(key) in VERDICT_NAMES and key not in found.get("response", ())]
    if verdicts := [key for key in candidates if profile.columns[key].holds_verdicts]:
        return verdicts
    for key in candidates:
        if fold(key) == "label" and profile.columns[key].filled:
            reading = {role: found[role][0] for role in ("messages", "prompt", "response") if role in found}
            reason = f"The column {quote(key)} may mark answers as good or bad, but holds other values."
            raise Ambiguous(reason, reading | {"label": ""}, reading | {"label": key})
    return []


def _ask_for_columns(doubt: Ambiguous, profile: Profile) -> TuneError:
    names = [name for name in profile.columns if not is_bookkeeping(name)]
    names = names if len(names) > 1 else list(profile.columns)
    readings = doubt.readings
    unnamed = any(len(name.split()) > 3 or name.endswith((".", "?", "!")) or "," in name for name in names)
    if not readings and names:
        pair = ("1", "2") if unnamed else names
        readings = ({"prompt": pair[0], "response": pair[1]} if len(names) > 1 else {"text": pair[0]},)
    lines = [",".join(f"{role}={name}" for role, name in reading.items()) for reading in readings[:4]]
    advice = (
        "If the first row is no header, number the columns:"
        if unnamed
        else "Say which is which, for example:"
    )
    return TuneError(
        f"{doubt.reason} The columns are {listed(profile.columns) or 'missing'}.",
        "\n".join([advice, *(f"  --columns {shlex.quote(mask(line))}" for line in lines)]),
    )
