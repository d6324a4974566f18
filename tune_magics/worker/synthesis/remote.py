"""An OpenAI-compatible server as the teacher."""

import json
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tune_magics.errors import TuneError
from tune_magics.specs.base import Message
from tune_magics.specs.jobs import Endpoint
from tune_magics.specs.options.chat import Sampling
from tune_magics.store.synthesis import KEY_VARIABLE

PATIENCE_SECONDS = 300
PAUSES = (1, 4, 15, 40)
WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
RESUMES = "The same command goes on from the rows that were written."


class RemoteWriter:
    batch_size = 4

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint, self._key = endpoint, os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise TuneError(f"{KEY_VARIABLE} holds characters that no key has.", "Paste the key again.")

    def replies(self, chats: Sequence[list[Message]], sampling: Sampling) -> list[str | None]:
        settings = sampling.model_dump(include={"temperature", "max_tokens"}) | {
            "model": self._endpoint.model
        }
        bodies = [
            settings | {"messages": chat, "seed": ((sampling.seed or 0) + place) % 2**31}
            for place, chat in enumerate(chats)
        ]
        with ThreadPoolExecutor(self.batch_size) as pool:
            return list(pool.map(self._reply, bodies))

    def _reply(self, body: dict[str, Any]) -> str | None:
        try:
            choice = json.loads(self._post(body))["choices"][0]
            return (
                None if choice.get("finish_reason") == "length" else str(choice["message"]["content"] or "")
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            raise TuneError(
                f"{self._endpoint.url} did not answer as an OpenAI-compatible server does.",
                "Give the address that ends in /v1.",
            ) from None

    def _post(self, body: dict[str, Any]) -> bytes:
        url, pauses = self._endpoint.url, list(PAUSES)
        request = Request(
            f"{url}/chat/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
        )
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        while True:
            try:
                with urlopen(request, timeout=PATIENCE_SECONDS) as response:
                    return response.read()
            except HTTPError as error:
                if error.code not in WORTH_RETRYING or not pauses:
                    raise self._refusal(error) from None
            except (OSError, HTTPException) as error:
                if len(pauses) < len(PAUSES):
                    raise TuneError(
                        f"Could not reach {url}: {getattr(error, 'reason', error)}.",
                        f"Check the address, and that the server runs. {RESUMES}",
                    ) from None
            time.sleep(pauses.pop(0))

    def _refusal(self, error: HTTPError) -> TuneError:
        if error.code in (401, 403):  # What the server says then may quote the key.
            return TuneError(f"{self._endpoint.url} refused the key.", f"Put a valid one in {KEY_VARIABLE}.")
        said = error.read(10_000).decode(errors="replace")
        said = " ".join((said.replace(self._key, "...") if self._key else said).split())[:300]
        return TuneError(
            f"{self._endpoint.url} answered {error.code}: {said}",
            f"Check the address and --teacher-model. {RESUMES}",
        )
