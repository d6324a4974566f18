"""`explain`: a term in plain words, with the numbers of the user's run."""

from contextlib import suppress
from typing import Any

from tune_magics.api.experiments import LOOKS_AT, Experiment
from tune_magics.api.run import run_folder
from tune_magics.api.verb import verb
from tune_magics.errors import TuneError
from tune_magics.panels.display import Displayed, display_mode
from tune_magics.panels.markup import as_page, fragment, present
from tune_magics.panels.term_numbers import in_this_run
from tune_magics.planning import glossary
from tune_magics.planning.defaults import DEFAULT_MODELS
from tune_magics.planning.hub import resolve_model
from tune_magics.specs.jobs import ModelJob
from tune_magics.specs.options.teaching import Dials, ExplainOptions
from tune_magics.specs.resident import Inspect
from tune_magics.store.runs import RunFolder, all_runs


class Explanation(Displayed):
    def __init__(self, terms: list[glossary.Term], options: ExplainOptions, run: RunFolder | None) -> None:
        self._terms, self._options, self._run = terms, options, run

    def __repr__(self) -> str:
        return "\n".join(f"{term.name}: {term.short}" for term in self._terms)

    def _show(self) -> None:
        if len(self._terms) > 1:
            present("glossary", "explain", terms=self._terms, searched=self._options.term)
            return
        [term], run = self._terms, self._run
        entry: dict[str, Any] = {
            "term": term,
            "run": run and run.id,
            "numbers": run and in_this_run(term.name, run),
        }
        tried = None
        try:
            if term.name in LOOKS_AT:
                dials = Dials(**{name: getattr(self._options, name) for name in Dials.model_fields})
                experiment = Experiment(term.name, self._subject(), dials)
                tried = experiment.values()
        except TuneError as error:
            if self._options.model:
                raise
            entry["missing"] = str(error)  # The words need no model, and so no network.
        if tried and display_mode() == "widget":
            experiment.show(
                fragment("explain.html", **entry), tried, as_page("explain", "explain", **entry, **tried)
            )
        else:
            present("explain", "explain", **entry, **tried or {})
            if tried:
                experiment.close()

    def _subject(self) -> Inspect:
        if self._run and self._run.has_weights:
            job = self._run.job
            return Inspect(
                job=ModelJob(model=job.model, trust_remote_code=job.trust_remote_code), run=self._run.path
            )
        model = resolve_model(self._options.model or DEFAULT_MODELS["cpu"])
        return Inspect(job=ModelJob(model=model, trust_remote_code=False), run=None)


@verb(ExplainOptions)
def explain(options: ExplainOptions) -> Explanation:
    """Say what a term means and how to decide by it, with your run's numbers. Some can be tried on a model."""
    terms = glossary.all_terms()
    if options.term:
        terms = [term] if (term := glossary.look_up(options.term)) else glossary.search(options.term)
    if not terms:
        raise TuneError(f"No entry mentions {options.term!r}.", "%tune explain lists every term.")
    if options.model and options.run is not None:
        raise TuneError("A run has its own model.", "Give --run or --model, not both.")
    run = None if options.model else _latest_run() if options.run is None else run_folder(options.run)
    return Explanation(terms, options, run)


def _latest_run() -> RunFolder | None:
    for run in all_runs():
        with suppress(TuneError):  # A damaged one.
            if run.job and run.history.steps:
                return run
    return None
