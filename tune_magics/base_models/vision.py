"""How each family that sees turns an image into tokens. It follows from the image's size, without its pixels."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tune_magics.errors import TuneError
from tune_magics.records.images import Image
from tune_magics.records.models import ImageFormat

GEMMA4_BUDGETS = (70, 140, 280, 560, 1120)
MOST_TILES = 6  # SmolVLM has tokens for this many rows and columns.
QWEN_FEWEST_TOKENS = 64


@dataclass(frozen=True)
class Placed:
    """One image in a prompt."""

    width: int
    height: int
    """After resizing."""
    texts: tuple[str, ...]
    """What stands before each tile's tokens, and lastly what follows them all."""
    tile_tokens: int

    @property
    def tiles(self) -> int:
        return len(self.texts) - 1

    @property
    def tokens(self) -> int:
        return self.tiles * self.tile_tokens


@dataclass(frozen=True)
class Vision:
    model_types: tuple[str, ...]
    sizes: Callable[[Any, int], dict[str, int]]
    """From transformers' config and the wanted size: the fields of `ImageFormat` that depend on them."""
    place: Callable[[ImageFormat, Image], Placed]
    processor_options: Callable[[ImageFormat], dict[str, Any]]
    """With these, transformers' image processor resizes as `place` says."""
    resize_first: Literal["BILINEAR", "BICUBIC"] | None = None
    """Set where llama.cpp would resize in another way, so that we resize for it."""
    limit: str = ""
    """How other runtimes differ from training, for the export's card."""
    margin: str = ""
    """What transformers writes on both sides of an image, and llama.cpp leaves to the chat template."""
    joined_to: str = ""
    """The template writes a space after this before a text, and none before an image."""
    token_types: str = ""
    """The argument that tells transformers which tokens are an image's, if they also attend to later ones."""
    always_looks_ahead: bool = False
    """They do so in every layer, whatever the config says."""
    has_grid_positions: bool = False
    """The rope takes an image's tokens by row and column."""


def _smolvlm_sizes(config: Any, wanted: int) -> dict[str, int]:
    tile = config.vision_config.image_size
    size = tile * min(max(round(wanted / tile), 1), MOST_TILES)
    return {"size": size, "tile": tile, "cell": config.vision_config.patch_size * config.scale_factor}


