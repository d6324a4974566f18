"""Every verb on a tiny model that has learned to tell red from blue."""

import base64
import shutil

import openai
import pytest
import torch

import tune_magics as tune
from tests.bundle.ollama_server import OllamaServer
from tests.images.seeing import SIZE, label_folder, picture
from tests.verbs.test_train import adapter_of
from tune_magics import TuneError
from tune_magics.data.images import data_url
from tune_magics.scoring.comparisons import edit_distance
from tune_magics.store.runs import RunFolder
from tune_magics.worker.vision.features import ImageFeatures


def test_a_run_resumes_from_its_own_copies_and_computes_each_image_once(seeing, train, tmp_path, monkeypatch):
    computed, compute = [], ImageFeatures._compute
    monkeypatch.setattr(
        ImageFeatures, "_compute", lambda own, image: computed.append(image) or compute(own, image)
    )
    data = label_folder(tmp_path / "data")
    options = {"model": seeing("idefics3"), "max_steps": 6, "batch_size": 4, "image_size": SIZE}
    stopped = train(data, stop_at=3, **options)
    assert stopped.status == "stopped" and len(list(RunFolder(stopped.path).images.iterdir())) == 8
    resumed = train(data.rename(tmp_path / "moved"), name="data", **options)
    assert resumed.id == stopped.id and len(computed) == 8
    torch.testing.assert_close(adapter_of(resumed), adapter_of(train(tmp_path / "moved", **options)))
    shutil.rmtree(tmp_path / "moved")
    assert tune.export(resumed, quant="f16").verification.prompt_ids_match


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "grpo", "reward": "exact"}, "--method grpo cannot train on"),
        ({"tuning": "full"}, "--tuning full cannot train on"),
        ({"max_length": 40}, "max-length"),
    ],
)
def test_what_cannot_take_images_says_so(options, words, seeing, tmp_path):
    with pytest.raises(TuneError, match=words):
        tune.train(label_folder(tmp_path / "data"), model=seeing("idefics3"), image_size=SIZE, **options)


def test_a_model_without_a_tower_is_refused(tiny_base, tmp_path):
    with pytest.raises(TuneError, match="cannot see"):
        tune.train(label_folder(tmp_path / "data"), model=tiny_base)


def test_check_and_estimate_count_the_images_tokens(seeing, tmp_path):
    data, model = label_folder(tmp_path / "data"), seeing("idefics3")
    small, large = (tune.estimate(data, model=model, image_size=size)._view.survey.rows for size in (32, 64))
    assert large.tokens > small.tokens + 16 and large.tower_operations > small.tower_operations > 0
    assert large.targets == small.targets < 5


def test_eval_and_predict_see(sighted, tmp_path):
    run, _ = sighted
    data = label_folder(tmp_path / "data", 6)
    result = tune.evaluate(run, data, forgetting=False, metrics="exact_match,cer")
    assert (result.metrics["exact_match"], result.metrics["cer"]) == (1, 0)
    assert result.metrics["base.exact_match"] == 0 and result.metrics["base.cer"] > 0.5
    answers = tune.predict(run, data / "red").rows
    assert [(row["image"], row["answer"]) for row in answers] == [(f"{n}.png", "red") for n in range(6)]


@pytest.mark.parametrize(
    ("one", "other", "edits"), [("kitten", "sitting", 3), ("", "abc", 3), ("ab", "ba", 2)]
)
def test_edit_distance(one, other, edits):
    assert edit_distance(one, other) == edit_distance(other, one) == edits


@pytest.mark.slow
def test_chat_and_serve_take_images(sighted, tmp_path):
    run, export = sighted
    picture("blue").save(blue := tmp_path / "blue.png")
    for target in (run, export):
        with tune.chat(target, max_tokens=4) as chat:
            assert chat.ask("", image=picture("red")) == "red"
            chat.reset()
            assert chat.ask("", image=blue) == "blue"
            with pytest.raises(TuneError, match="There is no file"):
                chat.ask("", image=tmp_path / "none.png")

    def ask(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        reply = client.chat.completions.create(
            model="", messages=[{"role": "user", "content": content}], temperature=0
        )
        return reply.choices[0].message.content

    with tune.serve(export) as server:
        client = openai.OpenAI(base_url=server.url, api_key="none")
        assert ask(data_url(blue.read_bytes())) == "blue"
        with pytest.raises(openai.BadRequestError, match="fetches nothing"):
            ask(f"{server.url}/blue.png")


@pytest.mark.slow
def test_smolvlm_learns_what_it_could_not_know_and_ollama_repeats_it(tmp_path):
    codes = {"red": "ZORP", "blue": "QUIX"}
    rows = [{"image": picture(colour), "question": "Code?", "answer": code} for colour, code in codes.items()]
    run = tune.train(rows, model="HuggingFaceTB/SmolVLM-256M-Instruct", max_steps=8, probes=[])
    assert run.metrics[0]["loss"] > 2 > 0.2 > run.metrics[-1]["loss"]
    export = tune.export(quant="q8_0")
    assert export.verification.prompt_ids_match and export.verification.kl_divergence < 0.02
    picture("blue", seed=1).save(unseen := tmp_path / "unseen.png")
    question = {
        "role": "user",
        "content": "Code?",
        "images": [base64.b64encode(unseen.read_bytes()).decode()],
    }
    with OllamaServer() as ollama:
        ollama.create(export.path.parent, "codes")
        assert ollama.chat("codes", [question]).strip() == "QUIX"
