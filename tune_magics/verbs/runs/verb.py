"""`runs` and `stop`: the runs in TUNE_HOME, from any kernel."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.display.markup import in_host_words
from tune_magics.display.slots import Displayed
from tune_magics.errors import TuneError, did_you_mean
from tune_magics.jobs.executors import executor_of
from tune_magics.jobs.runner import stop_and_wait
from tune_magics.records.jobs import TrainRequest
from tune_magics.records.runs import Stage
from tune_magics.store import disk, registry
from tune_magics.store.deployments import DeploymentFolder, all_deployments, find_deployment, jobs_away
from tune_magics.store.resolve import resolve_run
from tune_magics.store.runs import RunFolder, all_runs, find_runs, home
from tune_magics.store.summaries import Summary, summarise
from tune_magics.verbs.deploy import server_of
from tune_magics.verbs.eval.compare import paired_comparisons
from tune_magics.verbs.eval.result import show_evaluation
from tune_magics.verbs.options import Options, Words, plain_name
from tune_magics.verbs.runs.panel import show_comparison, show_details, show_disk, show_history
from tune_magics.verbs.serve import Server
from tune_magics.verbs.train.run import Run
from tune_magics.verbs.verb import verb

View = Callable[[Sequence[Summary], list[str]], None]


def _as_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else () if value is None else (value,)


class RunsOptions(Options, frozen=True):
    action: Literal["list", "show", "compare", "rename", "stage", "disk", "clean", "remove"] = Field(
        default="list", kw_only=False
    )
    """What to do. The runs follow it, as in: runs compare tickets@1 tickets@2."""
    run: Annotated[Any, BeforeValidator(_as_sequence), Words.REST_LISTED] = Field(
        default=None, kw_only=False, validate_default=True
    )
    """The runs to act on. A name stands for all its versions in list, compare, disk and clean."""
    to: str | None = None
    """For rename, the new name. For stage: staging, production, archived or none. It can also follow the run."""
    exports: bool = False
    """For clean: also delete finished exports, but not those of runs in staging or production."""


@contextmanager
def _gc_paused() -> Iterator[None]:
    """Listing many runs allocates enough to trigger full collections, each of which scans the whole kernel."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class RunList(list[Run], Displayed):
    def __init__(self, folders: Iterable[RunFolder], view: View = show_history, *notices: str) -> None:
        self._view, self._notices = view, list(notices)
        self._requests: dict[Path, tuple[RunFolder, TrainRequest]] = {}
        for folder in folders:
            try:
                self._requests[folder.path] = folder, folder.job
                self.append(Run(folder))
            except TuneError as error:
                self._notices.append(f"{error.message} {error.fix}")

    @_gc_paused()
    def _show(self) -> None:
        present = [
            self._requests[run.path] for run in self if run.path in self._requests and run.path.exists()
        ]
        self._view([summarise(*run) for run in present], self._notices)


@verb(RunsOptions)
@_gc_paused()
def runs(options: RunsOptions) -> list[Run]:
    """List the runs, the latest first; or show, compare, rename, stage, measure, clean or remove them."""
    action, references = options.action, list(options.run)
    if options.to is not None and action not in ("rename", "stage"):
        raise TuneError(f"--to has no meaning for {action}.", "It belongs to rename and stage.")
    if options.exports and action != "clean":
        raise TuneError(f"--exports has no meaning for {action}.", "It belongs to clean.")
    if action in ("rename", "stage"):
        words = references if options.to is None else [*references, options.to]
        if len(words) != 2 or not isinstance(words[1], str):
            example = "support-bot" if action == "rename" else "production"
            raise TuneError(
                f"{action} takes one run and its new {'name' if action == 'rename' else 'stage'}.",
                f"For example: %tune runs {action} tickets@2 {example}",
            )
        return (_rename if action == "rename" else _stage)(resolve_run(words[0]), words[1])
    if action == "remove":
        return _remove(references)
    if action == "show":
        return RunList(
            [resolve_run(reference) for reference in references] or _require_any(all_runs())[:1], show_details
        )
    folders = (
        _unique(folder for reference in references for folder in _matching_runs(reference))
        if references
        else all_runs()
    )
    if action == "compare":
        return _compare(folders if references else folders[:2])
    if action == "clean":
        return RunList(
            folders,
            show_disk,
            *_cleaning_notices(disk.clean(folders, options.exports, caches=not references)),
        )
    if action == "disk":
        return RunList(folders, show_disk)
    return RunList(folders, show_history, *_elsewhere())


def _elsewhere() -> Iterator[str]:
    """A line for all that may be costing money or holding a GPU. It also takes up any job that nothing follows."""
    for folder, away in jobs_away():
        with suppress(TuneError):
            executor_of(folder).sync(folder)
        if not DeploymentFolder(folder.path).is_deployed:
            job = folder.path.name if RunFolder(folder.path).train_file.exists() else away.name
            state = "was out of reach, and may still be on" if away.lost else "is on"
            ending = away.cannot_stop or f"%tune stop {job} ends it."
            yield " ".join(filter(None, [f"{job} {state} {away.place}.", away.terms, ending]))
    for folder in all_deployments():
        name, record = folder.path.name, folder.record
        served = f"{name} is deployed{f' at {record.url}' * bool(record.url)} on {record.place}."
        yield " ".join(filter(None, [served, record.terms, f"%tune stop {name} ends it."]))


