"""Put images through a GGUF's mmproj, with llama.cpp's image library."""

import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from tune_magics.base_models.vision import VISIONS, placed
from tune_magics.data.images import pixels_of
from tune_magics.errors import TuneError
from tune_magics.host.packages import install_advice, pip
from tune_magics.records.images import MARK, Image, images_in
from tune_magics.records.models import ImageFormat
from tune_magics.worker.export.tensors import Floats
from tune_magics.worker.text.image_tokens import Span

HELD_TILES = 32
IMAGE_CHUNK = 1  # MTMD_INPUT_CHUNK_TYPE_IMAGE


def image_library() -> Any:
    try:
        from llama_cpp import mtmd_cpp
    except (ImportError, OSError, RuntimeError):
        raise TuneError(
            "This llama-cpp-python was built without its image library.",
            f"Remove it with {pip()} uninstall llama-cpp-python. {install_advice()}",
        ) from None
    return mtmd_cpp


def batch_for(form: ImageFormat | None, usual: int) -> int:
    """An image whose tokens all see each other must go through in one batch."""
    return (
        max(usual, round((form.size / form.cell) ** 2))
        if form and VISIONS[form.projector].token_types
        else usual
    )


class Projector:
    """The mmproj is loaded at the first image, and freed with `stack`."""

    def __init__(self, path: Path, form: ImageFormat, model: Any, threads: int, stack: ExitStack) -> None:
        self.format, self._path, self._model, self._threads, self._stack = form, path, model, threads, stack
        self._embeddings: dict[tuple[Image, int], Floats] = {}

    def feed(self, context: Any, span: Span, position: int) -> int:
        """Append one tile to sequence 0, and return the position after it."""
        mtmd, own = image_library(), placed(self.format, span.image)
        tile, after = span.first // own.tile_tokens, llama_cpp.llama_pos()
        with self._chunks(span.image.mark) as chunks:
            tiles = [chunk for chunk in chunks if mtmd.mtmd_input_chunk_get_type(chunk) == IMAGE_CHUNK]
            counts = list(map(mtmd.mtmd_input_chunk_get_n_tokens, tiles))
            if counts != [span.length] * own.tiles:
                raise self._failure(
                    f"gives an image {sum(counts):,} tokens, where training had {own.tokens:,}"
                )
            key = span.image, 0 if self.format.size == self.format.tile else tile
            if key not in self._embeddings:
                if mtmd.mtmd_encode_chunk(self._context, tiles[tile]):
                    raise self._failure("could not encode an image")
                shape = (span.length * llama_cpp.llama_model_n_embd_inp(self._model),)
                self._embeddings = dict(list(self._embeddings.items())[-HELD_TILES:])
                self._embeddings[key] = np.ctypeslib.as_array(
                    mtmd.mtmd_get_output_embd(self._context), shape
                ).copy()
            values = self._embeddings[key].ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            batch, no_callback = llama_cpp.llama_n_batch(context), mtmd.mtmd_helper_post_decode_callback()
            if mtmd.mtmd_helper_decode_image_chunk(
                self._context,
                context,
                tiles[tile],
                values,
                position,
                0,
                batch,
                ctypes.byref(after),
                no_callback,
                None,
            ):
                raise self._failure("could not run an image")
        return after.value

    def own_ids(self, prompt: str) -> list[int]:
        """The prompt as llama.cpp's own programs cut it up, with -1 for each token of an image."""
        mtmd, ids = image_library(), list[int]()
        with self._chunks(prompt) as chunks:
            for chunk in chunks:
                count = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
                if mtmd.mtmd_input_chunk_get_type(chunk) == IMAGE_CHUNK:
                    ids += [-1] * count
                else:
                    ids += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[
                        :count
                    ]
        return ids

    @contextmanager
    def _chunks(self, prompt: str) -> Iterator[Sequence[Any]]:
        mtmd = image_library()
        with ExitStack() as stack:
            bitmaps = []
            for image in images_in(prompt):
                pixels = self._pixels(image)
                data = np.array(pixels)
                bitmaps.append(
                    mtmd.mtmd_bitmap_init(*pixels.size, data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
                )
                stack.callback(mtmd.mtmd_bitmap_free, bitmaps[-1])
            chunks = mtmd.mtmd_input_chunks_init()
            stack.callback(mtmd.mtmd_input_chunks_free, chunks)
            data_of_text = MARK.sub(mtmd.mtmd_default_marker().decode(), prompt).encode()
            text = mtmd.mtmd_input_text(text=data_of_text, add_special=False, parse_special=True)
            text.text_len = len(data_of_text)  # Older bindings lack the field, and read to the end.
            given = (mtmd.mtmd_bitmap_p_ctypes * len(bitmaps))(*bitmaps)
            if mtmd.mtmd_tokenize(self._context, chunks, ctypes.byref(text), given, len(bitmaps)):
                raise self._failure("could not prepare an image")
            yield [mtmd.mtmd_input_chunks_get(chunks, n) for n in range(mtmd.mtmd_input_chunks_size(chunks))]

    def _pixels(self, image: Image) -> Any:
        from PIL.Image import Resampling

        pixels, own = pixels_of(image), placed(self.format, image)
        way = VISIONS[self.format.projector].resize_first
        return pixels.resize((own.width, own.height), Resampling[way]) if way else pixels

    @functools.cached_property
    def _context(self) -> Any:
        if not self._path.exists():
            raise TuneError(
                f"Images need {self._path.name}, which is not in {self._path.parent}.",
                "Copy it there from the export's folder.",
            )
        mtmd = image_library()
        mtmd.mtmd_helper_log_set(_log_errors, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads, params.warmup, params.print_timings = self._threads, False, False
        params.use_gpu = llama_cpp.llama_supports_gpu_offload()
        if VISIONS[self.format.projector].resize_first:
            params.image_min_tokens = 1  # So that it leaves our size alone.
        if not (context := mtmd.mtmd_init_from_file(os.fsencode(self._path), self._model, params)):
            raise self._failure("could not be loaded")
        self._stack.callback(mtmd.mtmd_free, context)
        return context

    def _failure(self, what: str) -> TuneError:
        return TuneError(
            f"In llama.cpp, {self._path.name} {what}.",
            "A newer llama-cpp-python may know this model. `--quant none --merged` exports without it.",
        )


@llama_cpp.llama_log_callback
def _log_errors(level: int, text: bytes, _: Any) -> None:
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        os.write(2, text)
