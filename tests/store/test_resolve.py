"""One name means one model to every verb, and a verb that cannot use it says what it is."""

import shutil

import pytest

import tune_magics as tune
from tests.stored_runs import stored_run
from tune_magics.store.resolve import resolve, resolve_run

ANY = ("a base model", "an adapter", "a run", "an export", "a GGUF", "an endpoint")


def test_every_way_to_name_a_run_gives_that_run():
    stored_run()
    run = stored_run()
    tune.runs("stage", run.id, to="production")
    for given in (
        None,
        run.id,
        "tickets",
        "tickets@2",
        "tickets@production",
        run.path,
        run.weights,
        tune.runs()[0],
    ):
        found = resolve(given, "test", *ANY)
        assert (found.kind, found.run.path, found.model.name) == ("a run", run.path, "acme/small-1b")


@pytest.mark.slow
def test_every_way_to_name_an_export_gives_it_with_its_run(colour_export, colour_run, tmp_path):
    gguf = colour_export.path
    (link := tmp_path / "latest.gguf").symlink_to(gguf)
    for given in (colour_export, gguf, str(gguf), link, gguf.parent, gguf.parents[1]):
        found = resolve(given, "test", *ANY)
        assert (found.kind, found.run.id, found.gguf.resolve()) == ("an export", colour_run.id, gguf)
    alone = resolve(shutil.copy(gguf, tmp_path / "copy.gguf"), "test", *ANY)
    assert (alone.kind, alone.run) == ("a GGUF", None)
    with pytest.raises(tune.TuneError, match=f"(?s)is an export.*Its run is {colour_run.id}"):
        tune.train([{"prompt": "a", "completion": "b"}], model=colour_export)
    with pytest.raises(tune.TuneError, match="not a GGUF inside a run's folder"):
        tune.review(alone.gguf)


def test_a_name_that_is_a_run_and_a_models_folder_goes_by_what_the_verb_takes(tiny_base, monkeypatch):
    monkeypatch.chdir(tiny_base.parent)
    run = stored_run(tiny_base.name)
    assert resolve(tiny_base.name, "test", "a run", "a base model").model.name == str(tiny_base)
    assert resolve(tiny_base.name, "test", "a run").run.id == resolve_run(tiny_base.name).id == run.id


@pytest.mark.parametrize("verb", [tune.export, tune.chat, tune.publish, lambda given: tune.serve(given)])
def test_a_verb_says_what_it_was_given(verb, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    (tmp_path / "cut.gguf").write_text("<html>")
    for given, says in [
        (tmp_path, "The adapter .* is of the type None"),
        (
            "https://example.org/v1?key=secret",
            "has a login" if verb is tune.chat else "The URL is an endpoint",
        ),
        (tmp_path / "cut.gguf", "is not a GGUF file"),
        (tmp_path / "absent.gguf", "There is no file"),
        ("absent", "There is no run 'absent'"),
        (3.5, "A float is not a run"),
    ]:
        with pytest.raises(tune.TuneError, match=says):
            verb(given)


def test_a_model_or_gguf_one_folder_down_is_suggested(tiny_base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_base, "models/mine")
    (tmp_path / "models" / "x.gguf").write_bytes(b"GGUF")
    for given, meant in [("mine", "models/mine"), ("./mine", "models/mine"), ("x.gguf", "models/x.gguf")]:
        with pytest.raises(tune.TuneError, match=f"Did you mean {meant}"):
            tune.chat(given)


def test_a_mistyped_run_is_suggested_even_where_it_could_be_a_hub_model(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    stored_run()
    with pytest.raises(tune.TuneError, match="Did you mean tickets"):
        tune.evaluate("tikets")
