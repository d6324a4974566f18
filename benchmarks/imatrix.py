"""How far the importance matrix lowers the KL divergence of each type that uses it.

    python benchmarks/imatrix.py [DATA] [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--steps 4]

It trains for a few steps and exports twice. The figures are the export's own verification, on held-out rows.
Without DATA it trains on docstrings of Python's standard library.
"""

import argparse
import importlib
import inspect
import json
import os
import sys
import tempfile
from pathlib import Path

import tune_magics

QUANTS = ["q5_k_m", "q4_k_m", "q3_k_m", "q2_k"]
MODULES = ["calendar", "email.utils", "heapq", "inspect", "logging", "shutil", "statistics", "subprocess"]


def write_docstrings(path):
    rows = []
    for module in MODULES:
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isfunction):
            words = (inspect.getdoc(function) or "").split()
            if len(words) >= 20 and not name.startswith("_"):
                rows.append({"prompt": f"What does {module}.{name} do?", "response": " ".join(words[:45])})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TUNE_HOME"] = folder
        data = options.data or str(write_docstrings(Path(folder) / "docstrings.jsonl"))
        run = tune_magics.train(
            data, model=options.model, tuning="lora", max_steps=options.steps, batch_size=4, val=0.15
        )
        plain, weighted = (tune_magics.export(run, quant=QUANTS, imatrix=use).files for use in (False, True))

    print(f"\n{options.model}, {plain[0].verification.rows} held-out rows")
    print(f"{'type':8}{'bits':>6}{'KL without':>12}{'KL with':>10}{'change':>8}")
    lowered = {}
    for before, after in zip(plain, weighted, strict=True):
        old, new = before.verification.kl_divergence, after.verification.kl_divergence
        print(f"{after.quant:8}{after.bits_per_weight:6.2f}{old:12.4f}{new:10.4f}{new / old - 1:8.0%}")
        lowered[after.quant] = new < old
    print("Target: lower at q4_k_m and below.")
    sys.exit(not all(lowered[quant] for quant in QUANTS[1:]))


if __name__ == "__main__":
    main()
