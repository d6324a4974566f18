"""The generator's batching must never change an answer."""

from collections import Counter

import numpy as np
import pytest
import torch

from tests.tiny import tiny_model
from tests.worker.export.making import Notes, train_tiny
from tests.worker.kernels.test_packing import FAMILIES, sequences, with_adapter
from tune_magics.worker.export.job import export_ggufs
from tune_magics.worker.infer import decoding, llama, predictors
from tune_magics.worker.infer.decoding import Node, Predictor, Question, SequencePredictor, generate_all
from tune_magics.worker.infer.generation import generate
from tune_magics.worker.infer.predictors import open_predictor
from tune_magics.worker.infer.questions import answer_all

STOPS = list(range(0, 384, 9))
LABELS = {f"{a} {b}": [10 + a, 20 + b, 0] for a in range(4) for b in range(3)}


def questions(max_tokens=12):
    return [Question(*row.halves(), max_tokens) for row in sequences()]


def passes_of(model):
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: sizes.append(ids[0].numel()))
    return sizes


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_a_finished_row_makes_room_for_the_next_and_no_answer_changes(temperature):
    model = with_adapter(tiny_model()).get_base_model().eval()
    asked = [Question([5, 6, 100 + n], [], 30 if n % 8 == 0 else 3) for n in range(32)]

    def answers(rows):
        with open_predictor(model, sequences(), 64) as predictor:
            predictor.batch_rows, predictor.cheap_nodes, sizes = rows, 0, passes_of(model)
            return (
                dict(generate_all(predictor, asked, [], temperature, seed=1)),
                len(sizes),
                len(predictor._paths),
            )

    (alone, _, _), (together, passes, held) = answers(1), answers(8)
    assert alone == together and [len(alone[n]) for n in range(32)] == [q.max_tokens for q in asked]
    assert passes < 60  # Batches that wait for their longest row take 120.
    assert held < 150  # Of 172 nodes.


@pytest.mark.parametrize("temperature", [0, 0.8])
def test_drafts_save_passes_and_change_no_answer(temperature, monkeypatch):
    monkeypatch.setattr(decoding, "MOST_REJECTED", 3)
    model = tiny_model().eval()
    asked = [Question([n, 0, 1, 1, 0, 1], [], 60) for n in (20, 20, 21)]

    def answers(cheap_nodes):
        with (
            open_predictor(model, sequences(), 64) as predictor,
            # With two tokens to choose from, answers repeat themselves, and many drafts are wrong.
            model.lm_head.register_forward_hook(lambda _, __, logits: logits[..., :2]),
        ):
            predictor.cheap_nodes, sizes = cheap_nodes, passes_of(model)
            return dict(generate_all(predictor, asked, [], temperature, seed=1)), len(sizes)

    (plain, plain_passes), (drafted, passes) = answers(0), answers(32)
    assert drafted == plain and passes < 0.75 * plain_passes


def test_a_draft_ends_at_a_stop_token_and_before_an_image():
    class Counting(Predictor):
        batch_rows, batch_tokens, cheap_nodes = 1, 100, 16
        predict = forget_all_but = lambda self, nodes: iter(())

        def pick(self, nodes, temperature, draws):
            asked.append([node.token for node in nodes])
            return [node.token + 1 for node in nodes]

    asked = []
    assert dict(generate_all(Counting(), [Question([1, 2, 3, 4, 5, -1, 1, 2], [], 9)], [4])) == {0: [3, 4]}
    assert asked == [[2, 3, 4, 5]]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_rows_that_share_little_read_their_keys_in_place_with_the_same_result(family, monkeypatch):
    model = tiny_model(family, **FAMILIES[family]).eval()
    rows = [list(range(10 * n, 11 * n + 20)) for n in range(1, 9)]
    with open_predictor(model, sequences(), 64) as predictor:
        root = Node()
        list(predictor.predict([root.after(row[:-1]) for row in rows]))
        monkeypatch.setattr(predictors, "Tiling", None)
        found = np.array(list(predictor.predict([root.after(row) for row in rows])))
    model.set_attn_implementation("eager")
    with torch.no_grad():
        expected = torch.stack([model(torch.tensor([row])).logits[0, -1] for row in rows]).log_softmax(-1)
    assert found == pytest.approx(expected.numpy(), abs=1e-4)


