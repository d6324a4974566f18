"""`explain`: a term in plain words, with the numbers of the user's run. Some terms can be tried on a model."""

import math
from contextlib import suppress
from statistics import fmean
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.base_models.hub import hub_environment
from tune_magics.data.sensitive import mask
from tune_magics.display import glossary
from tune_magics.display.live import Live
from tune_magics.display.markup import as_page, fragment, present
from tune_magics.display.slots import Displayed, Slot, display_mode, diverting
from tune_magics.errors import TuneError
from tune_magics.jobs.resident import Resident, loaded_models
from tune_magics.planning.defaults import DEFAULT_MODELS
from tune_magics.planning.memory import trainable_parameters
from tune_magics.planning.methods import METHODS
from tune_magics.records.examples import Message, read_examples, turns_of
from tune_magics.records.images import in_words
from tune_magics.records.jobs import ModelRequest, TrainSettings
from tune_magics.records.models import ModelShape, TrainPlan
from tune_magics.records.resident import Inspect, Sampling
from tune_magics.store.resolve import resolve, resolve_run
from tune_magics.store.runs import RunFolder, all_runs
from tune_magics.verbs.options import Options, Words, path_as_text
from tune_magics.verbs.train.panel import TUNING_NAMES
from tune_magics.verbs.verb import validate, verb

EXPERIMENTS = {
    "token": "tokens",
    "temperature": "choices",
    "top-k": "choices",
    "top-p": "choices",
    "rank": "shape",
}
RANKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
DEFAULT_TEXT = {
    "tokens": "Unbelievably, 12,345 bicycles crossed Zürich.",
    "choices": "Name an animal.",
    "shape": "",
}
CONTROLS: dict[str, list[dict[str, Any]]] = {
    "tokens": [{"name": "text", "label": "Text"}],
    "choices": [
        {"name": "text", "label": "Message"},
        {"name": "begun", "label": "The answer so far"},
        {"name": "temperature", "label": "Temperature", "range": [0, 2, 0.05]},
        {"name": "top_k", "label": "Top-k (0 for all)", "range": [0, 50, 1]},
        {"name": "top_p", "label": "Top-p", "range": [0.05, 1, 0.05]},
    ],
    "shape": [{"name": "rank", "label": "Rank", "range": [1, 256, 1]}],
}


class ExperimentOptions(Options, frozen=True):
    """What the controls of an interactive entry set."""

    text: str | None = Field(default=None, max_length=2000)
    """For token: the text to split. For temperature, top-k and top-p: the user's message."""
    begun: str = Field(default="", max_length=2000)
    """For temperature, top-k and top-p: the answer so far."""
    temperature: float = Field(default=1.0, ge=0, le=2)
    """The temperature to start with."""
    top_k: int = Field(default=0, ge=0, le=50)
    """The top-k to start with; 0 for all."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """The top-p to start with."""
    rank: int | None = Field(default=None, ge=1, le=1024)
    """For rank: the one to start with. Default: the run's."""


class ExplainOptions(ExperimentOptions, frozen=True):
    term: Annotated[str | None, Words.REST_AS_TEXT] = Field(default=None, kw_only=False)
    """A term, or words to search for. Default: list every term."""
    run: Any = None
    """The run whose numbers and model the entry uses. Default: the latest, if there is one."""
    model: Annotated[str | None, BeforeValidator(path_as_text)] = None
    """A hub id or a folder for an interactive entry, in place of a run's model."""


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
            if term.name in EXPERIMENTS:
                inputs = ExperimentOptions(
                    **{name: getattr(self._options, name) for name in ExperimentOptions.model_fields}
                )
                experiment = Experiment(term.name, self._subject(), inputs)
                tried = experiment.values()
        except TuneError as error:
            if self._options.model:
                raise
            entry["missing"] = str(error)  # The definition is still shown, with no model or network.
        if tried and display_mode() == "widget":
            experiment.show(entry, tried)
        else:
            present("explain", "explain", **entry, **tried or {})
            if tried:
                experiment.close()

    def _subject(self) -> Inspect:
        if self._run and self._run.has_weights:
            job = self._run.job
            return Inspect(
                job=ModelRequest(model=job.model, trust_remote_code=job.trust_remote_code), run=self._run.path
            )
        model = resolve(self._options.model or DEFAULT_MODELS["cpu"], "try this", "a base model").model
        return Inspect(job=ModelRequest(model=model, trust_remote_code=False), run=None)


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
    run = None if options.model else _latest_run() if options.run is None else resolve_run(options.run)
    return Explanation(terms, options, run)


