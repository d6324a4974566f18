"""Chat with a GGUF through llama-cpp-python, using the template that the file carries."""

import functools
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import llama_cpp
from jinja2 import TemplateError
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from tune_magics.errors import TuneError
from tune_magics.records.examples import Conversation, Example, Message, Tools, per_answer
from tune_magics.records.export import SIGHT_KEY, Sight
from tune_magics.records.resident import USUAL_CONTEXT, Ask, Load, Sampling
from tune_magics.worker.export.tensors import Floats
from tune_magics.worker.infer.constraints import Constraint, json_grammar
from tune_magics.worker.infer.llama import BATCH, Session, Vocabulary, projector_for, sight_of, thread_count
from tune_magics.worker.infer.llama_images import batch_for
from tune_magics.worker.text.image_tokens import encode_with_images
from tune_magics.worker.text.rendering import TemplateRefusal, Turn
from tune_magics.worker.text.typed_tokens import TOKEN_BREAK, escape_tokens, special_pattern


def llama_settings(load: Load) -> dict[str, Any]:
    """What `llama_cpp.Llama` needs to answer as in training. Its own defaults do not suit a chat."""
    metadata = _open(load.path, vocab_only=True, verbose=False).metadata
    if "tokenizer.chat_template" not in metadata:
        raise TuneError(
            f"{load.path.name} carries no chat template, so it is not known how to prompt it.",
            "Use the GGUF of a chat model. Every one that %tune export writes has its template.",
        )
    limit = int(metadata.get(f"{metadata['general.architecture']}.context_length", USUAL_CONTEXT))
    images = Sight.model_validate_json(metadata[SIGHT_KEY]).format if SIGHT_KEY in metadata else None
    return {
        **dict.fromkeys(("n_batch", "n_ubatch"), batch_for(images, BATCH)),
        "n_ctx": min(load.context or USUAL_CONTEXT, limit),
        "n_gpu_layers": load.gpu_layers if llama_cpp.llama_supports_gpu_offload() else 0,
        "n_threads": thread_count(),
        "n_threads_batch": thread_count(),
        "chat_format": "chat_template.default",  # Otherwise it may guess a built-in format that only looks alike.
        "verbose": False,
    }


def open_llama(load: Load, **overrides: Any) -> Any:
    return _open(load.path, **llama_settings(load) | overrides)


def _open(path: Path, **settings: Any) -> Any:
    try:
        return llama_cpp.Llama(str(path), **settings)
    except ValueError as error:
        raise TuneError(
            f"llama.cpp could not open {path.name}: {str(error).split(':')[0]}.",
            "The file may be cut off, too large for the memory (lower --context), or too new for llama-cpp-python.",
        ) from error


class GgufTokenizer:
    """A GGUF's own vocabulary and template."""

    def __init__(self, llama: Any) -> None:
        self._llama = llama
        self._vocab = llama_cpp.llama_model_get_vocab(llama.model)
        tokens = range(llama.n_vocab())
        self._special = special_pattern(
            self._text(token) for token in tokens if llama_cpp.llama_vocab_is_control(self._vocab, token)
        )
        self.stop_ids = [token for token in tokens if llama_cpp.llama_vocab_is_eog(self._vocab, token)]
        sight = llama.metadata.get(SIGHT_KEY)
        self._images = Sight.model_validate_json(sight).format if sight else None
        self.template: str = llama.metadata["tokenizer.chat_template"]
        self._formatter = functools.cache(
            functools.partial(
                Jinja2ChatFormatter,
                eos_token=self._text(llama.token_eos()),
                bos_token=self._text(llama.token_bos()),
            )
        )

    def render(
        self, messages: list[Message], tools: Tools | None = None, open_answer: bool = True, **options: Any
    ) -> str:
        """Special tokens that someone typed are escaped, and `encode` keeps them as text."""
        messages, tools = escape_tokens(self._special, [messages, tools])
        formatter = self._formatter(options.pop("template", self.template), add_generation_prompt=open_answer)
        try:
            return formatter(messages=messages, tools=tools, **options).prompt
        except (TemplateError, ValueError, TypeError) as error:
            raise TemplateRefusal(str(error)) from None

    def last_turn(self, example: Example) -> Turn:
        chat = per_answer(example)[0]
        if not isinstance(chat, Conversation):
            raise TemplateRefusal("a GGUF without its run takes only conversations")
        prompt = self.render(chat.messages[:-1], chat.tools)
        whole = self.render(chat.messages, chat.tools, open_answer=False)
        answer = self.encode(
            whole[len(prompt) :] if whole.startswith(prompt) else chat.messages[-1]["content"]
        )
        ends = (place + 1 for place, token in enumerate(answer) if token in self.stop_ids)
        answer.append(self._llama.token_eos())
        return Turn(prompt, self.encode(prompt), answer[: next(ends, None)])

    def encode(self, text: str, add_bos: bool = False) -> list[int]:
        """With `add_bos`, BOS is added if the file asks for it."""
        return encode_with_images(text, self._images, functools.partial(self._encode_text, add_bos=add_bos))

    def _encode_text(self, text: str, add_bos: bool) -> list[int]:
        ids: list[int] = []
        for piece in text.split(TOKEN_BREAK):
            ids += self._llama.tokenize(
                piece.encode(errors="replace"), add_bos=add_bos and not ids, special=True
            )
        return ids

    def decode(self, ids: list[int]) -> str:
        return self.bytes_of(ids).decode(errors="replace")

    def bytes_of(self, ids: list[int]) -> bytes:
        return self._llama.detokenize(ids, special=True)

    @functools.cached_property
    def for_constraints(self) -> Any:
        from llguidance.llamacpp import lltokenizer_from_vocab

        return lltokenizer_from_vocab(self._vocab, eos_token=self.stop_ids)

    def _text(self, token: int) -> str:
        return (
            llama_cpp.llama_vocab_get_text(self._vocab, token).decode(errors="replace") if token >= 0 else ""
        )


