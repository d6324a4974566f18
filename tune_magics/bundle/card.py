"""The model card: a README that the Hugging Face hub also understands."""

from collections.abc import Sequence
from pathlib import Path

from tune_magics import units
from tune_magics.bundle.provenance_card import opening, table, training
from tune_magics.bundle.quoting import markdown_block, markdown_text
from tune_magics.bundle.scripts import ollama_name
from tune_magics.specs.export import GgufFile, Provenance, Verification
from tune_magics.specs.model import ChatFormat

_NO_TOOLS = (
    "Ollama refuses requests with tools for this model, because it would reorder their fields and so change "
    "the prompt. llama.cpp and `%tune serve` take them."
)


def model_card(
    folder: Path,
    files: Sequence[GgufFile],
    chat_format: ChatFormat,
    provenance: Provenance,
    limits: Sequence[str],
) -> str:
    sections = [
        *opening(provenance, ["gguf", "ollama"]),
        *_files(folder, files),
        *_usage(files, provenance),
        *_prompt_format(chat_format, provenance),
        *_verification(files),
        "## Limits",
        "\n".join(f"- {limit}" for limit in [*limits, _NO_TOOLS]),
        *training(provenance),
    ]
    return "\n\n".join(sections) + "\n"


def _files(folder: Path, files: Sequence[GgufFile]) -> list[str]:
    rows = [
        (
            file.name,
            f"{file.quant}, with an importance matrix" if file.imatrix else file.quant,
            units.size(file.size_bytes),
            f"{file.bits_per_weight:.2f}",
        )
        for file in files
    ]
    sections = ["## Files", table(("File", "Type", "Size", "Bits per weight"), rows)]
    sections += [
        f"{markdown_text(path.name)} is the adapter alone, for llama.cpp's `--lora` beside the base model."
        for path in sorted(folder.glob("*-lora.gguf"))
        if path.name not in {file.name for file in files}
    ]
    if (folder / "merged").is_dir():
        sections.append("`merged/` holds the merged model in safetensors, for transformers.")
    return [*sections, "To check a copy of this folder, run `sha256sum -c SHA256SUMS` in it."]


def _usage(files: Sequence[GgufFile], provenance: Provenance) -> list[str]:
    name = ollama_name(provenance.name)
    return [
        "## Run it in Ollama",
        markdown_block(f"sh install.sh\nollama run {name}", "sh"),
        "On Windows, install with `powershell -ExecutionPolicy Bypass -File install.ps1`. Both scripts take "
        f"a name and a type, as in `sh install.sh {name} {files[-1].quant}`. Use a script or the Modelfile: "
        "from the GGUF alone Ollama does not get the prompt format.",
    ]


def _prompt_format(chat_format: ChatFormat, provenance: Provenance) -> list[str]:
    facts = f"The Modelfile sets greedy answers and a context of {provenance.context_length:,} tokens."
    if chat_format.thinking is not None:
        facts += f" The model was trained with thinking {'on' if chat_format.thinking else 'off'}."
    if not chat_format.system:
        return ["## Prompt format", facts]
    return [
        "## Prompt format",
        f"{facts} This system prompt was used in training, and applies unless you send another:",
        markdown_block(chat_format.system),
    ]


def _verification(files: Sequence[GgufFile]) -> list[str]:
    measured = next((file.verification for file in files if file.verification), None)
    if measured is None:
        return [
            "## Verification",
            "These files are unverified: llama-cpp-python was not installed, so they were never loaded.",
        ]
    rows = units.count(measured.rows, "held-out row" if measured.held_out else "training row")
    header = (
        "Type",
        "Prompt tokens",
        "KL (nats)",
        "Same top token",
        "Same answer",
        "Stops",
        "Tokens/s",
        "First token",
    )
    return [
        "## Verification",
        f"Compared in llama.cpp with the trained model, on {rows}"
        f"{'' if measured.held_out else ' (the run held none out)'}. "
        f"The trained model ended {measured.trained_stops:.0%} of its own answers. "
        "Speeds are those of the machine that made the export.",
        table(header, [(file.quant, *_figures(file.verification)) for file in files]),
    ]


def _figures(verification: Verification | None) -> list[str]:
    if verification is None:
        return ["unverified"] * 7
    return [
        "same" if verification.prompt_ids_match else "different",
        f"{verification.kl_divergence:.4f}",
        f"{verification.top_token_agreement:.1%}",
        f"{verification.answers_equal:.0%}",
        f"{verification.stops:.0%}",
        f"{verification.tokens_per_second:.1f}",
        f"{verification.seconds_to_first_token:.2f} s",
    ]
