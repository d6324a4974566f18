"""Generate with transformers: in batches, as a teacher, and streamed for a chat."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import RepetitionPenaltyLogitsProcessor

from tune_magics.base_models.download import model_folder
from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Message
from tune_magics.records.jobs import ModelRequest, SynthRequest, Teacher
from tune_magics.records.resident import Ask, Load, Sampling
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.infer.decoding import Question, generate_all
from tune_magics.worker.infer.predictors import open_predictor, runs_on_trees
from tune_magics.worker.kernels.batching import padded_groups
from tune_magics.worker.loading import PLAIN_DECODING, context_of, load_trained, prefill_options
from tune_magics.worker.text.chat_format import build_chat_format
from tune_magics.worker.text.rendering import Renderer, TemplateRefusal, TokenSequence

PADDED_TOKENS = 16384


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[Sequence[int]], stop_ids: list[int], max_tokens: int, temperature: float = 0
) -> list[list[int]]:
    """Each answer ends with its stop token, unless it was cut off. Samples follow from torch's seed."""
    context, was_training = context_of(model.config), model.training
    questions = [Question(list(ids), [], max(1, min(max_tokens, context - len(ids)))) for ids in prompts]
    lengths = [len(question.prompt) + question.max_tokens for question in questions]
    sample, longest = [TokenSequence.of(ids, ids) for ids in prompts[:2]], max(lengths, default=0)
    seed, answers = int(torch.randint(2**62, ())), dict[int, list[int]]()
    model.eval()
    try:
        if runs_on_trees(bare := _unwrapped(model), sample, longest):
            with open_predictor(bare, sample, longest) as predictor:
                answers.update(generate_all(predictor, questions, stop_ids, temperature, seed))
        else:
            for part in padded_groups(lengths, PADDED_TOKENS):
                made = _generate_padded(model, [prompts[n] for n in part], stop_ids, max_tokens, temperature)
                answers.update(zip(part, made, strict=True))
    finally:
        model.train(was_training)
    return [answers[index] for index in range(len(prompts))]


def _unwrapped(model: Any) -> Any:
    """Without peft's wrapper. The adapter's layers stay in the model."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _generate_padded(
    model: Any, prompts: Sequence[Sequence[int]], stop_ids: list[int], max_tokens: int, temperature: float
) -> list[list[int]]:
    """With transformers' own cache, which also holds recurrent states."""
    ids, present = (
        pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side="left").to(
            model.device
        )
        for rows in ([list(prompt) for prompt in prompts], [[1] * len(prompt) for prompt in prompts])
    )
    # Every setting is given, or the model's own generation_config.json would decide.
    sampling = {"temperature": temperature, "top_k": 0, "top_p": 1.0} if temperature else {}
    output = model.generate(
        input_ids=ids,
        attention_mask=present,
        max_new_tokens=max(1, min(max_tokens, context_of(model.config) - ids.shape[1])),
        do_sample=bool(temperature),
        repetition_penalty=1.0,
        eos_token_id=stop_ids,
        pad_token_id=stop_ids[0],
        use_cache=True,
        **sampling | PLAIN_DECODING,
        **prefill_options(model, ids.shape[1]),
    )
    answers = output[:, ids.shape[1] :].tolist()
    ends = (next((n + 1 for n, token in enumerate(answer) if token in stop_ids), None) for answer in answers)
    return [answer[:end] for answer, end in zip(answers, ends, strict=True)]


class LocalWriter:
    batch_size = 16

    def __init__(self, teacher: Teacher, job: SynthRequest, reporter: Reporter) -> None:
        if teacher.run:
            run = RunFolder(job.runs / teacher.run.id)
            self._model, tokenizer = loading.load_trained(run, reporter)
            self._renderer = Renderer(tokenizer, run.chat_format)
            return
        plain = ModelRequest(model=teacher.model, trust_remote_code=job.trust_remote_code)
        self._model = loading.load_plain(plain, reporter)
        tokenizer = loading.load_tokenizer(model_folder(teacher.model, reporter, weights=False), plain)
        self._renderer = Renderer(
            tokenizer, build_chat_format(tokenizer, system=None, thinking=False, tools=False)
        )

    def replies(self, chats: Sequence[list[Message]], sampling: Sampling) -> list[str | None]:
        try:
            prompts = [self._renderer.prompt_ids(chat) for chat in chats]
        except TemplateRefusal as refusal:
            raise TuneError(
                f"The teacher's template refuses a conversation: {refusal}",
                "%tune check with --model names the rows.",
            ) from None
        context, stops = loading.context_of(self._model.config), self._renderer.stop_ids
        fitting = [prompt for prompt in prompts if len(prompt) < context]
        torch.manual_seed(sampling.seed)
        made = iter(
            generate(self._model, fitting, stops, sampling.max_tokens, sampling.temperature)
            if fitting
            else ()
        )
        answers = [next(made) if len(prompt) < context else [] for prompt in prompts]
        return [self._renderer.answer_text(ids) if ids and ids[-1] in stops else None for ids in answers]


class RunEngine:
    def __init__(self, load: Load, reporter: Reporter) -> None:
        run = RunFolder(load.path)
        self._model, tokenizer = load_trained(run, reporter, load.untrained)
        self._renderer = Renderer(tokenizer, run.chat_format)
        self.context = min(load.context or run.provenance.context_length, context_of(self._model.config))

    def prompt_ids(self, messages: list[Message], template_options: dict[str, bool]) -> list[int]:
        return self._renderer.prompt_ids(messages, **template_options)

    def generate(self, prompt: list[int], ask: Ask, take: Callable[[int], bool]) -> None:
        sampling = ask.sampling

        def is_done(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            token = int(ids[0, -1])
            return torch.tensor([token in self._renderer.stop_ids or not take(token)], device=ids.device)

        torch.manual_seed(random.getrandbits(31) if sampling.seed is None else sampling.seed)
        ids = torch.tensor([prompt], device=self._model.device)
        # Called by us, since it cannot take an image's ids.
        penalty = RepetitionPenaltyLogitsProcessor(float(sampling.repeat_penalty))
        # Every setting is given, or the model's own generation_config.json would fill it in.
        varied = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
        with self._model.disable_adapter() if ask.without_adapter else nullcontext():
            self._model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=sampling.max_tokens,
                do_sample=sampling.temperature > 0,
                repetition_penalty=1.0,
                logits_processor=[lambda seen, scores: penalty(seen[:, seen[0] >= 0], scores)],
                stopping_criteria=[is_done],
                use_cache=True,
                **(varied if sampling.temperature > 0 else {}),
                **prefill_options(self._model, len(prompt)),
            )

    def decode(self, ids: list[int]) -> str:
        return self._renderer.tokenizer.decode(ids)