def test_samples_follow_the_models_probabilities_and_share_their_prompt():
    model, prompt = tiny_model(initializer_range=0.3).eval(), list(range(30, 70))
    generate(model, [prompt], [0], 1)
    sizes = passes_of(model)
    torch.manual_seed(0)
    counts = Counter(token for [token] in generate(model, [prompt] * 2000, [0], 1, temperature=0.7))
    assert sizes == [len(prompt)]
    wanted = (model(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(-1).topk(5)
    for probability, token in zip(wanted.values.tolist(), wanted.indices.tolist(), strict=True):
        assert counts[token] / 2000 == pytest.approx(probability, abs=0.035)


def test_a_device_picks_and_scores_as_the_host_would():
    with open_predictor(tiny_model().eval(), sequences(), 64) as predictor:
        root = Node()
        nodes, draws = [root.after(row.ids) for row in sequences()], np.linspace(0.01, 0.99, 10).tolist()
        for temperature in (0, 0.5):
            assert predictor.pick(nodes, temperature, draws) == Predictor.pick(
                predictor, nodes, temperature, draws
            )
        assert predictor.score(nodes, range(10)) == pytest.approx(
            Predictor.score(predictor, nodes, range(10))
        )


def test_the_batch_is_halved_when_memory_runs_out_and_one_row_that_does_not_fit_fails():
    model, room = tiny_model().eval(), [10**6]

    def limited(_, ids):
        if ids[0].numel() > room[0]:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    with open_predictor(model, sequences(), 64) as predictor:
        model.get_input_embeddings().register_forward_pre_hook(limited)
        expected = dict(answer_all(predictor, questions(), STOPS, str, {}))
        room[0] = 60
        found = dict(answer_all(predictor, questions(), STOPS, str, {}))
        assert predictor.batch_rows < 5
        for index, answer in expected.items():
            assert (found[index].text, found[index].summed_loss) == (
                answer.text,
                pytest.approx(answer.summed_loss),
            )
        room[0] = 5
        with pytest.raises(torch.OutOfMemoryError):
            list(answer_all(predictor, questions(), STOPS, str, {}))


def test_a_question_can_choose_its_own_tokens_beside_free_ones():
    def least_likely(_, distribution):
        return int(distribution.argmin())

    model, prompt = tiny_model().eval(), [5, 6, 7]
    with open_predictor(model, sequences(), 64) as predictor:
        found = dict(
            generate_all(predictor, [Question(prompt, [], 1, least_likely), Question(prompt, [], 1)], [])
        )
    logits = model(torch.tensor([prompt])).logits[0, -1]
    assert found == {0: [logits.argmin()], 1: [logits.argmax()]}


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    trained, _ = train_tiny(folder)
    [made] = export_ggufs(trained, ["f16"], folder, Notes())
    return folder / made.name


@pytest.mark.parametrize(("sequence_count", "rows"), [(256, 32), (256, 3), (4, 32)])
def test_a_gguf_answers_in_parallel_as_it_does_row_by_row(gguf, sequence_count, rows, monkeypatch):
    with llama.open_session(gguf, 128) as session:
        expected = dict(answer_all(SequencePredictor(session), questions(6), STOPS, str, LABELS))
    monkeypatch.setattr(llama, "MOST_SEQUENCES", sequence_count)
    with llama.open_gguf_predictor(gguf, 128) as predictor:
        assert isinstance(predictor, llama.GgufPredictor)
        predictor.batch_rows = rows
        found = dict(answer_all(predictor, questions(6), STOPS, str, LABELS))
    for index, answer in expected.items():
        assert (found[index].text, found[index].likeliest) == (answer.text, answer.likeliest)
        assert found[index].summed_loss == pytest.approx(answer.summed_loss, rel=2e-3)


def test_a_gguf_whose_cells_run_out_gives_the_same_scores(gguf, monkeypatch):
    asked = [Question([n + 5, *range(50, 150)], [7, 8], 0) for n in range(8)]

    def losses():
        with llama.open_gguf_predictor(gguf, 110) as predictor:
            predictor.batch_tokens = 10**6
            return {index: answer.summed_loss for index, answer in answer_all(predictor, asked, [], str, {})}

    roomy = losses()
    monkeypatch.setattr(llama.GgufPredictor, "batch_tokens", 1)
    assert losses() == pytest.approx(roomy, rel=2e-3)
