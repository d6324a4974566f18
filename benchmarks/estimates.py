"""Compare `estimate` with real runs: `python benchmarks/estimates.py FOLDER MODEL...`.

FOLDER is as for banking77.py. Exits with 1 if one is out by over 20% on memory or 30% on time.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

from workloads import conversations

import tune_magics

STEPS = {"short": 8, "general": 2, "long": 4}


def main() -> bool:
    missed = False
    for model in sys.argv[2:]:
        for name, steps in STEPS.items():
            rows = [{"messages": turns} for turns in conversations(Path(sys.argv[1]), name, 16 * steps)]
            options = {"model": model, "epochs": 1, "val": 0, "probes": []}
            expected = tune_magics.estimate(rows, **options)
            run = tune_magics.train(rows, name=name, fresh=True, **options)
            last = run.metrics[-1]
            memory, seconds = (
                expected.memory_bytes / last["memory_bytes"] - 1,
                expected.seconds / last["elapsed"] - 1,
            )
            missed |= abs(memory) > 0.2 or abs(seconds) > 0.3
            figures = {
                "bytes": last["memory_bytes"],
                "memory_error": memory,
                "seconds": last["elapsed"],
                "time_error": seconds,
            }
            print(json.dumps({"model": model, "workload": name} | figures), flush=True)
    return missed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TUNE_HOME"]:
        sys.exit(main())
