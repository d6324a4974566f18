"""Quantize and run a GGUF through llama.cpp's C API, in as little memory as possible."""

import ctypes
import os
import re
import shutil
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
import psutil

from tune_magics.errors import TuneError
from tune_magics.records.export import SIGHT_KEY, Sight
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.tensors import Floats
from tune_magics.worker.export.workspace import no_room
from tune_magics.worker.infer.decoding import Node, Predictor, SequencePredictor, chains, with_ancestors
from tune_magics.worker.infer.llama_images import Projector, batch_for
from tune_magics.worker.process import Stopped
from tune_magics.worker.text.image_tokens import image_tokens

BATCH = 512
MOST_SEQUENCES = 256  # LLAMA_MAX_SEQ.
HELD_LOGITS = 2**24
NO_FREE_CELLS = 1  # What llama_decode returns then.
QUANTIZER_BUFFER_BYTES = 64 << 20
REPACK_BELOW_BYTES = 500_000_000
ERROR_LEVEL = 4  # GGML_LOG_LEVEL_ERROR in ggml.h.

_errors: deque[str] = deque(maxlen=3)


class Vocabulary:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._vocab = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(self._vocab)

    def tokenize(self, text: str, add_bos: bool = False) -> list[int]:
        """With `add_bos`, BOS is added if the file asks for it."""
        data = text.encode()
        room = 2 * len(data) + 8
        tokens = (llama_cpp.llama_token * room)()
        return tokens[: llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, add_bos, True)]

    def text(self, token: int) -> str:
        known = 0 <= token < self.size
        return llama_cpp.llama_vocab_get_text(self._vocab, token).decode(errors="replace") if known else ""

    def ends_generation(self, token: int) -> bool:
        return llama_cpp.llama_vocab_is_eog(self._vocab, token)

    @cached_property
    def chat_formatter(self) -> Any:
        """The embedded template, as `create_chat_completion` renders it."""
        return llama_cpp.llama_chat_format.Jinja2ChatFormatter(
            template=llama_cpp.llama_model_chat_template(self._model, None).decode(),
            eos_token=self.text(llama_cpp.llama_vocab_eos(self._vocab)),
            bos_token=self.text(llama_cpp.llama_vocab_bos(self._vocab)),
        )


class Session:
    """One sequence in a loaded model."""

    def __init__(
        self, context: Any, batch: Any, vocabulary: Vocabulary, projector: Projector | None = None
    ) -> None:
        self._context, self._batch, self.vocabulary, self.projector = context, batch, vocabulary, projector
        self._positions = [0]
        """Where llama.cpp goes on after each count of tokens. -1 within an image, which may take fewer positions."""

    @property
    def position(self) -> int:
        return self._positions[-1]

    def rewind(self, length: int = 0) -> bool:
        """Forget all but the first tokens. A recurrent model can only forget everything."""
        memory = llama_cpp.llama_get_memory(self._context)
        position = self._positions[length]
        kept = position > 0 and llama_cpp.llama_memory_seq_rm(memory, 0, position, -1)
        if not kept:
            llama_cpp.llama_memory_clear(memory, True)
        del self._positions[1 + length * kept :]
        return kept

    def feed(self, tokens: Sequence[int], keep: int = 1) -> Floats:
        """Append tokens, and return the logits after each of the last `keep`, which are no image's."""
        done = 0
        for span in image_tokens(self.projector.format).spans(tokens) if self.projector else ():
            assert self.projector
            self._feed_text(tokens[done : span.start], 0)
            self._positions += [
                *[-1] * (span.length - 1),
                self.projector.feed(self._context, span, self.position),
            ]
            done = span.start + span.length
        return self._feed_text(tokens[done:], keep)

    def _feed_text(self, tokens: Sequence[int], keep: int) -> Floats:
        batch, logits = self._batch, []
        for start in range(0, len(tokens), BATCH):
            piece = tokens[start : start + BATCH]
            wanted = range(max(0, len(tokens) - keep - start), len(piece))
            batch.n_tokens = len(piece)
            for place, token in enumerate(piece):
                batch.token[place], batch.pos[place] = token, self.position + place
                batch.n_seq_id[place], batch.seq_id[place][0], batch.logits[place] = 1, 0, place in wanted
            if llama_cpp.llama_decode(self._context, batch):
                raise _failure("run the GGUF")
            self._positions += range(self.position + 1, self.position + 1 + len(piece))
            for place in wanted:
                row = llama_cpp.llama_get_logits_ith(self._context, place)
                logits.append(np.ctypeslib.as_array(row, (self.vocabulary.size,)).copy())
        return np.array(logits, np.float32).reshape(-1, self.vocabulary.size)


