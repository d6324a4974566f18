"""Record a run's model on the run's own rows: when training ends, or at the first export that needs it."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from tune_magics.base_models.download import model_folder
from tune_magics.errors import TuneError
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Example, read_examples, tools_of
from tune_magics.store.ownership import remove_own, replacing_own
from tune_magics.store.runs import RunFolder
from tune_magics.worker import loading
from tune_magics.worker.export.verify.recording import ReferenceCase, fits_in_memory
from tune_magics.worker.export.verify.reference import load_mapped, record_reference, widen_on_use
from tune_magics.worker.text.rendering import Renderer, TemplateRefusal
from tune_magics.worker.text.typed_tokens import TOKEN_BREAK
from tune_magics.worker.vision.seeing import show_images
from tune_magics.worker.vocabulary import fit_embeddings

REFERENCE_CASES = 32


def record_run(run: RunFolder, model: Any, renderer: Renderer, reporter: Reporter) -> None:
    """`model` holds the weights that the run has saved."""
    plan, saved = run.history.plan, run.provenance
    assert plan is not None
    used = _shuffled(run.sample_file if saved.imported else run.train_file)
    held_out = _cases(_shuffled(run.val_file), renderer, plan.max_length)
    with replacing_own(run.path, run.reference.name) as scratch:
        scratch.mkdir()
        record_reference(
            model.eval(),
            held_out or _cases(used, renderer, plan.max_length),
            _token_ids(used, renderer, plan.max_length),
            renderer.stop_ids,
            bool(held_out),
            scratch,
            reporter,
            renderer.format.images,
        )


def load_and_record(run: RunFolder, reporter: Reporter) -> None:
    saved = run.provenance
    model, tokenizer = _load(run, reporter)
    record_run(run, model, Renderer(tokenizer, run.chat_format), reporter)
    del model
    loading.release_memory()  # Converting and llama.cpp need it next.
    if run.provenance != saved:
        remove_own(run.path, run.reference.name)
        raise TuneError(f"Run {run.id} was trained on during this export.", "Export it again.")


def _load(run: RunFolder, reporter: Reporter) -> tuple[Any, Any]:
    """As in training if it fits. If not, a CPU reads the weights from their files as it goes."""
    job, plan = run.job, run.history.plan
    assert plan is not None
    folder = run.weights if plan.tuning == "full" else model_folder(job.model, reporter)
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    needs_own_loader = plan.tuning == "qlora" or job.trust_remote_code or torch.cuda.is_available()
    if needs_own_loader or fits_in_memory(2 * size):  # 16-bit weights may be loaded in 32.
        return loading.load_trained(run, reporter)
    reporter.phase("Loading the model")
    model = load_mapped(folder)
    if form := run.chat_format.images:
        show_images(model, loading.image_features(job, form, reporter, run))
    if run.has_adapter:
        fit_embeddings(model, run.weights)
        model = PeftModel.from_pretrained(model, run.weights, torch_device="cpu")
    return widen_on_use(model), loading.load_tokenizer(run.weights, job)


def _shuffled(path: Path) -> list[Example]:
    examples = [example for _, _, example in read_examples(path)]
    return random.Random(0).sample(examples, len(examples))


def _cases(examples: Sequence[Example], renderer: Renderer, max_length: int) -> list[ReferenceCase]:
    cases: list[ReferenceCase] = []
    for example in examples:
        if len(cases) == REFERENCE_CASES:
            break
        turn = None
        with suppress(TemplateRefusal):
            turn = renderer.last_turn_within(example, max_length)
        # llama.cpp would read a typed special token as a control token, and so rightly build another prompt.
        if turn and TOKEN_BREAK not in turn.prompt_text:
            answer = turn.answer_ids[: max_length - len(turn.prompt_ids)]
            cases.append(
                ReferenceCase(turn.messages, tools_of(example), turn.prompt_ids, answer, turn.prompt_text)
            )
    return cases


def _token_ids(examples: Sequence[Example], renderer: Renderer, max_length: int) -> Iterator[list[int]]:
    """Rendered one by one, since the importance matrix needs only the first few."""
    for example in examples:
        with suppress(TemplateRefusal):
            yield from (list(sequence.ids[:max_length]) for sequence in renderer.render(example)[-1:])
