"""The files of an export, how they compare with the trained model, and which one to recommend."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from tune_magics.records.base import Record
from tune_magics.records.models import ImageFormat
from tune_magics.records.provenance import EvalProvenance

Quant = Literal["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"]

AGREEMENTS_FILE = "verification.json"

SIGHT_KEY = "tune_magics.images"
"""The key under which a GGUF holds its `Sight`."""

FAITHFUL_KL = 0.05
FAITHFUL_AGREEMENT = 0.9


class Sight(Record, frozen=True):
    """What a GGUF needs to take images."""

    mmproj: Path
    format: ImageFormat


class Verification(Record, frozen=True):
    """A GGUF, loaded in llama.cpp, compared with the model as it stood at the end of training."""

    rows: int
    held_out: bool
    """False when the run had no validation rows, so training rows were used."""
    prompt_ids_match: bool
    kl_divergence: float
    """Mean over answer tokens, in nats."""
    top_token_agreement: float
    answers_equal: float
    """The share of greedy answers that equal the trained model's."""
    stops: float
    """The share of greedy answers that stop by themselves."""
    trained_stops: float
    """The same share for the trained model."""
    tokens_per_second: float
    seconds_to_first_token: float
    qlora: bool = False
    """The trained model had a 4-bit base and the GGUF has not, so even f16 differs from it."""


class Agreement(Record, frozen=True):
    """A merged model or a GGUF LoRA, compared with the trained model as a GGUF is."""

    rows: int
    kl_divergence: float
    top_token_agreement: float


class Agreements(Record, frozen=True):
    """A bundle's `verification.json`. None: not asked for, or unverified."""

    merged: Agreement | None = None
    lora: Agreement | None = None


class GgufFile(Record, frozen=True):
    name: str
    quant: Quant
    size_bytes: int
    bits_per_weight: float
    imatrix: bool
    verification: Verification | None
    """None: unverified, because llama-cpp-python is not installed."""
    mmproj: str | None = None
    """The name of the file beside it that holds the vision tower. None: the run had no images."""


class Scores(Record, frozen=True):
    """A stored evaluation, as a model card shows it."""

    provenance: EvalProvenance
    metrics: dict[str, float]
    intervals: dict[str, tuple[float | None, float | None]] = {}
    overlap: int = 0


def choose(files: Sequence[GgufFile]) -> tuple[GgufFile, str]:
    """The file to use, and why, as words that follow its type."""
    verified = [(file.verification.kl_divergence, file) for file in files if file.verification]
    if len(files) == 1 or not verified:
        return files[0], "is the only file" if len(files) == 1 else "is the first file, and none was verified"
    if (best := recommend(files)) and best.verification:
        yardstick = "the closest file" if best.verification.qlora else "the trained model"
        return best, (
            f"is the smallest file that stays close to {yardstick}: within a KL divergence of {FAITHFUL_KL}, "
            f"and with at least {FAITHFUL_AGREEMENT:.0%} of its top tokens and its stops"
        )
    return min(verified, key=lambda pair: pair[0])[1], (
        "is the closest to the trained model, though every file differs noticeably. A type with more bits would do better"
    )


def recommend(files: Sequence[GgufFile]) -> GgufFile | None:
    """The smallest file that stays faithful. None if no file is, or none was verified."""
    verified = [(file, file.verification) for file in files if file.verification]
    # No file can equal a QLoRA model, so there the closest file is the yardstick.
    closest = min((result for _, result in verified), key=lambda result: result.kl_divergence, default=None)
    if closest and closest.qlora:
        kl, agreement = closest.kl_divergence, closest.top_token_agreement
    else:
        kl, agreement = 0.0, 1.0
    faithful = [
        file
        for file, result in verified
        if result.kl_divergence <= kl + FAITHFUL_KL
        and result.top_token_agreement >= agreement * FAITHFUL_AGREEMENT
        and result.stops >= result.trained_stops * FAITHFUL_AGREEMENT
    ]
    return min(faithful, key=lambda file: file.size_bytes, default=None)
