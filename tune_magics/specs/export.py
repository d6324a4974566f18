"""What an export is asked for, and what it reports."""

from typing import Literal

from tune_magics.specs.base import Spec

Quant = Literal["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q3_k_m", "q2_k"]


class Verification(Spec, frozen=True):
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


class GgufFile(Spec, frozen=True):
    name: str
    quant: Quant
    size_bytes: int
    bits_per_weight: float
    imatrix: bool
    verification: Verification | None
    """None: unverified, because llama-cpp-python is not installed."""


class Provenance(Spec, frozen=True):
    """Where a trained model came from. Safe to share: it holds no token and no path."""

    name: str
    run_id: str
    base_model: str
    base_revision: str
    license: str | None
    data: str
    data_digest: str
    rows: int
    steps: int
    context_length: int
    """The context that chat and Ollama should open with."""
    settings: dict[str, str]
    """The training settings as chosen, such as `tuning` and `lr`."""
    versions: dict[str, str]
