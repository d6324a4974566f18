"""Open whatever was given as data: local files, a URL, a hub dataset, rows in memory, or a list of these."""

import base64
import difflib
import glob
import hashlib
import http.client
import os
import re
import urllib.error
import urllib.parse
import urllib.request
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, ValuesView
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from tune_magics import units
from tune_magics.base_models.hub_failures import HubFailure, classify
from tune_magics.data import limits
from tune_magics.data.images import IMAGE_SUFFIXES
from tune_magics.data.readers.folders import (
    DATA_SUFFIXES,
    DOCUMENT_SUFFIXES,
    PROSE_SUFFIXES,
    choose_files,
    files_under,
    folder_files,
    is_held_out,
    matches_pattern,
)
from tune_magics.data.readers.formats import read_file, read_typed
from tune_magics.data.readers.image_folders import image_folder
from tune_magics.data.readers.objects import read_object
from tune_magics.data.rows import Flaw, Request, Table, TypedRows, listed
from tune_magics.data.sensitive import mask, quote
from tune_magics.data.shapes.turns import is_turn
from tune_magics.errors import TuneError, did_you_mean, is_disk_full
from tune_magics.host.machine import DRIVE, MOUNT_DRIVE, is_drive_mounted
from tune_magics.records.base import Reporter

HUB_PREFIX = "hf://datasets/"
HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[A-Za-z0-9][\w.-]*", re.ASCII)
AS_ROWS = 'If these are texts and no names, write each as a row: {"prompt": ...} or {"text": ...}.'

_SUFFIXES = (
    *DATA_SUFFIXES,
    *PROSE_SUFFIXES,
    *DOCUMENT_SUFFIXES,
    ".yaml",
    ".yml",
    ".xls",
    ".zip",
    ".gz",
    *IMAGE_SUFFIXES,
)
_LOOKED_AT = 1000
_LONGEST_NAME = 4096

_USUAL_FOLDERS = {"data", "dataset", "datasets", "content", "input", "inputs", "files", "drive", "tmp"}

_TIMEOUT_SECONDS = 30


class Part(NamedTuple):
    """One file or table of a source."""

    name: str
    read: Callable[[], Table]
    is_among_others: bool = False
    """It was found in a folder or by a pattern, and was not named."""
    source: int = 0
    folders: tuple[Path, ...] = ()
    """Where the paths of its images may start."""


@dataclass(frozen=True)
class Source:
    name: str
    parts: Sequence[Part]
    digest: "hashlib._Hash"
    """Takes in each part as it is read."""
    paths: tuple[Path, ...] = ()
    requests: Sequence[tuple[str, Request]] = ()
    """For a list of sources: each one's name, and its own copy of the request."""

    @property
    def names(self) -> list[str]:
        """Of each source."""
        return _distinct([name for name, _ in self.requests]) or [self.name]


def open_source(source: object, request: Request, scratch: Path, reporter: Reporter | None) -> Source:
    digest = hashlib.sha256()
    given, is_several = as_sources(source)
    if not is_several:
        if look_like_names(given):
            request.remarks.append(Flaw("names-as-text", f"{quote(given[0])} is read as a text."))
        return _open_one(given, request, scratch, reporter, digest)
    opened, requests = [], []
    for number, item in enumerate(given, 1):
        own, folder = replace(request), scratch / str(number)
        folder.mkdir()
        try:
            opened.append(_open_one(item, own, folder, reporter, digest))
        except TuneError as error:
            fix = f"{error.fix} {AS_ROWS}" if all(isinstance(item, str) for item in given) else error.fix
            if fix != error.fix and os.path.exists(spaced := " ".join(given)):  # noqa: PTH110
                fix = f'Put quotes around a name with spaces: "{spaced}".'
            raise TuneError(f"Source {number} of {len(given)}: {error.message}", fix) from None
        requests.append((opened[-1].name, own))
    return replace(_joined(opened) if len(opened) > 1 else opened[0], requests=requests)


def _joined(sources: Sequence[Source]) -> Source:
    names = _distinct([source.name for source in sources])
    parts = [
        part._replace(name=name if part.name == source.name else f"{name}/{part.name}", source=number)
        for number, (name, source) in enumerate(zip(names, sources, strict=True))
        for part in source.parts
    ]
    title = f"{names[0]} and {names[1] if len(names) == 2 else f'{len(names) - 1:,} more'}"
    return Source(title, parts, sources[0].digest, tuple(path for one in sources for path in one.paths))


