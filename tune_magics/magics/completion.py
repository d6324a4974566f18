"""Tab completion for verbs, flags and choices."""

import re

from tune_magics.api.public import VERBS
from tune_magics.flags import flags_of
from tune_magics.specs.validation import choices


def candidates(typed: str) -> list[str]:
    """What can finish the last word of `typed`, the line up to the cursor."""
    *before, word = re.split(r"\s+", typed.partition("%tune")[2].lstrip())
    if not before:
        known = list(VERBS)
    elif before[0] not in VERBS:
        known = []
    elif word.startswith("-"):
        known = [*flags_of(VERBS[before[0]]), "--help"]
    else:
        field = flags_of(VERBS[before[0]]).get(before[-1])
        known, word = choices(field.annotation) if field else [], word.rpartition(",")[2]
    return [candidate for candidate in known if candidate.startswith(word)]
