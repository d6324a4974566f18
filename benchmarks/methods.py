"""Show each method moving its own held-out measure on SmolLM2-135M-Instruct, with its default learning rate.

    python benchmarks/methods.py FOLDER [METHOD ...]

FOLDER holds rasbt_preference.json (instruction-data-with-preference.json of https://github.com/rasbt/LLMs-from-scratch,
Apache-2.0). Exits with 1 if a measure does not improve.
"""

import json
import random
import sys
from pathlib import Path

import tune_magics

MODEL, TEACHER = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M"))
# orpo and simpo are judged by the answers' own likelihoods, which move more slowly than a margin over a reference.
TRAINED, HELD_OUT = {"orpo": 256, "simpo": 256}, 48
PREFERENCE = ("dpo", "orpo", "simpo", "kto")


def task(method: str, folder: Path) -> tuple[list, list, dict]:
    chance = random.Random(0)
    if method == "grpo":
        sums = chance.sample([(a, b) for a in range(1, 13) for b in range(1, 13)], 144)
        rows = [{"prompt": f"What is {a} + {b}?", "completion": str(a + b)} for a, b in sums]
        options = {"reward": "exact,contains", "system": "Answer with the number only.", "max_tokens": 8}
        return rows[48:], rows[:48], options | {"batch_size": 2, "max_steps": 16}
    stored = json.loads((folder / "rasbt_preference.json").read_bytes())
    pairs = [
        {
            "prompt": f"{row['instruction']}\n{row['input']}".strip(),
            "chosen": row["chosen"],
            "rejected": row["rejected"],
        }
        for row in stored
        if row["chosen"] != row["rejected"]
    ]
    pairs = chance.sample(pairs, TRAINED.get(method, 64) + HELD_OUT)
    options = {"system": "Answer.", "batch_size": 4, "epochs": 1} | (
        {"teacher": TEACHER} if method == "distill" else {}
    )
    if method == "orpo":  # At its usual weight, the odds ratio needs far longer to show beside the imitation.
        options["beta"] = 1
    return pairs[HELD_OUT:], pairs[:HELD_OUT], options


if __name__ == "__main__":
    missed = False
    for method in sys.argv[2:] or (*PREFERENCE, "grpo", "distill"):
        rows, held_out, options = task(method, Path(sys.argv[1]))
        run = tune_magics.train(
            rows, model=MODEL, method=method, val=held_out, name=method, probes=[], **options
        )
        measure = "accuracy" if method in PREFERENCE else "reward" if method == "grpo" else "kl"
        points = run._folder.history.validations
        before, after = (point.measures.get(measure, point.loss) for point in (points[0], points[-1]))
        # At the start, dpo and kto tie on every pair, which counts as no win. They have to beat a coin.
        missed |= (
            after >= before if measure == "kl" else after <= max(before, 0.5 * (method in ("dpo", "kto")))
        )
        figures = {"before": before, "after": after, "all": [points[0].measures, points[-1].measures]}
        print(
            json.dumps(
                {"method": method, "measure": measure, "seconds": run.metrics[-1]["elapsed"]} | figures
            ),
            flush=True,
        )
    sys.exit(missed)