def _distinct(names: Sequence[str]) -> list[str]:
    """Sources of one name, such as two DataFrames, are told apart by their place in the list."""
    uses = Counter(names)
    return [f"{name} (source {place})" if uses[name] > 1 else name for place, name in enumerate(names, 1)]


def _open_one(
    source: object, request: Request, scratch: Path, reporter: Reporter | None, digest: "hashlib._Hash"
) -> Source:
    if isinstance(source, TypedRows):
        digest.update(source.text.encode(errors="surrogatepass"))
        return Source(
            "the cell",
            [Part("the cell", partial(read_typed, source.text, request, scratch), folders=(Path(),))],
            digest,
        )
    if not isinstance(source, str | os.PathLike):
        name = f"the {type(source).__name__}"
        return Source(
            name,
            [Part(name, partial(read_object, source, request, digest.update), folders=(Path(),))],
            digest,
        )

    typed, is_local = os.fsdecode(source), False
    if re.match(r"(?i)https?://", typed):
        name = url_name(typed)
        files = {name: download(typed, scratch, reporter)}
    elif isinstance(source, str) and (typed.startswith(HUB_PREFIX) or _is_hub_id(typed)):
        name = typed.removeprefix(HUB_PREFIX)
        files = hub_files(name, request, reporter)
    else:
        (name, folder, files), is_local = _local_files(typed, request), True
        if folder and (images := image_folder(files, request)):
            return Source(name, [Part(name, lambda: images, folders=(folder,))], digest)
        files = folder_files(folder, files, request) if folder else files
    parts = [
        Part(
            shown,
            partial(read_file, path, shown, request, scratch, digest.update),
            len(files) > 1,
            folders=(path.parent, Path()) if is_local else (),
        )
        for shown, path in files.items()
    ]
    return Source(name, parts, digest, tuple(path.absolute() for path in files.values()))


def as_sources(data: Any) -> tuple[Any, bool]:
    """The data, and whether it is a list of sources. Use the returned data: looking consumes a generator."""
    if type(data).__module__ == "numpy" and getattr(data, "ndim", 0) == 1 and data.dtype.kind in "UO":
        data = data.tolist() if are_sources(data[:_LOOKED_AT].tolist()) else data
    if isinstance(data, list | tuple):
        return data, are_sources(data)
    if not isinstance(data, Iterator | Set | ValuesView) or hasattr(data, "read"):
        return data, False
    first = list(islice(rest := iter(data), _LOOKED_AT))
    if not are_sources(first):
        return (chain(first, rest) if isinstance(data, Iterator) else data), False
    sources = [*first, *rest]
    # `Path.glob` and sets give another order on another machine, which would make another run.
    return (sorted(sources, key=os.fsdecode) if all(map(_is_name, sources)) else sources), True


def _exists(text: str) -> bool:
    return os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111


def are_sources(items: Sequence[Any], is_there: Callable[[str], bool] = _exists) -> bool:
    """Whether a list holds sources and not rows of text.

    It does if half of its items exist, or if none is a sentence and one is clearly a file's name.
    """
    items = items[:_LOOKED_AT]
    if any(
        isinstance(item, os.PathLike) or (is_table(item) and not isinstance(item, list)) for item in items
    ):
        return True
    if not items or not all(isinstance(item, str) or is_table(item) for item in items):
        return False
    texts = [item for item in items if isinstance(item, str)]
    exists = [_could_be_path(text) and is_there(text) for text in texts]
    if 2 * sum(exists) >= len(texts) and (all(exists) or any(map(_has_suffix, compress(texts, exists)))):
        return True
    could_be_names = all(
        found or _is_word(text) or _has_suffix(text) for text, found in zip(texts, exists, strict=True)
    )
    return could_be_names and (
        2 * sum(exists) >= len(texts)
        or any(map(_has_suffix, compress(texts, exists)))
        or any(map(_is_clearly_a_name, texts))
        or all(map(HUB_ID.fullmatch, texts))
    )


def look_like_names(data: Any) -> bool:
    """Whether strings that are read as rows look like the names of missing files."""
    if not isinstance(data, list | tuple) or not data:
        return False
    return all(
        isinstance(text, str) and (_has_suffix(text) or re.fullmatch(r"(?i)https?://\S+", text))
        for text in data[:_LOOKED_AT]
    )


def is_table(item: Any) -> bool:
    """A DataFrame, Dataset or Arrow table, or a list of rows that is no conversation."""
    if isinstance(item, list):
        return bool(item) and isinstance(item[0], Mapping) and not any(map(is_turn, item[:10]))
    return any(hasattr(type(item), name) for name in ("columns", "column_names"))


