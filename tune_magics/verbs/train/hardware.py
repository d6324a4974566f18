"""The devices that a run gets, here or on a rented machine, and what it would take on them."""

from functools import partial

from tune_magics.data.checked import require_trainable
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.host.machine import current_host, device_count, device_environment
from tune_magics.jobs.runner import Job, complete
from tune_magics.planning.estimates import GPUS, forecast
from tune_magics.planning.memory import Spread, require_fit
from tune_magics.records.jobs import SurveyRequest
from tune_magics.records.models import Device, Survey
from tune_magics.remote.hf_jobs import HfJobs
from tune_magics.remote.targets import FOR_JOBS, parse_target
from tune_magics.store.runs import RunFolder, cache_key
from tune_magics.verbs.datasets import read_data
from tune_magics.verbs.train.inputs import (
    StartingPoint,
    has_images,
    require_suitable_data,
    starting_point,
    write_rows,
)
from tune_magics.verbs.train.options import TrainOptions

_surveys: dict[str, Survey] = {}


def choose_devices(options: TrainOptions) -> int:
    """Another machine counts its own."""
    if options.remote and options.nnodes > 1:
        raise TuneError(
            "--remote sends a run to one machine.", "Leave out --nnodes, or run the command on each."
        )
    if (options.nnodes > 1) != (options.rdzv_endpoint is not None) or options.node_rank >= options.nnodes:
        raise TuneError(
            "Several machines need --nnodes, --rdzv-endpoint, and each a --node-rank below --nnodes.",
            "For two, give both --nnodes 2 --rdzv-endpoint FIRST_HOST:29500, and the second --node-rank 1.",
        )
    if options.remote:
        return options.devices or 1
    return device_count(options.devices, current_host() == "kaggle", options.shard, options.nnodes)


def spread_of(options: TrainOptions, devices: int) -> Spread:
    return Spread(devices, options.nnodes, options.shard)


def rented_hardware(options: TrainOptions) -> tuple[Device, Spread, float] | None:
    """With its price for an hour. None unless the target is a service, whose machines are known."""
    target = parse_target(options.remote, FOR_JOBS) if options.remote else None
    if target is None or target.kind not in ("kaggle", "hf-jobs"):
        return None
    if target.kind == "kaggle":
        return GPUS["t4"], spread_of(options, options.devices or 2), 0.0
    device, count = (service := HfJobs(target)).hardware
    return device, spread_of(options, options.devices or count), service.hourly_price


def rented_seconds(options: TrainOptions, live: Live) -> float | None:
    """A run that would not fit is refused here, before any money or quota is spent."""
    if (hardware := rented_hardware(options)) is None:
        return None
    device, spread, _ = hardware
    here, start = survey(options, live)
    there = here.model_copy(update={"device": device})
    expected = forecast(there, start.settings, spread)
    require_fit(there, start.settings, expected.plan, spread)
    return expected.seconds


def survey(options: TrainOptions, live: Live) -> tuple[Survey, StartingPoint]:
    """A worker tokenises the rows and times the device, once for each data and model in this kernel."""
    data, held_out = read_data(options, live)
    require_trainable(data)
    require_suitable_data(options, data, held_out)
    start = starting_point(options, images=has_images(data, held_out))
    request = SurveyRequest(
        model=start.model,
        formatting=start.settings.formatting,
        trust_remote_code=options.trust_remote_code,
        max_length=options.max_length,
        method=options.method,
        strict=options.strict,
    )
    key = cache_key(
        request.model_dump(), data.digest, held_out.digest if held_out else options.val, options.seed
    )
    if key not in _surveys:
        inputs = partial(write_rows, options=options, data=data, held_out=held_out)
        job = Job(request=request, kind=RunFolder, write_inputs=inputs, environment=device_environment(1))
        folder = complete(job, live).folder
        _surveys[key] = Survey.model_validate_json(folder.result_file.read_bytes())
    return _surveys[key], start
