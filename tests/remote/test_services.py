"""Hugging Face's Jobs and Endpoints, and Kaggle, through their real clients and against stand-ins."""

import json
import time

import pytest

import tune_magics as tune
from tests.conftest import colour_rows
from tests.hub_stand_in import TOKEN, USER, serving, serving_hub
from tests.remote.conftest import OPTIONS, STEPS
from tests.remote.services import KAGGLE_KEY, Endpoints, Jobs, Kaggle
from tests.remote.test_ssh_and_slurm import assert_same_as_local, assert_token_is_in_no_file_or_command
from tests.tiny import save_tiny
from tests.verbs.test_train import wait_for

pytestmark = [pytest.mark.remote, pytest.mark.slow]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_hub(tmp_path / "hub") as hub:
        sleep = time.sleep
        hub.take_over(monkeypatch)
        monkeypatch.setattr("time.sleep", lambda seconds: sleep(min(seconds, 0.05)))
        monkeypatch.setattr("huggingface_hub.constants.INFERENCE_ENDPOINTS_ENDPOINT", f"{hub.url}/v2")
        yield hub


@pytest.fixture
def jobs(hub, tmp_path):
    hub.services.append(service := Jobs(hub, tmp_path / "containers"))
    yield service
    for _, container in service.jobs:
        container.kill()


@pytest.fixture
def kaggle(tmp_path, monkeypatch):
    from kagglesdk import kaggle_env

    settings = {"KAGGLE_USERNAME": USER, "KAGGLE_KEY": KAGGLE_KEY, "KAGGLE_CONFIG_DIR": str(tmp_path)}
    for name, value in (
        settings | {"no_proxy": "127.0.0.1", "HOME": str(tmp_path), "HF_TOKEN": TOKEN}
    ).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("KAGGLE_API_TOKEN", raising=False)
    with serving(Kaggle(tmp_path / "containers")) as service:
        monkeypatch.setitem(kaggle_env._env_to_endpoint, kaggle_env.KaggleEnv.PROD, service.url)
        yield service
    for *_, container in service.pushed:
        container.kill()


def listed(capsys):
    capsys.readouterr()
    tune.runs()._show()
    return capsys.readouterr().out


def test_a_paid_job_says_its_cost_has_a_limit_and_saves_before_that(
    hub, jobs, rows, tiny_base, local_run, tune_home, capsys, monkeypatch
):
    command = {"model": tiny_base, "remote": "hf-jobs:t4-small", **OPTIONS}
    run = tune.train(rows, background=True, **command)
    wait_for(lambda: jobs.jobs or run.status != "running")
    [(spec, _)], [repo] = jobs.jobs, hub.repos.values()
    assert repo.private and (spec["flavor"], spec["timeoutSeconds"]) == ("t4-small", 1800)
    assert spec["secrets"] == {"HF_TOKEN": TOKEN} and TOKEN not in json.dumps(spec | {"secrets": None})
    cost = "It costs $0.40 an hour: about $0.04 for 6 min"
    assert cost in run._folder.history.notices[0] and "at most $0.20" in run._folder.history.notices[0]
    assert cost in listed(capsys)

    hub.outage = (503, {"error": "Back soon"})
    run._folder.stop_file.touch()
    wait_for(lambda: "Trying again" in run._folder.history.phase.label)
    run._folder.stop_file.unlink()
    hub.outage = None
    assert_same_as_local(tune.train(rows, **command), local_run)
    assert len(jobs.jobs) == 1 and not hub.repos and "Hugging Face" not in listed(capsys)
    assert_token_is_in_no_file_or_command(tune_home, jobs.jobs[0][1].folder)

    # The same run for far longer, under a limit of a few seconds.
    monkeypatch.setattr("tune_magics.remote.hf_jobs.HfJobs.time_limit", lambda *_: 1)
    with pytest.raises(tune.TuneError, match="stopped"):
        tune.train(rows, **command | {"max_steps": 1000 * STEPS})
    assert "before its time limit" in " ".join(tune.runs()[0]._folder.history.notices)


def test_a_job_stops_with_its_steps_and_one_that_is_killed_says_why(hub, jobs, rows, tiny_base):
    command = {
        "model": tiny_base,
        "remote": "hf-jobs:t4-small,time=2h",
        "max_steps": 100_000,
        "background": True,
    }
    run = tune.train(rows, **command)
    wait_for(lambda: run.metrics or run.status != "running")
    assert run.stop().status == "stopped" and run.provenance["steps"] == len(run.metrics)

    tune.train(rows, **command)
    wait_for(lambda: len(jobs.jobs) == 2)
    assert jobs.jobs[1][0]["timeoutSeconds"] == 7200 and "stop" not in next(iter(hub.repos.values())).files
    jobs.jobs[1][1].kill()
    with pytest.raises(tune.TuneError, match=r"left no result.*OOMKilled"):
        run.wait()
    assert not hub.repos and run.adapter_path.is_dir()


