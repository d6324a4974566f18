"""The export job: a run's weights become a bundle, which appears only once it is whole."""

from pydantic import TypeAdapter

from tune_magics.bundle import write_bundle
from tune_magics.planning.download import model_folder
from tune_magics.specs.base import Reporter
from tune_magics.specs.export import GgufFile, Making
from tune_magics.store.files import replacing
from tune_magics.store.provenance import now, versions_of
from tune_magics.store.runs import ExportFolder, read_examples
from tune_magics.store.settings import shareable
from tune_magics.worker.export.pipeline import export_ggufs, export_lora, export_merged
from tune_magics.worker.export.trained import TrainedModel


def export(folder: ExportFolder, reporter: Reporter) -> None:
    job, run = folder.job, folder.run
    options = job.model_dump(include={"quants", "imatrix", "merged", "lora", "converter"})
    made = Making(
        created=now(),
        options={name: shareable(value) for name, value in options.items() if value not in (None, ())},
        versions=versions_of("gguf", "llama-cpp-python"),
    )
    provenance = run.provenance.model_copy(update={"export": made})
    if run.status != "succeeded":
        reporter.notice(f"This run did not finish. These are its weights at step {job.step}.")
    if job.quants and any("tools" in example for _, _, example in read_examples(run.train_file)):
        reporter.notice(
            "Ollama cannot repeat the tool prompts of training. For tools, use %tune serve or llama.cpp."
        )
    model = TrainedModel(
        base=model_folder(run.job.model, reporter, weights=provenance.settings["tuning"] != "full"),
        weights=run.weights,
        reference=run.reference,
        chat_format=run.chat_format,
        provenance=provenance,
    )
    with replacing(folder.bundle) as bundle:
        bundle.mkdir()
        (bundle / "provenance.json").write_bytes(provenance.model_dump_json(indent=1).encode())
        if job.lora:
            export_lora(model, bundle / f"{provenance.name}-lora.gguf", reporter)
        files = []
        if job.quants:
            files = export_ggufs(
                model, job.quants, bundle, reporter, imatrix=job.imatrix, converter=job.converter
            )
        if job.merged:
            export_merged(model, bundle / "merged", reporter)
        if files:
            write_bundle(bundle, files, model.chat_format, provenance, reporter)
    folder.result_file.write_bytes(TypeAdapter(list[GgufFile]).dump_json(files, indent=1))