def _is_name(item: Any) -> bool:
    return isinstance(item, str | os.PathLike)


def _could_be_path(text: str) -> bool:
    return len(text) < _LONGEST_NAME and "\0" not in text and bool(text.strip("./~"))


def _is_word(text: str) -> bool:
    return len(text) < _LONGEST_NAME and len(text.split()) == 1


def _has_suffix(text: str) -> bool:
    name = text.partition("?")[0] if "://" in text else text
    return len(text) < _LONGEST_NAME and "\n" not in text and name.lower().endswith(_SUFFIXES)


def _is_clearly_a_name(text: str) -> bool:
    """False for a prompt such as "Summarise notes.txt", and for a URL that names no data file."""
    folder = text.rpartition("/")[0]
    in_a_folder = _could_be_path(folder) and _exists(folder)
    if _has_suffix(text):
        return _is_word(text) or in_a_folder
    return text.startswith(HUB_PREFIX) or (in_a_folder and "*" in text)


def _is_hub_id(typed: str) -> bool:
    """`owner/name`, unless it may be a mistyped local path, which must not be sent to the hub."""
    if not HUB_ID.fullmatch(typed):
        return False
    owner = typed.partition("/")[0]
    has_file_ending = typed.lower().endswith(_SUFFIXES) or re.search(r"\.[a-z]{2,7}$", typed)
    folders = [entry.name for entry in Path().iterdir() if entry.is_dir()]
    has_folder = owner.lower() in _USUAL_FOLDERS or difflib.get_close_matches(owner, folders, cutoff=0.85)
    return not (has_file_ending or has_folder)


def _local_files(typed: str, request: Request) -> tuple[str, Path | None, dict[str, Path]]:
    """The source's name, its folder if it is one, and its files."""
    if not typed.strip() or "\n" in typed or "\0" in typed:
        raise TuneError(
            "The data is not a file name.", "Pass a path or a list of rows, or type rows in a %%tune cell."
        )
    if "://" in typed:
        raise TuneError(
            f"Cannot read {typed.partition('://')[0]}:// addresses.", "Download the file and pass its path."
        )
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    try:
        if path.is_dir():
            return path.resolve().name, path, files_under(path)
        if path.exists():
            return path.name, None, {path.name: path}
        matches = sorted(Path(match) for match in glob.glob(str(path), recursive=True))  # noqa: PTH207
        if matches := [match.absolute() for match in matches if match.is_file()]:
            root = os.path.commonpath([match.parent for match in matches])
            files = {match.relative_to(root).as_posix(): match for match in matches}
            if not request.is_held_out and 0 < len(tests := list(filter(is_held_out, files))) < len(files):
                request.remarks.append(Flaw("test-rows", f"The pattern also matches {listed(tests)}."))
            return path.name, None, files
        raise _missing(path)
    except OSError as error:
        raise TuneError(f"Could not read {quote(typed, 200)}: {error.strerror}.", "Check the path.") from None


def _missing(path: Path) -> TuneError:
    message = f"There is no file {quote(path, 200)}."
    if path.absolute().is_relative_to(DRIVE) and not is_drive_mounted():
        return TuneError(
            f"{message} Google Drive is not mounted.",
            f"Run this first: {MOUNT_DRIVE}",
        )
    folder = next(parent for parent in (*path.parents, Path()) if parent.is_dir())
    wrong, *rest = path.relative_to(folder).parts
    by_name = {entry.name: str(entry.joinpath(*rest)) for entry in folder.iterdir()}
    below = sorted(str(entry / path.name) for entry in folder.iterdir() if _exists(str(entry / path.name)))
    if below := [name for name in below if not Path(name).parent.name.startswith(".")]:
        hint = f" Did you mean {' or '.join(quote(name, 200) for name in below[:3])}?"
    else:
        hint = did_you_mean(wrong, by_name, lambda name: quote(by_name[name], 200))
    return TuneError(message + hint, f"Check the name. Relative paths start from {Path.cwd()}.")


def url_name(url: str) -> str:
    """The file's name or else the host's: never the credentials, folders or query, which may be secret."""
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return mask(unquote(PurePosixPath(parts.path).name).partition(";")[0]) or parts.hostname
    except ValueError:
        pass
    raise TuneError("The URL is not valid.", "Check it, and percent-encode any / ? # or @ in a password.")


