"""Batched, prefix-sharing answers must equal those of plain transformers, one row at a time."""

import math
from contextlib import nullcontext

import pytest
import torch

from tests.tiny import tiny_model
from tests.training.test_packing import FAMILIES, sequences
from tune_magics.worker.answering.questions import Question, answer_all
from tune_magics.worker.answering.sequence_predictor import SequencePredictor, TransformersSequence
from tune_magics.worker.answering.tree_predictor import TreePredictor
from tune_magics.worker.training.tree_attention import attending_over_trees

STOPS = list(range(0, 384, 9))
LABELS = {"a": [7, 0], "b": [7, 8, 0], "c": [7, 8, 30, 0], "d": [50, 0], "e": [51, 52, 0], "f": [60, 0]}


def log_likelihood(model, prompt, tokens):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(tokens)), tokens].sum().item()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gemma3_text", "granite", "lfm2"])
@torch.no_grad()
def test_answers_losses_and_labels_equal_plain_transformers(family):
    model = tiny_model(family, **FAMILIES.get(family, {"layer_types": ["conv", "full_attention"]})).eval()
    model.set_attn_implementation("eager")
    opening = [11, 12, 13, 14]
    splits = [(list(row.ids), row.trained.index(1)) for row in sequences()]
    questions = [Question(opening + ids[:start], ids[start:], 10) for ids, start in splits] + [
        Question(opening, [5], 3)
    ]
    packable = family != "lfm2"
    predictor = TreePredictor(model) if packable else SequencePredictor(TransformersSequence(model))
    predictor.batch_rows = min(predictor.batch_rows, 4)

    with attending_over_trees(model) if packable else nullcontext():
        answers = dict(answer_all(predictor, questions, STOPS, str, LABELS))

    for index, question in enumerate(questions):
        answer, prompt = answers[index], question.prompt
        options = {
            "max_new_tokens": question.max_tokens,
            "eos_token_id": STOPS,
            "pad_token_id": 383,
            "do_sample": False,
        }
        greedy = model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
        assert (answer.text, answer.stopped) == (
            str([t for t in greedy if t not in STOPS]),
            greedy[-1] in STOPS,
        )
        assert answer.summed_loss == pytest.approx(
            -log_likelihood(model, prompt, question.expected), rel=1e-4
        )
        likelihoods = {label: math.exp(log_likelihood(model, prompt, ids)) for label, ids in LABELS.items()}
        assert answer.likeliest == max(likelihoods, key=likelihoods.get)
        assert answer.confidence == pytest.approx(
            max(likelihoods.values()) / sum(likelihoods.values()), abs=2e-3
        )


def test_a_shared_prompt_is_computed_once_for_all_batches():
    model = tiny_model().eval()
    computed = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    predictor = TreePredictor(model)
    predictor.batch_rows = 2
    with attending_over_trees(model):
        list(answer_all(predictor, [Question([*range(100), 200 + n], [], 1) for n in range(6)], [], str, {}))
    assert computed == [102, 2, 2]
