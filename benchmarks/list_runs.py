"""Time `%tune runs` on 1,000 runs in a real kernel: `python -m benchmarks.list_runs`. Exits with 1 at one second.

Each kernel first lists two other runs, so that imports, which cost the same for any number, are timed apart.
"""

import os
import random
import statistics
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.stored_runs import stored_run

RUNS, KERNELS, TARGET_SECONDS = 1000, 3, 1.0
CELL = """
import os, time
os.environ.update(TUNE_HOME={home!r}, TUNE_DISPLAY={mode!r})
started = time.perf_counter()
listed = %tune runs
seconds = time.perf_counter() - started
assert len(listed) == {count}
seconds
"""


def fill(home: Path, count: int) -> int:
    """Logs of 100 to 2,000 steps; one run in ten was killed, stopped or failed. Returns their bytes."""
    os.environ["TUNE_HOME"] = str(home)
    choose = random.Random(0)
    for number in range(count):
        name = f"project-{number % 20}"
        run = stored_run(
            name,
            steps=choose.randint(100, 2000),
            status=choose.choice([None, "stopped", "failed"]) if number % 10 == 5 else "succeeded",
            labelled=False,
            lr=choose.choice([1e-4, 2e-4, 5e-4]),
            rank=choose.choice([8, 16, 32]),
            seed=number,
        )
        run.label_file.write_text(f'{{"name":"{name}","version":{number // 20 + 1}}}')
    return sum(log.stat().st_size for log in home.glob("*/events.jsonl"))


def timed(root: Path, mode: str) -> list[float]:
    cells = [CELL.format(home=str(root / str(count)), mode=mode, count=count) for count in (2, RUNS)]
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, ["%load_ext tune_magics", *cells]))
    )
    return [
        float(cell.outputs[-1].data["text/plain"]) for cell in NotebookClient(notebook).execute().cells[1:]
    ]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        fill(Path(folder, "2"), 2)
        print(f"{RUNS:,} runs, with {fill(Path(folder, str(RUNS)), RUNS) / 1e6:.0f} MB of logs")
        slowest = 0.0
        for mode in ("widget", "html", "text"):
            first, listing = map(
                statistics.median, zip(*(timed(Path(folder), mode) for _ in range(KERNELS)), strict=True)
            )
            print(f"{mode}: {listing:.2f} s (a kernel's first call, on two runs: {first:.2f} s)")
            slowest = max(slowest, listing)
    sys.exit(slowest >= TARGET_SECONDS)
