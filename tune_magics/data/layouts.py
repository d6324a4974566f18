"""Settle on one kind of example for all the rows, or ask the user which column is which."""

import shlex
from collections import Counter
from collections.abc import Mapping

from tune_magics.data.names import ROLES, fold, is_bookkeeping, role_of
from tune_magics.data.profile import Profile
from tune_magics.data.recognition import Ambiguous, Layout, find_column, recognise
from tune_magics.data.rows import did_you_mean, listed
from tune_magics.data.sensitive import printable, quote
from tune_magics.errors import TuneError
from tune_magics.specs.data import ExampleKind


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
        if name and find_column(name, list(profile.columns)) is None:
            raise TuneError(
                f"There is no column {quote(name)}.{did_you_mean(name, profile.columns)}",
                f"The columns are {listed(profile.columns)}.",
            )
    layouts, doubts = {}, []
    votes: Counter[ExampleKind] = Counter()
    for keys, rows in profile.key_sets.most_common():
        try:
            layouts[keys] = recognise(keys, profile, given)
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


def _ask_for_columns(doubt: Ambiguous, profile: Profile) -> TuneError:
    names = [name for name in profile.columns if not is_bookkeeping(name) or fold(name) in ("source", "src")]
    names = names or list(profile.columns)
    readings = doubt.readings
    unnamed = any(len(name.split()) > 3 or name.endswith((".", "?", "!")) or "," in name for name in names)
    if not readings and names:
        pair = ("1", "2") if unnamed else names
        readings = ({"prompt": pair[0], "response": pair[1]} if len(names) > 1 else {"text": pair[0]},)
    lines = [
        ",".join(f"{role}={printable(name)}" for role, name in reading.items()) for reading in readings[:4]
    ]
    advice = (
        "If the first row is no header, number the columns:"
        if unnamed
        else "Say which is which, for example:"
    )
    return TuneError(
        f"{doubt.reason} The columns are {listed(profile.columns) or 'missing'}.",
        "\n".join([advice, *(f"  --columns {shlex.quote(line)}" for line in lines)]),
    )
