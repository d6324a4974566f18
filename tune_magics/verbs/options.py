"""What the options of several verbs share."""

import codecs
import json
import os
import re
import shlex
from collections.abc import Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
)

from tune_magics.data import limits
from tune_magics.errors import TuneError
from tune_magics.records.base import Record

LARGEST_NUMBER = 10**9


class Words(Enum):
    """Annotates an option that takes more than one word of a command line."""

    JOINED = auto()
    """Its flag may be repeated, which is the same as commas."""
    LISTED = auto()
    """Its flag may be repeated, and each gives one item."""
    REST_LISTED = auto()
    """As LISTED. The words that are left over are its items too."""
    REST_AS_TEXT = auto()
    """The words that are left over continue it."""
    BODY = auto()
    """A cell's body is its value."""


def comma_list(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def lower_case_list(value: Any) -> Any:
    names = comma_list(value)
    return (
        list(dict.fromkeys(str(name).lower() for name in names)) if isinstance(names, list | tuple) else names
    )


def _role_pairs(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if pasted := re.fullmatch(r"\s*(?:--columns[ =]\s*(.+?)|('.+=.*'))\s*", value):  # As an error offers it.
        value = " ".join(shlex.split(pasted[1] or pasted[2]))
    pairs: dict[str, str] = {}
    role = None
    for part in value.split(","):
        if "=" in part:
            role, column = (side.strip() for side in part.split("=", 1))
            if role in pairs:
                raise ValueError(f"names the role {role} twice")
            pairs[role] = column
        elif role is None:
            raise ValueError("should look like prompt=text,response=category")
        else:
            pairs[role] += "," + part  # A comma inside a column's name.
    return pairs


def _codec(name: str) -> str:
    try:
        b"a".decode(name, errors="ignore")
    except (LookupError, ValueError):
        raise ValueError("should be an encoding, such as utf-8, windows-1250, shift_jis or gb18030") from None
    return codecs.lookup(name).name


def _shares(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip().removesuffix("%") for part in re.split("[,:]", value)]
    return [value] if isinstance(value, int | float) else value


def variable_name(text: str) -> str | None:
    """The name in `$name`, if that is the whole text."""
    return text[1:] if text.startswith("$") and text[1:].isidentifier() else None


def data_named(word: str, variables: Mapping[str, Any]) -> Any:
    """The data in the notebook's variable `word`, or the word itself if it is better taken as a path."""
    value = variables[word]
    # A file wins over a variable that only holds text. A folder named data does not hide a DataFrame.
    return word if callable(value) or (isinstance(value, str | Path) and Path(word).exists()) else value


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def plain_name(value: str) -> str:
    if not (value[:1].isalnum() and len(value) <= 60 and all(c.isalnum() or c in "-_." for c in value)):
        raise ValueError("should be up to 60 letters, digits, dots, dashes and underscores")
    return value


UserPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Columns = Annotated[
    dict[str, str] | None,
    BeforeValidator(_role_pairs),
    Words.JOINED,
    Field(description="Which column plays which role, such as prompt=text,response=category."),
]
System = Annotated[str | None, Field(description="A system prompt for the rows that have none.")]
Split = Annotated[
    str | None,
    Field(
        description="The split of a hub dataset, or the sheet of a workbook. A slice may follow, as in train[:10%]."
    ),
]
Encoding = Annotated[
    Annotated[str, AfterValidator(_codec)] | None,
    Field(description="The encoding of text files, such as windows-1250. Default: detected."),
]
Mix = Annotated[
    tuple[Annotated[float, Field(gt=0, le=LARGEST_NUMBER)], ...] | None,
    BeforeValidator(_shares),
    Words.JOINED,
    Field(
        description="Each source's share of the rows, such as 3,1. No row is repeated. Default: all rows of each."
    ),
]
Limit = Annotated[
    int | None, Field(ge=1, description="Use only this many rows, drawn at random but always the same.")
]
TrustRemoteCode = Annotated[
    bool,
    Field(description="Run Python code that comes with the model. Use it only for a model that you trust."),
]
Name = Annotated[str, AfterValidator(plain_name)]


RecordT = TypeVar("RecordT", bound=Record)


class Options(BaseModel, frozen=True):
    """A verb's options, declared once. The flags, YAML keys, help, completion and reference all come from them.

    The first field with `kw_only=False` is the word that follows the verb on a command line.
    """

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, defer_build=True, allow_inf_nan=False
    )

    def as_record(self, kind: type[RecordT]) -> RecordT:
        """The options that `kind` has fields for."""
        return kind.model_validate(dict(self))

    @field_validator("*")
    @classmethod
    def _limit_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, int | float) and abs(value) > LARGEST_NUMBER and info.field_name != "seed":
            raise ValueError(f"should be at most {LARGEST_NUMBER:,}")
        return value