class GgufPredictor(Predictor):
    """Many rows at a time. Each path from the root of the tree is one of llama.cpp's sequences."""

    batch_rows, batch_tokens = 32, 2048

    def __init__(self, context: Any, batch: Any, vocabulary_size: int) -> None:
        self._context, self._batch, self._size = context, batch, vocabulary_size
        self._memory = llama_cpp.llama_get_memory(context)
        self._most_rows = max(1, min(HELD_LOGITS // vocabulary_size, MOST_SEQUENCES))
        self._tips: dict[int, Node] = {}
        self._holders: dict[Node, int] = {}
        """For each computed node, a sequence that has it."""
        self._logits: dict[Node, Floats] = {}
        self._likeliest: dict[Node, int] = {}

    def predict(self, nodes: Sequence[Node]) -> Iterator[Floats]:
        for start in range(0, len(nodes), self._most_rows):
            part = nodes[start : start + self._most_rows]
            self._logits = {node: self._logits[node] for node in part if node in self._logits}
            self._compute(part)
            for node in part:
                shifted = self._logits[node] - self._logits[node].max()
                yield shifted - np.log(np.exp(shifted).sum())

    def pick(self, nodes: Sequence[Node], temperature: float, draws: Sequence[float]) -> list[int]:
        if temperature:
            return super().pick(nodes, temperature, draws)
        self._logits.clear()
        self._compute([node for node in nodes if node not in self._likeliest])
        return [self._likeliest[node] for node in nodes]

    def forget_all_but(self, kept: Collection[Node]) -> None:
        self._likeliest = {node: token for node, token in self._likeliest.items() if node in kept}
        self._keep_cells(kept)

    def _keep_cells(self, kept: Collection[Node]) -> None:
        ends = {
            sequence: next((node for node in tip.upwards() if node in kept), None)
            for sequence, tip in self._tips.items()
        }
        self._tips, self._holders = {}, {}
        for sequence, end in sorted(ends.items(), key=lambda item: -item[1].length if item[1] else 0):
            if end and end not in self._holders:
                self._tips[sequence] = end
                self._holders.update(dict.fromkeys(with_ancestors([end], self._holders), sequence))
            length = self._tips[sequence].length if sequence in self._tips else 0
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, length, -1)

    def _compute(self, nodes: Sequence[Node]) -> None:
        """Where cells or sequences run out, it drops what other nodes need, then all, and then takes halves."""
        for attempt in range(2):
            if self._try(nodes):
                return
            self._keep_cells(() if attempt else with_ancestors(nodes))
        if len(nodes) > 1:
            self._compute(nodes[: len(nodes) // 2])
            self._compute(nodes[len(nodes) // 2 :])
        elif not self._try(nodes):
            raise _failure("make room for a row")

    def _try(self, nodes: Sequence[Node]) -> bool:
        wanted = dict.fromkeys(node for node in nodes if node not in self._logits)
        for node in wanted:
            self._holders.pop(node, None)  # Logits come only with a token that is fed, so it is fed again.
        waiting = chains(with_ancestors(wanted, self._holders), BATCH)
        while waiting:
            ready, later, room = [], [], BATCH
            for chain in waiting:
                if len(chain) <= room and (chain[0].length == 1 or chain[0].parent in self._holders):
                    ready.append(chain)
                    room -= len(chain)
                else:
                    later.append(chain)
            if not self._decode(ready, wanted):
                return False
            waiting = later
        return True

    def _decode(self, ready: Sequence[list[Node]], wanted: Collection[Node]) -> bool:
        unused = [sequence for sequence in range(MOST_SEQUENCES) if sequence not in self._tips]
        fed: dict[int, list[Node]] = {}
        for chain in ready:
            parent = chain[0].parent
            assert parent is not None
            sequence = source = self._holders.get(parent)
            if sequence is None or self._tips[sequence] is not parent or sequence in fed:
                if not unused:
                    return False
                self._tips[sequence := unused.pop(0)] = parent
                if source is not None:
                    llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, 0, parent.length)
            fed[sequence] = chain
        batch, places = self._batch, [(node, sequence) for sequence, chain in fed.items() for node in chain]
        batch.n_tokens = len(places)
        for place, (node, sequence) in enumerate(places):
            batch.token[place], batch.pos[place] = node.token, node.length - 1
            batch.n_seq_id[place], batch.seq_id[place][0], batch.logits[place] = 1, sequence, node in wanted
        if (status := llama_cpp.llama_decode(self._context, batch)) == NO_FREE_CELLS:
            return False
        if status:
            raise _failure("run the GGUF")
        for place, (node, sequence) in enumerate(places):
            self._holders[node], self._tips[sequence] = sequence, node
            if node in wanted:
                row = llama_cpp.llama_get_logits_ith(self._context, place)
                self._logits[node] = np.ctypeslib.as_array(row, (self._size,)).copy()
                self._likeliest[node] = int(self._logits[node].argmax())
        return True


@contextmanager
def open_vocabulary(path: Path) -> Iterator[Vocabulary]:
    with _load(path, vocab_only=True) as model:
        yield Vocabulary(model)


def _open_context(
    model: Any, context_length: int, sequences: int, stack: ExitStack, images: ImageFormat | None = None
) -> tuple[Any, Any]:
    """With a batch to fill."""
    params, most = llama_cpp.llama_context_default_params(), batch_for(images, BATCH)
    params.n_ctx, params.n_batch, params.n_ubatch = context_length, most, most
    params.n_threads = params.n_threads_batch = thread_count()
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # As `llama_cpp.Llama` has it.
    if sequences > 1:
        # Sequences share the cells of their common prompt, and this kernel skips the cells of the others.
        params.n_seq_max, params.kv_unified = sequences, True
        params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
    context = llama_cpp.llama_init_from_model(model, params)
    if not context:
        raise _failure("make room to run the GGUF")
    stack.callback(llama_cpp.llama_free, context)
    batch = llama_cpp.llama_batch_init(BATCH, 0, 1)
    stack.callback(llama_cpp.llama_batch_free, batch)
    return context, batch


@contextmanager
def open_gguf_predictor(path: Path, longest: int) -> Iterator[Predictor]:
    """For rows of up to `longest` tokens."""
    with ExitStack() as stack:
        model = stack.enter_context(_load(path, vocab_only=False))
        sight = sight_of(model, path)
        # A recurrent state cannot be handed to another sequence from the middle of one. With images, nearly all
        # the time goes into the tower anyway.
        if sight or llama_cpp.llama_model_is_recurrent(model) or llama_cpp.llama_model_is_hybrid(model):
            opened = _open_context(model, longest + 1, 1, stack, sight.format if sight else None)
            yield SequencePredictor(Session(*opened, Vocabulary(model), projector_for(sight, model, stack)))
        else:
            cells = max(longest + 2 * GgufPredictor.batch_tokens, BATCH)
            yield GgufPredictor(*_open_context(model, cells, MOST_SEQUENCES, stack), Vocabulary(model).size)


@contextmanager
def open_session(
    path: Path, context_length: int, lora: Path | None = None, sight: Sight | None = None
) -> Iterator[Session]:
    with ExitStack() as stack:
        model = stack.enter_context(_load(path, vocab_only=False))
        context, batch = _open_context(model, context_length, 1, stack, sight.format if sight else None)
        if lora:
            # The adapter is freed with the model.
            adapter = llama_cpp.llama_adapter_lora_init(model, os.fsencode(lora))
            adapters, scales = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(adapter), (ctypes.c_float * 1)(1)
            if not adapter or llama_cpp.llama_set_adapters_lora(context, adapters, 1, scales):
                raise _failure("apply the GGUF LoRA")
        yield Session(context, batch, Vocabulary(model), projector_for(sight, model, stack))


def sight_of(model: Any, path: Path) -> Sight | None:
    """An export names its mmproj, which lies beside it."""
    value = ctypes.create_string_buffer(4096)
    if llama_cpp.llama_model_meta_val_str(model, SIGHT_KEY.encode(), value, len(value)) < 0:
        return None
    sight = Sight.model_validate_json(value.value)
    return sight.model_copy(update={"mmproj": path.with_name(sight.mmproj.name)})


def projector_for(sight: Sight | None, model: Any, stack: ExitStack) -> Projector | None:
    return Projector(sight.mmproj, sight.format, model, thread_count(), stack) if sight else None


def quantize(
    source: Path,
    target: Path,
    quant: str,
    importance: dict[str, Floats],
    progress: Callable[[int, int], object],
) -> int:
    """Returns the size of the weights in bytes, which shows when rows fell back to a larger type."""
    _start()
    params = llama_cpp.llama_model_quantize_default_params()
    params.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant.upper()}")
    params.nthread = thread_count(spinning=False)
    params.max_buf_size = QUANTIZER_BUFFER_BYTES  # Older bindings ignore it and hold a whole tensor.
    # An input that calibration never excited still matters a little: all zeros would leave a block unfitted.
    floored = {name: np.maximum(values, values.mean() * 1e-4 + 1e-12) for name, values in importance.items()}
    if floored:
        entries = [
            (name.encode(), values.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), values.size)
            for name, values in floored.items()
        ]
        params.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)  # Null ends it.

    @llama_cpp.llama_log_callback
    def follow(level: int, text: bytes, data: Any) -> None:
        """It counts its tensors only in its log."""
        _keep_errors(level, text, data)
        if counted := re.match(rb"\[ *(\d+)/ *(\d+)\]", text):
            with suppress(Stopped):  # It cannot pass through C. The next phase raises it again.
                progress(int(counted[1]) - 1, int(counted[2]))

    llama_cpp.llama_log_set(follow, ctypes.c_void_p(0))
    try:
        failed = llama_cpp.llama_model_quantize(
            os.fsencode(source), os.fsencode(target), ctypes.byref(params)
        )
    finally:
        llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p(0))
    if failed:
        if shutil.disk_usage(target.parent).free < QUANTIZER_BUFFER_BYTES:
            raise no_room(target.parent)
        raise _failure(f"quantize to {quant}")
    with _load(target, vocab_only=True) as model:
        return llama_cpp.llama_model_size(model)


