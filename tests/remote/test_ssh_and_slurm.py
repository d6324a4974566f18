"""Runs, evaluations, exports and deployments over real OpenSSH and real Slurm."""

import json
import os
import sys
import zipfile

import psutil
import pytest
import torch

import tune_magics as tune
from tests.conftest import colour_rows
from tests.hub_stand_in import TOKEN
from tests.remote.conftest import OPTIONS, STEPS, end, processes_in
from tests.verbs.test_train import adapter_of, wait_for
from tune_magics.errors import flag
from tune_magics.remote.ssh import SshMachine
from tune_magics.remote.targets import parse_target
from tune_magics.store.runs import all_runs
from tune_magics.worker import relay

pytestmark = [pytest.mark.remote, pytest.mark.slow]


def assert_same_as_local(run, local_run):
    assert run.status == "succeeded" and run.id == local_run.id
    assert [step["step"] for step in run.metrics] == list(range(1, STEPS + 1))
    losses, expected = ([step["loss"] for step in one.metrics] for one in (run, local_run))
    assert losses == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(adapter_of(run), adapter_of(local_run), rtol=0, atol=1e-4)
    configs = [json.loads((one.adapter_path / "adapter_config.json").read_text()) for one in (run, local_run)]
    assert configs[0]["base_model_name_or_path"] == configs[1]["base_model_name_or_path"]
    assert not run._folder.away and not run._folder.checkpoints.exists()


def start_kernel(rows, model, target):
    """Returns its process and the run, once steps have come back."""
    options = [f"{flag(name)}={value}" for name, value in OPTIONS.items()]
    command = [
        sys.executable,
        "-m",
        "tune_magics",
        "train",
        rows,
        "--model",
        model,
        "--remote",
        target,
        *options,
    ]
    kernel = psutil.Popen(command, env=os.environ | {"HF_TOKEN": TOKEN})
    wait_for(lambda: kernel.poll() is not None or any(run.history.steps for run in all_runs()))
    assert kernel.poll() is None
    return kernel, all_runs()[0]


def worker_in(folder):
    [worker] = [own for own in processes_in(folder) if "tune_magics.worker.main" in own.info["cmdline"]]
    return worker


def cut_and_kill(sshd, kernel, run):
    """The connection drops and comes back. Then the laptop is switched off."""
    sshd.cut()
    wait_for(lambda: "Trying again" in run.history.phase.label)
    sshd.start()
    wait_for(lambda: run.history.is_training)
    own_relay = psutil.Process(run.history.started.pid)
    end(kernel)
    own_relay.terminate()
    wait_for(lambda: not run.is_locked())
    assert run.status == "running" and not run.stop_file.exists()


def assert_token_is_in_no_file_or_command(*folders):
    for file in (path for folder in folders for path in folder.rglob("*") if path.is_file()):
        assert "environments" in file.parts or TOKEN.encode() not in file.read_bytes(), file
    assert not [
        own for own in psutil.process_iter(["cmdline"]) if TOKEN in " ".join(own.info["cmdline"] or ())
    ]


