"""`runs` and `stop`: the runs in TUNE_HOME, from any kernel."""

from tune_magics.api.run import Run, run_folder
from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.panels.display import Displayed
from tune_magics.panels.markup import present
from tune_magics.specs.options.common import Options, RunOptions
from tune_magics.store.runs import all_runs, home


class RunList(list[Run], Displayed):
    def __init__(self) -> None:
        self._unreadable: list[str] = []
        for folder in all_runs():
            try:
                self.append(Run(folder))
            except TuneError as error:
                self._unreadable.append(f"{error.message} {error.fix}")

    def _show(self) -> None:
        rows = []
        for run in self:
            history = run._folder.history
            loss = f"{history.validations[-1].loss:.3f}" if history.validations else ""
            rows.append((run.id, run.status, run._job.model.public_name, len(history.steps), loss))
        present("runs", "runs", rows=rows, home=str(home()), notices=self._unreadable)


@verb(Options)
def runs(options: Options) -> list[Run]:
    """List the runs, the latest first."""
    return RunList()


@verb(RunOptions)
def stop(options: RunOptions) -> Run:
    """Save and stop a run that is training."""
    if options.run is not None:
        return Run(run_folder(options.run)).stop()
    running = next((folder for folder in all_runs() if folder.status == "running"), None)
    if running is None:
        raise TuneError(f"No run in {home()} is training.", "%tune runs lists them all.")
    return Run(running).stop()
