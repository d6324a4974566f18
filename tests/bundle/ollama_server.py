"""A real Ollama on loopback, with a home of its own."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest


class OllamaError(Exception):
    pass


def find_ollama():
    program = shutil.which(os.environ.get("TUNE_TEST_OLLAMA") or "ollama")
    if program:
        return Path(program).absolute()
    reason = "Ollama is not installed: put it on PATH, or set TUNE_TEST_OLLAMA to the program."
    if os.environ.get("CI") or os.environ.get("TUNE_TEST_OLLAMA"):
        pytest.fail(reason)
    pytest.skip(reason)


class OllamaServer:
    """A context manager. Install a bundle with `create`, then `chat` with it."""

    def __enter__(self):
        program = find_ollama()
        self.home = Path(tempfile.mkdtemp(prefix="ollama-"))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.env = {
            "PATH": f"{program.parent}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.home),
            "OLLAMA_MODELS": str(self.home / "models"),
            "OLLAMA_HOST": self.address,
            "OLLAMA_NO_CLOUD": "1",
            "POWERSHELL_TELEMETRY_OPTOUT": "1",
            "POWERSHELL_UPDATECHECK": "Off",
            "OLLAMA_MAX_LOADED_MODELS": "1",
        }
        self.log = self.home / "server.log"
        with self.log.open("wb") as log:
            self.process = psutil.Popen([program, "serve"], env=self.env, stdout=log, stderr=log)
        try:
            self._wait_until_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        started = (
            [self.process, *self.process.children(recursive=True)] if self.process.poll() is None else []
        )
        if started:
            self.process.terminate()  # Ollama stops its runners on the way out.
        for survivor in psutil.wait_procs(started, timeout=10)[1]:
            survivor.kill()
        shutil.rmtree(self.home, ignore_errors=True)

    def run(self, *command, **env):
        """Run a command that talks to this server."""
        return subprocess.run(
            command, env=self.env | env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
        )

    def create(self, bundle_folder, name, *quant):
        """Install a bundle as a user does."""
        result = self.run("sh", Path(bundle_folder) / "install.sh", name, *quant)
        if result.returncode:
            raise OllamaError(result.stderr)

    def chat(self, name, messages, **fields):
        """The answer's text."""
        return self.chat_response(name, messages, **fields)["message"]["content"]

    def prompt(self, name, messages, **fields):
        """The text that Ollama would give to its tokenizer."""
        response = self.chat_response(name, messages, _debug_render_only=True, **fields)
        return response["_debug_info"]["rendered_template"]

    def chat_response(self, name, messages, options=None, **fields):
        # Threads that spin while they wait for each other crawl on a busy machine.
        options = {"num_thread": 1} | (options or {})
        return self.request("chat", model=name, messages=messages, stream=False, options=options, **fields)

    def request(self, endpoint, **fields):
        body = json.dumps(fields).encode() if fields else None
        without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with without_proxy.open(f"http://{self.address}/api/{endpoint}", body, timeout=300) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise OllamaError(json.load(error)["error"]) from None

    def _wait_until_ready(self):
        deadline = time.monotonic() + 120
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                self.request("version")
            except OSError:
                time.sleep(0.1)
            else:
                return
        raise OllamaError(f"Ollama did not start:\n{self.log.read_text()}")
