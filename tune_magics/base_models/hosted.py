"""A model behind an OpenAI-compatible URL, which teaches, judges, chats or is scored.

The `openai` client retries timeouts, 429 and every 5xx, and waits as long as `Retry-After` asks.
"""

import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from tune_magics.errors import TuneError
from tune_magics.records.examples import Message, Tools
from tune_magics.records.jobs import Answer
from tune_magics.records.resident import Answered, FinishReason, Piece, Sampling
from tune_magics.records.synthesis import Endpoint

TIMEOUT_SECONDS = 300
# About 7 seconds of pauses while the address may be wrong, and then enough for a limit per minute to pass.
FIRST_RETRIES, LATER_RETRIES = 4, 12
RESUMES = "The same command goes on from where this stopped."

CUT_OFF = "empty, or cut off at --max-tokens"
ONLY_REASONING = "cut off at --max-tokens while reasoning"
FILTERED = "withheld by the content filter"

_MAY_CONCERN_ONE_PROMPT = (400, 403, 413, 422, 451)
_ENDED_BY_ITSELF = ("", "stop", "eos", "eos_token", "end_turn", "stop_sequence", "complete")
_HARMLESS = [{"role": "user", "content": "Reply with OK."}]


class Reply(NamedTuple):
    text: str = ""
    """The answer, without any reasoning."""
    problem: str | None = None
    """Why there is no text."""


def as_reply(text: str | None) -> Reply:
    """Of what any model wrote. None stands for a reply that did not end by itself."""
    # Where the template opens the reasoning, only its closing tag is in the reply.
    answer = re.split(r"</think>|\[/THINK\]|<channel\|>", text or "", maxsplit=1)[-1].strip()
    if answer.startswith(("<think>", "[THINK]", "<|channel>")):
        return Reply(problem=ONLY_REASONING)
    return Reply(answer) if answer else Reply(problem=CUT_OFF)


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(part["text"] for part in parts if part.get("type", "text") == "text")


def endpoint_at(url: str, model: str, key_variable: str) -> Endpoint:
    if urlsplit(url).query or "@" in urlsplit(url).netloc:
        raise TuneError(
            "The model's URL has a login or a query, which would be stored.",
            f"Give the plain address, and put the key in the variable {key_variable}.",
        )
    return Endpoint(url=url.rstrip("/").removesuffix("/chat/completions"), model=model)


