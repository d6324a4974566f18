"""Show a run, and follow it while it trains."""

from collections.abc import Callable
from functools import partial
from typing import Any

from tune_magics.api.waiting import wait_or_stop
from tune_magics.errors import TuneError
from tune_magics.jobs.batch import follow, request_stop
from tune_magics.panels.curves import lead_title
from tune_magics.panels.display import Displayed, Slot, display_mode, mark_shown
from tune_magics.panels.live import Live
from tune_magics.panels.markup import present
from tune_magics.panels.plots import lead_axes
from tune_magics.panels.train_panel import Follower, RunFeed, run_view, static_values
from tune_magics.store.runs import RunFolder

REUSED = "This run had already finished, so nothing was trained. --fresh trains it again."


def show_run(run: RunFolder, cached: bool, slot: Slot | None = None) -> None:
    if run.status == "running" and display_mode() == "widget":
        RunFeed(run, partial(request_stop, run), slot or Slot(), (), pushed=False).show()
    else:
        present("job", "train", slot, **static_values(run, run_view(run, [REUSED] * cached)))


def run_figure(run: RunFolder) -> Any:
    if not run.history.steps:
        raise TuneError(f"Run {run.id} has taken no step to plot.", "run.wait() follows it.")
    return lead_axes(run.history, lead_title(run.job.settings.method)).figure


def follow_run(
    result: Displayed, run: RunFolder, start: Callable[[], None], timeout: float | None, *remarks: str
) -> None:
    """Start the run and show it until it ends. `result` is the object that stands for it."""
    with Live("train", run.id) as live:
        follower = Follower(run, partial(request_stop, run), remarks, live)

        def start_and_follow() -> None:
            start()
            follow(run, follower.draw, timeout)

        interrupted = wait_or_stop(run, start_and_follow, follower.draw)
        # An early failure is told by its error alone.
        if run.history.plan or run.status != "failed":
            follower.finish()
            mark_shown(result)
    if run.status == "failed" and not interrupted:
        raise run.failure()
    if interrupted and run.status != "succeeded":
        raise stopped_error(run)
    if interrupted:
        raise TuneError(
            f"Interrupted, but run {run.id} had just finished.", "The same command returns it at once."
        )


def stopped_error(run: RunFolder) -> TuneError:
    step = run.history.saved_step
    if run.status == "running":
        return TuneError(
            f"Run {run.id} is still saving, and will then stop.", "%tune runs shows when it has."
        )
    if step is None:
        return TuneError("Training was stopped before its first step.", "Run this again to start it.")
    return TuneError(
        f"Training was stopped, and is saved at step {step:,}.",
        "Run this again to resume. To use it as it is: %tune export, %tune chat, "
        f"or run = tune_magics.runs()[0] (its id is {run.id}).",
    )