def test_a_run_over_ssh_outlives_its_connection_and_its_kernel(
    real_workers, sshd, rows, tiny_base, local_run, tune_home, capsys
):
    kernel, folder = start_kernel(rows, tiny_base, f"ssh:{sshd.place}")
    (worker := worker_in(sshd.base)).suspend()
    assert "HF_TOKEN" not in worker.environ()  # The model is a folder, so nothing there needs it.
    assert len(folder.history.steps) < STEPS
    assert_token_is_in_no_file_or_command(sshd.base, tune_home)
    assert sshd.base.stat().st_mode & 0o077 == 0
    cut_and_kill(sshd, kernel, folder)
    with pytest.raises(tune.TuneError, match="at work"):
        tune.runs("remove", folder.id)
    tune.runs()._show()  # It takes the job up again.
    assert f"{folder.id} is on lab." in capsys.readouterr().out and folder.is_locked()
    end(psutil.Process(folder.history.started.pid))
    wait_for(lambda: not folder.is_locked())

    command = {"model": tiny_base, "remote": f"ssh:{sshd.place}", **OPTIONS}
    with pytest.MonkeyPatch.context() as patch:  # Colab has erased the run's folder.
        patch.setenv("TUNE_HOME", str(tune_home.with_name("erased")))
        found_again = tune.train(rows, background=True, **command)
        wait_for(lambda: found_again.metrics)
        end(psutil.Process(found_again.pid))
    assert worker_in(sshd.base) == worker
    worker.resume()
    run = tune.train(rows, **command)

    assert_same_as_local(run, local_run)
    assert run._folder.history.began.step == 0  # It was the one job all along.
    assert not list((sshd.base / "jobs").iterdir())
    assert tune.train(rows, model=tiny_base, **OPTIONS).cached


def test_a_run_in_slurm_goes_on_after_its_time_limit(sshd, slurm, rows, tiny_base, local_run, tmp_path):
    target = f"slurm:{sshd.place},gpus=0,partition=main,time=20m"
    kernel, folder = start_kernel(rows, tiny_base, target)
    (worker := worker_in(sshd.base)).suspend()
    assert slurm("squeue", "-h", "-o", "%P %l").split() == ["main", "20:00"]
    assert_token_is_in_no_file_or_command(sshd.base, tmp_path)
    cut_and_kill(sshd, kernel, folder)

    slurm(
        "scancel", "--batch", "--signal=USR1", slurm("squeue", "-h", "-o", "%i").strip()
    )  # As at the limit.
    wait_for(lambda: list(sshd.base.glob("jobs/*/home/*/stop")))
    worker.resume()
    run = tune.train(rows, model=tiny_base, remote=target, **OPTIONS)

    assert_same_as_local(run, local_run)
    assert 0 < folder.history.began.step < STEPS and "reached its time limit" in " ".join(
        folder.history.notices
    )
    assert slurm("scontrol", "show", "jobs").count("JobId=") == 2

    # On the cluster itself there is no ssh.
    sshd.cut()
    with pytest.raises(tune.TuneError, match=r"(?s)Slurm refused the job.*nvalid partition.*partition="):
        tune.train(rows, model=tiny_base, remote=f"slurm:{sshd.base},gpus=0,partition=other")
    slurm("scontrol", "update", "PartitionName=main", "State=DOWN")
    waiting = tune.train(rows, model=tiny_base, remote=f"slurm:{sshd.base},gpus=0", background=True)
    wait_for(lambda: "PENDING" in slurm("squeue", "-o", "%T"))
    assert waiting.stop().status == "stopped" and not slurm("squeue", "-h")


def test_a_run_moves_between_machines_and_is_scored_and_exported_there(
    sshd, train, rows, tiny_base, local_run
):
    there = {"remote": f"ssh:{sshd.place}"}
    train(rows, model=tiny_base, stop_at=5, **OPTIONS)
    run = tune.train(rows, model=tiny_base, background=True, **there, **OPTIONS)
    wait_for(lambda: len(run.metrics) > 5 or run.status != "running")
    assert tune.stop().status == "stopped" and 5 < run.provenance["steps"] < STEPS
    assert run._folder.history.began.step == 5
    assert_same_as_local(tune.train(rows, model=tiny_base, **OPTIONS), local_run)

    scores = tune.evaluate(run, base=False, **there).metrics
    assert scores == pytest.approx(tune.evaluate(run, base=False, fresh=True).metrics, rel=1e-4)
    export = tune.export(run, quant="q8_0", **there)
    assert export.verification.top_token_agreement > 0.8 and tune.export(run, quant="q8_0").cached
    assert len(list(sshd.base.glob("environments/*/ready"))) == len(list(sshd.base.glob("models/*"))) == 1
    assert tune.runs("remove", run.id) == []  # Nothing that came back is taken for a person's own.