def _smolvlm(form: ImageFormat, image: Image) -> Placed:
    """Tiles, and then the whole image. An image of one tile is there twice, since llama.cpp always does that."""
    aspect = image.width / image.height
    short = int(form.size / aspect if aspect >= 1 else form.size * aspect)
    across, along = max(math.ceil((short + short % 2) / form.tile), 1), form.size // form.tile
    columns, rows = (along, across) if aspect >= 1 else (across, along)
    around = "<fake_token_around_image>"
    texts = [
        "\n" * (row > 0 and column == 0) + f"{around}<row_{row + 1}_col_{column + 1}>"
        for row in range(rows)
        for column in range(columns)
    ]
    texts += [f"\n\n{around}<global-img>", around]
    return Placed(columns * form.tile, rows * form.tile, tuple(texts), (form.tile // form.cell) ** 2)


def _gemma3_sizes(config: Any, wanted: int) -> dict[str, int]:
    size = config.vision_config.image_size
    return {"size": size, "cell": size // math.isqrt(config.mm_tokens_per_image)}


def _gemma3(form: ImageFormat, image: Image) -> Placed:
    return Placed(form.size, form.size, ("<start_of_image>", "<end_of_image>"), (form.size // form.cell) ** 2)


def _gemma4_sizes(config: Any, wanted: int) -> dict[str, int]:
    cell = config.vision_config.patch_size * config.vision_config.pooling_kernel_size
    budget = min(GEMMA4_BUDGETS, key=lambda tokens: abs(cell * math.sqrt(tokens) - wanted))
    return {"size": math.ceil(cell * math.sqrt(budget)), "cell": cell}


def _gemma4_budget(form: ImageFormat) -> int:
    return min(GEMMA4_BUDGETS, key=lambda tokens: abs(tokens - (form.size / form.cell) ** 2))


def _gemma4(form: ImageFormat, image: Image) -> Placed:
    budget = _gemma4_budget(form)
    scale = math.sqrt(budget * form.cell**2 / (image.width * image.height))
    columns, rows = (math.floor(scale * side / form.cell) for side in (image.width, image.height))
    if not rows or not columns:
        long = min(max(image.width, image.height) // min(image.width, image.height), budget)
        columns, rows = (long, 1) if columns else (1, long)
    return Placed(columns * form.cell, rows * form.cell, ("<|image>", "<image|>"), columns * rows)


def _qwen_sizes(config: Any, wanted: int) -> dict[str, int]:
    cell = config.vision_config.patch_size * config.vision_config.spatial_merge_size
    return {"size": cell * max(round(wanted / cell), 1), "cell": cell}


def qwen_pixels(form: ImageFormat) -> tuple[int, int]:
    """The least and the most."""
    return min(QWEN_FEWEST_TOKENS * form.cell**2, form.size**2), form.size**2


def _qwen(form: ImageFormat, image: Image) -> Placed:
    sides, area, (least, most) = (image.width, image.height), image.width * image.height, qwen_pixels(form)
    columns, rows = (round(side / form.cell) for side in sides)
    if columns * rows * form.cell**2 > most:
        columns, rows = (max(math.floor(side / math.sqrt(area / most) / form.cell), 1) for side in sides)
    elif columns * rows * form.cell**2 < least:
        columns, rows = (math.ceil(side * math.sqrt(least / area) / form.cell) for side in sides)
    return Placed(
        columns * form.cell, rows * form.cell, ("<|vision_start|>", "<|vision_end|>"), columns * rows
    )


# By llama.cpp's name for the projector.
VISIONS = {
    "idefics3": Vision(
        ("idefics3", "smolvlm"),
        _smolvlm_sizes,
        _smolvlm,
        lambda form: {"size": {"longest_edge": form.size}, "do_image_splitting": True},
        joined_to="User:",
    ),
    "gemma3": Vision(
        ("gemma3",),
        _gemma3_sizes,
        _gemma3,
        lambda form: {"do_pan_and_scan": False},
        resize_first="BILINEAR",
        limit="llama.cpp's programs and Ollama pad an image that is not square, where training stretched it. Give "
        "them images of {size} by {size} pixels. `%tune chat` and `%tune serve` do that themselves.",
        margin="\n\n",
        token_types="token_type_ids",
        always_looks_ahead=True,
    ),
    "gemma4v": Vision(
        ("gemma4",),
        _gemma4_sizes,
        _gemma4,
        lambda form: {"max_soft_tokens": _gemma4_budget(form)},
        resize_first="BICUBIC",
        limit="llama.cpp's programs keep an image's own size, where training scaled each to the area of {size} by "
        "{size} pixels. Scale them so first; `%tune chat` and `%tune serve` do that themselves. Ollama 0.24 cannot "
        "load Gemma 4 beside an mmproj.",
        token_types="mm_token_type_ids",
    ),
    "qwen3vl_merger": Vision(
        ("qwen3_vl", "qwen3_5", "qwen3_5_moe"),
        _qwen_sizes,
        _qwen,
        lambda form: {"size": dict(zip(("shortest_edge", "longest_edge"), qwen_pixels(form), strict=True))},
        limit="Ollama 0.24 cannot run Qwen's images from an mmproj. Use `%tune serve` or llama.cpp's server.",
        has_grid_positions=True,
    ),
}


def placed(form: ImageFormat, image: Image) -> Placed:
    return VISIONS[form.projector].place(form, image)


def image_format(config: Any, name: str, wanted: int) -> ImageFormat:
    """For the model `name`, with the size nearest to `wanted` that it takes."""
    for projector, vision in VISIONS.items():
        if config.model_type in vision.model_types and getattr(config, "vision_config", None):
            return ImageFormat(projector=projector, **vision.sizes(config, wanted))
    raise TuneError(
        f"The data has images, and {name} "
        + (
            "is no family whose images can be trained." if hasattr(config, "vision_config") else "cannot see."
        ),
        "Choose SmolVLM, Gemma 3 or 4, Qwen3-VL or Qwen3.5, such as --model HuggingFaceTB/SmolVLM-256M-Instruct. "
        "To leave a column of images out, add --columns image=",
    )


def tower_operations(config: Any, form: ImageFormat, image: Image) -> float:
    tower, own = config.vision_config, placed(form, image)
    patches = own.tile_tokens * (form.cell / tower.patch_size) ** 2
    layers, width = getattr(tower, "num_hidden_layers", None) or tower.depth, tower.hidden_size
    per_patch = 8 * width**2 + 4 * width * tower.intermediate_size + 4 * patches * width
    return (1 if form.size == form.tile else own.tiles) * layers * patches * per_patch


def preprocessor_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 nests them in the processor's file."""
    for name, key in (("processor_config.json", "image_processor"), ("preprocessor_config.json", None)):
        stored = json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}
        if found := stored.get(key) if key else stored:
            return found
    raise TuneError(
        f"The model in {folder} has no preprocessor_config.json, which says how it takes images.",
        "Save the model's processor into its folder.",
    )
