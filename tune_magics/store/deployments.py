"""What is at work on other machines: jobs that were sent there, and models that are served there."""

from contextlib import suppress
from pathlib import Path

from tune_magics.records.remote import Away, Deployment
from tune_magics.store.files import write_atomically
from tune_magics.store.job_folder import JobFolder, inside
from tune_magics.store.runs import RunFolder, home

SOCKET_VARIABLE = "TUNE_SOCKET"
_JOB_PLACES = ("*", "*/exports/*", "evals/answers/*", ".cache/checks/*", ".deployments/*")


def deployments_home() -> Path:
    return home() / ".deployments"


def checks_home() -> Path:
    """For `doctor`'s jobs on other machines."""
    return home() / ".cache" / "checks"


class DeploymentFolder(JobFolder):
    """Over ssh it is a job's folder too. For an endpoint it holds only the record."""

    record_file = inside("deployment.json")

    @property
    def record(self) -> Deployment:
        return Deployment.model_validate_json(self.record_file.read_bytes())

    def keep(self, record: Deployment) -> None:
        write_atomically(self.record_file, record.model_dump_json(indent=1))

    @property
    def is_deployed(self) -> bool:
        with suppress(OSError, ValueError):
            return self.record.endpoint is not None or self.has_worker() or self.away_file.exists()
        return False

    @property
    def run(self) -> RunFolder | None:
        run = RunFolder(self.path.parents[1] / (self.record.run or "."))
        return run if self.record.run and run.has_weights else None


def all_deployments() -> list[DeploymentFolder]:
    return [
        folder for folder in map(DeploymentFolder, sorted(deployments_home().glob("*"))) if folder.is_deployed
    ]


def find_deployment(text: str) -> DeploymentFolder | None:
    """By its name or its URL."""
    return next(
        (own for own in all_deployments() if text.rstrip("/") in (own.path.name, own.record.url)), None
    )


def jobs_away() -> list[tuple[JobFolder, Away]]:
    folders = (JobFolder(file.parent) for place in _JOB_PLACES for file in home().glob(f"{place}/away.json"))
    return [(folder, away) for folder in folders if (away := folder.away)]
