"""Find a model, on disk or on the hub, and say plainly why when that fails."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tune_magics.base_models.hub_failures import HubFailure, classify
from tune_magics.base_models.packs import packed_model
from tune_magics.errors import TuneError
from tune_magics.host.secrets import adopt_secret
from tune_magics.records.models import ModelRef

EXAMPLE_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILE_SUFFIXES = (".json", ".jinja", ".model", ".safetensors", ".bin")
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", ADAPTER_CONFIG)


def resolve_model(name: str, revision: str | None = None) -> ModelRef:
    """Pin a model to its content. One that was downloaded before stays at that commit, and needs no network.

    `revision` is a branch, a tag or a commit.
    """
    path = Path(name).expanduser()
    if path.is_dir():
        if revision:
            raise TuneError(f"{name} is a folder, which has no revisions.", "Leave out --revision.")
        return _local_model(path.resolve())
    if name.lower().endswith(".gguf"):
        raise TuneError(
            f"{name} is a GGUF, which cannot be trained.", "Give the model that it was made from."
        )
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise TuneError(
            f"There is no model folder at {name}.", f"Give a folder, or a hub id such as {EXAMPLE_ID}."
        )

    if (packed := packed_model(name)) and revision in (None, packed[1]):
        return ModelRef(name=name, revision=packed[1], local=False)
    from huggingface_hub import try_to_load_from_cache

    with hub_errors(name):
        config = try_to_load_from_cache(name, "config.json", revision=revision)
        if not isinstance(config, str):
            hub_token()  # Puts a notebook's secret where the hub's client looks.
            config = _download_config(name, revision)
    return ModelRef(name=name, revision=Path(config).parent.name, local=False)


def _download_config(name: str, revision: str | None) -> str:
    """An adapter's config is fetched too, so that the cache then knows what the repository holds."""
    from huggingface_hub import errors, hf_hub_download

    download = partial(hf_hub_download, name, revision=revision, tqdm_class=silent_bar())
    try:
        try:
            config = download("config.json")
        except errors.RemoteEntryNotFoundError:
            download(ADAPTER_CONFIG)
            raise
    except errors.RevisionNotFoundError:
        raise TuneError(
            f"{name} has no revision {revision!r}.",
            f"Give a branch, a tag or a commit from https://huggingface.co/{name}/commits.",
        ) from None
    with suppress(errors.EntryNotFoundError, errors.HfHubHTTPError):
        download(ADAPTER_CONFIG)
    return str(config)


def hub_environment(model: ModelRef) -> dict[str, str]:
    """The hub token for a worker, which cannot read the notebook's secrets itself."""
    return {"HF_TOKEN": token} if not model.local and (token := hub_token()) else {}


def hub_token() -> str | None:
    """The user's token, from the environment, `hf auth login` or the notebook's secrets."""
    from huggingface_hub import get_token

    # huggingface_hub asks Colab only once, and so misses a secret that was added after its first refusal.
    return get_token() or adopt_secret("HF_TOKEN")


def _local_model(folder: Path) -> ModelRef:
    if (folder / ADAPTER_CONFIG).exists():
        raise TuneError(
            f"{folder} is an adapter, not a whole model.",
            "Merge it first with %tune export FOLDER --quant none --merged, and give the merged folder.",
        )
    if not (folder / "config.json").exists():
        inside = sorted(path.parent.name for path in folder.glob("*/*config.json") if path.name in CONFIGS)
        raise TuneError(
            f"{folder} is not a model folder: it has no config.json."
            + (f" Did you mean {inside[-1]}, inside it?" if inside else ""),
            "Give the folder that holds config.json, the weights and the tokenizer.",
        )
    return ModelRef(name=str(folder), revision=fingerprint(folder), local=True)


def fingerprint(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for path in folder.iterdir() if path.suffix in MODEL_FILE_SUFFIXES):
        digest.update(path.name.encode() + sampled_digest(path))
    return digest.hexdigest()[:40]


def sampled_digest(path: Path, piece: int = 4096, pieces: int = 4096) -> bytes:
    """A digest of a small file, or of evenly spread pieces of a large one. Unlike a timestamp, it survives copying."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(piece, size // pieces)):
            file.seek(start)
            digest.update(file.read(piece))
    return digest.digest()


def silent_bar() -> type:
    """A `tqdm_class` that shows nothing. huggingface_hub also passes a `name`, which tqdm would refuse."""
    from tqdm import tqdm

    class SilentBar(tqdm):
        def __init__(self, *args: Any, name: str = "", **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})

    return SilentBar


@contextmanager
def hub_errors(name: str) -> Iterator[None]:
    """Turn a failed request for this model into a TuneError."""
    try:
        yield
    except TuneError:
        raise
    except Exception as error:
        if (failure := classify(error)) is None:
            raise
        raise _explain(name, failure) from None


def _explain(name: str, failure: HubFailure) -> TuneError:
    if failure.cause == "gated":
        return TuneError(
            f"{name} is gated, and you have no token that opens it.",
            f"Accept its licence at https://huggingface.co/{name}, then {failure.access_advice()}.",
        )
    if failure.cause == "no file":
        return TuneError(
            f"{name} is not a transformers model: it has no config.json.",
            "If it holds a GGUF, give the model that it was made from.",
        )
    if failure.cause == "no repository":
        return TuneError(
            f"There is no model {name!r}: it is not a folder here, and the hub does not offer it.",
            f"Check the spelling; an id looks like {EXAMPLE_ID}. If it is private, {failure.access_advice()}.",
        )
    error = failure.explained(f"download {name}")
    if failure.cause in ("offline", "unreachable"):
        return TuneError(error.message, f"{error.fix} Or give --model a local folder.")
    return error
