"""Let a text model take the ids of worker/text/image_tokens.py: each is replaced by its image's features."""

from typing import Any

import torch
from torch import Tensor

from tune_magics.base_models.vision import VISIONS, placed
from tune_magics.worker.text.image_tokens import Span, image_tokens
from tune_magics.worker.vision.features import ImageFeatures

# Set on a decoder whose images must not be cut between two passes.
WHOLE_IMAGES = "tune_magics_whole_images"

Call = tuple[tuple[Any, ...], dict[str, Any]]


def show_images(model: Any, features: ImageFeatures) -> None:
    """`model` is transformers' own, inside any adapter's wrapper."""
    seeing, decoder = _Seeing(model, features), model.get_decoder()
    setattr(decoder, WHOLE_IMAGES, seeing.looks_ahead)
    decoder.register_forward_pre_hook(seeing.before_decoder, with_kwargs=True)
    if model.base_model is not decoder:
        model.base_model.register_forward_pre_hook(seeing.before_wrapper, with_kwargs=True)


class _Seeing:
    def __init__(self, model: Any, features: ImageFeatures) -> None:
        self._features, self._format = features, features.format
        self._vision, config = VISIONS[features.format.projector], model.config.get_text_config()
        # Gemma 4's second embedding takes this for an image's tokens.
        self._stand_in = config.pad_token_id or 0
        # In Gemma 3 an image's tokens all see each other. Gemma 4 has a switch, and only for its sliding layers.
        self._only_sliding = getattr(config, "use_bidirectional_attention", None) == "vision"
        self.looks_ahead = self._vision.always_looks_ahead or self._only_sliding
        self._ids = torch.zeros(0)
        self._shift: Tensor | int = 0

    def before_wrapper(self, _: Any, arguments: Any, options: dict[str, Any]) -> Call | None:
        """The wrapper embeds the ids and makes the masks, and hands the decoder only those."""
        self._ids = ids = options["input_ids"]
        if not (is_image := ids < 0).any():
            return None
        changed = {"input_ids": ids.masked_fill(is_image, self._stand_in)}
        if self.looks_ahead and "tree_layout" not in options:
            changed[self._vision.token_types] = is_image.long()
        return arguments, options | changed

    def before_decoder(self, decoder: Any, arguments: Any, options: dict[str, Any]) -> Call:
        ids = self._ids if options.get("input_ids") is None else options["input_ids"]
        spans = list(image_tokens(self._format).spans(ids.flatten().tolist()))
        if self._vision.has_grid_positions:
            options = options | {"position_ids": self._positions(ids, spans, options)}
        if not spans:
            return arguments, options
        is_image = ids < 0
        if (embeddings := options.get("inputs_embeds")) is None:
            plain = ids.masked_fill(is_image, self._stand_in)
            embeddings = decoder.get_input_embeddings()(plain)
            if getattr(decoder, "hidden_size_per_layer_input", 0):
                options = options | {"per_layer_inputs": decoder.get_per_layer_inputs(plain, None)}
        rows = torch.cat([self._features.of(span.image)[span.first :][: span.length] for span in spans])
        first, *deeper = rows.to(embeddings).split(embeddings.shape[-1], 1)
        changed = {"input_ids": None, "inputs_embeds": embeddings.masked_scatter(is_image[..., None], first)}
        if deeper:
            changed |= {"visual_pos_masks": is_image, "deepstack_visual_embeds": deeper}
        if self.looks_ahead and "tree_layout" in options:
            later = torch.zeros(ids.numel(), dtype=torch.long)
            for span in spans:
                later[span.start :][: span.length] = torch.arange(span.length - 1, -1, -1)
            options["tree_layout"].look_ahead(later, self._only_sliding)
        return arguments, options | changed

    def _positions(self, ids: Tensor, spans: list[Span], options: dict[str, Any]) -> Tensor:
        """Qwen's: a token's place, and its time, row and column. An image moves them on by its longer side."""
        offsets = torch.zeros(4, ids.numel(), dtype=torch.long)
        for span in spans:
            own = placed(self._format, span.image)
            columns, rows = own.width // self._format.cell, own.height // self._format.cell
            number, part = (
                torch.arange(span.first, span.first + span.length),
                offsets[:, span.start :][:, : span.length],
            )
            part[0] = (number == own.tokens - 1) * max(rows, columns) - 1
            part[2], part[3] = number // columns, number % columns
        offsets = offsets.to(ids.device).view(4, *ids.shape)
        cache = options.get("cache", options.get("past_key_values"))
        past = 0 if cache is None else cache.get_seq_length()
        if (places := options.get("position_ids")) is None:
            places = torch.arange(past, past + ids.shape[1], device=ids.device)
        places = (places[0] if places.ndim == 3 else places).expand(ids.shape)
        if "tree_layout" in options:
            shift = options["tree_layout"].ancestor_sums(offsets[0, 0])
        else:
            sums = offsets[0].cumsum(1) + (self._shift if past else 0)
            shift, self._shift = sums - offsets[0], sums[:, -1:]
        return torch.cat([places[None], places + shift + offsets[1:]])