def thread_count(spinning: bool = True) -> int:
    """Threads that spin while they wait, as in decoding, are very slow if they outnumber the physical cores."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=not spinning) or allowed, 16)


@contextmanager
def _load(path: Path, vocab_only: bool) -> Iterator[Any]:
    _start()
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    # Repacking, which runtimes do for speed, copies the mapped weights into memory.
    params.use_extra_bufts = path.stat().st_size < REPACK_BELOW_BYTES
    # The makers' GPU builds are slow on a CPU, so that is only for a model that the GPU has no room for.
    for layers in (-1, 0) if llama_cpp.llama_supports_gpu_offload() and not vocab_only else (0,):
        params.n_gpu_layers = layers
        if model := llama_cpp.llama_model_load_from_file(os.fsencode(path), params):
            break
    else:
        raise _failure("load the GGUF")
    try:
        yield model
    finally:
        llama_cpp.llama_model_free(model)


@llama_cpp.llama_log_callback
def _keep_errors(level: int, text: bytes, _: Any) -> None:
    if level == ERROR_LEVEL:
        _errors.append(text.decode(errors="replace").strip())


def _start() -> None:
    """llama.cpp logs hundreds of lines, and the reason for a failure is only among them."""
    _errors.clear()
    llama_cpp.llama_log_set(_keep_errors, ctypes.c_void_p(0))
    llama_cpp.llama_backend_init()


def _failure(action: str) -> TuneError:
    return TuneError(
        f"llama.cpp could not {action}: {_errors[0] if _errors else 'it gave no reason'}",
        "A newer llama-cpp-python may know this model. `--quant none --merged` exports without it.",
    )
