"""Time `%load_ext tune_magics` in fresh kernels. Exits with 1 at half a second, or if torch was imported."""

import statistics
import sys

import nbformat
from nbclient import NotebookClient

KERNELS, TARGET_SECONDS = 7, 0.5
CELL = """
import sys, time
started = time.perf_counter()
%load_ext tune_magics
print(time.perf_counter() - started)
assert "torch" not in sys.modules
"""


def once() -> float:
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])).execute()
    return float(notebook.cells[0].outputs[0].text)


if __name__ == "__main__":
    seconds = [once() for _ in range(KERNELS)]
    print(f"median {statistics.median(seconds):.2f} s, slowest {max(seconds):.2f} s, of {KERNELS} kernels")
    sys.exit(statistics.median(seconds) >= TARGET_SECONDS)
