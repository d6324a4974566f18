"""Fetch the files of one split of a Hugging Face dataset. Our own readers then keep their cells as typed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tune_magics.data.folders import data_files, files_by_split
from tune_magics.data.rows import Request, did_you_mean, listed
from tune_magics.data.sensitive import quote
from tune_magics.errors import TuneError, disk_full_error, is_disk_full
from tune_magics.specs.base import Reporter

_TIMEOUT_SECONDS = 30


def hub_files(dataset: str, request: Request, reporter: Reporter | None) -> dict[str, Path]:
    import huggingface_hub

    with _explained(dataset):
        info = huggingface_hub.dataset_info(dataset, timeout=_TIMEOUT_SECONDS)
    names = data_files([sibling.rfilename for sibling in info.siblings or ()])
    configs = info.card_data.get("configs") if info.card_data else None
    config_name, _, split = (request.split or "").rpartition("/")
    request.split = split or None
    splits = _splits(names, _choose_config(dataset, configs or [], config_name))
    if not splits:
        raise TuneError(
            f"The hub dataset {dataset} has no files in a format that can be read.",
            "Load it with datasets.load_dataset and pass the Dataset.",
        )
    chosen = splits[request.choose_part(list(splits), "split")]
    request.split = None  # It has chosen files, so it names no sheet inside them.

    files = {}
    for done, name in enumerate(chosen):
        if reporter is not None:
            reporter.phase(f"Downloading {dataset}", done, len(chosen))
        with _explained(dataset):
            files[name] = Path(
                huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset", revision=info.sha)
            )
    return files


def _choose_config(dataset: str, configs: Sequence[Mapping[str, Any]], wanted: str) -> Mapping[str, Any]:
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if not by_name:
        return {"data_dir": wanted}
    if wanted in by_name:
        return by_name[wanted]
    defaults = [config for name, config in by_name.items() if config.get("default") or name == "default"]
    if not wanted and (defaults or len(configs) == 1):
        return (defaults or configs)[0]
    problem = f"no configuration {quote(wanted)}" if wanted else "several configurations"
    raise TuneError(
        f"The hub dataset {dataset} has {problem}.{did_you_mean(wanted, by_name)}",
        f"Choose one of {listed(by_name)}, as in --split {next(iter(by_name))}/train.",
    )


def _splits(names: Sequence[str], config: Mapping[str, Any]) -> dict[str, list[str]]:
    """The files of each split, as the dataset card lists them or else as their names suggest."""
    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    names = [name for name in names if name.startswith(folder)]
    if not config.get("data_files"):
        return files_by_split(names)
    splits: dict[str, list[str]] = defaultdict(list)
    for entry in _as_list(config["data_files"]):
        split, patterns = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("train", entry)
        for pattern in _as_list(patterns):
            pattern = folder + pattern.removeprefix("./").replace("**/", "*")
            splits[str(split)] += [name for name in names if fnmatch(name, pattern)]
    return {split: files for split, files in splits.items() if files}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextmanager
def _explained(dataset: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise TuneError(
            f"The hub dataset {dataset} is gated.",
            f"Accept its terms at https://huggingface.co/datasets/{dataset}, "
            "then set HF_TOKEN or run `hf auth login`.",
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise TuneError(
            f"There is no file and no hub dataset named {dataset}.",
            "Check the name. For a private dataset, set HF_TOKEN or run `hf auth login`.",
        ) from None
    except Exception as error:  # The HTTP library and its errors change between releases of the hub's client.
        if is_disk_full(error):
            raise disk_full_error(Path(constants.HF_HUB_CACHE)) from None
        raise TuneError(
            f"There is no file {dataset}, and the hub could not be asked for it ({type(error).__name__}).",
            "Check the name and the network, and that HF_HUB_OFFLINE is not set.",
        ) from None
