"""A model or a run as the teacher, answering a batch at a time."""

from collections.abc import Sequence

import torch

from tune_magics.errors import TuneError
from tune_magics.planning.download import model_folder
from tune_magics.specs.base import Message, Reporter
from tune_magics.specs.jobs import ModelJob, SynthJob, Teacher
from tune_magics.specs.options.chat import Sampling
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.chat_format import build_chat_format
from tune_magics.worker.generation import generate
from tune_magics.worker.rendering import Renderer, TemplateRefusal


class LocalWriter:
    batch_size = 16

    def __init__(self, teacher: Teacher, job: SynthJob, reporter: Reporter) -> None:
        if teacher.run:
            run = RunFolder(job.runs / teacher.run.id)
            self._model, tokenizer = loading.load_trained(run, reporter)
            self._renderer = Renderer(tokenizer, run.chat_format)
            return
        plain = ModelJob(model=teacher.model, trust_remote_code=job.trust_remote_code)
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
