"""Bring in an adapter or a model from elsewhere. It becomes a run of no steps, which every verb can use."""

import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tune_magics import base_models
from tune_magics.base_models.adapters import adapter_config, base_of
from tune_magics.base_models.four_bit import prefer_original
from tune_magics.base_models.hub import resolve_model
from tune_magics.data.checked import CheckedData, require_trainable
from tune_magics.display.live import Live
from tune_magics.errors import TuneError
from tune_magics.jobs.runner import Job, complete
from tune_magics.records.examples import Conversation, Located, keep_images, write_examples
from tune_magics.records.jobs import ImportRequest, TrainRequest, TrainSettings
from tune_magics.records.models import ModelRef
from tune_magics.scoring.cases import general_cases
from tune_magics.store.folders import TokensFolder
from tune_magics.store.registry import changing_runs, register
from tune_magics.store.resolve import Kind, Reference, resolve
from tune_magics.store.runs import RunFolder, all_runs, cache_key, create_home, home

CALIBRATION = Path(base_models.__file__).with_name("calibration.json")
MOST_ROWS = 300

# Raise this when the same files would be imported differently, so that old imports are not reused.
IMPORT_VERSION = 1


@dataclass(frozen=True)
class Sample:
    """The rows that an imported model's exports are verified on. They also settle its prompt format."""

    data: CheckedData | None = None
    """None: our general rows."""
    system: str | None = None

    def rows(self) -> list[Located]:
        if self.data:
            count = self.data.summary.rows
            chosen = random.Random(0).sample(range(count), min(count, MOST_ROWS))
            return [self.data.located(index) for index in sorted(chosen)]
        pairs = json.loads(CALIBRATION.read_bytes())["rows"]
        pairs += [[case.prompt, case.expected] for case in general_cases()]
        opening = [{"role": "system", "content": self.system}] if self.system else []
        chats = (
            [*opening, {"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in pairs
        )
        return [Located(line, None, Conversation(chat)) for line, chat in enumerate(chats, 1)]

    def write(self, folder: TokensFolder) -> None:
        write_examples(folder.examples_file, self.rows())
        keep_images(folder.examples_file)


def resolve_or_import(
    target: object,
    purpose: str,
    *kinds: Kind,
    pin: Callable[[str], ModelRef] = resolve_model,
    trust_remote_code: bool = False,
    prefer_exported: bool = False,
) -> Reference:
    """As `resolve`, but an adapter comes back as a run. So does a plain model, unless `kinds` has base models.

    With `prefer_exported`, an import that was exported with data or a system prompt stands for the model.
    """
    reference = resolve_outside(target, purpose, *kinds, pin=pin)
    if reference.kind == "a run" and "a base model" in kinds and reference.require_run().is_plain_model:
        return Reference("a base model", reference.name, base=reference.model)
    if reference.kind in kinds:
        return reference
    run = (prefer_exported and _exported_import(reference)) or import_run(
        reference, Sample(), trust_remote_code
    )
    return replace(Reference.to_run(run), notices=tuple(run.history.notices))


def resolve_outside(
    target: object, purpose: str, *kinds: Kind, pin: Callable[[str], ModelRef] = resolve_model
) -> Reference:
    """One of `kinds`, or else something that `import_run` takes."""
    more: list[Kind] = [kind for kind in ("an adapter", "a base model") if kind not in kinds]
    return resolve(target, purpose, *kinds, *more, pin=pin, runs_first="a base model" in more)


def import_run(reference: Reference, sample: Sample, trust_remote_code: bool) -> RunFolder:
    """The same files and rows give the same run again."""
    source, data = reference.adapter or reference.model, sample.data
    if data:
        require_trainable(data)
    settings, notices = TrainSettings(), list(reference.notices)
    if reference.adapter:
        config = adapter_config(source)
        named, notices = base_of(source, config)
        base, swapped = prefer_original(named)
        notices += filter(None, [swapped])
        settings = _settings(config, four_bit=bool(swapped))
    else:
        base = source
    name = re.sub(r"[^\w.-]+", "-", source.public_name.rpartition("/")[2])[:60].strip("-_.") or "model"
    rows = data and [data.digest, data.summary.columns]
    key = cache_key(IMPORT_VERSION, source.revision, base.revision, rows, sample.system, trust_remote_code)
    run = RunFolder(home() / f"{name}-{key}")
    job = TrainRequest(
        name=name,
        model=base,
        imported=source,
        trust_remote_code=trust_remote_code,
        settings=settings,
        max_length=None,
        checkpoint_every=None,
        strict=False,
        data=data.summary.source if data else "",
        data_digest=data.digest if data else "",
        notices=tuple(notices),
    )
    if not run.job_file.exists():
        create_home()
        importing = Job(
            request=ImportRequest(run=run.path, job=job),
            kind=TokensFolder,
            write_inputs=sample.write,
        )
        with Live("import", source.public_name) as live:
            complete(importing, live)
    with changing_runs():
        if run.job.model != base:  # The same model, moved.
            run.write_job(job)
        register(run)
    return run


def _settings(config: dict[str, Any], four_bit: bool) -> TrainSettings:
    """For display, and for a run that goes on from it. Loading goes by the adapter's own config."""
    targets = config.get("target_modules") or ()
    values = {
        "tuning": "qlora" if four_bit else "dora" if config.get("use_dora") else "lora",
        "rank": config.get("r", 8),
        "alpha": config.get("lora_alpha", 8),
        "targets": [targets] if isinstance(targets, str) else sorted(targets),
        "rslora": bool(config.get("use_rslora")),
    }
    try:
        return TrainSettings.model_validate(values)
    except ValidationError as error:
        raise TuneError(
            f"The adapter's adapter_config.json has no usable {error.errors()[0]['loc'][0]}.",
            "Copy or download the adapter again.",
        ) from None


def _exported_import(reference: Reference) -> RunFolder | None:
    revision = (reference.adapter or reference.model).revision
    imports = (run for run in all_runs() if (source := run.imported) and source.revision == revision)
    return next((run for run in imports if run.latest_export()), None)
