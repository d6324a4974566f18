"""Where a run's weights came from."""

import importlib.metadata
from pathlib import Path

from huggingface_hub import metadata_load
from yaml import YAMLError

from tune_magics.specs.export import Provenance
from tune_magics.specs.plan import ModelShape, TrainPlan
from tune_magics.specs.resident import USUAL_CONTEXT
from tune_magics.store.runs import RunFolder

RECORDED_PACKAGES = ("tune-magics", "torch", "transformers", "peft")


def provenance_of(run: RunFolder, base: Path, plan: TrainPlan, shape: ModelShape, step: int) -> Provenance:
    job = run.job
    asked = job.settings
    settings = {
        "method": asked.method,
        "tuning": plan.tuning,
        "precision": plan.precision,
        "lr": f"{plan.lr:g}",
    }
    if plan.tuning != "full":
        alpha = asked.alpha or 2 * asked.rank
        settings |= {"rank": str(asked.rank), "alpha": f"{alpha:g}", "targets": ",".join(asked.targets)}
    settings |= {
        "batch_size": str(asked.batch_size),
        "max_length": str(plan.max_length),
        "seed": str(asked.seed),
    }
    return Provenance(
        name=job.name,
        run_id=run.id,
        base_model=job.model.public_name,
        base_revision=job.model.revision,
        license=_license(base),
        data=job.data,
        data_digest=job.data_digest,
        rows=plan.train_rows,
        steps=step,
        context_length=min(max(USUAL_CONTEXT, plan.max_length), shape.context),
        settings=settings,
        versions={package: importlib.metadata.version(package) for package in RECORDED_PACKAGES},
    )


def _license(base: Path) -> str | None:
    try:
        declared = (metadata_load(base / "README.md") or {}).get("license")
    except (OSError, ValueError, YAMLError):
        return None
    return declared if isinstance(declared, str) else None