class Experiment:
    """A term tried on a model. Its worker starts on demand, and is unloaded by the next experiment or by training."""

    def __init__(self, term: str, subject: Inspect, inputs: ExperimentOptions) -> None:
        self._look_at, self._subject = EXPERIMENTS[term], subject
        run = RunFolder(subject.run) if subject.run else None
        self._settings = run.job.settings if run else TrainSettings()
        asked = _held_out_message(run) if run and self._look_at == "choices" else None
        usual = {"text": asked or DEFAULT_TEXT[self._look_at], "rank": self._settings.rank}
        self.inputs = inputs.model_copy(
            update={name: value for name, value in usual.items() if getattr(inputs, name) is None}
        )
        self._worker: Resident | None = None
        self._shape: ModelShape | None = None
        loaded_models.add(self)

    def close(self) -> None:
        if self._worker is not None:
            self._worker.close()

    def values(self) -> dict[str, Any]:
        """For the `experiment` templates."""
        values = {
            "look_at": self._look_at,
            "inputs": self.inputs,
            "model": self._subject.job.model.public_name,
        }
        if self._shape is None:
            messages: list[Message] = [
                {"role": "user", "content": self.inputs.text},
                {"role": "assistant", "content": self.inputs.begun},
            ]
            sampling = Sampling(**self.inputs.model_dump(include={"temperature", "top_k", "top_p"}))
            with Live("explain", self._subject.job.model.public_name) as live:
                seen = self._running_worker(live).look_at(self._look_at, messages, sampling)
            if seen.shape is None:
                return values | {"seen": seen}
            self._shape = seen.shape
            self.close()
        counts = {
            rank: trainable_parameters(self._shape, self._settings.model_copy(update={"rank": rank}), "lora")
            for rank in sorted({*RANKS, self.inputs.rank or 1})
        }
        return values | {"counts": counts, "parameters": self._shape.parameters}

    def show(self, entry: dict[str, Any], values: dict[str, Any]) -> None:
        from tune_magics.display.widgets import ExplainWidget

        def controls() -> list[dict[str, Any]]:
            return [
                control | {"value": getattr(self.inputs, control["name"])}
                for control in CONTROLS[self._look_at]
            ]

        def respond(request: dict[str, Any]) -> None:
            try:
                self.inputs = validate(
                    "explain", ExperimentOptions, self.inputs.model_dump() | request["values"]
                )
                with diverting(lambda _: None):
                    tried = self.values()
                widget.update(result_html=fragment("experiment.html", **tried), controls=controls(), error="")
                widget.slot.keep(as_page("explain", "explain", **entry, **tried))
            except TuneError as error:
                widget.update(error=error.message)

        widget = ExplainWidget(
            respond,
            entry_html=fragment("explain.html", **entry),
            controls=controls(),
            result_html=fragment("experiment.html", **values),
        )
        Slot().show(widget, as_page("explain", "explain", **entry, **values))

    def _running_worker(self, live: Live) -> Resident:
        if self._worker is None or not self._worker.alive:
            for other in loaded_models:
                if isinstance(other, Experiment):
                    other.close()
            self._worker = Resident(self._subject, hub_environment(self._subject.job.model), live)
        return self._worker


def in_this_run(term: str, run: RunFolder) -> str | None:
    history = run.history
    if history.plan is None or not history.steps:
        return None
    return (_setting_facts(run, history.plan) | _curve_facts(run) | _export_facts(run)).get(term)