RemoteTarget = Annotated[
    str | None,
    Field(description="Do the work on another machine: ssh://HOST, slurm://HOST, hf-jobs:FLAVOR or kaggle."),
]


class RunOptions(Options, frozen=True):
    run: Any = Field(default=None, kw_only=False)
    """A run, or its id, name, name@version, name@stage or folder. Default: the latest suitable one."""


def _fraction_or_source(value: Any) -> Any:
    if isinstance(value, str) and value.endswith("%"):
        raise ValueError("should be a fraction, such as 0.1 for 10%")
    try:
        fraction = float(value) if isinstance(value, str | int | float) else None
    except ValueError:
        fraction = None
    except OverflowError:
        fraction = 1
    if fraction is not None and not 0 <= fraction < 1:
        raise ValueError("should be a fraction below 1, such as 0.1, or a file")
    return value if fraction is None else fraction


def jsonl_name(path: Path) -> Path:
    if path.suffix.lower() != ".jsonl":
        raise ValueError("should end in .jsonl, which is what it will hold")
    return path


class DataOptions(Options, frozen=True):
    data: Annotated[Any, Words.REST_LISTED] = Field(kw_only=False)
    """One or more files, folders, globs, URLs or hub datasets; or a DataFrame, Dataset or list of dicts."""
    model: Annotated[str | None, BeforeValidator(path_as_text)] = Field(default=None, kw_only=False)
    """A hub id or a folder. Without it, train picks one for the hardware and check leaves tokens out."""
    columns: Columns = Field(default=None, kw_only=False)
    system: System = None
    split: Split = None
    limit: Limit = None
    mix: Mix = None
    encoding: Encoding = None
    strict: bool = False
    """Stop at a broken row instead of skipping it."""
    val: Annotated[Any, BeforeValidator(_fraction_or_source)] = None
    """Held-out data: a fraction of the rows, or other data; 0 for none. Default: 5%, at most 200 rows."""
    max_length: int | None = Field(default=None, ge=2)
    """Cut rows to this many tokens. Default: enough for nearly every row."""
    trust_remote_code: TrustRemoteCode = False


JsonlPath = Annotated[UserPath, AfterValidator(jsonl_name)]


SCHEMA_NESTING = 64  # jsonschema needs about ten of Python's thousand frames for each level.


def read_schema(given: dict[str, Any] | str | None) -> dict[str, Any] | None:
    schema = _load_schema(given) if isinstance(given, str) else given
    if limits.is_too_deep(schema, SCHEMA_NESTING):
        raise _too_deep_error()
    return schema


def _too_deep_error() -> TuneError:
    return TuneError(
        f"The JSON schema is nested deeper than the limit of {SCHEMA_NESTING} levels.",
        "Move its inner parts to $defs, and refer to them with $ref.",
    )


def _load_schema(given: str) -> dict[str, Any]:
    try:
        schema = json.loads(
            given if given.lstrip().startswith("{") else Path(given).expanduser().read_bytes()
        )
    except RecursionError:
        raise _too_deep_error() from None
    except (OSError, ValueError) as error:
        raise TuneError(
            f"Could not read the JSON schema: {error}", "Give a dict, JSON text or a JSON file."
        ) from None
    if not isinstance(schema, dict):
        raise TuneError("The JSON schema is not an object.", 'A schema looks like {"type": "object", ...}.')
    return schema