def open_tokenizer(path: Path) -> tuple[GgufTokenizer, int]:
    """Without the weights. Also gives the longest context of the model."""
    context = llama_settings(Load(path=path, context=sys.maxsize, gpu_layers=0))["n_ctx"]
    return GgufTokenizer(_open(path, vocab_only=True, verbose=False)), context


class GgufEngine:
    def __init__(self, load: Load) -> None:
        settings = llama_settings(load)
        self._llama = _open(load.path, **settings)
        self.context: int = settings["n_ctx"]
        self.tokenizer = GgufTokenizer(self._llama)
        self.vocabulary_size: int = self._llama.n_vocab()
        model, self._resources = self._llama.model, ExitStack()
        projector = projector_for(sight_of(model, load.path), model, self._resources)
        batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
        self._with_images = Session(self._llama.ctx, batch, Vocabulary(model), projector)

    def prompt_ids(self, messages: list[Message], template_options: dict[str, bool]) -> list[int]:
        try:
            return self.tokenizer.encode(self.tokenizer.render(messages, None, **template_options))
        except TemplateRefusal as refusal:
            raise TuneError(
                f"The model's template refuses this conversation: {refusal}", "Try without --system."
            ) from None

    def generate(self, prompt: list[int], ask: Ask, take: Callable[[int], bool]) -> None:
        schema = ask.sampling.json_schema
        constraint = (
            None if schema is None else Constraint(self.tokenizer.for_constraints, json_grammar(schema))
        )
        for token in self.tokens(prompt, ask.sampling, constraint):
            if not take(token):
                return

    def tokens(
        self,
        prompt: list[int],
        sampling: Sampling,
        constraint: Constraint | None = None,
        adjust: Callable[[Floats], Floats] | None = None,
    ) -> Iterator[int]:
        """Until a stop token. `adjust` sees the logits of every step, and may change them."""
        ids: list[int] = []
        steps = [] if adjust is None else [lambda _, logits: adjust(logits)]
        if constraint is not None:
            steps.append(lambda _, logits: constraint.masked(ids, logits))
        self._llama.set_seed(random.getrandbits(31) if sampling.seed is None else sampling.seed)
        rest = self._after_images(prompt)
        for token in self._llama.generate(
            rest,
            reset=len(rest) == len(prompt),
            temp=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            repeat_penalty=sampling.repeat_penalty,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            logits_processor=llama_cpp.LogitsProcessorList(steps) if steps else None,
        ):
            if token in self.tokenizer.stop_ids:
                return
            ids.append(token)
            yield token

    def _after_images(self, prompt: list[int]) -> list[int]:
        """`Llama` takes only text. So the prompt up to its last image is put into its context first."""
        end = max((place + 1 for place, token in enumerate(prompt) if token < 0), default=0)
        if end:
            self._llama.reset()
            self._with_images.rewind()
            self._with_images.feed(prompt[:end], 0)
            self._llama.n_tokens = self._with_images.position
            self._llama.input_ids[: self._llama.n_tokens] = -1  # No later prompt may seem to start alike.
        return prompt[end:]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)
