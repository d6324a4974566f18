"""The export job: check, convert, quantize and verify. The bundle appears only once it is whole."""

import shutil
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from tune_magics.base_models.download import model_folder
from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.base_models.licenses import base_license
from tune_magics.bundle.translation import translate
from tune_magics.bundle.web import LARGEST_BYTES, file_for_web, require_browser_fit, write_page
from tune_magics.bundle.writer import write_bundle
from tune_magics.errors import TuneError, is_disk_full, writing_to
from tune_magics.host.packages import has_llama, require_llama
from tune_magics.records.base import Reporter
from tune_magics.records.examples import read_examples, tools_of
from tune_magics.records.export import AGREEMENTS_FILE, SIGHT_KEY, Agreements, GgufFile, Quant, Sight, choose
from tune_magics.records.jobs import ExportRequest
from tune_magics.records.provenance import StepProvenance, now, versions_of
from tune_magics.store.exports import claim, is_vacant, places_in, record_files
from tune_magics.store.files import remove_partial_writes, replacing
from tune_magics.store.folders import scores_of
from tune_magics.store.runs import ExportFolder, RunFolder, base_models
from tune_magics.store.summaries import shareable
from tune_magics.worker.export.convert.blueprint import PLAIN_TYPES, Blueprint, write_gguf
from tune_magics.worker.export.convert.builtin import USE_CONVERTER, context_caveat, convert, identity_keys
from tune_magics.worker.export.convert.config import export_blocker, read_config
from tune_magics.worker.export.convert.external import convert_externally, find_script
from tune_magics.worker.export.convert.lora import export_lora
from tune_magics.worker.export.convert.mmproj import convert_tower
from tune_magics.worker.export.convert.vocabulary import (
    chat_keys,
    load_tokenizer,
    safe_model_name,
    tokenizer_obstacle,
)
from tune_magics.worker.export.merged import export_merged, merged_bytes
from tune_magics.worker.export.split import copy_in_parts
from tune_magics.worker.export.verify.recording import load_recording
from tune_magics.worker.export.verify.verdict import Verifier
from tune_magics.worker.export.workspace import (
    NoRoomError,
    TrainedModel,
    no_room,
    place_for_scratch,
    require_space,
    work_folder,
)

# Bits per weight to reserve on disk. They allow for rows that fall back to a larger type.
MAX_BITS = {"f16": 16, "bf16": 16, "q8_0": 9, "q6_k": 9, "q5_k_m": 8, "q4_k_m": 7, "q3_k_m": 6.5, "q2_k": 6}
MIN_BITS = {
    "f16": 16,
    "bf16": 16,
    "q8_0": 8.5,
    "q6_k": 6.5,
    "q5_k_m": 5.5,
    "q4_k_m": 4.5,
    "q3_k_m": 3.5,
    "q2_k": 2.6,
}
BELOW_SIX_BITS = ("q5_k_m", "q4_k_m", "q3_k_m", "q2_k")


def export(folder: ExportFolder, reporter: Reporter) -> None:
    if folder.result_file.exists() and folder.bundle.exists():
        return  # Another worker finished it just now.
    job, run = folder.job, folder.run
    options = job.model_dump(include={"quants", "imatrix", "merged", "lora", "converter", *["web"] * job.web})
    made = StepProvenance(
        created=now(),
        options={name: shareable(value) for name, value in options.items() if value not in (None, ())},
        versions=versions_of("gguf", "llama-cpp-python"),
    )
    base = model_folder(run.job.model, reporter, weights=run.provenance.settings["tuning"] != "full")
    terms = base_license(run.provenance, run.weights, base_models(run))
    for notice in terms.notices:
        reporter.notice(notice)
    for notice in run.history.notices if run.imported else ():
        reporter.notice(notice)
    if run.status != "succeeded":
        reporter.notice(f"This run did not finish. These are its weights at step {job.step}.")
    if job.quants and any(tools_of(example) for _, _, example in read_examples(run.train_file)):
        reporter.notice(translate(run.chat_format).tool_limit)
    model = TrainedModel(
        base=base,
        weights=run.weights,
        reference=run.reference,
        chat_format=run.chat_format,
        provenance=terms.provenance.model_copy(update={"export": made}),
        license_files=terms.files,
        scores=tuple(scores_of(run)),
    )
    if is_four_bit(model.source):
        reporter.notice(
            f"{run.job.model.public_name} is stored in 4 bits, so the export is made from its dequantized weights."
        )
    _require_exportable(model, job)
    with _explain_full_disk(run.path):
        _record_once(run, reporter, needed=bool(job.quants))
    try:
        with _explain_full_disk(folder.path), replacing(folder.bundle) as bundle:
            files = _make_bundle(model, job, bundle, reporter)
    except NoRoomError:
        if job.out is None:
            raise
        files = _make_elsewhere(model, folder, job.out, reporter)
    record_files(folder)
    with replacing(folder.result_file) as scratch:
        scratch.write_bytes(TypeAdapter(list[GgufFile]).dump_json(files, indent=1))


