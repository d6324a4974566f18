"""Train on Banking77 with default settings, export q4_k_m, and count the GGUF's exact answers.

    python benchmarks/banking77.py FOLDER

FOLDER holds banking77_train.csv and banking77_test.csv (Casanueva et al., 2020; CC BY 4.0), from
https://github.com/PolyAI-LDN/task-specific-datasets. Exits with 1 below the target.
"""

import argparse
import json
import sys
from pathlib import Path

from workloads import conversations

import tune_magics

TRAIN_ROWS, TEST_ROWS, TARGET = 3040, 400, 0.70


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--eval", action="store_true", help="also check eval against a count of its saved answers"
    )
    arguments = parser.parse_args()

    rows = [{"messages": turns} for turns in conversations(arguments.folder, "short", TRAIN_ROWS)]
    run = tune_magics.train(rows, model=arguments.model, epochs=1, name="banking77")
    export = tune_magics.export(run, quant="q4_k_m")
    test = conversations(arguments.folder, "test", TEST_ROWS)
    in_chat = 0
    with tune_magics.chat(export, max_tokens=32) as chat:
        for _, question, answer in test:
            chat.reset()
            in_chat += chat.ask(question["content"]) == answer["content"]
    figures = {"rows": TEST_ROWS, "gguf_in_chat": in_chat}

    counts_agree = True
    for name, target in (("run", run), ("gguf", export)) if arguments.eval else ():
        result = tune_magics.evaluate(target, [{"messages": turns} for turns in test], metrics="exact_match")
        saved = [json.loads(line) for line in result.path.read_text().splitlines()]
        counted = sum(row["answer"] == turns[-1]["content"] for row, turns in zip(saved, test, strict=True))
        counts_agree &= counted / TEST_ROWS == result.metrics["exact_match"]
        figures[name] = {"counted": counted, **result.metrics}
    print(json.dumps(figures))
    return int(in_chat / TEST_ROWS < TARGET or not counts_agree)


if __name__ == "__main__":
    sys.exit(main())
