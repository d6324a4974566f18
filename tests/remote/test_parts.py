"""The text of a target, and what is made of a job's output and result."""

import json
import zipfile

import pytest

from tune_magics import TuneError
from tune_magics.data.api_messages import api_messages
from tune_magics.records.events import Began, Saved, Step
from tune_magics.records.jobs import DoctorRequest
from tune_magics.remote.parcel import place_result, unpack_result
from tune_magics.remote.targets import FOR_JOBS, parse_target
from tune_magics.store.events import EventWriter
from tune_magics.store.files import write_checksums
from tune_magics.store.job_folder import JobFolder
from tune_magics.worker.relay import Mirror


def test_a_target_gives_its_parts():
    target = parse_target("slurm://me@uni.edu@[::1]:2222/~/a b,gpus=a100:2, time=1:30:00", FOR_JOBS)
    assert (target.user, target.host, target.port, target.folder) == ("me@uni.edu", "::1", "2222", "~/a b")
    assert (target.settings["gpus"], target.seconds()) == ("a100:2", 5400)
    assert (
        parse_target("slurm:").host is None and parse_target("hf-jobs:a10g-large,time=1.5h").seconds() == 5400
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("lab", "ssh://HOST"),
        ("kagle", "Did you mean kaggle"),
        ("hf-endpoint", "no kind of target"),
        ("hf-jobs", "hf-jobs:t4-small"),
        ("ssh://-oProxyCommand=x", "should be ssh://HOST"),
        ("ssh://me:hunter2@lab", "password"),
        ("ssh://lab;x", "should be"),
        ("ssh://lab,python=a;b", "python cannot be read"),
        ("ssh://lab,gpus=2", "lacks"),
        ("slurm:,partition=--wrap", "partition cannot be read"),
        ("slurm:,time=90", "time=90m"),
        ("slurm:,time=0m", "under a minute"),
        ("slurm:,time=1h,time=2h", "twice"),
    ],
)
def test_a_mistaken_target_is_refused_without_being_quoted(text, words):
    with pytest.raises(TuneError, match=words) as caught:
        parse_target(text, FOR_JOBS)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("arrives", [[0, 1, 2], [0, 1, 3], [0, 0, 1, 0, 1, 2, 3, 4], []])
def test_output_that_repeats_or_has_gaps_still_gives_each_step_once(arrives, tmp_path):
    rest = dict.fromkeys(("loss", "lr", "grad_norm", "epoch", "tokens", "elapsed", "progress"), 1)
    events = [Began(step=0, packed=True, trainable_parameters=1), *(Step(step=n, **rest) for n in (1, 2, 3))]
    lines, folder = [event.model_dump_json() for event in [*events, Saved(step=3)]], JobFolder(tmp_path)
    with EventWriter(folder.events_file) as writer:
        mirror = Mirror(folder, writer)
        for _ in range(2):
            mirror.copy(["a warning", *(f"@tune {number} {lines[number]}" for number in arrives)])
        assert folder.history.saved_step is None
        (log := tmp_path / "theirs").write_text("\n".join(lines) + "\n")
        mirror.complete(log)

    assert [step.step for step in folder.history.steps] == [1, 2, 3] and folder.history.saved_step == 3
    assert folder.log_file.read_text() == "a warning\n"


def test_a_result_must_be_whole_and_can_only_bring_what_its_job_makes(tmp_path):
    (made := tmp_path / "made").mkdir()
    for name in ("result.json", "job.json", "notes.txt"):
        (made / name).write_text("theirs")
    write_checksums(made)

    def sent(**changed):
        with zipfile.ZipFile(tmp_path / "result.zip", "w") as archive:
            for file in made.iterdir():
                archive.writestr(file.name, changed.get(file.stem) or file.read_text())
        return tmp_path / "result.zip"

    assert not unpack_result(sent(result="their"), tmp_path / "changed")
    sent().write_bytes(sent().read_bytes()[:-30])
    assert not unpack_result(tmp_path / "result.zip", tmp_path / "cut")
    assert unpack_result(sent(), tmp_path / "whole")
    (folder := JobFolder(tmp_path / "job")).write_job(DoctorRequest())
    place_result(tmp_path / "whole", folder)
    assert {file.name for file in folder.path.iterdir()} == {"job.json", "result.json"}
    assert folder.read_job() == DoctorRequest()


def test_a_tools_result_repeats_the_id_of_its_call():
    calls = [{"function": {"name": name, "arguments": {"n": 1}}} for name in "ab"]
    turns = [
        {"role": "assistant", "content": "", "tool_calls": calls},
        *[{"role": "tool", "content": "1"}] * 2,
    ]
    asked, *results = api_messages(turns)
    ids = [call["id"] for call in asked["tool_calls"]]
    assert [turn["tool_call_id"] for turn in results] == ids and len(set(ids)) == 2
    assert json.loads(asked["tool_calls"][0]["function"]["arguments"]) == {"n": 1}
