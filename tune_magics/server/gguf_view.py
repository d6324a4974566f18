"""A GGUF's header in words. Values are sent as text: JSON has neither NaN nor 64-bit integers."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from gguf.constants import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
    LlamaFileType,
)

from tune_magics import units
from tune_magics.server.gguf_header import ITEMS_KEPT, TOKENS_KEY, Array, Header, Tensor, read_header

TEMPLATE_KEY = "tokenizer.chat_template"
MOST_TEMPLATES = 16
LONGEST_TEMPLATE = 200_000
LONGEST_VALUE = 2_000
LONGEST_ITEM = 100


def describe_gguf(path: Path) -> dict[str, Any]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header = read_header(file)
    templates = [
        (key, _text(value, LONGEST_TEMPLATE))
        for key, (_, value) in header.metadata.items()
        if key.startswith(TEMPLATE_KEY) and isinstance(value, bytes)
    ]
    return {
        "name": _shown(header, "general.name"),
        "problem": _problem(header, file_bytes),
        "facts": [(label, value) for label, value in _facts(header, file_bytes) if value],
        "metadata": [
            (key, _type_name(*typed), _shown(header, key)) for key, typed in header.metadata.items()
        ],
        "tensors": [
            (tensor.name, " × ".join(map(str, tensor.shape)), _tensor_type(tensor), _size(_bytes(tensor)))
            for tensor in header.tensors
        ],
        "types": _type_shares(header.tensors),
        "templates": templates[:MOST_TEMPLATES],
    }


def _problem(header: Header, file_bytes: int) -> str:
    advice = "Download or export it again."
    if header.damage:
        return f"The header is damaged: {header.damage}. What could be read is shown. {advice}"
    alignment = _value(header, "general.alignment")
    if not isinstance(alignment, int) or alignment <= 0:
        alignment = GGUF_DEFAULT_ALIGNMENT
    start = header.end + -header.end % alignment
    needed = max((start + tensor.offset + (_bytes(tensor) or 0) for tensor in header.tensors), default=0)
    if needed > file_bytes:
        return (
            f"The file is cut short: it has {file_bytes:,} bytes, and its tensors need {needed:,}. {advice}"
        )
    return ""


def _facts(header: Header, file_bytes: int) -> list[tuple[str, str]]:
    family, tokens = _shown(header, "general.architecture"), _value(header, TOKENS_KEY)
    # Half a list of tensors would give a wrong total.
    parameters = 0 if header.damage else sum(math.prod(tensor.shape) for tensor in header.tensors)
    parts = _value(header, "split.count")
    return [
        ("Architecture", family),
        (
            "Parameters in this part" if parts not in (None, 0, 1) else "Parameters",
            _number(parameters or None),
        ),
        ("Quantization", _file_type(_value(header, "general.file_type"))),
        ("Size", _size(file_bytes)),
        ("Layers", _number(_value(header, f"{family}.block_count"))),
        ("Context", _number(_value(header, f"{family}.context_length"))),
        ("Vocabulary", _number(tokens.length) if isinstance(tokens, Array) else ""),
        ("Format", f"GGUF {header.version}"),
    ]


def _value(header: Header, key: str) -> Any:
    return header.metadata[key][1] if key in header.metadata else None


def _shown(header: Header, key: str) -> str:
    if key not in header.metadata:
        return ""
    kind, value = header.metadata[key]
    if isinstance(value, bytes):
        return _text(value, LONGEST_ITEM if key.startswith(TEMPLATE_KEY) else LONGEST_VALUE)
    shown, tokens = _literal(kind, value), _value(header, TOKENS_KEY)
    is_token = key.endswith("_token_id") and isinstance(value, int) and isinstance(tokens, Array)
    if is_token and 0 <= value < len(tokens.items):
        return f"{shown} ({_literal(tokens.item_type, tokens.items[value])})"
    if key == "general.file_type" and (name := _file_type(value)):
        return f"{shown} ({name})"
    return shown[:LONGEST_VALUE]


def _literal(kind: GGUFValueType, value: Any) -> str:
    if isinstance(value, Array):
        items = [_literal(value.item_type, item) for item in value.items[:ITEMS_KEPT]]
        return f"[{', '.join(items + ['…'] * (value.length > ITEMS_KEPT))}]"
    if isinstance(value, bytes):
        return json.dumps(_text(value, LONGEST_ITEM), ensure_ascii=False)
    # Seven digits are all that a 32-bit float has: more would turn 1e-05 into 9.999999747378752e-06.
    return f"{value:.7g}" if kind == GGUFValueType.FLOAT32 else json.dumps(value)


def _text(raw: bytes, most: int) -> str:
    text = raw[:most].decode(errors="replace")
    return text if len(raw) <= most else f"{text}… ({len(raw):,} bytes in all)"


def _type_name(kind: GGUFValueType, value: Any) -> str:
    if isinstance(value, Array):
        return f"{value.item_type.name.lower()}[{value.length:,}]"
    return kind.name.lower()


def _number(value: Any) -> str:
    return f"{value:,}" if isinstance(value, int) else ""


def _size(byte_count: int | None) -> str:
    if byte_count is None:
        return ""
    return f"{byte_count} B" if byte_count < 1000 else units.size(byte_count)


def _file_type(code: Any) -> str:
    names = {kind.value: kind.name.partition("_")[2] for kind in LlamaFileType}
    return names.get(code, "") if isinstance(code, int) else ""


def _tensor_type(tensor: Tensor) -> str:
    return (
        GGMLQuantizationType(tensor.type).name if tensor.type in GGML_QUANT_SIZES else f"type {tensor.type}"
    )


def _bytes(tensor: Tensor) -> int | None:
    """None for a type that is newer than the gguf package."""
    if tensor.type not in GGML_QUANT_SIZES:
        return None
    weights, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType(tensor.type)]
    return math.prod(tensor.shape) * block_bytes // weights


def _type_shares(tensors: list[Tensor]) -> list[tuple[str, float]]:
    weights = Counter[str]()
    for tensor in tensors:
        weights[_tensor_type(tensor)] += math.prod(tensor.shape)
    return [(name, count / weights.total()) for name, count in weights.most_common(ITEMS_KEPT) if count]
