"""`pack`: one folder that holds the whole course, for a room with no internet."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tune_magics import units
from tune_magics.base_models.hub import resolve_model
from tune_magics.base_models.packs import (
    COURSE,
    COURSE_MODELS,
    MANIFEST,
    PackedModel,
    PackManifest,
    read_manifest,
    sample_files,
)
from tune_magics.bundle.writer import CHECKSUMS, format_checksums, parse_checksums
from tune_magics.data.sensitive import mask
from tune_magics.display.live import Live
from tune_magics.display.markup import fragment, present
from tune_magics.display.slots import Displayed
from tune_magics.errors import TuneError, writing_to
from tune_magics.records.base import Reporter
from tune_magics.scratch import Scratch
from tune_magics.store.files import checksum, copy_atomically, replacing, write_atomically
from tune_magics.store.outputs import write_output
from tune_magics.verbs.options import Options, UserPath, Words, comma_list
from tune_magics.verbs.verb import verb

# These keep their installed version. pip would otherwise take the newest torch, with gigabytes of CUDA.
PINNED = ("torch", "transformers", "peft", "trl", "llama-cpp-python", "jupyterlab")
# By default llama.cpp is compiled for this very processor, and crashes on a classmate's older one.
PORTABLE_BUILD = "-DGGML_NATIVE=OFF"


def _paths(value: Any) -> Any:
    return [value] if isinstance(value, os.PathLike) else comma_list(value)


class PackOptions(Options, frozen=True):
    folder: UserPath = Field(kw_only=False)
    """The folder to make, add to or verify."""
    models: Annotated[tuple[str, ...], BeforeValidator(comma_list), Words.JOINED] = ()
    """More hub models, besides the two that the notebooks use."""
    data: Annotated[tuple[UserPath, ...], BeforeValidator(_paths)] = ()
    """Files or folders of your own to add to its data."""
    wheels: bool = False
    """Also the wheels of tune-magics, JupyterLab and all that they need, for machines like this one."""
    verify: bool = False
    """Write nothing, and check a copy against its checksums."""


class Pack(Displayed):
    def __init__(self, path: Path, verified: bool, notices: list[str]) -> None:
        self.path = path
        self._verified, self._notices = verified, notices

    def __repr__(self) -> str:
        return f"<Pack {self.path}>"

    def _show(self) -> None:
        files = [path for name in _read_checksums(self.path) if (path := self.path / name).exists()]
        facts = [
            ("Models", ", ".join(read_manifest(self.path).models)),
            ("Notebooks", str(sum(path.suffix == ".ipynb" for path in files))),
            ("Wheels", str(sum(path.suffix == ".whl" for path in files) or "none; --wheels adds them")),
            ("Size", f"{units.size(sum(path.stat().st_size for path in files))} in {len(files):,} files"),
        ]
        present("pack", "pack", path=self.path, verified=self._verified, facts=facts, notices=self._notices)


@verb(PackOptions)
def pack(options: PackOptions) -> Pack:
    """Put the notebooks, data and models in one folder that works with no network, or verify a copy."""
    with Live("pack", options.folder.name) as live:
        if options.verify:
            return Pack(options.folder, True, _verify(options.folder, live))
        with writing_to(options.folder):
            return Pack(options.folder, False, _fill(options, live))


def _read_checksums(folder: Path) -> dict[str, str]:
    try:
        return parse_checksums((folder / CHECKSUMS).read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return {}


def _verify(folder: Path, live: Live) -> list[str]:
    listed = _read_checksums(folder)
    models = read_manifest(folder).models
    needed = [f"models/{name}/{file}" for name, model in models.items() for file in model.sizes]
    if not listed or not listed.keys() >= set(needed):
        raise TuneError(f"{folder / CHECKSUMS} is missing or cut off.", "Make or copy the pack again.")
    return _require_unchanged(folder, listed, live)


def _require_unchanged(folder: Path, listed: dict[str, str], live: Live) -> list[str]:
    """Returns a notice for edited notebooks, which are meant to change. Any other change is an error."""
    wrong = []
    for done, (name, digest) in enumerate(listed.items()):
        live.phase("Comparing checksums", done, len(listed))
        if not (folder / name).is_file() or checksum(folder / name) != digest:
            wrong.append(name)
    edited = [name for name in wrong if name.endswith(".ipynb") and (folder / name).is_file()]
    if damaged := [name for name in wrong if name not in edited]:
        more = f" and {len(damaged) - 5:,} more" if len(damaged) > 5 else ""
        raise TuneError(
            f"Missing or changed: {', '.join(damaged[:5])}{more}.", "Copy them again from the original pack."
        )
    return [f"Run or edited since it was packed: {', '.join(edited)}."] if edited else []


def _fill(options: PackOptions, live: Live) -> list[str]:
    """Returns what the user must be told."""
    folder = options.folder
    is_pack = (folder / MANIFEST).exists()
    if not is_pack and folder.exists() and any(folder.iterdir()):
        raise TuneError(f"{folder} is not empty, and is not a pack.", "Give a new folder.")
    own = _own_data(options.data)
    models = dict(read_manifest(folder).models) if is_pack else {}
    if is_pack:  # New checksums must not vouch for a model that was damaged meanwhile.
        _require_unchanged(
            folder,
            {name: digest for name, digest in _read_checksums(folder).items() if name.startswith("models/")},
            live,
        )
    _write_manifest(folder, models)
    for name in dict.fromkeys([*COURSE_MODELS, *options.models]):
        if name not in models:
            models[name] = _copy_model(name, folder, live)
            _write_manifest(folder, models)
    samples = {f"data/{path.relative_to(COURSE / 'data').as_posix()}": path for path in sample_files()}
    for name, source in samples.items():
        if name not in own and not (folder / name).exists():
            copy_atomically(source, folder / name)
    notices = []
    for name, source in own.items():
        if source.resolve() != (folder / name).resolve():
            notices += write_output(folder / name, "pack", partial(shutil.copyfile, source))
    for source in COURSE.glob("[!.]*.ipynb"):
        if not (folder / source.name).exists():  # The instructor may have edited it.
            _copy_notebook(source, folder / source.name)
    if options.wheels:
        build_wheels(folder / "wheels", live)
    readme = fragment("pack_readme.txt", wheels=(folder / "wheels").is_dir())
    notices += write_output(folder / "README.txt", "pack", lambda file: file.write_text(readme, "utf-8"))
    _write_checksums(folder, live)
    return notices


def _own_data(sources: tuple[Path, ...]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for source in sources:
        if not source.exists():
            raise TuneError(f"There is no {source}.", "Give --data files or folders, separated by commas.")
        for file in filter(Path.is_file, [source, *source.rglob("*")]):
            relative = file.relative_to(source.parent)
            # Hidden files, such as .env, are not for a whole class.
            if any(part[0] == "." for part in relative.parts[1:]):
                continue
            if files.setdefault(f"data/{relative.as_posix()}", file) != file:
                raise TuneError(f"Two of the files would be data/{relative}.", "Rename one.")
    return files


def _write_manifest(folder: Path, models: dict[str, PackedModel]) -> None:
    write_atomically(folder / MANIFEST, PackManifest(models=models).model_dump_json(indent=1))


def _copy_model(name: str, pack: Path, live: Live) -> PackedModel:
    from tune_magics.base_models.download import model_folder

    model = resolve_model(name)
    if model.local:
        raise TuneError(f"{name} is a folder, and --models takes hub ids.", "Add the folder with --data.")
    files = [path for path in model_folder(model, live).iterdir() if path.is_file()]
    live.phase(f"Copying {name}")
    for file in files:
        copy_atomically(file, pack / "models" / name / file.name)
    return PackedModel(revision=model.revision, sizes={file.name: file.stat().st_size for file in files})


def _copy_notebook(source: Path, target: Path) -> None:
    """Without its badges, whose pictures come from the internet."""
    notebook = json.loads(source.read_bytes())
    notebook["cells"] = [cell for cell in notebook["cells"] if cell.get("id") != "badges"]
    target.write_text(json.dumps(notebook, indent=1, ensure_ascii=False), encoding="utf-8")


def build_wheels(folder: Path, reporter: Reporter) -> None:
    with Scratch() as scratch, replacing(folder) as wheels:
        pins, log = scratch / "pins.txt", scratch / "log"
        installed = {
            package.name.lower().replace("_", "-"): package.version
            for package in importlib.metadata.distributions()
        }
        pins.write_text("\n".join(f"{name}=={installed[name]}" for name in PINNED if name in installed))
        command = [sys.executable, "-m", "pip", "wheel", "--prefer-binary", "--disable-pip-version-check"]
        command += [
            "--no-cache-dir",  # pip's cache may hold a build that runs only on this processor.
            "--wheel-dir",
            str(wheels),
            "--constraint",
            str(pins),
            f"tune-magics[llama] @ {_install_source()}",
            "jupyterlab",
        ]
        environment = os.environ | {"CMAKE_ARGS": f"{PORTABLE_BUILD} {os.environ.get('CMAKE_ARGS', '')}"}
        environment["TMPDIR"] = str(scratch)
        with (
            log.open("wb") as output,
            subprocess.Popen(command, stdout=output, stderr=output, env=environment) as pip,
        ):
            try:
                while pip.poll() is None:
                    reporter.phase("Collecting wheels, which may compile llama.cpp")
                    with suppress(subprocess.TimeoutExpired):
                        pip.wait(1)
            finally:
                pip.kill()
        if pip.returncode:
            errors = [
                line for line in log.read_text(errors="replace").splitlines() if "error" in line.lower()
            ]
            raise TuneError(
                f"pip could not collect the wheels. {mask(' '.join(errors[-2:]))}",
                "If torch or llama-cpp-python came from an index of its own, put that in PIP_EXTRA_INDEX_URL.",
            )


def _install_source() -> str:
    """Where this copy was installed from."""
    origin = json.loads(importlib.metadata.distribution("tune-magics").read_text("direct_url.json") or "{}")
    if "url" not in origin:
        raise TuneError(
            "It is not known where this tune-magics was installed from.",
            "Make the pack from a checkout, or from a copy that was installed from git.",
        )
    vcs = origin.get("vcs_info")
    return f"{vcs['vcs']}+{origin['url']}@{vcs['commit_id']}" if vcs else origin["url"]


def _write_checksums(folder: Path, live: Live) -> None:
    files = [folder / MANIFEST, folder / "README.txt", *sorted(folder.glob("[!.]*.ipynb"))]
    files += [
        path
        for part in ("data", "models", "wheels")
        for path in sorted((folder / part).rglob("[!.]*"))
        if path.is_file()
    ]
    digests = {}
    for done, file in enumerate(files):
        live.phase("Taking checksums", done, len(files))
        digests[file.relative_to(folder).as_posix()] = checksum(file)
    write_atomically(folder / CHECKSUMS, format_checksums(digests))
