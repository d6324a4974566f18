"""`Run`, which `train` returns, and how a cell follows a run to its end."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tune_magics.display.live import Live
from tune_magics.display.markup import present
from tune_magics.display.plots import lead_axes, lead_title
from tune_magics.display.slots import Displayed, Slot, display_mode, mark_shown
from tune_magics.errors import TuneError
from tune_magics.jobs.runner import Launch, request_stop, stop_and_wait, wait
from tune_magics.records.events import Status
from tune_magics.records.runs import Stage
from tune_magics.store.resolve import Reference, resolve
from tune_magics.store.runs import RunFolder
from tune_magics.verbs.recipe_format import FILL_IN
from tune_magics.verbs.train.panel import Follower, RunFeed, run_view, static_values
from tune_magics.verbs.train.recipe import write_recipe

OnPoll = Callable[[Launch[RunFolder]], None]

JOINED = "This run was already going; this cell now follows it."
REUSED = "This run had already finished, so nothing was trained. --fresh trains it again."


class Run(Displayed):
    """A training run. It holds no state of its own, so it is always up to date."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.cached = False
        """Whether `train` found this run already finished."""

    @property
    def id(self) -> str:
        return self._folder.id

    @property
    def name(self) -> str:
        return self._folder.label.name

    @property
    def version(self) -> int | None:
        """Its number among the runs of its name."""
        return self._folder.label.version

    @property
    def stage(self) -> Stage | None:
        return self._folder.label.stage

    @property
    def provenance(self) -> dict[str, Any] | None:
        """Where the weights came from: base model, data, settings and earlier stages. None until some are saved."""
        return self._folder.provenance.model_dump(mode="json") if self._folder.has_weights else None

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def status(self) -> Status:
        return self._folder.status

    @property
    def adapter_path(self) -> Path:
        """An ordinary PEFT folder with the tokenizer. After full fine-tuning, a whole model folder."""
        return self._folder.weights

    @property
    def pid(self) -> int | None:
        """The process id of the run's latest worker."""
        started = self._folder.history.started
        return started.pid if started else None

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict for each optimizer step. Those after which the model was validated have `val_loss`."""
        history = self._folder.history
        validated = {point.step: {"val_loss": point.loss} for point in history.validations}
        return [step.model_dump(exclude={"type"}) | validated.get(step.step, {}) for step in history.steps]

    def wait(self, timeout: float | None = None) -> "Run":
        """Show the run until it ends, or for `timeout` seconds. Raises `TuneError` if it failed."""

        def waiting(on_poll: OnPoll) -> Launch[RunFolder]:
            launch = Launch(self._folder)
            launch.interrupted = wait(self._folder, lambda: on_poll(launch), timeout)
            return launch

        follow_run(waiting)
        mark_shown(self)
        return self

    def stop(self) -> "Run":
        """Save and stop, and return once that is done. The same `train` call resumes the run."""
        if self.status == "running" or self._folder.away:
            stop_and_wait(self._folder)
        return self

    def load(self) -> tuple[Any, Any]:
        """The trained model and its tokenizer, in this process. This imports torch."""
        from tune_magics.verbs.in_kernel import load_run

        return load_run(resolve(self, "load", "a run").require_run())

    def plot(self) -> Any:
        """The loss curves, as a matplotlib figure."""
        if not self._folder.history.steps:
            raise TuneError(f"Run {self.id} has taken no step to plot.", "run.wait() follows it.")
        return lead_axes(self._folder.history, lead_title(self._folder.job.settings.method)).figure

    def recipe(self, path: str | Path | None = None) -> Path:
        """Save the YAML that makes this run again, with its earlier stages. Default: ID.yaml, in this folder."""
        file = Path(path or f"{self.id}.yaml").expanduser().absolute()
        if gaps := write_recipe(self._folder, file):
            print(
                f"{file.name} is not complete. {' and '.join(gaps)} could not be written down, as a DataFrame, a "
                f"function or an address with a secret cannot. Save it as a file, and put that in place of {FILL_IN}.",
                file=sys.stderr,
            )
        return file

    def __repr__(self) -> str:
        return f"<Run {self.id}: {self.status}>"

    def _reference_(self) -> Reference:
        return Reference.to_run(self._folder)

    def _show(self) -> None:
        show_run(self._folder, self.cached)


def show_run(run: RunFolder, cached: bool, slot: Slot | None = None) -> None:
    if run.status == "running" and display_mode() == "widget":
        slot = slot or Slot()
        feed = RunFeed(run, partial(request_stop, run), slot, (), pushed=False)
        if feed.widget.stage != "ended":  # Only a feed that sees its run end goes on to show the result.
            feed.show()
            return
    present("job", "train", slot, **static_values(run, run_view(run, [REUSED] if cached else [])))


def follow_run(waiting: Callable[[OnPoll], Launch[RunFolder]]) -> Launch[RunFolder]:
    """Show the run that `waiting` waits for, and raise if it fails or is interrupted."""
    with Live("train", "") as live:
        follower = Follower(live)

        def draw(launch: Launch[RunFolder]) -> None:
            follower.draw(launch.folder, [JOINED] if launch.joined else [])

        launch = waiting(draw)
        run, interrupted = launch.folder, launch.interrupted
        # An early failure is told by its error alone.
        if not launch.reused and (run.history.plan or run.status != "failed"):
            follower.finish(run)
    if run.status == "failed" and not interrupted:
        raise run.failure()
    if interrupted and run.status != "succeeded":
        raise stopped_error(run)
    if interrupted:
        raise TuneError(
            f"Interrupted, but run {run.id} had just finished.",
            "The same command returns it at once.",
            job=run.path,
        )
    return launch


def stopped_error(run: RunFolder) -> TuneError:
    step = run.history.saved_step
    if run.status == "running":
        message, fix = f"Run {run.id} is still saving, and will then stop.", "%tune runs shows when it has."
    elif step is None:
        message, fix = "Training was stopped before its first step.", "Run this again to start it."
    else:
        message = f"Training was stopped, and is saved at step {step:,}."
        fix = (
            "Run this again to resume. To use it as it is: %tune export, %tune chat, "
            f"or run = tune_magics.runs()[0] (its id is {run.id})."
        )
    return TuneError(message, fix, job=run.path)
