"""Compute each image's features once, and keep them. The tower is frozen, so they never change."""

import functools
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoImageProcessor, AutoModelForImageTextToText

from tune_magics.base_models.four_bit import is_four_bit
from tune_magics.base_models.vision import VISIONS, placed, preprocessor_settings
from tune_magics.data.images import pixels_of
from tune_magics.errors import TuneError
from tune_magics.host.packages import pip
from tune_magics.records.base import Reporter
from tune_magics.records.images import Image
from tune_magics.records.models import Device, ImageFormat
from tune_magics.store.files import replacing
from tune_magics.worker.kernels.tree_attention import without_autocast

TOWER_INPUTS = ("pixel_values", "pixel_attention_mask", "image_position_ids", "image_grid_thw")
HELD_IMAGES = 8


def load_processor(folder: Path, form: ImageFormat) -> Any:
    """Pillow's backend, so that the features are the same with torchvision and without."""
    preprocessor_settings(folder)
    try:
        return AutoImageProcessor.from_pretrained(
            folder, backend="pil", **VISIONS[form.projector].processor_options(form)
        )
    except ImportError:
        minor, build = re.findall(r"^\d+\.(\d+)[^+]*\+?(\w*)", torch.__version__)[0]
        index = f" --index-url https://download.pytorch.org/whl/{build}" if build else ""
        raise TuneError(
            "In this release of transformers, the model's image processor needs torchvision.",
            f'Install the one that matches your torch: {pip()} install "torchvision==0.{int(minor) + 15}.*"{index}',
        ) from None


def save_processor(base: Path, form: ImageFormat, folder: Path) -> None:
    """So that transformers' `AutoProcessor` resizes as training did."""
    processor = load_processor(base, form)
    processor.save_pretrained(folder)
    if (whole := base / "processor_config.json").exists():
        stored = json.loads(whole.read_bytes()) | {"image_processor": json.loads(processor.to_json_string())}
        (folder / whole.name).write_text(json.dumps(stored, indent=2), encoding="utf-8")


def _rows(output: Any) -> Tensor:
    layers = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat([torch.cat([part.flatten(0, -2) for part in layer]) for layer in layers], 1)


class ImageFeatures:
    """The tower is loaded apart from the text model, and only if some image's features are not in `folder`."""

    def __init__(
        self, base: Callable[[], Path], form: ImageFormat, device: Device, in_bf16: bool, folder: Path | None
    ) -> None:
        self.format, self._base, self._device, self._folder = form, base, device, folder
        # Never fp16, in which these towers may overflow.
        self._dtype = torch.bfloat16 if in_bf16 else torch.float32
        self.of = functools.lru_cache(HELD_IMAGES)(self._features)

    def prepare(self, images: Iterable[Image], reporter: Reporter) -> None:
        """All at once, so that the tower can go before the text model comes."""
        missing = [image for image in dict.fromkeys(images) if not self._is_stored(image)]
        if missing:
            reporter.phase("Loading the vision tower")
            _ = self._tower
        for done, image in enumerate(missing):
            reporter.phase("Computing the images' features", done, len(missing))
            self._features(image)
        vars(self).pop("_tower", None)

    def _file(self, image: Image) -> Path | None:
        kind = str(self._dtype).removeprefix("torch.")
        return self._folder and self._folder / f"{image.digest}-{self.format.size}_{kind}.safetensors"

    def _is_stored(self, image: Image) -> bool:
        return bool((file := self._file(image)) and file.exists())

    def _features(self, image: Image) -> Tensor:
        """A row for each token. Qwen3-VL's are followed by what it adds to its first layers."""
        if (file := self._file(image)) and file.exists():
            with suppress(SafetensorError):
                return load_file(file)["features"]
        features = self._compute(image)
        if file:
            with suppress(PermissionError), replacing(file) as scratch:  # A run may be read-only.
                save_file({"features": features}, scratch)
        return features

    @torch.no_grad()
    def _compute(self, image: Image) -> Tensor:
        (tower, processor), own = self._tower, placed(self.format, image)
        inputs = processor(images=[pixels_of(image)], return_tensors="pt")
        device = torch.device(self._device.kind)
        given = {name: inputs[name].to(device) for name in TOWER_INPUTS if name in inputs}
        given["pixel_values"] = given["pixel_values"].to(self._dtype)
        parts = [given]
        if self.format.tile:  # One at a time, their activations fit a processor's cache.
            tiles = range(given["pixel_values"].shape[1])
            parts = [{name: whole[:, [tile]] for name, whole in given.items()} for tile in tiles]
        with without_autocast(device):
            features = torch.cat(
                [_rows(tower.get_image_features(**part, return_dict=True)) for part in parts]
            )
        if self.format.size == self.format.tile:
            features = features.repeat(2, 1)
        if len(features) != own.tokens:
            raise TuneError(
                f"The model makes {len(features):,} tokens of a {image.width} by {image.height} image, where "
                f"{own.tokens:,} were expected.",
                "Use the preprocessor_config.json that the model came with.",
            )
        return features.cpu().contiguous()

    @functools.cached_property
    def _tower(self) -> tuple[Any, Any]:
        """In their stored type the weights stay mapped from their files, so those of the text model cost nothing."""
        base, where = self._base(), self._device.kind
        options = {"dtype": self._dtype, "device_map": where} if is_four_bit(base) else {"dtype": "auto"}
        whole, report = AutoModelForImageTextToText.from_pretrained(
            base, use_kernels=False, output_loading_info=True, **options
        )
        if missing := sorted(
            name for name in report["missing_keys"] if re.search("vis|connector|projector", name)
        ):
            raise TuneError(
                f"The model lacks {missing[0]}, a part of its vision tower.",
                "Choose a copy that has the tower.",
            )
        tower = whole.base_model
        for name in ("language_model", "text_model", "audio_tower"):
            if hasattr(tower, name):
                setattr(tower, name, None)
        if not is_four_bit(base):
            for weight in tower.parameters():  # Not the buffers, of which a rope's must stay in fp32.
                weight.data = weight.data.to(self._dtype)
            tower.to(where)
        return tower.eval(), load_processor(base, self.format)
