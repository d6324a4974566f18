"""Model cards for a bundle and for safetensors weights: READMEs that the Hugging Face hub also understands."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import yaml

from tune_magics import units
from tune_magics.base_models.licenses import license_summary
from tune_magics.bundle.install import ollama_name
from tune_magics.bundle.quoting import markdown_block, markdown_text
from tune_magics.records.export import GgufFile, Scores, Verification, choose
from tune_magics.records.models import ChatFormat
from tune_magics.records.provenance import EarlierRun, Provenance

TRAINING = "## Training"
SCORES_START, SCORES_END = "<!-- scores: publish brings these up to date -->", "<!-- end of scores -->"


def model_card(
    folder: Path,
    files: Sequence[GgufFile],
    chat_format: ChatFormat,
    provenance: Provenance,
    limits: Sequence[str],
    scores: Sequence[Scores] = (),
) -> str:
    sections = [
        *_opening(provenance, ["gguf", "ollama"]),
        *_files(folder, files),
        *_usage(files, provenance),
        *_prompt_format(chat_format, provenance),
        *_verification(files, provenance),
        "## Limits",
        "\n".join(f"- {limit}" for limit in limits),
        *_evaluation(scores),
        *_training(provenance),
    ]
    return "\n\n".join(sections) + "\n"


def weights_card(
    provenance: Provenance,
    chat_format: ChatFormat,
    is_adapter: bool,
    place: str,
    scores: Sequence[Scores] = (),
) -> str:
    """The card of an adapter or a whole model in safetensors. `place` is what loads it: a hub id or a folder."""
    loader, library = (
        ("AutoPeftModelForCausalLM", "peft") if is_adapter else ("AutoModelForCausalLM", "transformers")
    )
    imports = f"from peft import {loader}\nfrom transformers import AutoTokenizer"
    usage = (
        f"{imports if is_adapter else f'from transformers import {loader}, AutoTokenizer'}\n\n"
        f"model = {loader}.from_pretrained({place!r})\ntokenizer = AutoTokenizer.from_pretrained({place!r})"
    )
    sections = [
        *_opening(provenance, ["lora"] * is_adapter, library, "adapter" if is_adapter else "finetune"),
        "## Load it",
        markdown_block(usage, "python"),
        "The tokenizer's chat template is the one of training.",
    ]
    if chat_format.system:
        sections += [
            "It supplies this system prompt unless you send another:",
            markdown_block(chat_format.system),
        ]
    return "\n\n".join([*sections, *_evaluation(scores), *_training(provenance)]) + "\n"


def space_card(file: GgufFile, provenance: Provenance, scores: Sequence[Scores]) -> str:
    """The README of the web folder. Its fields make the folder a static Space, in which threads are allowed."""
    headers = {
        "cross-origin-embedder-policy": "require-corp",
        "cross-origin-opener-policy": "same-origin",
        "cross-origin-resource-policy": "cross-origin",
    }
    fields = {
        "title": provenance.name,
        "sdk": "static",
        **license_fields(provenance),
        "custom_headers": headers,
    }
    sections = [
        f"---\n{yaml.safe_dump(fields | {'tags': ['tune-magics']}, sort_keys=False)}---",
        *_introduction(provenance),
        "## Run it",
        f"The page runs the {file.quant} GGUF in the browser, through wllama. Any static web server can host this "
        "folder. To try it on your own machine:",
        markdown_block("python serve.py", "sh"),
        *_verification([file], provenance),
        *_evaluation(scores),
        *_training(provenance),
    ]
    return "\n\n".join(sections) + "\n"


def with_scores(card: str, scores: Sequence[Scores]) -> str:
    """For a card that was written before its evaluations. One whose headings were edited stays as it is."""
    before, training, after = card.rpartition(f"\n{TRAINING}\n")
    if not (training and scores):
        return card
    before = re.sub(rf"(?s)\n{SCORES_START}\n.*?{SCORES_END}\n", "", before)
    return before + "\n" + "\n\n".join(_evaluation(scores)) + "\n" + training + after


def verified_on(verification: Verification, provenance: Provenance) -> str:
    """Such as "12 held-out rows"."""
    if not (origin := provenance.imported):
        return units.count(verification.rows, "held-out row" if verification.held_out else "training row")
    if origin.sample:
        return f"{units.count(verification.rows, 'row')} of {origin.sample}"
    return units.count(verification.rows, "general row")


def license_fields(provenance: Provenance) -> dict[str, str]:
    return provenance.model_dump(include={"license", "license_name", "license_link"}, exclude_none=True)


def license_section(provenance: Provenance) -> list[str]:
    summary = license_summary(provenance)
    return [f"The licence of the base model applies: {markdown_text(summary)}."] if summary else []


def _opening(
    provenance: Provenance, tags: Sequence[str], library: str | None = None, relation: str = "finetune"
) -> list[str]:
    # The hub rejects a card whose base model is not one of its ids.
    on_hub = re.fullmatch(r"[\w.-]+/[\w.-]+", provenance.base_model)
    if (
        provenance.imported
        and not provenance.imported.is_adapter
        and not provenance.parents
        and "gguf" in tags
    ):
        relation = "quantized"
    fields = {
        **license_fields(provenance),
        "base_model": provenance.base_model if on_hub else None,
        "base_model_relation": relation if on_hub else None,
        "library_name": library,
        "pipeline_tag": "text-generation",
        "tags": [*tags, "tune-magics"],
    }
    front = yaml.safe_dump({k: v for k, v in fields.items() if v}, sort_keys=False)
    return [f"---\n{front}---", *_introduction(provenance)]


def _introduction(provenance: Provenance) -> list[str]:
    base, origin = markdown_text(provenance.base_model), provenance.imported
    if origin is None:
        earlier = (
            f", after {units.count(len(provenance.parents), 'earlier stage')}" if provenance.parents else ""
        )
        rows = f"{units.count(provenance.rows, 'row')} of {markdown_text(provenance.data)}"
        summary = f"{base}, fine-tuned with tune-magics on {rows}{earlier}."
    elif origin.is_adapter:
        summary = (
            f"{base} with the adapter {markdown_text(origin.name)}, which was imported into tune-magics."
        )
    else:
        summary = f"{markdown_text(origin.name)}, converted with tune-magics and not trained further."
    sections = [f"# {markdown_text(provenance.name)}", summary]
    if provenance.classification not in (None, "public"):
        sections.append(f"**It was trained on {provenance.classification} data, which a model can repeat.**")
    return [*sections, *license_section(provenance)]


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
    sections = ["## Files", _table(("File", "Type", "Size", "Bits per weight"), rows)]
    if files[1:] and files[0].verification:
        best, why = choose(files)
        sections.append(f"Recommended: {markdown_text(best.quant)} {why}.")
    sections += [
        f"{markdown_text(path.name)} is the adapter alone, for llama.cpp's `--lora` beside the base model."
        for path in sorted(folder.glob("*-lora.gguf"))
        if path.name not in {file.name for file in files}
    ]
    if mmproj := files[0].mmproj:
        sections.append(
            f"{markdown_text(mmproj)} is the vision tower. Keep it beside the model, and give it to llama.cpp as `--mmproj`."
        )
    if (folder / "merged").is_dir():
        sections.append("`merged/` holds the merged model in safetensors, for transformers.")
    return [*sections, "To check a copy of this folder, run `sha256sum -c SHA256SUMS` in it."]


def _usage(files: Sequence[GgufFile], provenance: Provenance) -> list[str]:
    name = ollama_name(provenance.name)
    return [
        "## Run it in Ollama",
        markdown_block(f"sh install.sh\nollama run {name}", "sh"),
        "On Windows, install with `powershell -ExecutionPolicy Bypass -File install.ps1`. Both scripts take "
        f"a name and a type, as in `sh install.sh {name} {choose(files)[0].quant}`; without one they take "
        f"{markdown_text(files[0].quant)}. Use a script or the Modelfile: from the GGUF alone, older releases of Ollama "
        "do not get the prompt format.",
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


def _verification(files: Sequence[GgufFile], provenance: Provenance) -> list[str]:
    measured = next((file.verification for file in files if file.verification), None)
    if measured is None:
        return [
            "## Verification",
            "These files are unverified: llama-cpp-python was not installed, so they were never loaded.",
        ]
    rows = markdown_text(verified_on(measured, provenance))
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
        f"{'' if measured.held_out or provenance.imported else ' (the run held none out)'}. "
        f"The trained model ended {measured.trained_stops:.0%} of its own answers. "
        "Speeds are those of the machine that made the export.",
        _table(header, [(file.quant, *_figures(file.verification)) for file in files]),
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


def _evaluation(evaluations: Sequence[Scores]) -> list[str]:
    sections = []
    for scores in evaluations:
        made, metrics = scores.provenance, scores.metrics
        scored = markdown_text(made.target) if made.gguf else "The model"
        text = (
            f"{scored} on {units.count(made.rows, 'row')} ({markdown_text(made.data)}), with 95% intervals."
        )
        if scores.overlap:
            text += f" {units.count(scores.overlap, 'row')} of that data also occurred in training."
        if judge := made.options.get("judge"):
            text += f" The judge's scores are the verdicts of a model, {markdown_text(judge)}."
        names = [name for name in metrics if not name.startswith(("base.", "delta."))]
        columns = {
            "": "This model",
            "base.": made.options.get("against", "Base model"),
            "delta.": "Difference",
        }
        columns = {
            key: title for key, title in columns.items() if any(key + name in metrics for name in names)
        }
        rows = [(name, *(_estimate(scores, key + name) for key in columns)) for name in names]
        sections += [text, _table(("Metric", *columns.values()), rows)]
    return [SCORES_START, "## Evaluation", *sections, SCORES_END] if sections else []


def _estimate(scores: Scores, key: str) -> str:
    if key not in scores.metrics:
        return ""
    low, high = scores.intervals.get(key, (None, None))
    return f"{scores.metrics[key]:.3f}" + (
        "" if low is None or high is None else f" ({low:.3f} to {high:.3f})"
    )


def _training(provenance: Provenance) -> list[str]:
    *parents, own = provenance.lineage
    base = [
        ("Base model", provenance.base_model),
        ("Base revision", provenance.base_revision),
        ("Base licence", license_summary(provenance) or "not stated: check it before you share this model"),
    ]
    sections = [TRAINING, _table(("Setting", "Value"), [*base, *_facts(own)])]
    for number, parent in enumerate(parents, 1):
        sections += [f"### Earlier stage {number}", _table(("Setting", "Value"), _facts(parent))]
    if made := provenance.export:
        facts = [("Time", made.created), *made.options.items(), ("Versions", _listed(made.versions))]
        sections += ["### Export", _table(("Setting", "Value"), facts)]
    return sections


def _facts(run: EarlierRun) -> list[tuple[str, str]]:
    if origin := run.imported:
        known = [
            ("Imported from", origin.name),
            ("Its revision", origin.revision),
            ("Its licence", origin.license),
        ]
        known += [(name, run.settings.get(name)) for name in ("rank", "alpha", "targets")]
        return [(label, value) for label, value in [*known, ("Data", "not known")] if value]
    facts = [
        ("Run", run.run_id),
        ("Time", run.created),
        ("Data", run.data or "not recorded"),
        ("Data digest", run.data_digest),
        ("Data licence", run.data_license or "not declared"),
        ("Data classification", run.classification or "not declared"),
        ("Rows", run.rows and f"{run.rows:,}"),
        ("Steps", f"{run.steps:,}"),
        *run.settings.items(),
        ("Versions", _listed(run.versions)),
    ]
    return [(label, str(value)) for label, value in facts if value]


def _listed(versions: Mapping[str, str]) -> str:
    return ", ".join(f"{package} {version}" for package, version in versions.items())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(markdown_text, line))} |" for line in lines)
