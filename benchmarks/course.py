"""Run notebooks of the course in full, and measure each one's time and memory.

    python benchmarks/course.py FOLDER [NOTEBOOK ...]

The executed copies are left in FOLDER. Memory is the peak of the kernel and its workers together (the sum of their
proportional set sizes, five times a second). With MEM_LIMIT set in bytes, as on Binder, it exits with 1 above that.
"""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parent.parent / "notebooks"


def watch(sizes: list[int]) -> None:
    while True:
        with suppress(psutil.Error):
            sizes.append(
                sum(child.memory_full_info().pss for child in psutil.Process().children(recursive=True))
            )
        time.sleep(0.2)


if __name__ == "__main__":
    folder, sizes, peak = Path(sys.argv[1]), [], 0
    shutil.copytree(NOTEBOOKS / "data", folder / "data", dirs_exist_ok=True)
    os.environ.setdefault("TUNE_DISPLAY", "html")  # So that the copies can be read without a kernel.
    threading.Thread(target=watch, args=(sizes,), daemon=True).start()
    for path in map(Path, sys.argv[2:]) if sys.argv[2:] else sorted(NOTEBOOKS.glob("*.ipynb")):
        notebook, started = nbformat.read(path, as_version=4), time.monotonic()
        sizes.clear()
        try:
            NotebookClient(notebook, resources={"metadata": {"path": folder}}).execute()
        finally:
            nbformat.write(notebook, folder / path.name)
        print(f"{path.stem}: {time.monotonic() - started:.0f} s, {max(sizes) / 1e9:.2f} GB", flush=True)
        peak = max(peak, *sizes)
    sys.exit(peak > int(os.environ.get("MEM_LIMIT", peak)))