def _require_exportable(model: TrainedModel, job: ExportRequest) -> None:
    """What is known at once comes before the recording, which loads the model."""
    if quantized := [quant for quant in job.quants if quant not in PLAIN_TYPES]:
        require_llama(f"Exporting {quantized[0]}")
    if job.quants and not job.converter and (blocker := export_blocker(model.base)):
        raise TuneError(blocker, USE_CONVERTER)
    if job.web and model.chat_format.images:
        raise TuneError(
            "The web page takes only text, and this run was trained on images.", "Leave out --web."
        )
    if job.web:
        require_browser_fit(merged_bytes(model) * min(MIN_BITS[quant] for quant in job.quants) / 16)


def _record_once(run: RunFolder, reporter: Reporter, needed: bool) -> None:
    """Every later export of these weights reuses the recording. Without one, only a GGUF cannot be made."""
    with FileLock(run.path / "reference.lock"):
        if (run.reference / "reference.json").exists():
            return
        remove_partial_writes(run.path, run.reference.name)
        reporter.phase("Loading the model")
        from tune_magics.worker.export.verify.on_rows import load_and_record  # Only this needs torch.

        try:
            load_and_record(run, reporter)
        except Exception as error:
            if needed or isinstance(error, TuneError) or is_disk_full(error):
                raise
            traceback.print_exc()


def _make_bundle(model: TrainedModel, job: ExportRequest, bundle: Path, reporter: Reporter) -> list[GgufFile]:
    provenance = model.provenance
    bundle.mkdir()
    if job.quants or job.merged:  # Check the disk for all outputs before minutes go into the first.
        output_bytes, scratch_bytes = gguf_bytes(model, job.quants, job.converter)
        web_bytes = job.web * min(output_bytes, LARGEST_BYTES)
        require_space(bundle.parent, output_bytes + web_bytes + job.merged * merged_bytes(model))
        place_for_scratch(bundle.parent, output_bytes, scratch_bytes)
    (bundle / "provenance.json").write_bytes(provenance.model_dump_json(indent=1).encode())
    for path in model.license_files:
        shutil.copyfile(path, bundle / path.name)
    if model.chat_format.images and (job.quants or job.lora):
        model = replace(model, mmproj=bundle / f"mmproj-{provenance.name}-f16.gguf")
        _write_mmproj(model, reporter)
    lora = export_lora(model, bundle / f"{provenance.name}-lora.gguf", reporter) if job.lora else None
    files = []
    if job.quants:
        files = export_ggufs(
            model, job.quants, bundle, reporter, imatrix=job.imatrix, converter=job.converter
        )
    merged = export_merged(model, bundle / "merged", reporter) if job.merged else None
    if merged or lora:
        (bundle / AGREEMENTS_FILE).write_bytes(
            Agreements(merged=merged, lora=lora).model_dump_json(indent=1).encode()
        )
    if files:
        write_bundle(bundle, files, model.chat_format, provenance, reporter, model.scores)
    if job.web:  # After the checksums, which are of what Ollama needs. This folder is hosted on its own.
        _write_web(model, files, bundle, reporter)
    return files


def _write_mmproj(model: TrainedModel, reporter: Reporter) -> None:
    form = model.chat_format.images
    assert form and model.mmproj
    if has_llama():
        from tune_magics.worker.infer.llama_images import image_library

        image_library()  # Without it, verification would fail minutes from now.
    progress = partial(reporter.phase, "Converting the vision tower")
    write_gguf(convert_tower(model.base, form), model.mmproj, "f16", progress)


def _write_web(model: TrainedModel, files: Sequence[GgufFile], bundle: Path, reporter: Reporter) -> None:
    reporter.phase("Writing the web page")
    file, folder = file_for_web(files), bundle / "web"
    if file != choose(files)[0]:
        reporter.notice(
            f"The web page has the {file.quant} file, because a browser cannot hold the recommended one."
        )
    folder.mkdir()
    for path in model.license_files:
        shutil.copyfile(path, folder / path.name)
    parts = copy_in_parts(bundle / file.name, folder)
    write_page(folder, file, parts, model.chat_format, model.provenance, model.scores)


def _make_elsewhere(
    model: TrainedModel, folder: ExportFolder, out: Path, reporter: Reporter
) -> list[GgufFile]:
    """Make the bundle in `out`, and leave a link to it in the run's folder."""
    with _explain_full_disk(out), work_folder(out) as staging:
        files = _make_bundle(model, folder.job, staging / "bundle", reporter)
        target = next(place for place in places_in(out, folder) if is_vacant(place))
        claim(target, folder)
        for path in (staging / "bundle").iterdir():
            path.rename(target / path.name)
    try:
        folder.bundle.symlink_to(target, target_is_directory=True)
    except OSError as error:
        raise TuneError(
            f"The export is whole in {target}, but the run cannot link to it: {error.strerror}.",
            "Use its files by their path. On Windows, links need Developer Mode.",
        ) from None
    reporter.notice(
        f"The run's disk had no room, so the only copy of this export is in {target}. The run links to it, "
        "and removing the run leaves it there."
    )
    return files


