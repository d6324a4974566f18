"""The body of a `%%tune` cell: a message for chat, rows of data, or options as YAML."""

import re
from dataclasses import replace
from typing import Any

from tune_magics.data import TypedRows
from tune_magics.errors import TuneError
from tune_magics.flags import Command
from tune_magics.specs.validation import flag

FREE_TEXT = ("system", "columns", "regex", "instructions", "text")
OPENS_WITH_OPTION = re.compile(r"(\s*#.*\n)*\s*[a-z][\w-]*:(\s|$)")


def with_body(command: Command, body: str) -> Command:
    if not body.strip():  # Colab turns an empty body into a space.
        return command
    fields = command.verb.options.model_fields
    given: dict[str, Any]
    if "message" in fields:
        given = {"message": body.strip()}
    elif "data" in fields and "data" not in command.values and not OPENS_WITH_OPTION.match(body):
        given = {"data": TypedRows(body)}
    else:
        given = _yaml_options(body)
    twice = [
        f"{flag(name)} is given on the line and in the body." for name in given if name in command.values
    ]
    return replace(command, values=command.values | given, mistakes=command.mistakes + twice)


def _yaml_options(body: str) -> dict[str, Any]:
    import yaml

    advice = "Write one option a line, such as `rank: 16`. Put quotes around text that holds a colon."
    try:
        # BaseLoader leaves every value as typed, so `system: no` stays text and `name: 007` keeps its zeros.
        options = yaml.load(body, Loader=yaml.BaseLoader)
        root = yaml.compose(body, Loader=yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f" on line {mark.line + 2} of the cell" if mark else ""
        raise TuneError(
            f"The options are not valid YAML{where}: {getattr(error, 'problem', error)}.", advice
        ) from None
    if root is None:
        return {}
    if not isinstance(options, dict):
        raise TuneError("The cell's body is not a list of options.", advice)
    names = [key.value.replace("-", "_") for key, _ in root.value]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise TuneError(f"The cell's body gives {repeated} twice.", "Keep one of them.")
    for name, (_, node) in zip(names, root.value, strict=True):
        is_bare_text = name in FREE_TEXT and isinstance(node, yaml.ScalarNode) and not node.style
        if is_bare_text and re.match(r"[ \t]*#", body[node.end_mark.index :]):
            raise TuneError(
                f"YAML would end {name} at its #, and drop the rest.", "Put quotes around the text."
            )
    return {
        name: value
        for name, value in zip(names, options.values(), strict=True)
        if value not in ("", "null", "~")
    }
