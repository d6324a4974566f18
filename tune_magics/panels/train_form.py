"""The fields of the config form, and the train command that their values stand for."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from tune_magics.panels.display import current_shell
from tune_magics.planning.glossary import look_up
from tune_magics.specs.options.training import TrainOptions
from tune_magics.specs.validation import choices, flag

SECTIONS = {
    "Data": {"data": "Data", "columns": "Columns", "system": "System prompt"},
    "Model": {
        "model": "Model",
        "method": "Method",
        "tuning": "Tuning",
        "reward": "Reward",
        "teacher": "Teacher",
    },
    "Adapter": {"rank": "Rank", "alpha": "Alpha", "targets": "Target modules"},
    "Schedule": {
        "epochs": "Epochs",
        "max_steps": "Steps",
        "minutes": "Minutes",
        "lr": "Learning rate",
        "batch_size": "Batch size",
        "max_length": "Max length",
    },
}
ONLY_FOR_METHOD = {"reward": "grpo", "teacher": "distill"}
DATA_HELP = "A file or folder, a shared Google Sheets link, a URL, a hub dataset, or a DataFrame's name."
PLAIN_WORD = re.compile(r"[\w./~@][\w./,=:@+~-]*")


def default_text(name: str) -> str:
    field = TrainOptions.model_fields[name]
    if field.is_required() or field.default is None:
        return ""
    return ",".join(field.default) if isinstance(field.default, tuple) else str(field.default)


def form_sections() -> list[dict[str, Any]]:
    fields = TrainOptions.model_fields
    return [
        {
            "title": title,
            "fields": [
                {
                    "name": name,
                    "label": label,
                    "help": DATA_HELP if name == "data" else fields[name].description,
                    "tooltip": f"{term.short} {term.advice}" if (term := look_up(name)) else "",
                    "choices": choices(fields[name].annotation),
                    "default": default_text(name),
                }
                for name, label in labels.items()
            ],
        }
        for title, labels in SECTIONS.items()
    ]


def unused_fields(values: Mapping[str, str]) -> list[str]:
    unused = [name for name, method in ONLY_FOR_METHOD.items() if values.get("method") != method]
    return unused + (list(SECTIONS["Adapter"]) if values.get("tuning") == "full" else [])


def given_values(values: Mapping[str, str]) -> dict[str, str]:
    """Those that the command needs, in the form's order."""
    typed = {name: values.get(name, "").strip() for labels in SECTIONS.values() for name in labels}
    return {
        name: text
        for name, text in typed.items()
        if text not in ("", default_text(name)) and name not in unused_fields(values)
    }


def train_command(given: Mapping[str, str]) -> str:
    """One line if every value is a plain word. Prose goes in a cell's body, where nothing is expanded."""
    import yaml

    options = [word for name, text in given.items() if name != "data" for word in (flag(name), text)]
    words = [given.get("data", "DATA"), *options]
    if current_shell() is None:
        return shlex.join(["tune-magics", "train", *words])
    if all(map(PLAIN_WORD.fullmatch, given.values())):
        return " ".join(["run = %tune train", *words])
    # The cell's reader takes every value as text, so a number needs no quotes.
    lines = (
        f"{name}: {text}\n"
        if re.fullmatch(r"[\d.e]+", text)
        else yaml.safe_dump({name: text}, allow_unicode=True, width=1 << 20)
        for name, text in {"data": "DATA", **given}.items()
    )
    return f"%%tune train\n{''.join(lines).rstrip()}"
