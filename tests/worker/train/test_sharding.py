"""Two processes each hold half of a model's layers, over gloo on loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tune_magics as tune
from tests.conftest import colour_rows
from tests.images.seeing import SIZE, label_folder
from tests.planning.test_defaults import SHAPES, survey
from tests.tiny import save_tiny
from tests.verbs.test_train import wait_for
from tests.worker.train.test_devices import ROWS
from tests.worker.train.test_methods import FEEDBACK, PAIRS
from tune_magics.planning.estimates import GPUS, forecast
from tune_magics.planning.memory import Spread
from tune_magics.records.jobs import TrainSettings
from tune_magics.store.runs import RunFolder
from tune_magics.worker.train import ranks

ROOT = str(Path(__file__).parents[3])
FEW = {"max_steps": 3, "batch_size": 4, "lr": 1e-4, "precision": "fp32", "val": 0.25}
SAMPLED = {"method": "grpo", "reward": "length", "generations": 2, "max_tokens": 4, "temperature": 1e-4}
# Nine rows to train on leave one process idle in the last step of an epoch.
CASES = {
    "lora": (colour_rows(12), {"keep": "best", "val_every": 1}),
    "qlora": (colour_rows(12), {"tuning": "qlora"}),
    "full": (colour_rows(12), {"tuning": "full", "keep": "best", "val_every": 1, "clip": 0.1}),
    "lora-checkpointing": (colour_rows(12), {"optimizer": "muon"}),
    "full-checkpointing": (colour_rows(12), {"tuning": "full"}),
    "lora-fp16": (colour_rows(12), {}),
    "full-fp16": (colour_rows(12), {"tuning": "full"}),
    "tokens": (colour_rows(12), {"add_tokens": "very", "targets": "all-linear,lm_head"}),
    "dpo": (PAIRS, {"method": "dpo"}),
    "dpo-full": (PAIRS, {"method": "dpo", "tuning": "full"}),
    "kto": (FEEDBACK, {"method": "kto", "val": FEEDBACK}),
    "orpo": (PAIRS, {"method": "orpo"}),
    "simpo": (PAIRS, {"method": "simpo"}),
    "grpo": (colour_rows(12), SAMPLED),
    "distill": (colour_rows(12), {"method": "distill", "min_mass": 0}),
    "images": (None, {"image_size": SIZE}),
    **{
        family: (colour_rows(12), {"family": family})
        for family in ("lfm2", "qwen3_5", "gemma4", "granitemoehybrid")
    },
    "experts-qlora": (colour_rows(12), {"family": "qwen3_moe", "tuning": "qlora"}),
}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def weights_of(run):
    return load_file(next(run.weights.glob("*model.safetensors")))


def assert_same(run, alone, within=1e-4):
    def curves(folder):
        history = folder.history
        points = [*history.steps, *history.validations]
        return [point.loss for point in points] + [step.grad_norm for step in history.steps]

    assert curves(run) == pytest.approx(curves(alone), rel=within, abs=1e-6)
    assert run.history.plan.shards == 2 or run.history.began.step
    torch.testing.assert_close(weights_of(run), weights_of(alone), rtol=0, atol=max(within, 3e-4))


def train_in_shards(runs):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "-m", "tests.worker.train.in_shards"]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": ROOT, "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [*command, *(run.path for run in runs)], env=os.environ | environment, check=True, timeout=300
    )


@pytest.mark.slow
def test_every_tuning_method_and_family_learns_as_in_one_process_with_half_the_layers(
    train, tiny_base, seeing, tmp_path
):
    pairs = {}
    for name, (rows, options) in CASES.items():
        options, model = dict(options), tiny_base
        if family := options.pop("family", None):
            model = save_tiny(tmp_path / name, family)
        if name == "lora":
            model = save_tiny(tmp_path / name, num_hidden_layers=12)
        if name == "images":
            rows, model = label_folder(tmp_path / "pictures"), seeing("idefics3")
        if name == "distill":
            options["teacher"] = save_tiny(tmp_path / "teacher", initializer_range=0.4)
        alone = train(rows, model=model, name=name, **FEW | options)._folder
        run = RunFolder(alone.path.with_name(f"{name}-sharded"))
        run.write_job(alone.job.model_copy(update={"devices": 2, "shard": True}))
        for part in filter(Path.exists, (alone.train_file, alone.val_file, alone.images)):
            (shutil.copytree if part.is_dir() else shutil.copy)(part, run.path / part.name)
        pairs[name] = run, alone

    train_in_shards([run for run, _ in pairs.values()])

    for name, (run, alone) in pairs.items():
        print(name)
        assert_same(run, alone, within=0.03 if "fp16" in name else 1e-4)
        assert run.history.plan.checkpointing == ("checkpointing" in name)
        assert run.history.began.packed == alone.history.began.packed
        if "fp16" not in name:
            assert [probed.samples for probed in run.history.probes[:1]] == [
                probed.samples for probed in alone.history.probes[:1]
            ]
        for rank in (0, 1):
            held = json.loads((run.path / f"held-{rank}").read_text())
            assert 0.45 < held["divided"] / held["whole"] < 0.6
            # While it loads, one matrix of each shape stands in for those of all layers.
            assert name != "lora" or held["loaded"] < 0.6 * held["whole"]


@pytest.mark.slow
def test_a_sharded_run_stops_resumes_on_one_device_and_back_and_exports(train, tiny_base):
    options = {"model": tiny_base, "tuning": "full", "max_steps": 40, "batch_size": 8, "lr": 1e-4}
    alone = train(ROWS, name="alone", **options)._folder
    train(ROWS, stop_at=2, **options)

    run = train(ROWS, devices=2, shard=True, background=True, **options)
    wait_for(lambda: len(run.metrics) >= 5 or run.status != "running")
    assert run.stop().status == "stopped" and run._folder.history.plan.shards == 2
    run = train(ROWS, **options)

    assert run._folder.history.began.step >= 5 and run._folder.history.plan.shards == 1
    assert_same(run._folder, alone, within=1e-3)


@pytest.mark.slow
def test_when_one_process_runs_out_of_memory_all_go_on_with_smaller_passes(train, tiny_base, monkeypatch):
    options = {"model": tiny_base, "max_steps": 6, "checkpoint_every": 2, "lr": 1e-4}
    alone = train(ROWS, name="alone", **options)._folder
    monkeypatch.setattr(ranks, "__name__", "tests.worker.train.short_of_memory")
    monkeypatch.setenv("PYTHONPATH", ROOT)

    run = train(ROWS, devices=2, shard=True, **options)

    history = run._folder.history
    assert history.began.step == 2 and any("Memory ran out" in notice for notice in history.notices)
    assert_same(run._folder, alone)
    # Sharded, it recorded what an export is compared with.
    assert run._folder.reference.is_dir()
    assert tune.export(run, quant="f16").verification.top_token_agreement > 0.9


def test_a_model_is_sharded_by_itself_only_if_it_fits_no_other_way():
    def on_t4s(model, spread, **settings):
        return forecast(survey(GPUS["t4"], SHAPES[model]), TrainSettings(**settings), spread)

    alone, together = (on_t4s("Qwen3-8B", Spread(devices), tuning="lora") for devices in (1, 2))
    assert not alone.fits and together.fits and together.plan.shards == 2
    assert 0.5 < together.memory.weights / alone.memory.weights < 0.7
    assert not on_t4s("Qwen3-8B", Spread(2, shard=False), tuning="lora").fits
    quick, asked = (on_t4s("Qwen3-1.7B", Spread(2, shard=shard)) for shard in (None, True))
    assert (quick.plan.shards, asked.plan.shards) == (1, 2) and quick.seconds <= asked.seconds


def test_what_cannot_be_sharded_is_refused_at_once(tiny_base):
    for options, words in (
        ({}, "this run has one"),
        ({"devices": 2, "tuning": "dora"}, "DoRA"),
        ({"devices": 2, "tuning": "full", "optimizer": "adamw_8bit"}, "in parts"),
    ):
        with pytest.raises(tune.TuneError, match=words):
            tune.train(ROWS, model=tiny_base, shard=True, **options)