def test_nothing_is_spent_or_left_behind_when_a_job_cannot_be_had(hub, jobs, rows, tiny_base, tmp_path):
    def refused(words, remote="hf-jobs:t4-small", **options):
        with pytest.raises(tune.TuneError, match=words):
            tune.train(rows, **{"model": tiny_base, "remote": remote} | options)
        assert not jobs.jobs and not hub.repos

    refused("Did you mean t4-small", "hf-jobs:t4-smal")
    huge = save_tiny(tmp_path / "huge")
    config = json.loads((huge / "config.json").read_text()) | {"intermediate_size": 400_000_000}
    (huge / "config.json").write_text(json.dumps(config))
    refused("the T4 has", model=huge)
    refused(
        "looks like a Hugging Face token",
        method="grpo",
        max_tokens=2,
        reward=lambda answer, expected: len(TOKEN),
    )
    jobs.has_credit = False
    refused("no credit")

    estimate = tune.estimate(rows, model=tiny_base, remote="hf-jobs:t4x2")
    assert estimate.cost == pytest.approx(1.2 * estimate.seconds / 3600)
    assert [check.found for check in tune.doctor(remote="hf-jobs:t4x2")._checks][
        -1
    ] == "t4x2, at $1.20 an hour."


def test_confidential_data_and_what_learned_it_go_to_no_third_party(
    hub, kaggle, train, rows, tiny_base, tmp_path
):
    run = train(rows, model=tiny_base, max_steps=1, classification="confidential")
    export = tune.export(run, quant="f16", merged=True, out=tmp_path / "out")
    for remote in ("kaggle", "hf-jobs:t4-small"):
        for send in (
            lambda there: tune.train(rows, model=tiny_base, classification="restricted", **there),
            lambda there: tune.train(rows, model=run, **there),
            lambda there: tune.train(rows, model=export.path.with_name("merged"), **there),
            lambda there: tune.train(rows, model=tiny_base, method="distill", teacher=run, **there),
            lambda there: tune.evaluate(run, **there),
            lambda there: tune.evaluate(export.path, rows, **there),
            lambda there: tune.export(run, **there),
            lambda _: tune.deploy(run, to="hf-endpoint"),
            lambda _: tune.deploy(export.path, to="hf-endpoint"),
        ):
            with pytest.raises(tune.TuneError, match="Nothing was sent"):
                send({"remote": remote})
    assert not hub.requests and not kaggle.blobs


def test_a_run_on_kaggle_is_private_gets_no_token_and_says_that_it_cannot_be_stopped(
    kaggle, rows, tiny_base, local_run, monkeypatch
):
    assert "29 h 00 min" in tune.doctor(remote="kaggle")._checks[-1].found
    run = tune.train(rows, model=tiny_base, remote="kaggle", background=True, **OPTIONS)
    wait_for(lambda: kaggle.pushed or run.status != "running")
    with pytest.raises(tune.TuneError, match=f"(?s)cannot stop.*kaggle.com/code/{USER}/tune-train-"):
        run.stop()

    assert_same_as_local(tune.train(rows, model=tiny_base, remote="kaggle", **OPTIONS), local_run)
    [(kernel, dataset, container)] = kaggle.pushed
    assert kernel["isPrivate"] and dataset["isPrivate"] and kernel["sessionTimeoutSeconds"] == 12 * 3600
    assert TOKEN not in json.dumps(kernel) and not kaggle.kernels and not kaggle.datasets
    assert_token_is_in_no_file_or_command(container.folder)
    monkeypatch.setenv("KAGGLE_KEY", "wrong")
    assert "refuses the login" in tune.doctor(remote="kaggle")._checks[-1].found
    monkeypatch.delenv("KAGGLE_KEY")
    assert "needs a login" in tune.doctor(remote="kaggle")._checks[-1].found


def test_an_endpoint_scales_to_zero_answers_and_is_listed_until_it_is_deleted(
    hub, colour_export, tmp_path, capsys
):
    with Endpoints(hub, tmp_path) as endpoints:
        hub.services.append(endpoints)
        endpoints.failure = "Out of memory"
        with pytest.raises(tune.TuneError, match="failed to start, and has been deleted"):
            tune.deploy(colour_export, to="hf-endpoint")
        assert not hub.repos and not endpoints.made
        assert "$0.50 an hour" in (said := capsys.readouterr().err) and "Out of memory" in said

        endpoints.failure = None
        server = tune.deploy(colour_export, to="hf-endpoint,idle=30m")
        [made], [repo] = endpoints.made.values(), hub.repos.values()
        assert made["compute"]["scaling"] == {"minReplica": 0, "maxReplica": 1, "scaleToZeroTimeout": 30}
        assert (
            repo.private
            and made["type"] == "authenticated"
            and made["compute"]["instanceType"] == "nvidia-t4"
        )
        assert tune.deploy(colour_export, to="hf-endpoint,idle=30m").url == server.url and repo.commits == 1
        assert tune.chat(server.url).ask("grass") == "green"
        assert tune.evaluate(server, colour_rows(4)).metrics["exact_match"] == 1

        tune.stop(listed(capsys).partition(" is deployed at")[0].split()[-1])
        assert not hub.repos and not endpoints.made and "deployed" not in listed(capsys)
