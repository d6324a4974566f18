"""Where answers and scores are kept. Answers are costly and cached; scores are made from them anew."""

from collections.abc import Iterable
from pathlib import Path
from typing import cast

from tune_magics.specs.answers import Answer
from tune_magics.specs.jobs import AnswersJob
from tune_magics.store.files import replacing
from tune_magics.store.job_folder import JobFolder
from tune_magics.store.runs import home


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

    def write_answers(self, answers: Iterable[Answer]) -> None:
        with replacing(self._answers_file) as scratch, scratch.open("wb") as lines:
            lines.writelines(
                answer.model_dump_json(exclude_defaults=True).encode() + b"\n" for answer in answers
            )

    def read_answers(self) -> list[Answer]:
        """Those to the rows, then those to the general questions."""
        with self._answers_file.open("rb") as lines:
            return [Answer.model_validate_json(line) for line in lines]
