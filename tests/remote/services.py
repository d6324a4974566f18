"""Stand-ins on loopback for Hugging Face's Jobs and Endpoints and for Kaggle, written from their clients' source.

A job really runs, in a process of its own.
"""

import base64
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import psutil

from tests.bundle.test_llama_server_prompts import llama_server
from tests.hub_stand_in import USER
from tests.remote.conftest import end, processes_in

KAGGLE_KEY = "k4ggle" * 5
MOMENT = "2026-01-01T00:00:00.000Z"


class Container:
    def __init__(self, folder, command, environment):
        self.folder, self.log = folder, folder / "log"
        (folder / "tmp").mkdir(parents=True)
        own = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "TMPDIR": str(folder / "tmp"),
            "PIP_NO_INDEX": "1",
        }
        own |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "no_proxy": "127.0.0.1"}
        with self.log.open("wb") as log:
            self.process = psutil.Popen(
                command, cwd=folder, env=own | environment, stdout=log, stderr=subprocess.STDOUT
            )

    @property
    def is_running(self):
        return self.process.poll() is None

    def events(self, ending=""):
        with self.log.open(encoding="utf-8") as log:
            line = ""
            while (is_running := self.is_running) | bool(more := log.readline()):
                line += more
                if line.endswith("\n"):
                    yield f"data: {json.dumps({'data': line[:-1] + ending, 'timestamp': MOMENT})}\n\n".encode()
                    line = ""
                time.sleep(0.05 * (is_running and not more))

    def kill(self):
        end(*processes_in(self.folder))
        self.process.wait()


def flavor(name, gpus, cost):
    gpu = {
        "type": "gpu",
        "model": "T4",
        "quantity": str(gpus),
        "vram": f"{16 * gpus} GB",
        "manufacturer": "Nvidia",
    }
    prices = {"unitCostMicroUSD": round(cost * 1e6), "unitCostUSD": cost, "unitLabel": "minute"}
    return {"name": name, "prettyName": name, "cpu": "4 vCPU", "ram": "15 GB", "accelerator": gpu} | prices


class Jobs:
    def __init__(self, hub, folder):
        self._hub, self._folder, self.jobs = hub, folder, []
        self.has_credit = True

    def __call__(self, method, address, body):
        path, query = urlsplit(address).path.split("/"), parse_qs(urlsplit(address).query)
        match method, path[1:]:
            case "GET", ["api", "jobs", "hardware"]:
                return 200, [flavor("t4-small", 1, 0.4 / 60), flavor("t4x2", 2, 0.02)]
            case "POST", ["api", "jobs", _]:
                return (
                    self._run(json.loads(body)) if self.has_credit else (402, {"error": "Balance is too low"})
                )
            case "GET", ["api", "jobs", _]:
                labels = dict(label.split("=") for label in query["label"])
                found = (
                    n for n, (spec, _) in enumerate(self.jobs) if labels.items() <= spec["labels"].items()
                )
                return 200, list(map(self._describe, found))
            case "GET", ["api", "jobs", _, number]:
                return 200, self._describe(int(number))
            case "GET", ["api", "jobs", _, number, "logs"]:
                return 200, self.jobs[int(number)][1].events()

    def _run(self, spec):
        folder, [volume] = self._folder / str(len(self.jobs)), spec["volumes"]
        (mounted := folder / "volume").mkdir(parents=True)
        for name, content in self._hub.repos[volume["source"]].files.items():
            (mounted / name).write_bytes(content)
        command = [
            sys.executable,
            *(word.replace(volume["mountPath"], str(mounted), 1) for word in spec["command"][1:]),
        ]
        hub = self._hub.settings() | {"HF_HOME": str(folder), "HF_TOKEN": ""}
        self.jobs.append((spec, Container(folder, command, hub | spec["environment"] | spec["secrets"])))
        return 200, self._describe(len(self.jobs) - 1)

    def _describe(self, number):
        container = self.jobs[number][1]
        status = {"stage": "RUNNING" if container.is_running else "COMPLETED"}
        if container.process.poll():
            status = {"stage": "ERROR", "message": "Job failed with exit code: 137. Reason: OOMKilled"}
        owner, created = {"id": "1", "name": USER, "type": "user"}, f"2026-01-01T00:00:{number:02d}.000Z"
        return {"id": str(number), "createdAt": created, "owner": owner, "status": status}


def compute(kind, memory, price):
    size = {"instanceType": kind, "instanceSize": "x1", "architecture": kind, "numAccelerators": 1}
    offer = {"geoRegions": [{"geoRegionName": "us", "computeStatus": "available"}], "pricePerHour": price}
    quota = {"quota": {"maxAccelerators": 4, "usedAccelerators": 0}, "deprecated": False, "reserved": False}
    return {"accelerator": "gpu", "gpuMemoryGb": memory} | size | offer | quota


