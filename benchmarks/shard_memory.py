"""Compare the memory and the losses of two sharded processes with those of one: `python benchmarks/shard_memory.py`."""

import json
import os
import tempfile
import time
from contextlib import suppress

import psutil

import tune_magics

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
ROWS = [{"prompt": f"What is {n} and {n}?", "completion": str(2 * n)} for n in range(4)]


def measure(**options: object) -> dict[str, object]:
    """The most that one process ever held, leaving out mapped files, which the system can drop."""
    usual = {"model": MODEL, "precision": "fp32", "max_steps": 2, "val": 0, "probes": [], "fresh": True}
    run, peak = tune_magics.train(ROWS, background=True, **usual, **options), 0
    while run.status == "running":
        with suppress(psutil.Error):
            worker = psutil.Process(run.pid)
            sizes = (process.memory_info() for process in [worker, *worker.children(recursive=True)])
            peak = max(peak, *(size.rss - size.shared for size in sizes))
        time.sleep(0.05)
    return {"peak_bytes": peak, "losses": [step["loss"] for step in run.wait().metrics]}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TUNE_HOME"]:
        print(json.dumps({"one": measure(), "sharded": measure(devices=2, shard=True)}))