class StopOptions(Options, frozen=True):
    run: Any = Field(default=None, kw_only=False)
    """A run; or a deployment or a job on another machine, as %tune runs names it. Default: the run that trains."""


@verb(StopOptions)
def stop(options: StopOptions) -> Any:
    """Save and stop a run that is training, or end a deployment."""
    if server := _server_named(options.run):
        server.stop()
        return server
    for folder, away in jobs_away():
        if options.run == away.name:
            stop_and_wait(folder)
            return Run(run) if (run := RunFolder(folder.path)).train_file.exists() else runs()
    folders = all_runs() if options.run is None else _matching_runs(options.run)
    running = next((folder for folder in folders if folder.has_worker() and folder.status == "running"), None)
    if running is None and options.run is None:
        raise TuneError(f"No run in {home()} is training.", "%tune runs lists them all.")
    return Run(running or next((folder for folder in folders if folder.away), folders[0])).stop()


def _server_named(given: object) -> Server | None:
    deployment = find_deployment(given) if isinstance(given, str) else None
    return server_of(deployment) if deployment else given if isinstance(given, Server) else None


def _rename(run: RunFolder, name: str) -> RunList:
    try:
        plain_name(name)
    except ValueError as error:
        raise TuneError(f"The new name {error}; got {name!r}.", "Choose another.") from None
    if (home() / name).is_dir():
        raise TuneError(f"{name} is a folder in {home()}, so it cannot be a name too.", "Choose another.")
    before = run.label
    registry.rename(_require_in_home(run), name)
    notice = f"{before} is now {run.label}. Its id and its old name still refer to it."
    return RunList([run], show_details, *([notice] if before.name != name else []))


def _require_in_home(run: RunFolder) -> RunFolder:
    if not run.is_in_home or run.id[0] == ".":
        raise TuneError(
            f"{run.path} is not one of the runs in {home()}, so it is left as it is.",
            "Set TUNE_HOME to the folder that holds it.",
        )
    return run


def _stage(run: RunFolder, stage: str) -> RunList:
    stages = (*get_args(Stage), "none")
    if stage not in stages:
        raise TuneError(
            f"{stage!r} is not a stage.{did_you_mean(stage, stages)}", f"The stages are {', '.join(stages)}."
        )
    displaced = registry.set_stage(_require_in_home(run), None if stage == "none" else cast(Stage, stage))
    notices = [f"{run.label} has no stage now." if stage == "none" else f"{run.label} is now {stage}."]
    notices += [f"{label} was {stage}, and is now archived." for label in displaced]
    return RunList(find_runs(run.label.name), show_history, " ".join(notices))


def _remove(references: Sequence[Any]) -> RunList:
    if not references:
        raise TuneError(
            "Name the runs to remove.",
            "For example: %tune runs remove tickets@1. %tune runs disk shows their sizes.",
        )
    folders = []
    for reference in references:
        matches = _matching_runs(reference)
        if len(matches) > 1:
            raise TuneError(
                f"{reference} is {len(matches)} runs, so nothing was removed.",
                f"Name each one: {' '.join(str(run.label) for run in matches[:10])}",
            )
        folders.append(_require_in_home(matches[0]))
    folders = _unique(folders)
    freed = disk.remove_runs(folders)
    names = ", ".join(folder.id for folder in folders)
    return RunList(all_runs(), show_history, f"Removed {names}, which freed {units.size(freed)}.")


def _matching_runs(reference: object) -> list[RunFolder]:
    return find_runs(reference) if isinstance(reference, str) else [resolve_run(reference)]


def _unique(folders: Iterable[RunFolder]) -> list[RunFolder]:
    return list({folder.path.resolve(): folder for folder in folders}.values())


def _require_any(folders: list[RunFolder]) -> list[RunFolder]:
    if not folders:
        raise TuneError(f"There is no run in {home()}.", "Start one with %tune train DATA.")
    return folders


def _compare(folders: list[RunFolder]) -> RunList:
    if len(_require_any(folders)) < 2:
        raise TuneError(
            f"There is nothing to compare {folders[0].id} with.",
            "Name two runs or more; %tune runs lists them.",
        )
    return RunList(folders, _show_comparison)


def _show_comparison(runs: Sequence[Summary], notices: list[str]) -> None:
    views, hints = paired_comparisons([run.folder for run in runs])
    show_comparison(runs, [*notices, *map(in_host_words, hints)])
    for view, saved in views:
        show_evaluation(view, saved)


def _cleaning_notices(freed: dict[Path, int]) -> list[str]:
    if not freed:
        return ["There was nothing to clean."]
    names = [
        f"{path.relative_to(home()) if path.is_relative_to(home()) else path} ({units.size(size)})"
        for path, size in freed.items()
    ]
    return [f"Freed {units.size(sum(freed.values()))}.", f"Removed {', '.join(names)}."]
