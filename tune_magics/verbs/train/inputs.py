"""What a run starts from: its model, its teacher, and the rows that its method trains on and holds out."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tune_magics.base_models.hub import resolve_model
from tune_magics.base_models.packs import packed_model
from tune_magics.data.checked import CheckedData, split_indices
from tune_magics.errors import TuneError, flag
from tune_magics.host.machine import likely_device
from tune_magics.planning.defaults import DEFAULT_IMAGE_MODELS, DEFAULT_MODELS, default_val_fraction
from tune_magics.planning.memory import why_not_shardable
from tune_magics.planning.methods import METHODS, foreign_options
from tune_magics.planning.optimizers import optimizer_of
from tune_magics.records.examples import Located, write_examples
from tune_magics.records.jobs import Parent, Teacher, TrainRequest, TrainSettings
from tune_magics.records.models import ModelRef
from tune_magics.remote.targets import parse_target
from tune_magics.store.resolve import Reference
from tune_magics.store.runs import RunFolder, home
from tune_magics.verbs.datasets import learnable, nothing_to_learn
from tune_magics.verbs.importing import resolve_or_import
from tune_magics.verbs.train.formatting import formatting_of
from tune_magics.verbs.train.options import PlanOptions

KIND_NAMES = {
    "conversation": "conversations",
    "text": "plain text",
    "fill-in": "fill-in-the-middle rows",
    "preference": "preference pairs",
    "feedback": "answers marked good or bad",
    "prompt": "prompts",
}


def require_suitable_options(options: PlanOptions) -> None:
    """An option of another method would otherwise be silently ignored."""
    for name in foreign_options(options.method):
        if getattr(options, name) not in (None, type(options).model_fields[name].default):
            methods = " or ".join(method for method, entry in METHODS.items() if name in entry.options)
            raise TuneError(
                f"{flag(name)} has no meaning for --method {options.method}.",
                f"Leave it out, or use --method {methods}.",
            )
    if options.shard and (refusal := why_not_shardable(options.as_record(TrainSettings))):
        raise refusal
    if options.beta == 0 and not METHODS[options.method].samples:
        raise TuneError(
            f"With --beta 0, {options.method} would learn no preference.", "Give a value above 0."
        )
    if options.tuning == "full" and (
        options.rslora or optimizer_of(options.as_record(TrainSettings)).b_ratio != 1
    ):
        asked = "--rslora" if options.rslora else f"--optimizer {options.optimizer}"
        raise TuneError(f"{asked} is for an adapter, and --tuning full has none.", "Leave out one of them.")


def require_suitable_data(options: PlanOptions, data: CheckedData, held_out: CheckedData | None) -> None:
    entry = METHODS[options.method]
    for part in filter(None, [data, held_out]):
        if (kind := part.summary.kind) not in entry.kinds:
            others = [
                method for method, other in METHODS.items() if kind in other.kinds and not other.needs_teacher
            ]
            raise TuneError(
                f"{options.method} needs {entry.needs}. {part.summary.source} holds {KIND_NAMES[kind]}.",
                f"If its columns were misread, name them with --columns. Or use --method {' or '.join(others)}.",
            )
    _require_suitable_for_images(options, has_images(data, held_out))
    kinds = {part.summary.kind for part in (data, held_out) if part}
    if held_out and len(kinds) > 1 and kinds & ({"text"} if entry.imitates else {"feedback"}):
        raise TuneError(
            f"The training data was read as {data.summary.shape}, but the held-out data as {held_out.summary.shape}.",
            "Give --val data of the same shape, or a fraction such as 0.1.",
        )


def has_images(data: CheckedData, held_out: CheckedData | None) -> bool:
    return bool(data.summary.images or (held_out and held_out.summary.images))


def _require_suitable_for_images(options: PlanOptions, images: bool) -> None:
    if options.image_size and not images:
        raise TuneError(
            "--image-size is given, and no row has an image.", "Name their column: --columns image=NAME"
        )
    unsuited = {
        "method": options.method != "sft",
        "tuning": options.tuning == "full",
        "loss_on": options.loss_on == "all",
    }
    for name in filter(unsuited.get, unsuited if images else ()):
        raise TuneError(
            f"The data has images, which {flag(name)} {getattr(options, name)} cannot train on.",
            f"Leave out {flag(name)}: images are trained by sft, with an adapter, on the answers. "
            "Or leave the images out with --columns image=",
        )


@dataclass(frozen=True)
class StartingPoint:
    model: ModelRef
    settings: TrainSettings
    parent: RunFolder | None = None
    adapter: Path | None = None
    notices: tuple[str, ...] = ()


def starting_point(
    options: PlanOptions, earlier_run: TrainRequest | None = None, images: bool = False
) -> StartingPoint:
    """A hub model that is not on this machine is taken at the commit that `earlier_run` used."""
    settings = options.as_record(TrainSettings).model_copy(update=dict(formatting_of(options)))
    if cap := step_cap():
        settings = settings.model_copy(update={"max_steps": min(settings.max_steps or cap, cap)})
    device = likely_device()
    if options.remote:
        device = "cuda" if parse_target(options.remote).has_gpu else "cpu"
    given = options.model or (DEFAULT_IMAGE_MODELS if images else DEFAULT_MODELS)[device]
    reference = _model_or_run(given, "train on", options, earlier_run, options.revision)
    if (parent := reference.run) is None:
        if reference.four_bit and settings.tuning == "auto":
            settings = settings.model_copy(update={"tuning": "qlora"})
        return StartingPoint(reference.model, settings, notices=reference.notices)
    _require_in_home(parent)
    if options.revision:
        raise TuneError(
            f"--revision is for a model on the hub, and {reference.name} is a run or an adapter.",
            "Leave it out. An adapter's base model is taken at the revision in its adapter_config.json.",
        )
    plan, earlier = parent.history.plan, parent.job.settings
    assert plan is not None
    if plan.tuning == "full":
        return StartingPoint(resolve_model(str(parent.weights)), settings, parent)

    # The same adapter goes on learning, so that one export holds both stages.
    inherited: dict[str, Any] = {"tuning": plan.tuning, "rank": earlier.rank, "targets": earlier.targets}
    inherited |= {"alpha": earlier.effective_alpha, "rslora": earlier.rslora}
    if parent.job.imported and earlier.tuning != "dora" and options.tuning in ("auto", "lora", "qlora"):
        # Nothing in its files says in how many bits its base model should be loaded.
        inherited["tuning"] = (
            "qlora" if (options.tuning, earlier.tuning) == ("auto", "qlora") else options.tuning
        )
    for name, value in inherited.items():
        asked = getattr(options, name)
        same = set(asked) == set(value) if name == "targets" else asked in (value, None, "auto")
        if name in options.model_fields_set and not same:
            raise TuneError(
                f"Run {parent.id} has {flag(name)} {','.join(value) if name == 'targets' else value}, and a run "
                "that goes on from it trains the same adapter.",
                f"Leave out {flag(name)}. Or run %tune export --quant none --merged, and give that folder as --model.",
            )
    if images and not options.image_size:
        inherited["image_size"] = plan.image_size
    settings = settings.model_copy(update=inherited)
    return StartingPoint(parent.job.model, settings, parent, parent.weights, reference.notices)


def find_teacher(options: PlanOptions, earlier_run: TrainRequest | None = None) -> Teacher | None:
    if not METHODS[options.method].needs_teacher:
        return None
    if options.teacher is None:
        raise TuneError(
            f"{options.method} needs a teacher.",
            "Give --teacher a larger model of the same family, or a run.",
        )
    return as_teacher(_model_or_run(options.teacher, "learn from", options, earlier_run))


def write_rows(
    folder: RunFolder,
    options: PlanOptions,
    data: CheckedData,
    held_out: CheckedData | None,
    columns: bool = False,
) -> None:
    """With `columns`, each row keeps all that its source had, for the rewards."""
    if held_out is None:
        fraction = default_val_fraction(data.summary.rows) if options.val is None else options.val
        kept, left_out = split_indices(data, fraction, options.seed)
    else:
        kept = list(range(data.summary.rows))
        left_out = [index for index in range(held_out.summary.rows) if index not in held_out.generated]
    for file, part, indices in (
        (folder.train_file, data, kept),
        (folder.val_file, held_out or data, left_out),
    ):
        write_examples(
            file, _rows(options, part, indices), map(part.columns_of, indices) if columns else None
        )
    if not folder.train_file.stat().st_size:
        raise nothing_to_learn(data)


def step_cap() -> int | None:
    """A cap on every run, for rehearsing notebooks."""
    text = os.environ.get("TUNE_MAX_STEPS", "")
    if text and not (text.isdecimal() and int(text)):
        raise TuneError(f"TUNE_MAX_STEPS is {text!r}.", "Set it to a number of steps, or unset it.")
    return int(text) if text else None


def _model_or_run(
    given: Any,
    purpose: str,
    options: PlanOptions,
    earlier_run: TrainRequest | None,
    revision: str | None = None,
) -> Reference:
    def pin(name: str) -> ModelRef:
        return _earlier_revision(name, earlier_run, revision) or resolve_model(name, revision)

    return resolve_or_import(
        given, purpose, "a base model", "a run", pin=pin, trust_remote_code=options.trust_remote_code
    )


def _earlier_revision(name: str, job: TrainRequest | None, revision: str | None) -> ModelRef | None:
    """The commit of `name` that an earlier run used, unless this machine has a copy of the model."""
    from huggingface_hub import try_to_load_from_cache

    used = job.models if job else []
    model = next((model for model in used if model.name == name and not model.local), None)
    if model is None or packed_model(name):
        return None
    return None if isinstance(try_to_load_from_cache(name, "config.json", revision=revision), str) else model


def _require_in_home(run: RunFolder) -> None:
    if not run.is_in_home:
        raise TuneError(f"Run {run.id} is not in {home()}, where this run will be.", "Copy its folder there.")


def as_teacher(reference: Reference) -> Teacher:
    if reference.run:
        _require_in_home(reference.run)
    return Teacher(model=reference.model, run=as_parent(reference.run) if reference.run else None)


def as_parent(run: RunFolder) -> Parent:
    return Parent(id=run.id, step=run.provenance.steps)


def _rows(options: PlanOptions, data: CheckedData, indices: Iterable[int]) -> Iterator[Located]:
    if METHODS[options.method].imitates:
        return (located for _, located in learnable(data, indices))
    return map(data.located, indices)
