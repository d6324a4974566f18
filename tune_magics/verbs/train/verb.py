"""`train`: find or create the run for these options, and give it a worker."""

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from tune_magics.data.checked import CheckedData, require_trainable
from tune_magics.display.live import Live
from tune_magics.display.slots import mark_shown, show_unless_shown
from tune_magics.errors import TuneError, writing_to
from tune_magics.host.machine import current_host, device_environment, host_notices, likely_device
from tune_magics.jobs.runner import run
from tune_magics.planning.methods import METHODS
from tune_magics.records.jobs import Cluster, TrainRequest
from tune_magics.records.reports import headline
from tune_magics.store import mirror
from tune_magics.store.runs import RunFolder, all_runs, cache_key, folder_for, home
from tune_magics.verbs.datasets import read_data, skipped_notice
from tune_magics.verbs.remote import remote_for
from tune_magics.verbs.train.hardware import choose_devices, rented_seconds
from tune_magics.verbs.train.inputs import (
    StartingPoint,
    as_parent,
    find_teacher,
    has_images,
    require_suitable_data,
    require_suitable_options,
    starting_point,
    step_cap,
    write_rows,
)
from tune_magics.verbs.train.job import TrainJob
from tune_magics.verbs.train.options import TrainOptions
from tune_magics.verbs.train.recipe import as_written
from tune_magics.verbs.train.rewards import choose_rewards, try_rewards
from tune_magics.verbs.train.run import Run, follow_run, stopped_error
from tune_magics.verbs.verb import verb

# Raise this when the same options and data would train another model, so that old runs are not reused.
TRAINING_VERSION = 1

COPIED_OPTIONS = (
    "max_length",
    "trust_remote_code",
    "checkpoint_every",
    "strict",
    "shard",
    "probes",
    "mirror",
    "license",
    "classification",
)
WHAT_IS_IMITATED = {
    "preference": "These are preference pairs, of which the chosen answers are trained. --method dpo uses both.",
    "feedback": "Only the answers that are marked good are trained. --method kto uses the bad ones too.",
}


@verb(TrainOptions)
def train(options: TrainOptions) -> Run:
    """Fine-tune a model on a dataset. The same call again reuses, rejoins or resumes its run."""
    require_suitable_options(options)
    devices, rewards = choose_devices(options), choose_rewards(options)
    remote_for(options.remote, classification=options.classification)
    if options.mirror:
        mirror.require_usable(options.mirror, home())
    with Live("train", "Preparing") as live:
        try:
            data, held_out = read_data(options, live, keep_columns=rewards.reads_columns)
        except TuneError as error:
            if (finished := _finished_on_remote_data(options)) is None:
                raise
            live.notice(f"{error.message} This is the run that was trained on the data as it was then.")
            return _reused(finished, options.mirror)
        require_trainable(data)
        require_suitable_data(options, data, held_out)
        try_rewards(rewards, options, data, live)
        live.phase("Looking up the model")
        name = options.name or _name_after(data.summary.source)

        def request(earlier_run: TrainRequest | None) -> tuple[StartingPoint, TrainRequest, str]:
            start = starting_point(options, earlier_run, has_images(data, held_out))
            job = TrainRequest(
                name=name,
                model=start.model,
                parent=as_parent(start.parent) if start.parent else None,
                teacher=find_teacher(options, earlier_run),
                settings=start.settings,
                rewards=rewards.weights,
                devices=devices,
                cluster=options.as_record(Cluster),
                report_to=options.report_to or (),
                data=data.summary.source,
                data_digest=data.digest,
                columns=data.summary.columns,
                labelled=bool(data.summary.labels),
                notices=(*_notices(options, data, held_out), *start.notices),
                asked=as_written(options),
                **{name: getattr(options, name) for name in COPIED_OPTIONS},
            )
            return start, job, _key(job, options, data, held_out, rewards.fingerprints)

        # An earlier run knows its models' commits, so finding it again takes neither the hub nor its cache.
        earlier = (
            request(job) for _, job in _runs_with_same(options, ("model", "revision", "teacher"), name)
        )
        known = (candidate for candidate in earlier if (home() / f"{name}-{candidate[2]}").exists())
        start, job, key = next(known, None) or request(None)
        if options.remote:
            job = _sent(job, folder_for(RunFolder, home(), f"{name}-{key}", options.fresh), options, live)

    training = TrainJob(
        request=job,
        kind=RunFolder,
        parent=home(),
        key=f"{name}-{key}",
        fresh=options.fresh,
        write_inputs=partial(
            write_rows, options=options, data=data, held_out=held_out, columns=rewards.reads_columns
        ),
        environment={} if options.remote else device_environment(devices),
        handover=rewards.handover,
        loads_model=not options.remote,
        adapter=start.adapter,
    )
    launch = (
        run(training, lambda _: None, timeout=0) if options.background else follow_run(partial(run, training))
    )
    if launch.reused:
        return _reused(launch.folder, job.mirror)
    result = Run(launch.folder)
    if launch.interrupted or (result.status == "stopped" and not options.background):
        raise stopped_error(launch.folder)
    if not options.background:
        mark_shown(result)
    return result


