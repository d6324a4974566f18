"""A conversation's turns and a row's tokens cost in proportion to their number."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.tiny import TOKENS, tiny_model, tiny_tokenizer
from tests.worker.kernels.test_packing import FAMILIES, assert_equals_row_by_row, with_adapter
from tests.worker.text.test_rendering import CALL, CHAT, TOOLS, renderer_of, trained_spans, turn
from tune_magics.planning.memory import MASK_CELLS, TILE_LOGITS
from tune_magics.records.examples import Conversation
from tune_magics.store.events import EventWriter
from tune_magics.worker import loading as long_rows
from tune_magics.worker.export.verify.recording import ReferenceCase, load_recording
from tune_magics.worker.export.verify.reference import record_reference
from tune_magics.worker.infer import generation
from tune_magics.worker.infer.decoding import Question
from tune_magics.worker.infer.generation import generate
from tune_magics.worker.infer.predictors import TreePredictor
from tune_magics.worker.infer.questions import answer_all
from tune_magics.worker.kernels import tree_attention
from tune_magics.worker.kernels.batching import Packed, Padded
from tune_magics.worker.text import rendering
from tune_magics.worker.text.corpus import Rendered
from tune_magics.worker.text.rendering import TemplateRefusal, TokenSequence
from tune_magics.worker.token_check import TokenViewer

MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
    "{{ m.content }}[/INST]{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
NUMBERS_TURNS = (
    "{% for m in messages %}{{ loop.index }}. {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ messages | length + 1 }}. {% endif %}"
)


def conversation(questions, calls=0):
    """With `calls`, each answer follows that many tool calls, and all of them reason."""
    messages = [CHAT[0]]
    for n in range(questions):
        thought = {"reasoning_content": f"Think {n}."} if calls else {}
        messages.append(turn("user", f"Question {n}?"))
        for call in range(calls):
            messages += [turn("assistant", "", tool_calls=[CALL], **thought), turn("tool", f"{n} {call}")]
        messages.append(turn("assistant", f"Answer {n}.", **thought))
    return Conversation(messages, TOOLS if calls else None)


def renderer_with(family, example):
    tokenizer = tiny_tokenizer(family if family in TOKENS else "mistral")
    if family not in TOKENS:
        tokenizer.chat_template = {"moves": MOVES_SYSTEM, "numbers": NUMBERS_TURNS}[family]
    return renderer_of(tokenizer, example)


@pytest.mark.parametrize("family", [*TOKENS, "moves", "numbers"])
@pytest.mark.parametrize("example", [conversation(7), conversation(3, calls=3)], ids=["chat", "tools"])
def test_excerpts_give_each_answer_its_whole_prompt(family, example, monkeypatch):
    renderer, messages = renderer_with(family, example), example.messages
    whole = renderer.render(example)
    ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    turns = [renderer.last_turn(Conversation(messages[:end], example.tools)) for end in ends]
    monkeypatch.setattr(rendering, "FEW_ANSWERS", 1)
    assert renderer.render(example) == whole
    assert trained_spans(whole) == [(each.prompt_ids, each.answer_ids) for each in turns]
    assert renderer.last_turn_within(example, len(turns[1].prompt_ids)) == turns[0]
    assert renderer.last_turn_within(example, len(turns[-1].prompt_ids)) in turns[-5:-1]
    assert renderer.last_turn_within(example, 1) is None


@pytest.mark.parametrize(
    ("family", "calls"), [("smollm2", 0), ("qwen3", 0), ("moves", 0), ("qwen3", 4), ("mistral_v3", 4)]
)
def test_four_times_the_turns_take_about_four_times_the_text(family, calls, monkeypatch):
    def work(answers):
        example = conversation(answers // (1 + calls), calls)
        renderer, lengths = renderer_with(family, example), []
        encode = renderer._encode
        monkeypatch.setattr(renderer, "_encode", lambda text: lengths.append(len(text)) or encode(text))
        row = renderer.render(example)
        views = TokenViewer(renderer).views(Rendered(1, None, example, row, None), 10**6)
        return sum(lengths), sum(len(view["pieces"]) for view in views)

    for short, long in zip(work(30), work(120), strict=True):
        assert long < 5 * short


def test_a_long_conversation_is_refused_at_once_and_keeps_no_sequence_past_the_context(monkeypatch):
    example = conversation(40)
    renderer = renderer_with("qwen3", example)
    whole, within = renderer.render(example), renderer.render(example, context=300)
    assert within == [part for part in whole if part.cut(300).target_count] + whole[-1:] != whole

    example.messages.insert(-1, turn("user", "Twice?"))
    renderer = renderer_with("gemma3", example)
    monkeypatch.setattr(renderer, "_encode", None)
    with pytest.raises(TemplateRefusal):
        renderer.render(example)


class Largest(TorchDispatchMode):
    """The most numbers in any one tensor's storage."""

    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        for part in filter(torch.is_tensor, tree_leaves(result)):
            part = part.values() if part.is_sparse_csr else part
            self.size = max(self.size, part.untyped_storage().nbytes() // part.element_size())
        return result


LENGTH = 1200
LONG = [5 + n % 7 for n in range(LENGTH)]
NARROW = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_blocks_that_are_made_twice_change_nothing(family, monkeypatch):
    monkeypatch.setitem(MASK_CELLS, "cpu", 1)
    bare = tiny_model(family, **FAMILIES[family])
    bare.set_attn_implementation("eager")
    assert_equals_row_by_row(with_adapter(bare), Packed(bare))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2"])
def test_training_on_long_rows_holds_nothing_of_their_length_squared(family, monkeypatch):
    monkeypatch.setitem(MASK_CELLS, "cpu", 2**16)
    monkeypatch.setitem(TILE_LOGITS, "cpu", 2**16)
    model = tiny_model(family, **FAMILIES[family] | NARROW)

    def kept(length):
        rows = [TokenSequence.of([1, 2, first], LONG[:length]) for first in (3, 4)]
        batching, sizes = Packed(model), []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()) or x, lambda x: x)
        with batching.active(), Largest() as largest:
            with hooks:
                loss = batching.summed_loss(model, *batching.passes(rows, 10**6))
            loss.backward()
        assert largest.size < LENGTH**2 / 4
        return sum(sizes)

    assert kept(LENGTH) < 2.1 * kept(LENGTH // 2)


@torch.no_grad()
def test_a_long_rows_tiles_leave_nothing_between_their_freed_scores(monkeypatch):
    """Whatever autograd kept of each tile would split the heap, and memory would grow with the length squared."""
    monkeypatch.setitem(MASK_CELLS, "cpu", 2**16)
    monkeypatch.setattr(tree_attention, "FP32_PRODUCT_KEYS", LENGTH * 2)  # As in bf16.
    model = tiny_model("llama", **NARROW)

    def kept(length):
        batching, saved = Packed(model), []
        with (
            batching.active(),
            torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(0) or x, lambda x: x),
        ):
            batching.summed_loss(model, *batching.passes([TokenSequence.of(LONG[:length], [3])], 10**6))
        return len(saved)

    assert kept(LENGTH) == kept(LENGTH // 2)


def test_padding_after_a_long_row_needs_no_mask():
    model = tiny_model(**NARROW, vocab_size=16).eval()
    rows, batching = [TokenSequence.of([1], LONG), TokenSequence.of([2], LONG[:50])], Padded(model)
    expected = sum(batching.summed_loss(model, [row]).item() for row in rows)
    with batching.active(), Largest() as largest:
        assert batching.summed_loss(model, rows).item() == pytest.approx(expected, rel=1e-5)
    assert largest.size < LENGTH**2 / 4


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("on_trees", [True, False])
def test_long_prompts_are_read_in_chunks_with_the_same_answers(family, on_trees, monkeypatch):
    monkeypatch.setattr(generation, "runs_on_trees", lambda *_: on_trees)
    model, prompts = tiny_model(family, **FAMILIES[family] | NARROW), [LONG, [9, 8, 7]]
    with Largest() as largest:
        answers = generate(model, prompts, [0], 4)
    assert largest.size < LENGTH**2 / 2
    for prompt, answer in zip(prompts, answers, strict=True):
        options = {"max_new_tokens": 4, "do_sample": False, "eos_token_id": 0, "pad_token_id": 0}
        assert answer == model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def test_an_evaluation_keeps_no_copy_of_the_path_to_each_token(monkeypatch):
    model = tiny_model(**NARROW).eval()
    predictor = TreePredictor(model)
    with tree_attention.attending_over_trees(model):
        list(answer_all(predictor, [Question(LONG, [5], 1)], [], str, {}))
    assert len(predictor._paths) == LENGTH
    assert sum({id(path): len(path) for path in predictor._paths.values()}.values()) < 4 * LENGTH


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_reference_of_a_long_row_is_recorded_in_chunks(family, tmp_path, monkeypatch):
    model = tiny_model(family, **FAMILIES[family] | NARROW).eval()
    cases = [ReferenceCase(None, None, prompt, [7, 8, 0], "") for prompt in (LONG, [9, 8, 7])]

    def recorded():
        record_reference(model, cases, [], [0], True, tmp_path, EventWriter(tmp_path / "events.jsonl"))
        return load_recording(tmp_path).behaviours

    with Largest() as largest:
        chunked = recorded()
    assert largest.size < LENGTH**2 / 2
    monkeypatch.setattr(long_rows, "CHUNK_TOKENS", 2 * LENGTH)
    for ours, whole in zip(chunked, recorded(), strict=True):
        assert ours.greedy_ids == whole.greedy_ids
        assert ours.top_logprobs == pytest.approx(whole.top_logprobs, abs=1e-4)