class Endpoints(ExitStack):
    """Each is a real llama-server."""

    def __init__(self, hub, folder):
        super().__init__()
        self._hub, self._folder, self.made = hub, folder, {}
        self.failure = None

    def __call__(self, method, address, body):
        match method, urlsplit(address).path.split("/")[1:]:
            case "GET", ["v2", "compute", _]:
                return 200, {"computes": [compute("nvidia-l4", 24, 0.8), compute("nvidia-t4", 16, 0.5)]}
            case "POST", ["v2", "endpoint", _]:
                return 200, self._create(json.loads(body))
            case _, ["v2", "endpoint", _, name] if name not in self.made:
                return 404, {"error": "Not found"}
            case "GET", ["v2", "endpoint", _, name]:
                return 200, self.made[name]
            case "DELETE", ["v2", "endpoint", _, name]:
                self.close()
                return 200, self.made.pop(name)

    def _create(self, request):
        model, status = request["model"], {"state": "failed", "errorMessage": self.failure}
        if not self.failure:
            file = self._folder / "served.gguf"
            file.write_bytes(
                self._hub.repos[model["repository"]].files[model["image"]["llamacpp"]["modelPath"]]
            )
            status = {"state": "running", "url": self.enter_context(llama_server(file)).url}
        status |= {"createdAt": MOMENT, "updatedAt": MOMENT}
        self.made[request["name"]] = request | {"status": status, "healthRoute": "/health"}
        return self.made[request["name"]]


class Kaggle:
    DENIED = (403, {"code": 403, "message": "Permission denied"})

    def __init__(self, folder):
        self._folder, self.url = folder, ""
        self.blobs, self.datasets, self.kernels, self.pushed = {}, {}, {}, []

    def answer(self, method, address, body, authorization):
        *_, before, last = urlsplit(address).path.split("/")
        if before == "blobs":
            self.blobs[last] = body
            return 200, {}
        if before == "output":
            return 200, (self.kernels[last].folder / "working" / "result.zip").read_bytes()
        if authorization != "Basic " + base64.b64encode(f"{USER}:{KAGGLE_KEY}".encode()).decode():
            return 401, {"code": 401, "message": "Unauthenticated"}
        if "/logs/stream/" in address:
            return (200, self.kernels[last].events("\n")) if last in self.kernels else self.DENIED
        request = json.loads(body or "{}")
        if (slug := request.get("kernelSlug")) and slug not in self.kernels:
            return self.DENIED
        if request.get("datasetSlug") not in (None, *self.datasets):
            return self.DENIED
        return 200, self._call(last, request, self.kernels.get(slug))

    def _call(self, name, request, kernel):
        has_result = kernel and (kernel.folder / "working" / "result.zip").exists()
        match name:
            case "GetAcceleratorQuotaStatistics":
                return {"gpuQuota": {"timeUsed": "3600s", "totalTimeAllowed": "108000s"}}
            case "StartBlobUpload":
                return {"token": request["name"], "createUrl": f"{self.url}/blobs/{request['name']}"}
            case "CreateDataset":
                self.datasets[request["slug"]] = request
                return {"status": "ok"}
            case "GetDatasetStatus":
                return {"status": "READY"}
            case "DeleteDataset":
                del self.datasets[request["datasetSlug"]]
            case "SaveKernel":
                self._run(request)
            case "GetKernelSessionStatus":
                return {
                    "status": "RUNNING"
                    if kernel.is_running
                    else "ERROR"
                    if kernel.process.poll()
                    else "COMPLETE"
                }
            case "ListKernelFiles":
                return {"files": [{"name": "result.zip"}] * has_result}
            case "ListKernelSessionOutput":
                return {
                    "files": [{"fileName": "result.zip", "url": f"{self.url}/output/{request['kernelSlug']}"}]
                }
            case "DeleteKernel":
                del self.kernels[request["kernelSlug"]]
        return {}

    def _run(self, request):
        folder, [source] = self._folder / str(len(self.pushed)), request["datasetDataSources"]
        (folder / "working").mkdir(parents=True)
        (mounted := folder / "input" / "datasets" / source).mkdir(parents=True)
        dataset = self.datasets[source.partition("/")[2]]
        for file in dataset["files"]:
            (mounted / file["token"]).write_bytes(self.blobs[file["token"]])
        command = [sys.executable, "-c", request["text"].replace("/kaggle/", f"{folder}/")]
        self.kernels[request["slug"].partition("/")[2]] = container = Container(folder, command, {})
        self.pushed.append((request, dataset, container))
