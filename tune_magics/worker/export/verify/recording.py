"""The stored recording of the trained model's predictions, and how closely a runtime agrees with it."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from tune_magics.errors import TuneError, writing_to
from tune_magics.records.examples import Message
from tune_magics.records.export import Agreement, Sight
from tune_magics.records.images import IMAGES_FOLDER, image_files
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.tensors import Floats, damaged, read_json
from tune_magics.worker.text.image_tokens import image_tokens

VERSION = 1

ROWS_WHEN_PAGING = 2


@dataclass(frozen=True)
class ReferenceCase:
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
    cases: list[ReferenceCase]
    behaviours: list[Behaviour]
    importance: dict[str, Floats]
    """For each linear layer, the mean square of each input."""
    stop_ids: list[int]
    held_out: bool
    images: ImageFormat | None = None
    mmproj: Path | None = None
    """Not stored: the export that loads the recording knows it."""

    @property
    def sight(self) -> Sight | None:
        return Sight(mmproj=self.mmproj, format=self.images) if self.mmproj and self.images else None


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
        "images": recording.images and recording.images.model_dump(),
        "cases": [asdict(case) for case in recording.cases],
        "behaviours": [
            {"case": seen.case, "greedy_ids": seen.greedy_ids, "greedy_limit": seen.greedy_limit}
            for seen in recording.behaviours
        ],
    }
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # The index is removed first and written last, so a folder that has one is complete.
        (folder / "reference.json").unlink(missing_ok=True)
        (folder / "reference.safetensors").write_bytes(save(arrays))
        partial = folder / "reference.json.partial"
        partial.write_text(json.dumps(index), encoding="utf-8")
        partial.replace(folder / "reference.json")


def load_recording(folder: Path, mmproj: Path | None = None) -> Recording:
    index = read_json(folder / "reference.json")
    if index.get("version") != VERSION:
        raise TuneError(
            "This run was recorded by a newer release of tune-magics.", "Upgrade tune-magics to export it."
        )
    try:
        arrays = load_file(folder / "reference.safetensors")
        if images := index.get("images") and ImageFormat(**index["images"]):
            image_files.add_folder(folder.with_name(IMAGES_FOLDER))
            for case in index["cases"]:
                case["prompt_ids"] = image_tokens(images).renumbered(case["prompt_ids"], case["prompt_text"])
        return Recording(
            images=images,
            mmproj=mmproj,
            cases=[ReferenceCase(**case) for case in index["cases"]],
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


def fits_in_memory(size_bytes: int) -> bool:
    """If not, every pass reads the weights from disk again, and can take minutes."""
    return size_bytes < psutil.virtual_memory().available


def rows_to_compare(recording: Recording, size_bytes: int) -> list[Behaviour]:
    return recording.behaviours[: None if fits_in_memory(size_bytes) else ROWS_WHEN_PAGING]


def agreement(
    recording: Recording,
    behaviours: Sequence[Behaviour],
    last_logits: Callable[[list[int], int], Floats],
    progress: Callable[[int, int], None],
) -> Agreement:
    """One pass a row. `last_logits` takes token ids, and how many of the last positions are wanted."""
    divergences, same = [], []
    for done, seen in enumerate(behaviours):
        progress(done, len(behaviours))
        case = recording.cases[seen.case]
        logits = last_logits(case.prompt_ids + case.answer_ids[:-1], len(seen.top_ids))
        divergences.append(kl(seen, logits))
        same.append(logits.argmax(-1) == seen.top_ids[:, 0])
    return Agreement(
        rows=len(behaviours),
        kl_divergence=float(np.concatenate(divergences).mean()),
        top_token_agreement=float(np.concatenate(same).mean()),
    )


def kl(seen: Behaviour, logits: Floats) -> NDArray[np.float64]:
    """KL(trained, exported) at each position, over the recorded tokens and one bucket for all the others."""
    divergences = []
    for ids, logprobs, row in zip(seen.top_ids, seen.top_logprobs.astype(np.float64), logits, strict=True):
        shifted = row.astype(np.float64) - row.max()
        theirs = shifted[ids] - np.log(np.exp(shifted).sum())
        rest, their_rest = (max(1 - np.exp(values).sum(), 1e-9) for values in (logprobs, theirs))
        divergences.append(np.exp(logprobs) @ (logprobs - theirs) + rest * np.log(rest / their_rest))
    return np.maximum(divergences, 0)
