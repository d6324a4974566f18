"""Time a step of 16 rows beside a tuned Trainer, on whatever device is here.

    python benchmarks/train_speed.py            random weights and words; nothing is downloaded
    python benchmarks/train_speed.py FOLDER     SmolLM2-135M-Instruct on the workloads; FOLDER is as for banking77.py

Both sides train on the same rows, and their first step is left out. The peer is plain_trainer.py in our number
format, at its quickest micro-batch. Exits with 1 if a target is missed, or if the peer takes less memory.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import made_up
import workloads

import tune_magics

TARGETS = {"short": 4, "general": 2, "long": 18}
MICRO_BATCHES = {"short": (4, 8, 16), "general": (2, 4, 8), "long": (1, 2, 4)}
PLAIN_TRAINER = Path(__file__).with_name("plain_trainer.py")


def ours(data: Path, model: str) -> tuple[dict[str, float], str]:
    run = tune_magics.train(data, model=model, epochs=1, val=0, probes=[])
    first, *_, last = run.metrics
    seconds = (last["elapsed"] - first["elapsed"]) / (last["step"] - 1)
    return {"seconds_per_step": seconds, "peak_rss_mb": last["memory_bytes"] / 2**20}, run.provenance[
        "settings"
    ]["precision"]


def best_peer(command: list, data: Path, model: str, sizes: tuple[int, ...]) -> dict[str, float]:
    trials = []
    for size in sizes:
        result = subprocess.run(
            [*command, data, "--model", model, f"--micro-batch={size}"], capture_output=True, text=True
        )
        if result.returncode:
            print(f"The peer failed at a micro-batch of {size}: {result.stderr[-300:]}", file=sys.stderr)
        else:
            trials.append(json.loads(result.stdout.splitlines()[-1]) | {"micro_batch": size})
            print("trial", json.dumps(trials[-1]), file=sys.stderr)
    return min(trials, key=lambda trial: trial["seconds_per_step"])


def main(scratch: Path) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--workloads", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--micro-batches", nargs="+", type=int, help="those to try for the peer")
    parser.add_argument(
        "--peer", action="append", default=[], help="also a command that behaves like plain_trainer.py"
    )
    asked = parser.parse_args()

    os.environ["TUNE_HOME"] = str(scratch / "runs")
    model = "HuggingFaceTB/SmolLM2-135M-Instruct" if asked.folder else made_up.save_model(scratch / "random")
    missed = False
    for name in asked.workloads:
        count, data = 16 * asked.steps, scratch / f"{name}.jsonl"
        rows = (
            workloads.conversations(asked.folder, name, count)
            if asked.folder
            else made_up.conversations(name, count)
        )
        data.write_text("".join(json.dumps({"messages": turns}) + "\n" for turns in rows))
        own, precision = ours(data, model)
        for command in [
            [sys.executable, PLAIN_TRAINER, f"--precision={precision}"],
            *map(shlex.split, asked.peer),
        ]:
            peer = best_peer(command, data, model, asked.micro_batches or MICRO_BATCHES[name])
            times = peer["seconds_per_step"] / own["seconds_per_step"]
            missed |= times < TARGETS[name] or own["peak_rss_mb"] > peer["peak_rss_mb"]
            figures = {"workload": name, "precision": precision, "times_faster": times, "ours": own}
            print(json.dumps(figures | {Path(command[1]).stem: peer}), flush=True)
    return int(missed)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(Path(folder)))
