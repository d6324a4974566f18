"""The HTTP side of `serve`: OpenAI's routes and forms of reply, and a chat page."""

import asyncio
import json
import os
import secrets
import shutil
import socket
import threading
import time
import traceback
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from pathlib import Path
from typing import Any, cast

from tune_magics.errors import TuneError
from tune_magics.host.packages import install_advice
from tune_magics.records.base import Reporter
from tune_magics.records.events import SERVING
from tune_magics.records.jobs import DeployRequest
from tune_magics.records.resident import Load, Ready
from tune_magics.store.deployments import SOCKET_VARIABLE
from tune_magics.store.job_folder import JobFolder
from tune_magics.worker.infer.completions import (
    ChatCompletion,
    Completion,
    Delta,
    ServedModel,
    text_completion,
)
from tune_magics.worker.infer.gguf_engine import GgufEngine
from tune_magics.worker.infer.openai_api import ApiError, ChatRequest, TextRequest, parse
from tune_magics.worker.infer.streaming import Pipe

try:
    import uvicorn
    from starlette.applications import Starlette
    from starlette.concurrency import run_in_threadpool
    from starlette.exceptions import HTTPException
    from starlette.requests import Request
    from starlette.responses import HTMLResponse, Response, StreamingResponse
    from starlette.routing import Route
except ImportError as error:
    raise TuneError(
        f"Serving needs {error.name}, a part of llama-cpp-python's server.", install_advice()
    ) from None

MOST_BODY_BYTES = 8_000_000
CHAT_PAGE = Path(__file__).with_name("chat_page.html")


def serve(load: Load, pipe: Pipe) -> None:
    assert load.address is not None
    host, port = load.address
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise TuneError(
            f"Could not listen on {host} port {port}: {os.strerror(error.errno or 0)}.",
            "Give another --port, or 0 for any free one.",
        ) from None
    pipe.phase("Loading the model")
    app = Api(load, os.environ.get("TUNE_API_KEY", "")).app
    pipe.send(0, Ready(port=listener.getsockname()[1]))
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def serve_deployment(folder: JobFolder, reporter: Reporter) -> None:
    """Until the job is stopped. Others may log in to this machine, so it listens where only its user can reach."""
    job, path = cast(DeployRequest, folder.read_job()), Path(os.environ[SOCKET_VARIABLE])
    reporter.phase("Loading the model")
    app = Api(Load(path=job.gguf, context=job.context, gpu_layers=job.gpu_layers, system=job.system), "").app
    shutil.rmtree(path.parent, ignore_errors=True)
    path.parent.mkdir(0o700)
    listener = socket.create_server(str(path), family=socket.AF_UNIX)
    reporter.phase(SERVING)
    # Off the main thread, uvicorn leaves the signals to the worker.
    with ThreadPoolExecutor(1) as pool:
        pool.submit(uvicorn.Server(uvicorn.Config(app, log_level="warning")).run, [listener]).result()


