"""What the trained model did, kept on disk so that an export never has to load it. A stored format."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tune_magics.errors import TuneError, writing_to
from tune_magics.specs.base import Message
from tune_magics.worker.export.stored import Floats, damaged, read_json

VERSION = 1


@dataclass(frozen=True)
class Case:
    messages: list[Message] | None
    """The turns before the answer. None for plain text and fill-in rows."""
    tools: list[dict[str, object]] | None
    prompt_ids: list[int]
    answer_ids: list[int]
    """The row's own answer, ending with the stop token."""
    prompt_text: str


@dataclass(frozen=True)
class Behaviour:
    """The trained model on one case."""

    case: int
    top_ids: NDArray[np.int32]
    """The likeliest tokens, best first, at each of the last positions of the row's own answer."""
    top_logprobs: Floats
    greedy_ids: list[int]
    """Its own answer, with the stop token if it got there."""
    greedy_limit: int


@dataclass(frozen=True)
class Recording:
    cases: list[Case]
    behaviours: list[Behaviour]
    importance: dict[str, Floats]
    """For each linear layer, the mean square of each input."""
    stop_ids: list[int]
    held_out: bool


def save_recording(recording: Recording, folder: Path) -> None:
    arrays: dict[str, NDArray[np.generic]] = {
        f"importance/{name}": values for name, values in recording.importance.items()
    }
    for seen in recording.behaviours:
        arrays |= {f"top_ids/{seen.case}": seen.top_ids, f"top_logprobs/{seen.case}": seen.top_logprobs}
    index = {
        "version": VERSION,
        "held_out": recording.held_out,
        "stop_ids": recording.stop_ids,
        "cases": [asdict(case) for case in recording.cases],
        "behaviours": [
            {"case": seen.case, "greedy_ids": seen.greedy_ids, "greedy_limit": seen.greedy_limit}
            for seen in recording.behaviours
        ],
    }
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # The index goes first and returns last, so a folder that has one is whole.
        (folder / "reference.json").unlink(missing_ok=True)
        (folder / "reference.safetensors").write_bytes(save(arrays))
        partial = folder / "reference.json.partial"
        partial.write_text(json.dumps(index), encoding="utf-8")
        partial.replace(folder / "reference.json")


def load_recording(folder: Path) -> Recording:
    index = read_json(folder / "reference.json")
    if index.get("version") != VERSION:
        raise TuneError(
            "This run was recorded by a newer release of tune-magics.", "Upgrade tune-magics to export it."
        )
    try:
        arrays = load_file(folder / "reference.safetensors")
        return Recording(
            cases=[Case(**case) for case in index["cases"]],
            behaviours=[
                Behaviour(
                    top_ids=arrays[f"top_ids/{seen['case']}"],
                    top_logprobs=arrays[f"top_logprobs/{seen['case']}"],
                    **seen,
                )
                for seen in index["behaviours"]
            ],
            importance={
                name.removeprefix("importance/"): values
                for name, values in arrays.items()
                if name.startswith("importance/")
            },
            stop_ids=index["stop_ids"],
            held_out=index["held_out"],
        )
    except (OSError, SafetensorError, KeyError, TypeError) as error:
        raise damaged(folder, error) from None