def _sent(job: TrainRequest, folder: RunFolder, options: TrainOptions, live: Live) -> TrainRequest:
    earlier = [RunFolder(home() / run.id) for run in (job.parent, job.teacher and job.teacher.run) if run]
    remote = remote_for(options.remote, *earlier, models=job.models)
    assert remote
    if not (folder.is_complete or folder.has_worker() or folder.away):
        remote = remote.model_copy(update={"expected_seconds": rented_seconds(options, live)})
    return job.model_copy(update={"remote": remote})


def _reused(folder: RunFolder, mirrored_in: Path | None) -> Run:
    if mirrored_in and not folder.has_worker() and not mirror.has_finished(folder, mirrored_in):
        with writing_to(mirrored_in):
            mirror.push(folder, mirrored_in)
    result = Run(folder)
    result.cached = True
    show_unless_shown(result)
    return result


def _runs_with_same(
    options: TrainOptions, names: Collection[str], name: str = ""
) -> Iterator[tuple[RunFolder, TrainRequest]]:
    """The runs whose call gave these options the same values, the latest first."""
    asked = as_written(options)
    for folder in [] if options.fresh else all_runs():
        with suppress(TuneError):  # A damaged one.
            if folder.id.startswith(name) and all(
                asked.get(key) == folder.job.asked.get(key) for key in names
            ):
                yield folder, folder.job


def _finished_on_remote_data(options: TrainOptions) -> RunFolder | None:
    """Data on the hub or at a URL may be out of reach. The same call then still finds its finished run."""
    asked = as_written(options)
    sources = [
        asked[name] for name in ("data", "val") if name in asked and not isinstance(asked[name], float)
    ]
    remote = all(
        isinstance(text, str) and re.fullmatch(r"\w+://.+|\w[\w.-]*/[\w.-]+", text) for text in sources
    )
    if not remote or None in asked.values():
        return None
    for folder, job in _runs_with_same(options, TrainOptions.model_fields.keys() - {"mirror", "remote"}):
        if (
            folder.is_complete
            and starting_point(options, job, bool(folder.chat_format.images)).model == job.model
        ):
            with writing_to(folder.path):
                folder.mark_used()
            return folder
    return None


def _key(
    job: TrainRequest,
    options: TrainOptions,
    data: CheckedData,
    held_out: CheckedData | None,
    functions: dict[str, str],
) -> str:
    """A hash of all that affects the result. Models go by revision, so that another machine finds the same key."""
    teacher = job.teacher and [job.teacher.model.revision, job.teacher.run and job.teacher.run.model_dump()]
    return cache_key(
        TRAINING_VERSION,
        [data.digest, data.summary.columns, options.system, options.split, options.strict],
        held_out.digest if held_out else options.val,
        [job.model.revision, options.trust_remote_code, job.parent and job.parent.model_dump()],
        # Without its defaults, the key survives a release that adds an option.
        [job.settings.model_dump(exclude_defaults=True), options.max_length],
        [teacher, job.rewards, functions],
        [options.license, options.classification],
    )


def _notices(options: TrainOptions, data: CheckedData, held_out: CheckedData | None) -> list[str]:
    device = "cuda" if options.remote else likely_device()
    notices = host_notices(current_host(), device, str(home()), mirrored=bool(options.mirror))
    notices += [f"TUNE_MAX_STEPS ends this run by step {step_cap()}."] if step_cap() else []
    notices += [skipped_notice(part) for part in (data, held_out) if part and part.summary.skipped]
    if warnings := [headline(finding) for finding in data.summary.findings if finding.severity == "warning"]:
        notices.append(" ".join([*warnings, "%tune check has the details."]))
    if data.summary.kind in WHAT_IS_IMITATED and METHODS[options.method].imitates:
        notices.append(WHAT_IS_IMITATED[data.summary.kind])
    return notices


def _name_after(source: str) -> str:
    stem = Path(source).name.split(".")[0]
    return re.sub(r"[^\w-]+", "-", stem).strip("-_")[:40] or "run"
