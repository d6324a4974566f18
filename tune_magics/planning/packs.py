"""A folder that `pack` made, which stands in for the hub."""

import os
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.specs.base import Spec

MANIFEST = "tune-pack.json"
PACK_FORMAT = 1


class PackedModel(Spec, frozen=True):
    revision: str
    sizes: dict[str, int]


class Manifest(Spec, frozen=True):
    format: int = PACK_FORMAT
    models: dict[str, PackedModel] = {}


def read_manifest(pack: Path) -> Manifest:
    try:
        manifest = Manifest.model_validate_json((pack / MANIFEST).read_bytes())
    except (OSError, ValueError):
        manifest = None
    if manifest is None or manifest.format > PACK_FORMAT:
        raise TuneError(
            f"{pack / MANIFEST} is missing, damaged, or from a newer tune-magics.",
            "Copy the pack again, or upgrade. TUNE_PACK names a pack that is not the working folder.",
        )
    return manifest


def packed_model(name: str) -> tuple[Path, str] | None:
    """The folder and commit of a hub model, if the pack in use has it."""
    named = os.environ.get("TUNE_PACK")
    pack = Path(named or ".").expanduser().absolute()
    model = read_manifest(pack).models.get(name) if named or (pack / MANIFEST).exists() else None
    if model is None:
        return None
    folder = pack / "models" / name
    for file, size in model.sizes.items():
        if not (folder / file).is_file() or (folder / file).stat().st_size != size:
            raise TuneError(
                f"{folder / file} is missing or cut off.",
                "Copy the pack again; %tune pack . --verify checks it.",
            )
    return folder, model.revision
