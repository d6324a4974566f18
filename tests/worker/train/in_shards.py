"""Train many runs in one pair of processes, which then import torch only once. torchrun starts this module."""

import json
import os
import sys
from pathlib import Path

from tests.t4.pretend import pretend
from tune_magics.planning import memory
from tune_magics.store.events import EventWriter
from tune_magics.store.runs import RunFolder
from tune_magics.worker.process import Stop
from tune_magics.worker.train.distributed import Distributed
from tune_magics.worker.train.job import train
from tune_magics.worker.train.sharding import Shards, _layers


def layer_bytes(model, also=()):
    """Of the base model's layers. Memory that several weights share counts once."""
    weights = [
        weight for layer in _layers(model) for name, weight in layer.named_parameters() if "lora" not in name
    ]
    parts = (getattr(weight, "_local_tensor", weight).untyped_storage() for weight in [*weights, *also])
    return sum({part.data_ptr(): part.nbytes() for part in parts}.values())


def main():
    distributed, divide, held = Distributed.join(0), Shards.divide, {}
    device, plan = pretend(setattr), memory._plan

    def measured(shards, model):
        held["whole"] = sum(
            weight.nbytes
            for layer in _layers(model)
            for name, weight in layer.named_parameters()
            if "lora" not in name
        )
        held["loaded"] = layer_bytes(model, shards._own_rows.values())
        divide(shards, model)
        held["divided"] = layer_bytes(model)

    Shards.divide = measured
    for run in map(RunFolder, map(Path, sys.argv[1:])):
        print("Training", run.id, flush=True)
        device.precision = "fp16" if "fp16" in run.id else "fp32"
        memory._plan = lambda *given, on="checkpointing" in run.id: plan(*given[:-1], on)
        with EventWriter(run.events_file if distributed.is_main else Path(os.devnull)) as events:
            train(run, events, Stop(run), distributed)
        (run.path / f"held-{distributed.rank}").write_text(json.dumps(held))
    os._exit(0)


if __name__ == "__main__":
    main()
