"""Check that a long run keeps its speed and memory, and that --minutes ends on time.

    python benchmarks/steady_training.py FOLDER

FOLDER is as for banking77.py. Exits with 1 if the last 100 of 500 steps are 10% slower or larger than the first 100,
or if the timed run misses its minute by 10%.
"""

import json
import statistics
import sys
from itertools import pairwise
from pathlib import Path

from workloads import conversations

import tune_magics

STEPS, STRETCH, TOLERANCE = 500, 100, 0.1

if __name__ == "__main__":
    rows = [{"messages": turns} for turns in conversations(Path(sys.argv[1]), "short", 16 * STEPS)]
    options = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "name": "steady", "fresh": True}
    timed = tune_magics.train(rows, minutes=1, val=0.002, **options).metrics[-1]
    steps = tune_magics.train(rows, max_steps=STEPS, val=0, **options).metrics
    times = [later["elapsed"] - earlier["elapsed"] for earlier, later in pairwise(steps)]
    seconds = [statistics.median(times[start : start + STRETCH]) for start in range(0, STEPS, STRETCH)]
    memory = [step["memory_bytes"] for step in steps[STRETCH - 1 :: STRETCH]]
    print(json.dumps({"median_seconds": seconds, "peak_bytes": memory, "one_minute": timed}))
    grew = max(seconds[-1] / seconds[0], memory[-1] / memory[0]) > 1 + TOLERANCE
    sys.exit(grew or abs(timed["elapsed"] / 60 - 1) > TOLERANCE)
