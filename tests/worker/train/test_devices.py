"""Several processes share each step, over gloo on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import tune_magics as tune
from tests.conftest import colour_rows, write_jsonl
from tests.verbs.test_train import adapter_of, wait_for
from tests.worker.train.test_methods import FEEDBACK

pytestmark = pytest.mark.slow
ROWS = colour_rows(53)  # An epoch's last step has one row, so one process has nothing to do.


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def assert_same_curve(run, alone):
    for name in ("loss", "val_loss"):
        found, expected = ([step[name] for step in one.metrics if name in step] for one in (run, alone))
        assert expected and found == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(adapter_of(run), adapter_of(alone), rtol=0, atol=2e-4)


def test_two_processes_stop_resume_and_give_the_curve_of_one(train, tiny_base):
    options = {"model": tiny_base, "max_steps": 60, "batch_size": 8, "precision": "fp32", "lr": 1e-4}
    alone = train(ROWS, name="alone", **options)

    run = tune.train(ROWS, devices=2, background=True, **options)
    wait_for(lambda: len(run.metrics) >= 3 or run.status != "running")
    assert run.stop().wait().status == "stopped" and run.adapter_path.is_dir()
    run = tune.train(ROWS, devices=2, **options)

    assert run._folder.history.plan.devices == 2 and run._folder.history.began.step >= 3
    assert_same_curve(run, alone)


def test_two_processes_give_ktos_curve_whose_baseline_spans_them(train, tiny_base):
    options = {
        "model": tiny_base,
        "method": "kto",
        "val": FEEDBACK,
        "max_steps": 4,
        "batch_size": 7,
        "lr": 1e-4,
    }
    run, alone = (
        tune.train(FEEDBACK, devices=2, precision="fp32", **options),
        train(FEEDBACK, name="alone", **options),
    )
    assert_same_curve(run, alone)
    assert run.metrics[-1]["measures"] == pytest.approx(alone.metrics[-1]["measures"], abs=1e-4)


def test_two_processes_both_sample_and_get_a_reward_function(train, tiny_base):
    def rank(answer, expected):
        return int(os.environ.get("RANK", 0))

    options = {"model": tiny_base, "method": "grpo", "val": ROWS[:4], "max_steps": 2, "batch_size": 2}
    options |= {"generations": 3, "max_tokens": 6, "reward": [lambda answer, expected: len(answer), rank]}
    run = tune.train(ROWS[4:12], devices=2, precision="fp32", **options)
    assert [step["measures"]["reward.rank"] for step in run.metrics] == [0.5, 0.5]
    assert all(step["grad_norm"] > 0 for step in run.metrics)
    shared, alone = (
        one._folder.history.validations[0] for one in (run, train(ROWS[4:12], name="alone", **options))
    )
    assert shared.loss == pytest.approx(alone.loss - 0.5)


def test_two_machines_meet_through_the_shell_command_and_shard_the_model(train, tiny_base, tmp_path):
    data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tune_magics", "train", data, "--model", tiny_base, "--precision=fp32"]
    command += ["--max-steps=6", "--lr=1e-4", "--nnodes=2", "--shard", "--rdzv-endpoint", endpoint]
    homes = [{}, {"TUNE_HOME": str(tmp_path / "second")}]
    machines = [
        subprocess.Popen(
            [*command, f"--node-rank={rank}"], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | home
        )
        for rank, home in enumerate(homes)
    ]
    try:
        assert [machine.wait(300) for machine in machines] == [0, 0]
    finally:
        for machine in machines:
            machine.terminate()

    [run] = tune.runs()
    assert run._folder.history.plan.shards == 2
    assert_same_curve(run, train(data, name="alone", model=tiny_base, max_steps=6, lr=1e-4))