def _setting_facts(run: RunFolder, plan: TrainPlan) -> dict[str, str]:
    job, began, last = run.job, run.history.began, run.history.steps[-1]
    asked, per_epoch = job.settings, math.ceil(plan.train_rows / job.settings.batch_size)
    learning = (
        f"{TUNING_NAMES[plan.tuning]}, in which {began.trainable_parameters if began else 0:,} weights learn."
    )
    passes = (
        f"{plan.train_rows:,} rows in batches of {asked.batch_size} make {units.count(per_epoch, 'step')} an epoch. "
        f"It took {last.step:,}, or {last.epoch:.3g} epochs."
    )
    facts = {
        **dict.fromkeys(("adapter", "LoRA", "QLoRA", "DoRA", "full fine-tuning", "parameters"), learning),
        **dict.fromkeys(("epoch", "step", "batch size"), passes),
        **dict.fromkeys(
            ("learning rate", "schedule"),
            f"The rate peaked at {plan.lr:g}, and was {last.lr:.2g} at step {last.step:,}.",
        ),
        "base model": f"{job.model.public_name}.",
        "held-out data": f"{plan.val_rows:,} rows were held out, and {plan.train_rows:,} trained on.",
        "max length": f"Rows were cut at {plan.max_length:,} tokens.",
        "precision": f"{plan.precision}, on the {plan.device.name}.",
        "gradient accumulation": f"A pass holds {plan.token_budget:,} distinct tokens; the last step had {last.tokens:,}.",
        "activation checkpointing": f"It was planned {'with' if plan.checkpointing else 'without'} it.",
        "prefix sharing": "Shared prompts were computed once."
        if began and began.packed
        else "Rows were padded.",
        "seed": f"{asked.seed}.",
    }
    if plan.tuning != "full":
        alpha = asked.effective_alpha
        facts |= {
            "rank": f"Rank {asked.rank}: {learning}",
            "alpha": f"Alpha {alpha:g} over rank {asked.rank} scales the adapter by {alpha / asked.rank:.3g}.",
            "target modules": f"{', '.join(asked.targets)}.",
            "dropout": f"{asked.dropout:g}.",
        }
    if last.memory_bytes:
        facts["memory"] = (
            f"It peaked at {units.size(last.memory_bytes)}, of {units.size(plan.device.memory_bytes)} free."
        )
    if run.has_weights:
        facts["special token"] = f"An answer ends with {run.chat_format.stop_tokens[0]}."
        facts["context window"] = f"Its exports ask for {run.provenance.context_length:,} tokens."
        facts["system prompt"] = run.chat_format.system or "Its rows shared none."
    return facts


def _curve_facts(run: RunFolder) -> dict[str, str]:
    steps, points, method = run.history.steps, run.history.validations, run.job.settings.method
    norms = [step.grad_norm for step in steps]
    facts = {
        "loss": f"It went from {steps[0].loss:.3f} to {fmean(step.loss for step in steps[-5:]):.3f}.",
        "gradient norm": f"It peaked at {max(norms):.3g}, and ended at {norms[-1]:.3g}.",
    }
    if len(points) < 2:
        return facts
    first, best, last = points[0], min(points, key=lambda point: point.loss), points[-1]
    course = (
        f"Validation loss began at {first.loss:.3f}, was lowest at step {best.step:,} ({best.loss:.3f}), "
        f"and ended at {last.loss:.3f}."
    )
    facts |= dict.fromkeys(("validation loss", "overfitting", "underfitting", "early stopping"), course)
    if METHODS[method].imitates and not METHODS[method].needs_teacher and max(first.loss, last.loss) < 50:
        facts["perplexity"] = (
            f"On held-out rows it went from {math.exp(first.loss):.1f} to {math.exp(last.loss):.1f}."
        )
    for name in last.measures.keys() & first.measures.keys():
        facts[name.replace("_", " ")] = (
            f"On held-out rows it went from {first.measures[name]:.3f} to {last.measures[name]:.3f}."
        )
    return facts


def _export_facts(run: RunFolder) -> dict[str, str]:
    if not (export := run.latest_export()):
        return {}
    described = (
        f"{file.quant} is {units.size(file.size_bytes)}, at {file.bits_per_weight:.1f} bits a weight"
        + (f", with a KL of {file.verification.kl_divergence:.4f}." if file.verification else ".")
        for file in export.files
    )
    return dict.fromkeys(("GGUF", "quantization", "K-quant", "KL divergence"), " ".join(described))


def _latest_run() -> RunFolder | None:
    for run in all_runs():
        with suppress(TuneError):  # A damaged one.
            if run.job and run.history.steps:
                return run
    return None


def _held_out_message(run: RunFolder) -> str | None:
    examples = (example for file in (run.val_file, run.train_file) for _, _, example in read_examples(file))
    turns = turns_of(next(examples))
    return next((mask(in_words(turn["content"]))[:500] for turn in turns if turn["role"] == "user"), None)