def test_a_deployment_answers_through_its_tunnel_until_it_is_stopped(
    sshd, colour_export, colour_home, capsys
):
    server = tune.deploy(colour_export, to=f"ssh:{sshd.place}")
    try:
        assert server.url.startswith("http://127.0.0.1:")
        assert not worker_in(sshd.base).net_connections("inet")
        assert tune.chat(server).ask("sky") == "blue"
        sshd.cut()
        sshd.start()
        assert tune.deploy(colour_export, to=f"ssh:{sshd.place}").url == server.url
        scores = tune.evaluate(server.url, colour_rows(8), base=False).metrics
        assert scores["exact_match"] == scores["stops"] == 1 and "loss" not in scores
        with pytest.raises(tune.TuneError, match="only its answers"):
            tune.evaluate(server, colour_rows(8), metrics="loss")
        tune.runs()._show()
        name = capsys.readouterr().out.partition(f" is deployed at {server.url} on lab")[0].split()[-1]
        tune.stop(name)
    finally:
        server.stop()
    assert not processes_in(sshd.base) and not list((sshd.base / "jobs").iterdir())
    with pytest.raises(tune.TuneError, match="lists no model"):
        tune.chat(server.url)


def test_a_token_reaches_the_job_only_through_its_environment(sshd, tmp_path):
    with zipfile.ZipFile(parcel := tmp_path / "parcel.zip", "w") as archive:
        archive.writestr("__main__.py", "import time; time.sleep(60)")
    machine = SshMachine(parse_target(f"ssh:{sshd.place}"), "tune-token")
    machine.upload(parcel, lambda *_: None)
    for _ in range(2):
        machine.start(None, {"HF_TOKEN": TOKEN})

    [job] = processes_in(sshd.base)
    assert job.environ()["HF_TOKEN"] == TOKEN
    assert_token_is_in_no_file_or_command(sshd.base)
    machine.stop()
    wait_for(lambda: machine.state() == "absent")


def test_doctor_says_what_stands_between_here_and_the_target(sshd):
    def problem(place=sshd.place):
        [check] = tune.doctor(remote=f"ssh:{place}")._checks
        assert check.verdict == "error"
        return f"{check.found} {check.fix}"

    sshd.trust(None)
    assert "host key of lab is not known" in problem() and not sshd.known_hosts.read_text()
    sshd.trust("other")
    assert "has changed" in problem()
    sshd.trust("host")
    assert "no Python 3.11" in problem("//lab,python=/no/python")
    assert "Not a directory" in problem(f"//lab/dev/null/x,python={sys.executable}")
    sshd.identify("other")
    assert "ssh-copy-id" in problem()
    sshd.identify("user")
    found = tune.doctor(remote=f"ssh:{sshd.place}")
    assert found.ok and f"torch {torch.__version__}" in found._checks[-1].found
    sshd.cut()
    assert "Could not reach lab" in problem()


def test_a_job_on_a_machine_that_is_gone_is_given_up_only_at_the_second_stop(
    sshd, rows, tiny_base, monkeypatch
):
    monkeypatch.setattr(relay, "STOP_PATIENCE_SECONDS", 0.1)
    run = tune.train(rows, model=tiny_base, remote=f"ssh:{sshd.place}", background=True)
    wait_for(lambda: (away := run._folder.away) and away.started)
    name = run._folder.away.name
    sshd.cut()
    end(*processes_in(sshd.base))

    with pytest.raises(tune.TuneError, match=f"(?s)may still be on lab.*%tune stop {name}"):
        run.stop()
    with pytest.raises(tune.TuneError, match="may still be on lab"):
        tune.runs("remove", run.id)
    with pytest.raises(tune.TuneError, match="given up"):
        tune.stop(name)
    assert tune.train(rows, model=tiny_base, max_steps=1).status == "succeeded"
    tune.runs("remove", run.id)