def export_ggufs(
    model: TrainedModel,
    quants: Sequence[Quant],
    folder: Path,
    reporter: Reporter,
    *,
    imatrix: bool = True,
    converter: Path | None = None,
) -> list[GgufFile]:
    """One file for each type, in the order asked. If any step fails, none of them is kept."""
    quants = list(dict.fromkeys(quants))
    quantized = [quant for quant in quants if quant not in PLAIN_TYPES]
    if quantized:
        require_llama(f"Exporting {quantized[0]}")
    script = find_script(converter, reporter) if converter else None
    if not script:
        _check_convertible(model, reporter)
    recording, tokenizer = load_recording(model.reference, model.mmproj), load_tokenizer(model.weights)

    output_bytes, scratch_bytes = gguf_bytes(model, quants, converter)
    with (
        work_folder(folder) as staging,
        work_folder(place_for_scratch(folder, output_bytes, scratch_bytes)) as scratch,
    ):
        reporter.phase("Reading the model")
        blueprint = (
            convert_externally(model, script, recording, scratch, reporter)
            if script
            else convert(model, recording)
        )
        keys = {"general.type": "model", "general.name": safe_model_name(model.provenance.name, tokenizer)}
        keys |= identity_keys(model)
        if sight := recording.sight:
            keys[SIGHT_KEY] = Sight(mmproj=Path(sight.mmproj.name), format=sight.format).model_dump_json()
        keys |= chat_keys(tokenizer, model.chat_format, recording.cases, reporter)
        blueprint = replace(blueprint, metadata=blueprint.metadata | keys)
        importance = blueprint.importance if imatrix else {}
        if imatrix and not importance and set(quants) & set(BELOW_SIX_BITS):
            reporter.notice("No importance matrix could be made for this model, so it is quantized without.")

        paths = {quant: staging / f"{model.provenance.name}-{quant}.gguf" for quant in quants}
        sixteen_bits = partial(
            _write_once, blueprint, paths.get("f16", scratch / "f16.gguf"), "f16", reporter
        )
        verifier = Verifier(recording, model.qlora, sixteen_bits, reporter) if has_llama() else None
        if verifier:
            # A wrong tokenizer is found in seconds, before any weight is converted.
            write_gguf(replace(blueprint, tensors=[]), scratch / "vocabulary.gguf", "f16")
            verifier.check_tokens(scratch / "vocabulary.gguf", tokenizer)

        files = []
        for quant, path in paths.items():
            weighted = bool(importance) and quant in BELOW_SIX_BITS
            if quant in PLAIN_TYPES:
                _write_once(blueprint, path, quant, reporter)
                weight_bytes = sum(tensor.size_bytes(PLAIN_TYPES[quant]) for tensor in blueprint.tensors)
            else:
                from tune_magics.worker.infer.llama import quantize

                source = sixteen_bits()
                progress = partial(reporter.phase, f"Quantizing to {quant}")
                progress()
                weight_bytes = quantize(source, path, quant, importance if weighted else {}, progress)
            files.append(
                GgufFile(
                    name=path.name,
                    quant=quant,
                    size_bytes=path.stat().st_size,
                    bits_per_weight=8 * weight_bytes / blueprint.parameters,
                    imatrix=weighted,
                    verification=verifier.verify(path, quant) if verifier else None,
                    mmproj=model.mmproj.name if model.mmproj else None,
                )
            )
        with writing_to(folder):
            for path in paths.values():
                path.replace(folder / path.name)
    return files


def gguf_bytes(model: TrainedModel, quants: Sequence[Quant], converter: Path | None) -> tuple[float, float]:
    """Upper bounds on the size of the files, and of their intermediates."""
    size, quantized = merged_bytes(model), set(quants) - PLAIN_TYPES.keys()
    intermediates = 2 if converter and quants else bool(quantized) and "f16" not in quants
    return size * sum(MAX_BITS[quant] for quant in set(quants)) / 16, size * intermediates


@contextmanager
def _explain_full_disk(place: Path) -> Iterator[None]:
    """The usual advice for a full disk is to change TUNE_HOME, where this run would not be found."""
    try:
        with writing_to(place):
            yield
    except TuneError as error:
        if error.__context__ and is_disk_full(error.__context__):
            raise no_room(place) from None
        raise


def _check_convertible(model: TrainedModel, reporter: Reporter) -> None:
    if blocker := export_blocker(model.base):
        raise TuneError(blocker, USE_CONVERTER)
    if obstacle := tokenizer_obstacle(model.weights):
        raise TuneError(f"The built-in GGUF converter cannot export a model with {obstacle}.", USE_CONVERTER)
    if caveat := context_caveat(read_config(model.base), model.provenance.context_length):
        reporter.notice(caveat)


def _write_once(blueprint: Blueprint, path: Path, quant: str, reporter: Reporter) -> Path:
    if not path.exists():
        write_gguf(blueprint, path, quant, partial(reporter.phase, f"Converting to {quant}"))
    return path
