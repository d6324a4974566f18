"""A JSON schema in any of the forms that an option takes."""

import json
from pathlib import Path
from typing import Any

from tune_magics.errors import TuneError


def read_schema(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    if not isinstance(given, str):
        return given
    try:
        schema = json.loads(
            given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes()
        )
    except (OSError, ValueError) as error:
        raise TuneError(
            f"Could not read the JSON schema: {error}", "Give a dict, JSON text or a JSON file."
        ) from None
    if not isinstance(schema, dict):
        raise TuneError("The JSON schema is not an object.", 'A schema looks like {"type": "object", ...}.')
    return schema
