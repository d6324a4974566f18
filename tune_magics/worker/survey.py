"""The job behind `estimate`: the model's shape, the rows' lengths, and this device's speed."""

import statistics
import time
from collections.abc import Callable
from typing import cast

import torch

from tune_magics.base_models.download import model_folder
from tune_magics.records.base import Reporter
from tune_magics.records.jobs import SurveyRequest
from tune_magics.records.models import Device, Precision, Survey
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.train.rows import prepare_rows

TIMED_SECONDS = 3.0


def take_survey(folder: RunFolder, reporter: Reporter) -> None:
    job = cast(SurveyRequest, folder.read_job())
    base = model_folder(job.model, reporter, weights=False)
    config = loading.load_config(base, job)
    shape = loading.shape_of(config, job.trust_remote_code)
    rows = prepare_rows(folder, job, loading.load_tokenizer(base, job), config, shape, reporter)
    reporter.phase("Timing this machine")
    survey = Survey(device=timed(loading.detect_device(), TIMED_SECONDS), shape=shape, rows=rows.sizes())
    folder.result_file.write_text(survey.model_dump_json(), encoding="utf-8")


def timed(device: Device, seconds: float) -> Device:
    """`device` with its speeds, measured for about so long."""
    flops: dict[Precision, float] = {"fp32": _product_rate(device, torch.float32, seconds / 3)}
    half = "bf16" if device.native_bf16 else "fp16" if device.kind != "cpu" else None
    # Emulated bf16 is not timed: it is so slow that even the trial would take long.
    flops["bf16"] = flops["fp16"] = (
        _product_rate(device, loading.DTYPES[half], seconds / 3) if half else flops["fp32"] / 20
    )
    numbers = torch.ones(2**22 if device.kind == "cpu" else 2**26, device=device.kind)
    bandwidth = 2 * numbers.nbytes / _median_seconds(numbers.neg_, seconds / 3)
    del numbers
    torch.cuda.empty_cache()
    return device.model_copy(update={"flops": flops, "bandwidth": bandwidth})


def _product_rate(device: Device, dtype: torch.dtype, seconds: float) -> float:
    size = 768 if device.kind == "cpu" else 2048
    rows, *weights = torch.rand(size, size, device=device.kind).to(dtype).repeat(5, 1, 1)
    return (
        2
        * size**3
        * len(weights)
        / _median_seconds(lambda: [rows @ weight.T for weight in weights][-1], seconds)
    )


def _median_seconds(work: Callable[[], torch.Tensor], seconds: float) -> float:
    """The median passes over the warm-up, and over moments when something else ran."""
    rounds: list[float] = []
    while len(rounds) < 3 or sum(rounds[1:]) < seconds:
        started = time.perf_counter()
        work().flatten()[0].item()  # Reading a number waits for a GPU.
        rounds.append(time.perf_counter() - started)
    return statistics.median(rounds)
