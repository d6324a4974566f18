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
    arguments = parser.parse_args()

    rows = [{"messages": turns} for turns in conversations(arguments.folder, "short", TRAIN_ROWS)]
    run = tune_magics.train(rows, model=arguments.model, epochs=1, name="banking77")
    export = tune_magics.export(run, quant="q4_k_m")
    exact = 0
    with tune_magics.chat(export, max_tokens=32) as chat:
        for _, question, answer in conversations(arguments.folder, "test", TEST_ROWS):
            chat.reset()
            exact += chat.ask(question["content"]) == answer["content"]
    figures = {"exact": exact, "of": TEST_ROWS, "share": exact / TEST_ROWS, "target": TARGET}
    print(json.dumps(figures | {"training_seconds": round(run.metrics[-1]["elapsed"])}))
    return int(exact / TEST_ROWS < TARGET)


if __name__ == "__main__":
    sys.exit(main())
