"""llama.cpp's own Jinja engine, which Ollama uses from 0.30, builds the prompts that transformers builds."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.bundle.families import FAMILIES, family_tokenizer, save_gguf
from tests.bundle.samples import TOOLS, tool_chats
from tests.bundle.test_ollama_prompts import TURNS, chat
from tests.conftest import missing
from tests.tiny import tiny_model, tiny_tokenizer
from tune_magics.worker.text.chat_format import build_chat_format

pytestmark = pytest.mark.slow

# It needs an environment of its own: beside it, Ollama loads the wrong libggml.
INSTALLED = Path.home() / ".cache" / "tune-magics" / "llama.cpp" / "bin" / "llama-server"


@contextmanager
def llama_server(model):
    program = shutil.which(os.environ.get("TUNE_TEST_LLAMA_SERVER") or INSTALLED) or shutil.which(
        "llama-server"
    )
    if not program:
        missing(
            "llama-server is not installed: put it on PATH, or set TUNE_TEST_LLAMA_SERVER to the program."
        )
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(endpoint, **fields):
        with without_proxy.open(
            f"http://127.0.0.1:{port}/{endpoint}", json.dumps(fields).encode(), 60
        ) as response:
            return json.load(response)

    command = [
        program,
        "-m",
        model,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--jinja",
        "-c",
        "256",
        "-t",
        "1",
    ]
    log = model.with_suffix(".log")
    with (
        log.open("wb") as output,
        subprocess.Popen([*command, "--no-warmup"], stdout=output, stderr=output) as server,
    ):
        try:
            for _ in range(2400):
                assert server.poll() is None, log.read_text(errors="replace")[-1500:]
                with suppress(OSError):
                    post("tokenize", content="a")
                    break
                time.sleep(0.05)
            post.url = f"http://127.0.0.1:{port}"
            yield post
        finally:
            server.kill()


@pytest.mark.parametrize(
    ("family", "thinking"),
    [(family, False) for family in FAMILIES] + [(f, True) for f in ("qwen3", "qwen3_5", "gemma4")],
)
def test_the_embedded_template_gives_the_prompts_of_training(family, thinking, tmp_path):
    tokenizer = family_tokenizer(family)
    if len(tokenizer) > 1000:  # Only the template is tested here, and a real vocabulary takes seconds.
        tokenizer, tokenizer.chat_template = tiny_tokenizer(), tokenizer.chat_template
    chat_format = build_chat_format(
        tokenizer, system='Answer as a "harbour" master.', thinking=thinking, tools=True
    )
    save_gguf(
        tmp_path / "model.gguf", tiny_model("llama", tokenizer, num_hidden_layers=1), tokenizer, chat_format
    )
    chats = [(chat(*turns, system=system), None) for turns in TURNS[:3] for system in (None, "Be brief.")]
    chats += [(turns, TOOLS) for turns in tool_chats(parallel=not family.startswith("llama3_"))]

    with llama_server(tmp_path / "model.gguf") as post:
        for messages, tools in chats:
            wanted = tokenizer.apply_chat_template(
                messages,
                tools,
                chat_template=chat_format.template,
                tokenize=False,
                add_generation_prompt=True,
            )
            if wanted.endswith(
                "<turn|>\n"
            ):  # After a call with text, Gemma 4's template opens no turn. llama.cpp does.
                wanted += "<|turn>model\n"
            prompt = post("apply-template", messages=messages, **{"tools": tools} if tools else {})["prompt"]
            assert prompt.removeprefix(chat_format.bos_token) == wanted.removeprefix(chat_format.bos_token)
            ids = post("tokenize", content=prompt, add_special=True)["tokens"]
            assert ids == tokenizer.encode(wanted, add_special_tokens=False)
