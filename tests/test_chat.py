import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

import tune_magics as tune
from tests.conftest import COLOURS, colour_rows


@pytest.fixture(params=["gguf", pytest.param("run", marks=pytest.mark.slow)])
def target(request, colour_run, colour_export):
    return colour_export if request.param == "gguf" else colour_run


def test_answers_stream_stop_and_follow_earlier_turns(target):
    with tune.chat(target, context=96, max_tokens=8) as chat:
        for thing, colour in COLOURS.items():
            chat.reset()
            assert chat.ask(thing) == colour

        chat.reset()
        pieces = chat.stream("coal")
        first = next(pieces)
        pieces.close()
        assert "black".startswith(first) and first != "black"
        chat.reset()
        assert chat.ask("sky") == "blue"  # Nothing of the cancelled answer arrives.

        chat.reset()
        abandoned = chat.stream("coal")
        next(abandoned)
        chat.reset()
        assert (chat.ask("sky"), list(abandoned)) == ("blue", [])
        with pytest.raises(tune.TuneError, match="not valid text"):
            chat.ask("half a pair \ud83d")

        with pytest.raises(tune.TuneError, match=r"(?s)context is full.*reset"):
            for _ in range(10):
                chat.ask("sky")
        chat.reset()
        assert chat.ask("sky") == "blue"


def test_sampling_varies_and_a_seed_repeats_it(target):
    with tune.chat(target, temperature=50, seed=1, max_tokens=12) as chat:
        first = chat.ask("sky")
        chat.reset()
        assert chat.ask("sky") == first != "blue"


def test_a_gguf_file_alone_knows_its_system_prompt(colour_export, capsys):
    with tune.chat(str(colour_export.path), message="grass"):
        assert capsys.readouterr().out == "green\n"


def test_a_cut_off_answer_says_so(colour_export, capsys):
    with tune.chat(colour_export, max_tokens=1, message="grass"):
        assert "cut off at --max-tokens" in capsys.readouterr().out


def test_a_json_schema_constrains_the_answer(colour_export):
    schema = {"type": "object", "properties": {"colour": {"enum": ["red", "tan"]}}, "required": ["colour"]}
    with tune.chat(colour_export, json_schema=json.dumps(schema)) as chat:
        assert json.loads(chat.ask("sky"))["colour"] in ("red", "tan")


def test_the_default_is_the_latest_export_and_the_shell_reads_lines(colour_home):
    command = [sys.executable, "-m", "tune_magics", "chat"]
    result = subprocess.run(command, input="sky\n/reset\nsnow\n", capture_output=True, text=True)
    assert result.stdout.split() == ["blue", "white"]
    assert "q8_0 GGUF" in result.stderr


@pytest.mark.slow
def test_base_is_the_model_before_training(colour_run):
    with tune.chat(colour_run, base=True, max_tokens=5) as chat:
        assert chat.ask("sky") != "blue"


@pytest.mark.slow
def test_the_model_is_unloaded_for_training_and_comes_back_after_a_kill(colour_export, tiny_base):
    with tune.chat(colour_export) as chat:
        pid = chat._worker._process.pid
        tune.train(colour_rows(), model=tiny_base, background=True).stop()
        assert not psutil.pid_exists(pid)
        assert chat.ask("sky") == "blue"
        os.kill(chat._worker._process.pid, signal.SIGKILL)
        chat._worker._process.wait()
        chat.reset()
        assert chat.ask("snow") == "white"


def test_what_is_not_a_model_is_named(colour_export, tmp_path):
    (tmp_path / "page.gguf").write_text("<html>")
    (tmp_path / "cut.gguf").write_bytes(colour_export.path.read_bytes()[:-5000])
    for target, message in [
        (None, "no trained run"),
        (tmp_path / "absent.gguf", "no file"),
        (tmp_path / "page.gguf", "not a GGUF"),
        (tmp_path / "cut.gguf", "cut off"),
    ]:
        with pytest.raises(tune.TuneError, match=message):
            tune.chat(target)
