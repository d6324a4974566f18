"""Write what is derived from the code: docs/reference.md, and the install line of the README and the notebooks."""

import re
import tomllib
from pathlib import Path

from tune_magics import flags
from tune_magics.specs.validation import flag

ROOT = Path(__file__).parent.parent

INTRODUCTION = """# Options

<!-- Written by `make docs` from tune_magics/specs/options. Do not edit. -->

Each verb is `%tune VERB` in a notebook, `tune-magics VERB` in a shell and a function of `tune_magics`.
`--max-steps 10` is `max_steps=10` in Python and `max_steps: 10` in the body of a `%%tune` cell.
[notebook.md](notebook.md) describes what the verbs return.
"""


def reference() -> str:
    sections = [INTRODUCTION]
    for verb in flags.VERBS.values():
        subject = flags.subject_of(verb)
        rows = [
            f"| `{name.upper() if name == subject else flag(name)}` | {flags.describe(field)} |"
            for name, field in verb.options.model_fields.items()
        ]
        table = ["", "| Option | Meaning |", "|---|---|", *rows] if rows else []
        sections.append("\n".join([f"## {verb.name}", "", verb.summary, *table, ""]))
    return "\n".join(sections)


def generated() -> dict[Path, str]:
    url = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["tune-magics"][
        "git-url"
    ]
    files = {ROOT / "docs" / "reference.md": reference()}
    for path in [ROOT / "README.md", *ROOT.glob("notebooks/*.ipynb")]:
        files[path] = re.sub(r'(?<=\] @ git\+)[^"\\]+', url, path.read_text(encoding="utf-8"))
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8")
