"""Decide from the measurements whether a file is sound, poor or broken."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tokenizers import Tokenizer

from tune_magics import units
from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.export import Agreement, Verification
from tune_magics.worker.export.verify.recording import Recording, load_recording
from tune_magics.worker.export.workspace import TrainedModel

# Rounding to 16 bits stays far below this KL divergence, and a wrong conversion lands far above it.
SOUND_KL = 0.05
# QLoRA is recorded on its 4-bit base and merged into the 16-bit one, which is a real difference.
SOUND_QLORA_KL = 1.5
POOR_KL, POOR_QLORA_KL = 0.3, 0.8


def recording_for(model: TrainedModel, what: str, reporter: Reporter) -> Recording | None:
    """None, with a notice, if the run recorded no rows. A merged model or a GGUF LoRA is then made unverified."""
    recording = (
        load_recording(model.reference, model.mmproj)
        if (model.reference / "reference.json").exists()
        else None
    )
    if recording and recording.behaviours:
        return recording
    reporter.notice(f"The run recorded no rows to compare with, so the {what} is unverified.")
    return None


def require_agreement(result: Agreement, what: str, model: TrainedModel, reporter: Reporter) -> None:
    qlora, kl = model.qlora, result.kl_divergence
    limit = SOUND_QLORA_KL if qlora else SOUND_KL
    if not kl <= limit:
        raise TuneError(
            f"The {what} is not the model that was trained: their predictions differ by a KL divergence of "
            f"{kl:.3f}, where a sound export stays under {limit}. It was not kept.",
            "The adapter may work only on its 4-bit base. Train with `--tuning lora`, or with a lower `--lr`."
            if qlora
            else "If the run's weights or its base model were changed since training, put them back. "
            "Otherwise train again with `--precision fp32`.",
        )
    if qlora and kl > POOR_QLORA_KL:
        reporter.notice(
            f"The {what} differs much from the trained model (KL divergence {kl:.2f}), because QLoRA trained "
            "on a 4-bit base and the export has the 16-bit one."
        )


class Verifier:
    """Checks the GGUFs of one export. It imports llama.cpp late, because that is an optional dependency."""

    def __init__(
        self,
        recording: Recording,
        qlora: bool,
        sixteen_bits: Callable[[], Path],
        reporter: Reporter,
    ) -> None:
        self._recording, self._sixteen_bits, self._reporter = recording, sixteen_bits, reporter
        self._qlora = qlora
        self._limit = SOUND_QLORA_KL if self._qlora else SOUND_KL
        self._ids_match = False
        self._known_sound = False

    def check_tokens(self, path: Path, tokenizer: Tokenizer) -> None:
        from tune_magics.worker.export.verify.in_llama import probe_difference, require_prompt, require_stop
        from tune_magics.worker.infer.llama import open_vocabulary

        self._reporter.phase("Checking the tokenizer in llama.cpp")
        with open_vocabulary(path) as vocabulary:
            require_stop(vocabulary, self._recording.stop_ids[0])
            exact = [
                require_prompt(vocabulary, case, self._recording.images) for case in self._recording.cases
            ]
            difference = probe_difference(vocabulary, tokenizer)
        self._ids_match = all(exact)
        if not self._ids_match:
            self._reporter.notice(
                f"{exact.count(False)} of {units.count(len(exact), 'prompt')} get the token ids of training "
                "only once accents are composed (NFC) and space around each message is removed. This model's "
                "tokenizer does that itself and llama.cpp does not, so do it before you send text."
            )
        if difference:
            self._reporter.notice(
                "llama.cpp tokenizes this run's prompts rightly, but not a sample of digits, spaces and "
                f"other scripts: it gives {difference}."
            )
        if not self._recording.behaviours:
            self._reporter.notice("The run recorded no rows to compare with, so the export is unverified.")

    def verify(self, path: Path, quant: str) -> Verification | None:
        from tune_magics.worker.export.verify.in_llama import compare, measure

        if not self._recording.behaviours:
            return None
        progress = partial(self._reporter.phase, f"Verifying {quant}")
        result = measure(path, self._recording, progress, prompt_ids_match=self._ids_match, qlora=self._qlora)
        kl = result.kl_divergence
        if not math.isfinite(kl):
            raise TuneError(
                f"The {quant} GGUF, or the trained model itself, gives NaN or infinite logits.",
                "No GGUF was kept. Try `--quant bf16`, or train again with `--precision fp32`.",
            )
        if not self._known_sound:
            if kl > self._limit and quant not in ("f16", "bf16"):
                # Coarse rounding, or a wrong conversion? The 16-bit file tells.
                source = self._sixteen_bits()
                progress = partial(self._reporter.phase, "Verifying the 16-bit conversion")
                kl = compare(source, self._recording, progress).kl_divergence
            self._require_sound(kl)
            self._known_sound = True
        self._remark(quant, result)
        return result

    def _require_sound(self, kl: float) -> None:
        if self._qlora and not kl <= self._limit:
            raise TuneError(
                "At 16 bits the GGUF's predictions differ from the trained model's by a KL divergence of "
                f"{kl:.2f}. Either the conversion is broken, or the adapter works only on the 4-bit base "
                "that QLoRA trained it on.",
                "No GGUF was kept. Train with `--tuning lora` if it fits, or with a lower `--lr`.",
            )
        if not kl <= self._limit:
            raise TuneError(
                "The conversion is broken: at 16 bits the GGUF's predictions differ from the trained model's "
                f"by a KL divergence of {kl:.3f}, where a sound one stays under {self._limit}. The token ids "
                "are right, so the cause is in the weights or in the settings of the architecture.",
                "No GGUF was kept. Check that the base model has not changed since training. "
                "`--quant none --merged` exports safetensors, and `--converter auto` tries llama.cpp's own converter.",
            )
        if self._qlora:
            self._reporter.notice(
                "QLoRA trained on a 4-bit base, and the export merges into the 16-bit base. "
                "The KL divergence includes that difference."
            )

    def _remark(self, quant: str, result: Verification) -> None:
        if result.kl_divergence > (POOR_QLORA_KL if self._qlora else POOR_KL):
            self._reporter.notice(
                f"{quant} loses much of this model (KL divergence {result.kl_divergence:.2f}), "
                "although the conversion is sound. Prefer a type with more bits."
            )
        if result.stops < result.trained_stops - 0.25:
            self._reporter.notice(
                f"At {quant}, {result.stops:.0%} of answers stop by themselves, "
                f"against {result.trained_stops:.0%} for the trained model."
            )
