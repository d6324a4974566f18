"""The words of a magic's line, and the notebook variables that they name."""

import io
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from tune_magics.api.exporting import Export
from tune_magics.api.run import Run
from tune_magics.errors import TuneError
from tune_magics.flags import Command
from tune_magics.specs.validation import did_you_mean, flag


def split_words(line: str) -> list[str]:
    """As a shell would, except that a backslash is only a backslash, as in a Windows path."""
    stream = io.StringIO(line)
    lexer = shlex.shlex(stream, posix=True)
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    words: list[str] = []
    try:
        # A comment starts a word. The # in notes#2.csv is part of the name.
        while not line[stream.tell() :].lstrip().startswith("#") and (word := lexer.get_token()) is not None:
            words.append(word)
    except ValueError:
        raise TuneError(
            "A quote on this line is never closed.",
            "Close it. For prose with apostrophes, use double quotes or the body of a %%tune cell.",
        ) from None
    return words


def with_variables(command: Command, variables: Mapping[str, Any]) -> Command:
    """`$name` as a whole value is that variable. Data, runs, exports and scorers need no `$`."""
    values, mistakes = dict(command.values), list(command.mistakes)
    for option, value in command.values.items():
        if not isinstance(value, str) or option == "message":
            continue
        if value.startswith("$") and value[1:].isidentifier():
            if value[1:] in variables:
                values[option] = variables[value[1:]]
            else:
                mistakes.append(
                    f"{flag(option)}: there is no variable {value[1:]}.{did_you_mean(value[1:], variables)}"
                )
                values[option] = None
        elif value[:1] + value[-1:] == "{}" and value[1:-1] in variables and option != "system":
            mistakes.append(f"{flag(option)}: write ${value[1:-1]} for the variable, in place of {value}.")
        elif option in ("model", "run", "target", "teacher") and isinstance(
            variables.get(value), Run | Export
        ):
            values[option] = variables[value]  # Any other variable must not hide a run of the same name.
        elif option == "scorer" and value in variables:
            values[option] = variables[value]
        elif option in ("data", "val") and value in variables:
            # A file wins over a variable that only holds text. A folder named data does not hide a DataFrame.
            held = variables[value]
            if not callable(held) and not (isinstance(held, str | Path) and Path(value).exists()):
                values[option] = held
    return replace(command, values=values, mistakes=mistakes)