class Api:
    def __init__(self, load: Load, key: str) -> None:
        self._model, self._key, self._name = ServedModel(GgufEngine(load), load.system), key, load.path.stem
        self._created = int(load.path.stat().st_mtime)
        self._thread = ThreadPoolExecutor(1)  # The model answers one request at a time. The others wait here.
        routes = [
            Route("/", self._page),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._models),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
            Route("/v1/completions", self._complete, methods=["POST"]),
        ]
        handlers: Any = dict.fromkeys((ApiError, HTTPException, Exception), _error_response)
        self.app = Starlette(routes=routes, exception_handlers=handlers)

    async def _page(self, _: Request) -> Response:
        policy = (
            "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; style-src 'unsafe-inline'"
        )
        return HTMLResponse(CHAT_PAGE.read_bytes(), headers={"Content-Security-Policy": policy})

    async def _models(self, request: Request) -> Response:
        self._require_key(request)
        model = {"id": self._name, "object": "model", "created": self._created, "owned_by": "tune-magics"}
        return _json(model if request.path_params else {"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        self._require_key(request)
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > MOST_BODY_BYTES:
                raise ApiError(f"The request is larger than {MOST_BODY_BYTES:,} bytes.", status=413)
        if request.url.path.endswith("/chat/completions"):
            completion: Completion = await run_in_threadpool(
                ChatCompletion, self._model, parse(ChatRequest, bytes(body))
            )
        else:
            completion = await run_in_threadpool(
                text_completion, self._model, parse(TextRequest, bytes(body))
            )
        response, deltas = ResponseForm(completion, self._name), self._on_model_thread(completion.deltas())
        if completion.request.stream:
            return StreamingResponse(response.events(deltas), media_type="text/event-stream")
        gathered = []
        async with aclosing(deltas):
            async for item in deltas:
                gathered.append(item)
                if await request.is_disconnected():
                    return Response(status_code=499)
        return _json(response.whole(gathered))

    async def _on_model_thread(
        self, deltas: Iterator[tuple[int, Delta]]
    ) -> AsyncGenerator[tuple[int, Delta], None]:
        """Closing this ends the generation, so that a client that has left holds up no other."""
        loop, abandoned = asyncio.get_running_loop(), threading.Event()
        queue: asyncio.Queue[tuple[int, Delta] | None] = asyncio.Queue()

        def work() -> None:
            while not abandoned.is_set() and (item := next(deltas, None)):
                loop.call_soon_threadsafe(queue.put_nowait, item)

        done = loop.run_in_executor(self._thread, work)
        done.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while item := await queue.get():
                yield item
            await done
        finally:
            abandoned.set()

    def _require_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").partition(" ")[2].encode("latin-1")
        if self._key and not secrets.compare_digest(given, self._key.encode()):
            raise ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)


class ResponseForm:
    """A completion's deltas in OpenAI's JSON."""

    def __init__(self, completion: Completion, model: str) -> None:
        self._completion, self._is_chat = completion, isinstance(completion, ChatCompletion)
        self._wants_logprobs = isinstance(completion, ChatCompletion) and completion.request.logprobs
        identifier = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}

    def whole(self, deltas: list[tuple[int, Delta]]) -> dict[str, Any]:
        choices = []
        for index in range(self._completion.request.n):
            own = [delta for place, delta in deltas if place == index]
            joined = Delta(
                "".join(delta.content for delta in own),
                "".join(delta.reasoning for delta in own),
                own[-1].tool_calls,
                [entry for delta in own for entry in delta.logprobs],
                own[-1].finish_reason,
            )
            message = {"role": "assistant", "content": None if joined.tool_calls else "", "refusal": None}
            choices.append(self._choice(index, joined, "message", message | _parts(joined)))
        kind = "chat.completion" if self._is_chat else "text_completion"
        usage = self._usage(sum(delta.tokens for _, delta in deltas))
        return self._head | {"object": kind, "choices": choices, "usage": usage}

    async def events(self, deltas: AsyncGenerator[tuple[int, Delta], None]) -> AsyncIterator[str]:
        head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        wants_usage = self._completion.request.stream_options.include_usage
        begun, tokens = set(), 0

        def event(index: int, delta: Delta, parts: dict[str, Any]) -> str:
            choices = [self._choice(index, delta, "delta", parts)]
            return _event(head | {"choices": choices} | ({"usage": None} if wants_usage else {}))

        try:
            async with aclosing(deltas):
                async for index, delta in deltas:
                    if index not in begun and self._is_chat:
                        begun.add(index)
                        yield event(index, Delta(), {"role": "assistant"})
                    calls = [{"index": place} | call for place, call in enumerate(delta.tool_calls)]
                    if parts := _parts(piece := Delta(delta.content, delta.reasoning, calls, delta.logprobs)):
                        yield event(index, piece, parts)
                    if delta.finish_reason:
                        tokens += delta.tokens
                        yield event(index, Delta(finish_reason=delta.finish_reason), {})
        except Exception as error:  # The status has been sent. OpenAI's clients raise at such an event.
            traceback.print_exc()
            yield _event(_as_api_error(error).body)
            return
        if wants_usage:
            yield _event(head | {"choices": [], "usage": self._usage(tokens)})
        yield "data: [DONE]\n\n"

    def _choice(self, index: int, delta: Delta, key: str, message: dict[str, Any]) -> dict[str, Any]:
        logprobs = {"content": delta.logprobs, "refusal": None} if self._wants_logprobs else None
        said = {key: message} if self._is_chat else {"text": delta.content}
        return {"index": index, **said, "logprobs": logprobs, "finish_reason": delta.finish_reason}

    def _usage(self, generated: int) -> dict[str, int]:
        prompt = self._completion.prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def _parts(delta: Delta) -> dict[str, Any]:
    parts = {"content": delta.content, "reasoning_content": delta.reasoning, "tool_calls": delta.tool_calls}
    return {name: value for name, value in parts.items() if value}


def _event(content: dict[str, Any]) -> str:
    return f"data: {json.dumps(content)}\n\n"


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, HTTPException):
        routes = "POST /v1/chat/completions, POST /v1/completions and GET /v1/models"
        return ApiError(f"{error.detail}. This server has {routes}.", status=error.status_code)
    if isinstance(error, TuneError):  # Such as a schema's pattern that backtracks.
        return ApiError(error.message)
    return error if isinstance(error, ApiError) else ApiError(f"{type(error).__name__}: {error}", status=500)


async def _error_response(_: Request, error: Exception) -> Response:
    failure = _as_api_error(error)
    return _json(failure.body, failure.status)
