"""Pick the files to read among those of a folder or a hub dataset."""

import posixpath
import re
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tune_magics.data.images import IMAGE_SUFFIXES
from tune_magics.data.rows import Flaw, Request, listed
from tune_magics.data.sensitive import quote
from tune_magics.data.strict_yaml import read_options, yaml_errors
from tune_magics.errors import TuneError, did_you_mean

Splits = dict[str, list[str]]

SYNONYMS = (("validation", "valid", "val", "dev"), ("test", "eval", "evaluation"), ("holdout", "heldout"))
_WORD = r"(train|test|validation|valid|val|dev|evaluation|eval|h[oe]ld[-_ ]?out)(?:ing)?"
_KEYWORD = re.compile(rf"(?i)(?<![a-z]){_WORD}(?![a-z])")
_ONLY_KEYWORD = re.compile(rf"(?i){_WORD}(?:[-_ \d]|of|set|data|split)*+\.")
_KEYWORD_PART = re.compile(rf"(?i)(?:^|[/.]){_WORD}[-_ \d]*+[/.]")
_SHARD = re.compile(r"data/([^/]+?)-\d{5}-of-\d{5}[^/]*\.[^/]+")
_BY_SHARD, _BY_FOLDER, _BY_FILE, _UNLABELLED = range(4)

DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow")
PROSE_SUFFIXES = (".txt", ".md", ".markdown")
DOCUMENT_SUFFIXES = (".pdf", ".docx", ".html", ".htm")
_TEXT_SUFFIXES = PROSE_SUFFIXES + DOCUMENT_SUFFIXES

_ABOUT_THE_DATA = re.compile(
    r"(?i)(?:.*/)?(?:(?:readme|licen[cs]e)(?:\.\w+)?|(?:dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow)"
)
_LICENCE = re.compile(r"(?i)(?:.*/)?licen[cs]e\.\w+")
_NO_DATA = re.compile(r"(?:.*/)?(?:config\.json|(?:\.|__[^/]*/).*)")
_HIDDEN = re.compile(r"(?:^|/)\.")
_CARD = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_NAMES_IN_A_REMARK = 20


def files_under(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in _walk(folder)}


def folder_files(folder: Path, everything: Mapping[str, Path], request: Request) -> dict[str, Path]:
    if not data_files(list(everything), request.wants_documents):
        raise TuneError(
            f"The folder {folder} holds no data files.",
            f"Their names end in {', '.join(DATA_SUFFIXES + _TEXT_SUFFIXES)}. Name others with a pattern.",
        )
    configs = _configs(everything["README.md"]) if "README.md" in everything else None
    names = choose_files(f"The folder {folder}", list(everything), configs, request)
    return {name: everything[name] for name in names}


def choose_files(source: str, everything: Sequence[str], configs: Any, request: Request) -> list[str]:
    """The files of one split: test rows must not be trained on. `configs` are those of the dataset's card."""
    config_name, _, wanted = (request.split or "").rpartition("/")
    config = choose_config(source, configs, config_name)
    folder = posixpath.normpath(str(config.get("data_dir") or ".")).strip("/") + "/"
    folder = folder.removeprefix("./")
    inside = [name.removeprefix(folder) for name in everything if name.startswith(folder)]
    if config_name and not inside:
        raise TuneError(f"{source} has no folder {quote(folder)}.", "Give --split only the name of a split.")
    if config.get("data_files"):
        readable = [name for name in sorted(inside) if data_files([name])]
        splits = listed_splits(readable, config["data_files"])
    else:
        names = data_files(inside, request.wants_documents)
        are_documents = bool(names) and _ends_in(names[0], _TEXT_SUFFIXES)
        # In a handbook, training.md and evaluation.md are chapters. synth holds out passages itself.
        is_whole = are_documents and request.wants_documents and not wanted
        splits = {"train": names} if is_whole else files_by_split(names, are_documents)
    if not splits:
        raise TuneError(
            f"{source} has no files in a format that can be read.",
            "Load it with datasets.load_dataset and pass the Dataset.",
        )
    chosen = choose_split(splits, wanted, request)
    # When a split was asked for by name, the other splits need no warning.
    expected = [name for files in splits.values() for name in files] if wanted else chosen
    left_out = set(everything) - {folder + name for name in expected}
    if not all(_ends_in(name, _TEXT_SUFFIXES) for name in chosen):  # Rows name the images that they need.
        left_out = {name for name in left_out if not _ends_in(name, IMAGE_SUFFIXES)}
    _name_left_out(left_out, request)
    request.split = None  # The split has chosen the files, so it must not also choose a sheet in them.
    return [folder + name for name in chosen]


