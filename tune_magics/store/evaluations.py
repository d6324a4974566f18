"""Where answers and scores are kept. Answers are costly and cached; scores are made from them anew."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import cast

from tune_magics.errors import TuneError
from tune_magics.specs.answers import Answer
from tune_magics.specs.export import EvalProvenance
from tune_magics.specs.jobs import AnswersJob
from tune_magics.store.files import replacing
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.runs import RunFolder, home


def evaluations_home() -> Path:
    return home() / "evals"


class AnswersFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.rows_file = path / "rows.jsonl"
        self.general_file = path / "general.jsonl"
        self._answers_file = path / "answers.jsonl"

    @property
    def job(self) -> AnswersJob:
        return cast(AnswersJob, self.read_job())

    @property
    def is_complete(self) -> bool:
        return self.status == "succeeded" and self._answers_file.exists()

    def asks(self, run: RunFolder) -> bool:
        try:
            return self.job.run == run.path
        except TuneError:
            return False

    def write_answers(self, answers: Iterable[Answer]) -> None:
        with replacing(self._answers_file) as scratch, scratch.open("wb") as lines:
            lines.writelines(
                answer.model_dump_json(exclude_defaults=True).encode() + b"\n" for answer in answers
            )

    def read_answers(self) -> list[Answer]:
        """Those to the rows, then those to the general questions."""
        with self._answers_file.open("rb") as lines:
            return [Answer.model_validate_json(line) for line in lines]


def answer_folders() -> list[AnswersFolder]:
    return [AnswersFolder(path) for path in evaluations_home().glob("answers/[!.]*")]


def evaluations_of(run_id: str) -> list[tuple[Path, EvalProvenance]]:
    """The folders of the evaluations of a run and of its exports, the latest first."""
    found = []
    for path in evaluations_home().glob("*/provenance.json"):
        with suppress(OSError, ValueError):
            if run_id.encode() in (stored := path.read_bytes()):
                provenance = EvalProvenance.model_validate_json(stored)
                if provenance.run and provenance.run.run_id == run_id:
                    found.append((path.stat().st_mtime_ns, path.parent, provenance))
    return [(folder, provenance) for _, folder, provenance in sorted(found, key=lambda item: -item[0])]


def stored_metrics(folder: Path) -> dict[str, float]:
    try:
        return json.loads((folder / "metrics.json").read_bytes())["metrics"]
    except (OSError, ValueError, KeyError):
        return {}
