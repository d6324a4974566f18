"""The hub's API on loopback, written from the requests in huggingface_hub's source. Large files go by Git LFS."""

import base64
import hashlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

TOKEN = "hf_" + "w1rite" * 6
NARROW_TOKEN = "hf_" + "n4rrow" * 6
USER = "someone"
NOT_FOUND = (404, {"error": "Repository not found"}, {"X-Error-Code": "RepoNotFound"})


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0
    card: dict | None = None
    sdk: str | None = None


class Hub:
    def __init__(self, cache):
        self.repos, self.objects, self.requests = {}, {}, []
        self.url, self._cache = "", cache
        self.full = False
        self.made_meanwhile = None
        self.outage = None
        """What every request is answered with, if anything."""
        self.services = []
        """Each is asked first, and gives None for what is not its own."""

    def settings(self, token=TOKEN):
        settings = {"HF_ENDPOINT": self.url, "HF_HOME": str(self._cache), "HF_TOKEN": token}
        settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
        return settings | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"}

    def run(self, *words, token=TOKEN):
        """In a process of its own, because huggingface_hub reads its settings when it is imported."""
        command = [sys.executable, "-m", "tune_magics", *map(str, words)]
        return subprocess.run(command, env=os.environ | self.settings(token), capture_output=True, text=True)

    def take_over(self, monkeypatch, token=TOKEN):
        """Point this process's client here, and spare it the waits between its retries."""
        from huggingface_hub import constants, hf_api

        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", token)
        monkeypatch.setattr(hf_api.api, "endpoint", self.url)
        monkeypatch.setattr("time.sleep", lambda _: None)
        for name, value in {
            "ENDPOINT": self.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": self.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(self._cache),
            "HF_TOKEN_PATH": str(self._cache / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }.items():
            monkeypatch.setattr(constants, name, value)

    def answer(self, method, address, body, authorization):
        path = urlsplit(address).path
        self.requests.append((method, path))
        if method == "PUT":  # As on the hub, the signed address needs no token.
            self.objects[hashlib.sha256(body).hexdigest()] = body
            return 200, {}
        if self.outage:
            return self.outage
        if authorization == f"Bearer {NARROW_TOKEN}":
            said = f"{NARROW_TOKEN} has no access to this repository"
            return (200, {"name": USER}) if "whoami" in path else (403, {}, {"X-Error-Message": said})
        if authorization != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        for service in self.services:
            if answer := service(method, address, body):
                return answer
        if path == "/api/whoami-v2":
            return 200, {"name": USER, "type": "user"}
        if path == "/api/repos/delete":
            request = json.loads(body)
            return (
                (200, {})
                if self.repos.pop(f"{request['organization']}/{request['name']}", None)
                else NOT_FOUND
            )
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            return self._batch(json.loads(body))
        if "/resolve/" in path:
            return self._file(*path[1:].removeprefix("datasets/").split("/resolve/"))
        name = "spaces/" * path.startswith("/api/spaces/") + "/".join(path.split("/")[3:5])
        if (repo := self.repos.get(name)) is None:
            return NOT_FOUND
        if "/preupload/" in path:
            return 200, {"files": [self._mode(file["path"]) for file in json.loads(body)["files"]]}
        if "/commit/" in path:
            return self._commit(name, repo, map(json.loads, body.splitlines()))
        if "/tree/" in path:
            return 200, [
                {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for file, content in repo.files.items()
            ]
        siblings = [{"rfilename": file} for file in repo.files]
        return 200, {
            "id": name,
            "sha": f"{repo.commits:040x}",
            "private": repo.private,
            "siblings": siblings,
            "cardData": repo.card,
            "sdk": repo.sdk,
        }

    def _create(self, request):
        name = f"{request['organization'] or USER}/{request['name']}"
        if not name.startswith(f"{USER}/"):
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
        name = "spaces/" * (request.get("type") == "space") + name
        if self.made_meanwhile:
            self.repos[name] = self.made_meanwhile
        if name in self.repos:
            return 409, {"error": "You already created this model repo", "url": f"{self.url}/{name}"}
        self.repos[name] = Repo(
            private=request.get("visibility") == "private" or request.get("private") is True,
            sdk=request.get("sdk"),
        )
        return 200, {"url": f"{self.url}/{name}"}

    def _file(self, name, revision_and_path):
        if (repo := self.repos.get(name)) is None:
            return NOT_FOUND
        revision, _, path = revision_and_path.partition("/")
        if revision not in ("main", f"{repo.commits:040x}"):
            return 404, {"error": "Invalid rev id"}, {"X-Error-Code": "RevisionNotFound"}
        if (content := repo.files.get(path)) is None:
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": f"{repo.commits:040x}"}
            return 404, {"error": "Entry not found"}, headers
        return (
            200,
            content,
            {"ETag": hashlib.sha1(content).hexdigest(), "X-Repo-Commit": f"{repo.commits:040x}"},
        )

    def _mode(self, path):
        large = path.endswith((".safetensors", ".gguf", ".zip"))
        return {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": False}

    def _batch(self, request):
        if self.full:
            return 413, {"error": "Private repository storage limit reached"}
        upload = {"actions": {"upload": {"href": f"{self.url}/lfs"}}}
        return 200, {
            "objects": [o | ({} if o["oid"] in self.objects else upload) for o in request["objects"]]
        }

    def _commit(self, name, repo, lines):
        for line in lines:
            value = line["value"]
            if line["key"] == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                repo.files[value["path"]] = self.objects[value["oid"]]
            elif line["key"] == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        commit = f"{repo.commits:040x}"
        return 200, {"commitUrl": f"{self.url}/{name}/commit/{commit}", "commitOid": commit}


@contextmanager
def serving(stand_in):
    """Its `answer` gives a status, a body and perhaps headers. A body that is an iterator is streamed."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, content, *headers = stand_in.answer(
                self.command, self.path, body, self.headers.get("Authorization")
            )
            self.send_response(status)
            usual = {"Content-Type": "text/event-stream"}
            if not isinstance(content, Iterator):
                reply = content if isinstance(content, bytes) else json.dumps(content).encode()
                usual, content = (
                    {"Content-Length": str(len(reply)), "Content-Type": "application/json"},
                    [reply],
                )
            for key, value in (usual | (headers[0] if headers else {})).items():
                self.send_header(key, value)
            self.end_headers()
            with suppress(ConnectionError):
                self.wfile.writelines(() if self.command == "HEAD" else content)

        do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        stand_in.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield stand_in
        server.shutdown()


def serving_hub(cache):
    return serving(Hub(cache))