def choose_config(source: str, listed_configs: Any, wanted: str) -> Mapping[str, Any]:
    configs = [config for config in _as_list(listed_configs) if isinstance(config, Mapping)]
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    if not by_name:
        return {"data_dir": wanted}
    if wanted in by_name:
        return by_name[wanted]
    defaults = [
        config
        for name, config in by_name.items()
        if str(config.get("default")).lower() == "true" or name == "default"
    ]
    if not wanted and (defaults or len(configs) == 1):
        return (defaults or configs)[0]
    name, config = next(iter(by_name.items()))
    named = [entry.get("split") for entry in _as_list(config.get("data_files")) if isinstance(entry, Mapping)]
    split = "train" if "train" in named or not named else named[0]
    problem = f"no configuration {quote(wanted)}" if wanted else "several configurations"
    raise TuneError(
        f"{source} has {problem}.{did_you_mean(wanted, by_name, quote)}",
        f"Choose one of {listed(by_name)}, as in --split {shlex.quote(f'{name}/{split}')}.",
    )


def data_files(names: Sequence[str], wants_documents: bool = False) -> list[str]:
    """The files of rows; or the documents, where there are no others or they are wanted and prevail."""
    names = sorted(name for name in names if not _NO_DATA.fullmatch(name))
    content = [name for name in names if not _ABOUT_THE_DATA.fullmatch(name)]
    tables = [name for name in content if _ends_in(name, DATA_SUFFIXES)]
    documents = [name for name in content if _ends_in(name, _TEXT_SUFFIXES)]
    converted = sum(_ends_in(name, DOCUMENT_SUFFIXES) for name in documents)
    if wants_documents and (converted >= len(tables) or len(documents) > 3 * len(tables)):
        return [name for name in names if _ends_in(name, _TEXT_SUFFIXES) and not _LICENCE.fullmatch(name)]
    return tables or documents


def listed_splits(names: Sequence[str], data_files: Any) -> Splits:
    """The files of each split, as a card's `data_files` gives them."""
    if isinstance(data_files, Mapping) and "path" not in data_files:
        data_files = [{"split": split, "path": path} for split, path in data_files.items()]
    splits: dict[str, dict[str, None]] = defaultdict(dict)
    for entry in _as_list(data_files):
        split, patterns = (
            (entry.get("split"), entry.get("path")) if isinstance(entry, Mapping) else (None, entry)
        )
        for pattern in map(str, _as_list(patterns)):
            matches = [name for name in names if matches_pattern(name, pattern)]
            # A pattern that is given for no split does not say that test.jsonl is for training.
            by_name = split is None and not all(map(is_held_out, matches))
            for name in matches:
                splits[_split_of(name)[1] if by_name and is_held_out(name) else str(split or "train")][
                    name
                ] = None
    held_out = {name for split, files in splits.items() if is_held_out_split(split) for name in files}
    if "train" in splits and splits["train"].keys() - held_out:
        splits["train"] = {name: None for name in splits["train"] if name not in held_out}
    return {split: list(files) for split, files in splits.items()}


def files_by_split(names: Sequence[str], are_documents: bool = False) -> Splits:
    """Training files are those of the first rule that finds any: shards, folders, file names, no label."""
    labels = {name: _split_of(name) for name in names}
    if are_documents and any(rule == _UNLABELLED for rule, _ in labels.values()):
        # Among documents, blood-test.md and night-train.md are titles.
        labels = {
            name: labels[name] if _KEYWORD_PART.search(name) else (_UNLABELLED, "train") for name in names
        }
        if sum(rule == _UNLABELLED for rule, _ in labels.values()) > 0.75 * len(names):
            # Nor does one training.pdf make the many beside it any less for training.
            labels |= {name: (_UNLABELLED, "train") for name in names if labels[name] == (_BY_FILE, "train")}
    first_rule = min((rule for rule, split in labels.values() if not is_held_out_split(split)), default=0)
    splits = defaultdict(list)
    for name, (rule, split) in labels.items():
        if rule == first_rule or is_held_out_split(split):
            splits[split].append(name)
    return dict(splits)