def download(url: str, scratch: Path, reporter: Reporter | None, most_bytes: int | None = None) -> Path:
    name, target, most_bytes = url_name(url), scratch / "download", most_bytes or limits.UNPACKED_BYTES
    failure = f"Could not download {name} from {urlsplit(url).hostname}"
    try:
        with (
            urllib.request.urlopen(_request(url), timeout=_TIMEOUT_SECONDS) as response,
            target.open("wb") as file,
        ):
            total = response.length
            while chunk := response.read(1 << 20):
                file.write(chunk)
                if max(file.tell(), total or 0) > most_bytes:
                    message = f"{failure}: it is larger than the limit of {units.size(most_bytes)}."
                    raise TuneError(message, "Download it yourself and pass its path.")
                if reporter is not None:
                    reporter.phase(f"Downloading {name}", file.tell(), total)
            if total and file.tell() < total:
                raise http.client.IncompleteRead(b"")
    except urllib.error.HTTPError as error:
        error.close()
        fix = "Check the address. If the file is private, download it yourself and pass its path."
        raise TuneError(f"{failure}: the server answered {error.code}.", fix) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        if is_disk_full(error):
            raise
        # Only the system's own wording is shown, because other messages may quote the URL.
        reason = getattr(getattr(error, "reason", error), "strerror", None) or "the transfer broke off"
        raise TuneError(
            f"{failure}: {reason}.", "Check the address and the network, then try again."
        ) from None
    return target


def _request(url: str) -> urllib.request.Request:
    parts = urlsplit(url)
    address = parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    request = urllib.request.Request(
        re.sub(r"[^!-~]+", lambda match: urllib.parse.quote(match[0]), address),
        headers={"User-Agent": "tune-magics"},
    )
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {login}")  # Not for the host of a redirect.
    return request


def hub_files(address: str, request: Request, reporter: Reporter | None) -> dict[str, Path]:
    """`address` is OWNER/NAME, perhaps with @REVISION, and perhaps then a file, a folder or a pattern."""
    import huggingface_hub

    pieces = address.strip("/").split("/", 2)
    dataset, _, revision = "/".join(pieces[:2]).partition("@")
    with _hub_errors(dataset):
        info = huggingface_hub.dataset_info(
            dataset, revision=unquote(revision) or None, timeout=_TIMEOUT_SECONDS
        )
    names = [sibling.rfilename for sibling in info.siblings or ()]
    configs = info.card_data.get("configs") if info.card_data else None
    if len(pieces) == 3:
        chosen = _files_at(dataset, pieces[2], names, request)
    else:
        chosen = choose_files(f"The hub dataset {dataset}", names, configs, request)

    files = {}
    for done, name in enumerate(chosen):
        if reporter is not None:
            reporter.phase(f"Downloading {dataset}", done, len(chosen))
        with _hub_errors(dataset):
            files[name] = Path(
                huggingface_hub.hf_hub_download(dataset, name, repo_type="dataset", revision=info.sha)
            )
    return files


def _files_at(dataset: str, path: str, names: Sequence[str], request: Request) -> list[str]:
    if path in names:
        return [path]
    if inside := [name.removeprefix(f"{path}/") for name in names if name.startswith(f"{path}/")]:
        return [
            f"{path}/{name}"
            for name in choose_files(f"The folder {path} of {dataset}", inside, None, request)
        ]
    if matches := sorted(name for name in names if matches_pattern(name, path)):
        return matches
    raise TuneError(
        f"The hub dataset {dataset} has no file {quote(path, 200)}.{did_you_mean(path, names, partial(quote, width=200))}",
        f"Its files are {listed(names, 10)}.",
    )


@contextmanager
def _hub_errors(dataset: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failure = classify(error) or HubFailure("refused", f"an answer that raised {type(error).__name__}")
        if failure.cause == "gated":
            raise TuneError(
                f"The hub dataset {dataset} is gated.",
                f"Accept its terms at https://huggingface.co/datasets/{dataset}, then {failure.access_advice()}.",
            ) from None
        if failure.cause == "no repository":
            raise TuneError(
                f"There is no file and no hub dataset named {dataset}.",
                f"Check the name. For a private dataset, {failure.access_advice()}.",
            ) from None
        explained = failure.explained(f"download the dataset {dataset}")
        if failure.cause in ("offline", "unreachable"):
            raise TuneError(
                explained.message, f"{explained.fix} If you meant a local path, check it."
            ) from None
        raise explained from None
