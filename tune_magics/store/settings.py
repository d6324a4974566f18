"""A run's settings as text that is safe to share, whatever options its method has."""

import functools
import re
from pathlib import PurePath
from typing import Any
from urllib.parse import urlsplit

from tune_magics.specs.jobs import TrainJob
from tune_magics.specs.options.training import Hyperparameters
from tune_magics.specs.plan import TrainPlan
from tune_magics.specs.validation import choices

OF_ADAPTERS_ONLY = ("rank", "alpha", "dropout", "targets")
_PATH = re.compile(r"^[/~.]|^[A-Za-z]:[/\\]|\\|/.*/|/.*\.(py|jsonl?|csv|txt|ya?ml|gguf)(:[^/]*)?$")


def settings_of(job: TrainJob, plan: TrainPlan | None) -> dict[str, str]:
    """What was asked, with the plan's choice wherever it made one."""
    values = vars(job.settings) | {"max_length": job.max_length}
    values["alpha"] = job.settings.alpha or 2 * job.settings.rank
    if plan is not None:
        values |= {name: chosen for name, chosen in vars(plan).items() if name in values}
    unused = {
        *_of_other_methods(job.settings.method),
        *(OF_ADAPTERS_ONLY if values["tuning"] == "full" else ()),
    }
    if teacher := job.teacher:
        model, run = teacher.model, teacher.run
        values["teacher"] = f"{run.id}, step {run.step}" if run else f"{model.public_name}@{model.revision}"
    values["reward"] = job.rewards or None
    return {
        name: shareable(value)
        for name, value in values.items()
        if name not in unused and value is not None and value is not False and value != ()
    }


@functools.cache
def _of_other_methods(method: str) -> list[str]:
    """The help of an option that only one method has opens with its name, as in "For grpo: ..."."""
    methods = set(choices(Hyperparameters.model_fields["method"].annotation)) - {method}
    openings = tuple(f"For {other}:" for other in methods)
    return [
        name
        for name, field in Hyperparameters.model_fields.items()
        if (field.description or "").startswith(openings)
    ]


def base_name(job: TrainJob) -> str:
    """What the run's weights apply to. The folder of a fully fine-tuned run goes by that run's id."""
    folder = PurePath(job.model.name)
    return folder.parent.name if job.parent and folder.name == "adapter" else job.model.public_name


def shareable(value: Any) -> str:
    """Of a path only its last name is kept, and of an address its host. A hub id stays whole."""
    if isinstance(value, str):
        return _shareable_text(value)
    if isinstance(value, int):
        return str(value)
    if isinstance(value, dict):
        return ",".join(
            f"{shareable(key)}={shareable(item)}" for key, item in value.items() if item is not None
        )
    if isinstance(value, list | tuple):
        return ",".join(map(shareable, value))
    if isinstance(value, float):
        return f"{value:.10g}"
    if callable(value):
        return getattr(value, "__name__", "a function")
    return _shareable_text(str(value))


@functools.lru_cache(maxsize=256)
def _shareable_text(text: str) -> str:
    if re.match(r"(?i)https?://", text):
        return urlsplit(text).netloc.rpartition("@")[2]
    return re.split(r"[/\\]", text.rstrip("/\\"))[-1] if _PATH.search(text) else text