def is_held_out(name: str) -> bool:
    return is_held_out_split(_split_of(name)[1])


def is_held_out_split(split: str) -> bool:
    return _keyword(split) not in (None, "train")


def _split_of(name: str) -> tuple[int, str]:
    """The rule that puts a file in a split, and that split."""
    if shard := _SHARD.fullmatch(name):
        return _BY_SHARD, shard[1]
    folder, _, file = name.rpartition("/")
    # `datasets` would train on train_data/test.jsonl.
    if word := _keyword(folder):
        return _BY_FOLDER, (_ONLY_KEYWORD.match(file) and _keyword(file)) or word
    return (_BY_FILE, word) if (word := _keyword(file)) else (_UNLABELLED, "train")


def _keyword(text: str) -> str | None:
    """The word that names a split. The last one counts: `human_eval_train` is for training."""
    words = _KEYWORD.findall(text)
    return re.sub(r"[-_ ]", "", words[-1].lower()) if words else None


def split_named(folder: str) -> str | None:
    """The split, if the folder's whole name is that of one."""
    return _keyword(folder) if _ONLY_KEYWORD.fullmatch(f"{folder}.") else None


def choose_split(splits: Splits, wanted: str, request: Request) -> list[str]:
    if not wanted:
        trainable = [split for split in splits if not is_held_out_split(split)]
        if request.is_held_out and not trainable:
            return sorted({name for files in splits.values() for name in files})
        if not trainable and len(splits) == 1:
            [split] = splits
            request.remarks.append(Flaw("test-rows", f"The only split is {quote(split)}."))
            return splits[split]
        wanted = trainable[0] if len(trainable) == 1 else "train"
    synonyms = next((words for words in SYNONYMS if wanted.lower() in words), ())
    if wanted.lower() not in splits and (alike := [split for split in splits if split in synonyms]):
        return sorted(name for split in alike for name in splits[split])
    return splits[Request(wanted).choose_part(list(splits), "split")]


def _name_left_out(names: Set[str], request: Request) -> None:
    others = [name for name in names if not (_ABOUT_THE_DATA.fullmatch(name) or _HIDDEN.search(name))]
    others.sort(key=lambda name: (not _ends_in(name, DATA_SUFFIXES), name))
    for start in range(0, len(others), _NAMES_IN_A_REMARK):
        shown = ", ".join(quote(name, 255) for name in others[start : start + _NAMES_IN_A_REMARK])
        request.remarks.append(Flaw("unread-part", f"Not read: {shown}."))


def matches_pattern(name: str, pattern: str) -> bool:
    """As in a shell, only ** crosses a slash."""
    parts = name.split("/")
    reached = {0}
    for piece in re.sub(r"\*\*(?=[^/])", "**/*", pattern.removeprefix("./")).split("/"):
        if piece == "**":
            reached = set(range(min(reached, default=len(parts) + 1), len(parts) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(parts) and fnmatchcase(parts[at], piece)}
    return len(parts) in reached


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _configs(readme: Path) -> Any:
    """The `configs` in the card of a hub dataset that was downloaded as a folder."""
    with readme.open(encoding="utf-8-sig", errors="replace") as file:
        card = _CARD.match(file.read(1 << 20))
    if not (card and re.search(r"^configs:", card[1], re.MULTILINE)):
        return None
    fix = "Mend the card, or name the files with a pattern."
    with yaml_errors(lambda line: f"in {readme}, line {line + 1}", fix):
        return (read_options(card[1], has_variables=True) or {}).get("configs")


def _ends_in(name: str, suffixes: tuple[str, ...]) -> bool:
    return name.lower().removesuffix(".gz").endswith(suffixes)


def _walk(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "~$", "__MACOSX", "tune-runs")):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path)