class HostedModel:
    batch_size = 4

    def __init__(self, endpoint: Endpoint, key_variable: str, key: str | None = None) -> None:
        import openai  # It takes a second, and few cells need it.

        self._endpoint, self._key_variable = endpoint, key_variable
        self._key = (os.environ.get(key_variable, "") if key is None else key).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise TuneError(f"{key_variable} holds characters that no key has.", "Paste the key again.")
        # Left to itself, the client would send the user's OpenAI key and account to any other host.
        no_account: Any = dict.fromkeys(("OpenAI-Organization", "OpenAI-Project"), openai.Omit())
        # A Hugging Face endpoint that has scaled to zero then holds the request while it wakes.
        waking = {"X-Scale-Up-Timeout": str(TIMEOUT_SECONDS - 10)} if key_variable == "HF_TOKEN" else {}
        self._client = openai.OpenAI(
            base_url=endpoint.url,
            api_key=self._key or "none",
            default_headers=no_account | waking,
            timeout=openai.Timeout(TIMEOUT_SECONDS, connect=10),
            max_retries=FIRST_RETRIES,
        )
        self.unsupported: frozenset[str] = frozenset()
        """The settings that this model refused, and that are no longer sent."""

    def ask(self, chats: Sequence[list[Message]], sampling: Sampling) -> list[Reply]:
        """A prompt that is refused gives a reply with a problem. Any other failure raises `TuneError`."""

        def reply(place: int) -> Reply:
            seed = ((sampling.seed or 0) + place) % 2**31
            settings = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens, "seed": seed}
            return self._reply(chats[place], settings)

        with ThreadPoolExecutor(self.batch_size) as pool:
            return list(pool.map(reply, range(len(chats))))

    def models(self) -> dict[str, int]:
        """The names that the server lists, each with when it was made. Empty if it cannot be asked."""
        import openai

        try:
            listed = self._client.with_options(max_retries=0).models.list().data or ()
            return {str(model.id): int(getattr(model, "created", 0) or 0) for model in listed}
        except (openai.OpenAIError, AttributeError, ValueError):
            return {}

    def answer(self, chat: list[Message], tools: Tools | None, max_tokens: int) -> Answer:
        """The greedy answer, to be scored. Calls of tools come as JSON."""
        settings = {"temperature": 0, "max_tokens": max_tokens}
        response = self._unless_refused(chat, settings, {"tools": tools} if tools else {})
        if isinstance(response, str):
            return Answer(skipped=f"It was {response}.")
        self._read(response.text)  # It raises for what is no completion.
        choice = (json.loads(response.text)["choices"] or [{}])[0]
        message = choice.get("message") or {}
        calls = [json.dumps(call["function"]) for call in message.get("tool_calls") or ()]
        ending = str(choice.get("finish_reason") or "").lower()
        text = "".join([_text_of(message), *calls])
        return Answer(text=text, stopped=ending in (*_ENDED_BY_ITSELF, "tool_calls"))

    def stream(self, chat: list[Message], sampling: Sampling) -> Iterator[Piece | Answered]:
        settings = sampling.model_dump(
            include={"temperature", "max_tokens", "top_p", "seed"}, exclude_none=True
        )
        others = sampling.model_dump(include={"top_k", "repeat_penalty"}, exclude_defaults=True)
        if sampling.thinking is not None:
            others["chat_template_kwargs"] = {"enable_thinking": sampling.thinking}
        if sampling.json_schema is not None:
            schema = {"name": "answer", "schema": sampling.json_schema}
            others["response_format"] = {"type": "json_schema", "json_schema": schema}
        began, pieces, ending = time.monotonic(), 0, None
        with (
            self._explained(),
            self._post(chat, settings, {"stream": True, "extra_body": others}).parse() as chunks,
        ):
            for choice in (choice for chunk in chunks for choice in chunk.choices):
                ending = choice.finish_reason or ending
                if choice.delta.content:
                    pieces += 1
                    yield Piece(text=choice.delta.content)
        if ending is None:
            raise TuneError(f"{self._endpoint.url} broke off its answer.", "Ask again.")
        reason: FinishReason = "max_tokens" if ending == "length" else "stop"
        yield Answered(reason=reason, tokens=pieces, seconds=time.monotonic() - began)

    def _reply(self, chat: list[Message], settings: dict[str, Any]) -> Reply:
        response = self._unless_refused(
            [{key: turn[key] for key in ("role", "content")} for turn in chat], settings, {}
        )
        return Reply(problem=response) if isinstance(response, str) else self._read(response.text)

    def _unless_refused(self, chat: list[Message], settings: dict[str, Any], more: dict[str, Any]) -> Any:
        """The response, or as text why this prompt was refused."""
        import openai

        with self._explained():
            try:
                return self._post(chat, settings, more)
            except openai.APIStatusError as error:
                if error.status_code not in _MAY_CONCERN_ONE_PROMPT:
                    raise
                # Services share no code for "not this prompt", so see whether another one is answered.
                self._post(_HARMLESS, settings, {})
                return f"refused ({error.status_code}: {self._said(error.body)[:100]})"

    @contextmanager
    def _explained(self) -> Iterator[None]:
        import openai

        try:
            yield
        except openai.APIStatusError as error:
            raise self._failure(error.status_code, error.body) from None
        except Exception as error:
            # In the middle of a stream, the HTTP library's own errors come through.
            if not isinstance(error, openai.APIError) and "http" not in type(error).__module__:
                raise
            raise TuneError(
                f"Could not reach {self._endpoint.url}: {self._said(str(error.__cause__ or error))}.",
                f"Check the address, and that the server runs. {RESUMES}",
            ) from None

    def _post(self, messages: Any, settings: dict[str, Any], more: dict[str, Any]) -> Any:
        """OpenAI's reasoning models refuse `max_tokens` and `temperature`; Gemini and Mistral, `seed`."""
        import openai

        unsupported = self.unsupported
        while True:
            sent = {name: value for name, value in settings.items() if name not in unsupported}
            if "max_tokens" in unsupported:  # The newer name is not the first choice: Ollama ignores it.
                sent["max_completion_tokens"] = settings["max_tokens"]
            try:
                completions = self._client.chat.completions.with_raw_response
                response = completions.create(model=self._endpoint.model, messages=messages, **sent, **more)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                named = (settings.keys() & re.findall(r"\w+", error.response.text)) - unsupported
                if not named:
                    raise
                unsupported |= named
            else:
                self.unsupported |= unsupported
                self._client.max_retries = LATER_RETRIES
                return response

    def _read(self, body: str) -> Reply:
        try:
            answer = json.loads(body)
            if answer.get("error"):  # OpenRouter sends its status before the model has begun.
                raise self._failure(200, answer["error"])
            choice = (answer["choices"] or [{"finish_reason": "content_filter"}])[0]
            message, ending = choice.get("message") or {}, str(choice.get("finish_reason") or "").lower()
            reply = as_reply(_text_of(message))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TuneError(
                f"{self._endpoint.url} did not answer as an OpenAI-compatible server does.",
                "Give the address that ends in /v1.",
            ) from None
        if ending in ("length", "model_length", "max_tokens"):
            return Reply(problem=CUT_OFF if reply.text else ONLY_REASONING)
        if ending.startswith(("content_filter", "refusal")) or message.get("refusal"):
            return Reply(problem=FILTERED)
        return reply if ending in _ENDED_BY_ITSELF else Reply(problem=f"ended by {self._said(ending)}")

    def _failure(self, status: int, body: object) -> TuneError:
        url = self._endpoint.url
        if status == 401:  # What the server says then may quote a part of the key.
            return TuneError(f"{url} refused the key.", f"Put a valid one in {self._key_variable}.")
        if status == 403:
            return TuneError(
                f"{url} refused the key, or its use for this model.",
                f"Check the key in {self._key_variable}, and what its account may use.",
            )
        advice = {
            402: "Add credit to the account.",
            429: "Wait, or raise the account's limit.",
        }.get(status, "Try again later." if status >= 500 else "Check the address and the model's name.")
        return TuneError(f"{url} answered {status}: {self._said(body)}", f"{advice} {RESUMES}")

    def _said(self, body: object) -> str:
        text = str(body.get("message", body) if isinstance(body, dict) else body)
        return " ".join((text.replace(self._key, "...") if self._key else text).split())[:300]
