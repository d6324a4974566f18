"""The course's files, and a folder that `pack` made from them, which stands in for the hub."""

import os
from pathlib import Path

from tune_magics.errors import TuneError
from tune_magics.records.base import Record

# An installed wheel has the notebooks inside the package, and a checkout has them beside it.
PACKAGED = Path(__file__).parents[1] / "course"
COURSE = PACKAGED if PACKAGED.is_dir() else Path(__file__).parents[2] / "notebooks"
COURSE_MODELS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "HuggingFaceTB/SmolVLM-256M-Instruct",
)

MANIFEST = "tune-pack.json"
PACK_FORMAT = 1


class PackedModel(Record, frozen=True):
    revision: str
    sizes: dict[str, int]


class PackManifest(Record, frozen=True):
    format: int = PACK_FORMAT
    models: dict[str, PackedModel] = {}


def sample_files() -> list[Path]:
    files = (path for path in sorted((COURSE / "data").rglob("*")) if path.is_file())
    return [path for path in files if not any(part[0] == "." for part in path.relative_to(COURSE).parts)]


def read_manifest(pack: Path) -> PackManifest:
    try:
        manifest = PackManifest.model_validate_json((pack / MANIFEST).read_bytes())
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
