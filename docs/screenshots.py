"""Run the quickstart in JupyterLab and photograph its panels: `python -m docs.screenshots [FOLDER]`."""

import re
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

from tests.notebook.lab import running_lab

ROOT = Path(__file__).parent.parent
CHECK, TRAIN, EVAL, EXPORT, BASE_CHAT, CHAT = 3, 5, 7, 9, 11, 13
IN_THE_MANUAL = ("train", "check", "eval")


def photograph(folder: Path, everything: bool) -> None:
    root = Path(tempfile.mkdtemp()) / "notebooks"
    shutil.copytree(ROOT / "notebooks", root, ignore=shutil.ignore_patterns("tune-runs"))
    with running_lab(root) as lab:
        notebook = lab.open("quickstart.ipynb", width=1250)

        def take(name: str, cell: int) -> None:
            if everything or name in IN_THE_MANUAL:
                notebook.cell(cell).screenshot(path=folder / f"{name}.png")

        notebook.command("notebook:run-all-cells")
        expect(notebook.cell(CHECK).locator(".tune-tokens")).to_be_visible()
        take("check", CHECK)
        expect(notebook.cell(TRAIN)).to_contain_text(re.compile(r"Step 2[2-9] of"), timeout=900_000)
        take("train", TRAIN)
        expect(notebook.cell(CHAT).locator(".tune-speed")).to_contain_text("token", timeout=900_000)
        take("eval", EVAL)
        finished = {
            "evaluated": EVAL,
            "checked": CHECK,
            "trained": TRAIN,
            "export": EXPORT,
            "base": BASE_CHAT,
            "chat": CHAT,
        }
        for theme in ("Light", "Dark") if everything else ():
            notebook.command("apputils:change-theme", theme=f"JupyterLab {theme}")
            notebook.page.wait_for_timeout(4000)
            for name, cell in finished.items():
                take(f"{name}-{theme.lower()}", cell)


if __name__ == "__main__":
    # Given a folder, it takes every panel in both themes, for looking over.
    photograph(Path(sys.argv[1]) if sys.argv[1:] else ROOT / "docs" / "images", everything=bool(sys.argv[1:]))
