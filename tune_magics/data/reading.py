"""Read a source in two passes: the first learns its columns from all rows, the second makes examples."""

import hashlib
import json
import pickle
import re
import sys
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

from tune_magics import units
from tune_magics.data import limits
from tune_magics.data.checked import CheckedData, first_errors
from tune_magics.data.checks.column_remarks import column_remarks
from tune_magics.data.checks.findings import CATALOGUE, ProblemLog, file_of, place_of
from tune_magics.data.checks.inspection import Inspection
from tune_magics.data.images import ImageLoader, find_file, is_embedded
from tune_magics.data.readers.documents import UnreadableDocument
from tune_magics.data.readers.sources import Source, download, open_source
from tune_magics.data.rows import FILE, GENERATED_BY, PASSAGE, BrokenRow, Cells, Flaw, Request, listed
from tune_magics.data.selection import RowSlice, draw, mixed, parse_split, require_shares
from tune_magics.data.sensitive import printable, quote
from tune_magics.data.shapes.columns import ColumnRoles, choose_layouts, require_known_roles
from tune_magics.data.shapes.examples import make_example
from tune_magics.data.shapes.image_slots import fill_slots, references
from tune_magics.data.shapes.joins import Joins
from tune_magics.data.shapes.json_values import as_text
from tune_magics.data.shapes.layouts import nested_fields, rewritten
from tune_magics.data.shapes.names import role_of
from tune_magics.data.shapes.profile import Profile
from tune_magics.data.shapes.ranking import ColumnChoice, UnclearColumns, ranked_readings
from tune_magics.data.spool import Item, Spool
from tune_magics.errors import TuneError, is_disk_full
from tune_magics.records.base import Reporter
from tune_magics.records.examples import Example
from tune_magics.records.reports import DataSummary
from tune_magics.scratch import Scratch

_REPORT_SECONDS = 0.2
_PREVIEWED = RowSlice(stop="500")

Layouts = Mapping[tuple[str, ...], ColumnRoles]


def read_checked(
    source: object,
    *,
    columns: Mapping[str, str] | None = None,
    system: str | None = None,
    split: str | None = None,
    encoding: str | None = None,
    mix: Sequence[float] | None = None,
    limit: int | None = None,
    strict: bool = False,
    held_out: bool = False,
    keep_columns: bool = False,
    wants_documents: bool = False,
    reporter: Reporter | None = None,
) -> CheckedData:
    """Read and check a file, folder, pattern, URL, hub dataset, data frame, list of rows or typed rows, or a list of these.

    `columns` maps roles to column names; an empty name turns a role off. `system` is given to conversations
    that have no system turn. `split` picks a split or a sheet, and may end in a slice. `strict` stops in place of
    skipping a row. `held_out` says that the rows are for scoring and not for training. With `keep_columns`, each
    row's own cells are kept, and a prompt beside unclear columns is read alone.
    """
    given = {role.strip().lower(): str(name) for role, name in (columns or {}).items()}
    require_known_roles(given)
    split, row_slice = parse_split(split)
    named = [name for name in given.values() if name]
    request = Request(split, named, encoding, is_held_out=held_out, wants_documents=wants_documents)
    with _opened(source, request, reporter) as opened:
        require_shares(mix, len(opened.names))
        rows = _Rows(opened, request, row_slice, keep_columns, reporter)
        data = _Check(rows, given, system, reporter).check(mix, limit)
    if strict and data.summary.skipped:
        raise TuneError(
            f"{units.count(data.summary.skipped, 'row')} of {opened.name} cannot be used:\n"
            f"{first_errors(data.log)}",
            "Mend them, or leave out --strict to skip them.",
        )
    return data


def column_choice(source: object, split: str | None = None, encoding: str | None = None) -> ColumnChoice:
    """From the first rows. The first reading is the one that `read_checked` takes, unless it asks."""
    request = Request(parse_split(split)[0], encoding=encoding)
    with _opened(source, request, None) as opened:
        rows = _Rows(opened, request, _PREVIEWED, False, None)
    rows.require_any()
    try:
        taken = choose_layouts(rows.profile, {})[0].columns
    except UnclearColumns as unclear:
        return unclear.choice
    others = ranked_readings(list(rows.profile.columns), rows.profile)
    return ColumnChoice.of(rows.profile, [taken, *(reading for reading in others if reading != taken)])


@contextmanager
def _opened(source: object, request: Request, reporter: Reporter | None) -> Iterator[Source]:
    try:
        with Scratch() as scratch:
            yield open_source(source, request, scratch, reporter)
    except OSError as error:
        if not is_disk_full(error):
            raise
        raise TuneError(
            f"The disk is full: the rows are kept in {tempfile.gettempdir()} while they are checked.",
            "Free about three times the size of the data, or start Python with TMPDIR on a larger disk.",
        ) from None


class _Rows:
    """The first pass: every row on disk, in a known layout, and the profile of their columns."""

    def __init__(
        self,
        source: Source,
        request: Request,
        row_slice: RowSlice,
        keep_columns: bool,
        reporter: Reporter | None,
    ) -> None:
        self.source, self.request, self.row_slice, self.keeps_columns = (
            source,
            request,
            row_slice,
            keep_columns,
        )
        self.log = ProblemLog(
            [printable(part.name) if len(source.parts) > 1 else None for part in source.parts]
        )
        self.profile = Profile()
        self.formats: dict[str, None] = {}
        self.layouts: dict[str, None] = {}
        self.of_sources = [array("q") for _ in source.names]
        """The numbers of each source's rows."""
        self._spool, self._places = Spool(), array("q")
        self._named = frozenset(
            part.strip().casefold()
            for name in request.named_columns
            for part in (name, name.partition(".")[0])
        )
        self._paths = [name for name in request.named_columns if "." in name]
        self._joins = Joins(self._named, self.layouts)
        self._collect(reporter)

    def __getitem__(self, number: int) -> tuple[int, Cells | None, Flaw | None, Cells | None]:
        """A row's place, its cells unless it is broken, its flaw, and its cells as the source has them."""
        return pickle.loads(self._spool[number])

    def _collect(self, reporter: Reporter | None) -> None:
        source, needed = self.source, self.row_slice.last_needed
        for file_number, part in enumerate(source.parts):
            collected = self.of_sources[part.source]
            if collected and len(collected) >= needed:
                continue
            try:
                table = part.read()
                self.formats[table.format] = None
                for line, cells, flaw in _with_progress(
                    reporter, f"Reading {printable(part.name)}", table.rows
                ):
                    self._add(place_of(file_number, line), cells, flaw)
                    if len(collected) >= needed:
                        break
            except TuneError as error:
                if not (isinstance(error, UnreadableDocument) and part.is_among_others):
                    raise TuneError(f"{part.name}: {error.message}", error.fix) from None
                self.request.remarks.append(
                    Flaw("unread-document", f"{printable(part.name)}: {error.message} {error.fix}")
                )
        for name, request in source.requests or [(source.name, self.request)]:
            if request.split not in (None, "train") and not request.split_was_used:
                raise TuneError(f"{name} has no splits or sheets to choose from.", "Leave out --split.")
        unjoined = len(self._places)
        for place, cells in self._joins.joined():
            self._keep(place, self._flattened(cells), None, cells)
        if len(self._places) > unjoined:
            self.of_sources = [
                array("q", sorted(rows, key=self._places.__getitem__)) for rows in self.of_sources
            ]

    def _add(self, place: int, cells: Cells | None, flaw: Flaw | None) -> None:
        if cells is None:
            if flaw and CATALOGUE[flaw.code].severity == "error":
                self._keep(place, None, flaw, None)
            elif flaw:
                self.log.add(flaw, place)
            return
        try:
            rows = rewritten(cells, self._named, self.layouts)
        except BrokenRow as broken:
            self._keep(place, None, broken.flaw, cells)
            return
        for row in rows:
            if not self._joins.take(place, row):
                self._keep(place, self._flattened(row), flaw, cells if len(rows) == 1 else row)
            elif flaw:
                self.log.add(flaw, place)

    def _keep(self, place: int, cells: Cells | None, flaw: Flaw | None, original: Cells | None) -> None:
        if cells is not None:
            self.profile.add(cells)
        self.of_sources[self.source.parts[file_of(place)].source].append(len(self._places))
        self._places.append(place)
        self._spool.append(
            pickle.dumps((place, cells, flaw, original if self.keeps_columns or not cells else None))
        )

    def _flattened(self, cells: Cells) -> Cells:
        return flattened(cells, self.request) if self._paths or not any(map(role_of, cells)) else cells

    def require_any(self) -> None:
        if self.profile.key_sets:
            return
        for place, _, flaw, _ in map(self.__getitem__, range(len(self._places))):
            assert flaw is not None
            self.log.add(flaw, place)
        raise self.nothing_usable()

    def nothing_usable(self, reading: str = "") -> TuneError:
        name = self.source.name
        if errors := first_errors(self.log):
            fix = self.log.findings()[0].fix + " If the columns were misread, name them with --columns."
            return TuneError(f"{name} has no usable row.{reading}\n{errors}", fix)
        if unread := [remark.message for remark in self.request.remarks if remark.code == "unread-document"]:
            return TuneError(
                f"No document of {name} could be read.", "\n".join(f"  {why}" for why in unread[:20])
            )
        return TuneError(f"{name} has no rows.", "Add examples, such as a prompt and a response.")


class _Check:
    """The second pass: an example from each chosen row, and what is wrong with them."""

    def __init__(
        self, rows: _Rows, given: Mapping[str, str], system: str | None, reporter: Reporter | None
    ) -> None:
        rows.require_any()
        self._rows, self._given, self._system, self._reporter = rows, given, system, reporter
        self._load_image = ImageLoader(_fetch_image)
        choose = partial(
            choose_layouts,
            rows.profile,
            prompts_suffice=rows.keeps_columns,
            has_several_sources=len(rows.source.names) > 1,
        )
        self._main, self._layouts = choose(given)
        if column := self._column_of_absent_images():
            rows.request.remarks.append(Flaw("unread-images", f"The column {quote(column)} is not used."))
            self._main, self._layouts = choose({**given, "image": ""})

    def _column_of_absent_images(self) -> str | None:
        """A table of text may name images that nobody meant to train on, such as those of a shop's products."""
        columns, rows = self._main.columns, self._rows
        if "image" not in columns or "image" in self._given or not columns.keys() & {"prompt", "messages"}:
            return None
        folders = list(dict.fromkeys(folder for part in rows.source.parts for folder in part.folders))
        for cells in rows.profile.first_rows:
            found = (
                is_embedded(name) or find_file(name, folders)
                for name in references(cells.get(columns["image"]))
            )
            if any(found) or re.search("<image>|'type': 'image'", str(cells)):
                return None
        return columns["image"]

    def check(self, mix: Sequence[float] | None, limit: int | None) -> CheckedData:
        rows, main, log = self._rows, self._main, self._rows.log
        chosen = self._chosen(mix, limit)
        inspection = Inspection(log, declared_labels=main.has_labels or main.kind == "feedback")
        skipped, source_rows = Spool(), Spool() if rows.keeps_columns else None
        teachers: dict[int, str] = {}
        grounded: dict[int, tuple[str, str, str]] = {}
        for number in _with_progress(self._reporter, "Checking rows", chosen, len(chosen)):
            place, cells, flaw, original = rows[number]
            flaws, index = [flaw] if flaw else [], len(inspection.places)
            try:
                inspection.add(self._example(place, cells, flaws), place, flaws)
            except BrokenRow as broken:
                log.add(_with_missing_keys(broken.flaw, self._layouts, cells), place)
                skipped.append(pickle.dumps((place, index, original or cells)))
                continue
            if source_rows is not None:
                source_rows.append(json.dumps(original).encode())
            if cells and isinstance(teacher := cells.get(GENERATED_BY), str) and teacher.strip():
                if passage := as_text(cells.get(PASSAGE)):
                    file = as_text(cells.get(FILE))
                    grounded[index] = sys.intern(teacher), sys.intern(file), sys.intern(passage)
                else:
                    teachers[index] = sys.intern(teacher)
        if not inspection.places:
            raise rows.nothing_usable(f" It was read as {main.shape}.")

        if self._reporter is not None:
            self._reporter.phase("Comparing rows")
        resembles, labels = inspection.compare_rows()
        inspection.encoded.flush()
        for remark in (
            *rows.request.remarks,
            *column_remarks(main, self._layouts.values(), rows.profile, self._given),
        ):
            log.add(remark)
        for code, authors in (
            ("generated", list(teachers.values())),
            ("grounded", [by for by, _, _ in grounded.values()]),
        ):
            if authors:
                log.add(
                    Flaw(
                        code,
                        f"{units.count(len(authors), 'row')} came from {listed(dict.fromkeys(authors))}.",
                    )
                )
        summary = DataSummary(
            source=printable(rows.source.name),
            format="; ".join(filter(None, [*rows.formats, *rows.layouts])),
            shape=main.shape,
            kind=main.kind,
            columns={role: printable(name) for role, name in main.columns.items()},
            rows=len(inspection.places),
            skipped=len(skipped),
            images=len(inspection.first_with_image),
            labels=labels,
            findings=log.findings(),
        )
        return CheckedData(
            summary=summary,
            digest=hashlib.sha256(
                rows.source.digest.digest() + inspection.fingerprints.whole.tobytes()
            ).hexdigest(),
            encoded=inspection.encoded,
            places=inspection.places,
            log=log,
            fingerprints=inspection.fingerprints,
            resembles=resembles,
            label_numbers=inspection.labels.of_rows if labels else None,
            paths=rows.source.paths,
            generated=teachers,
            grounded=grounded,
            skipped=skipped,
            source_rows=source_rows,
            guessed_columns=main.is_guess,
        )

    def _example(self, place: int, cells: Cells | None, flaws: list[Flaw]) -> Example:
        if cells is None:
            raise BrokenRow(*flaws[0])
        layout = self._layouts[tuple(cells)]
        example = make_example(layout.kind, layout.values(cells), self._system, flaws)
        fill_slots(
            example, partial(self._load_image, folders=self._rows.source.parts[file_of(place)].folders)
        )
        return example

    def _is_usable(self, number: int) -> bool:
        place, cells, flaw, _ = self._rows[number]
        try:
            self._example(place, cells, [flaw] if flaw else [])
        except BrokenRow:
            return False
        return True

    def _chosen(self, mix: Sequence[float] | None, limit: int | None) -> Sequence[int]:
        rows, remarks = self._rows, self._rows.request.remarks
        sliced = [rows.row_slice.of(numbers) for numbers in rows.of_sources]
        every = array("q", (number for numbers in sliced for number in numbers))
        if rows.row_slice != RowSlice():
            if not every:
                raise TuneError(f"The slice in --split holds no row of {rows.source.name}.", "Widen it.")
            remarks.append(Flaw("selected", f"The slice in --split holds {units.count(len(every), 'row')}."))
        if mix:
            taken, remark = mixed(
                list(zip(rows.source.names, sliced, strict=True)), mix, limit, self._is_usable
            )
        elif limit and limit < len(every):
            usable, unusable = draw(every, limit, self._is_usable)
            taken, remark = (
                usable + unusable,
                Flaw("selected", f"Drew {len(usable):,} of {len(every):,} rows at random."),
            )
        else:
            return every
        remarks.append(remark)
        return array("q", filter(set(taken).__contains__, every))


def _fetch_image(url: str) -> bytes:
    with Scratch() as scratch:
        return download(url, scratch, None, limits.IMAGE_BYTES).read_bytes()


def _with_progress(
    reporter: Reporter | None, label: str, items: Iterable[Item], total: int | None = None
) -> Iterator[Item]:
    due = 0.0
    for done, item in enumerate(items):
        if reporter is not None and (now := time.monotonic()) >= due:
            reporter.phase(label, done, total)
            due = now + _REPORT_SECONDS
        yield item


def flattened(cells: Cells, request: Request) -> Cells:
    """Bring nested fields up as `outer.inner`, when the user names one or the top level has no known name."""
    named = [name.partition(".")[0] for name in request.named_columns if "." in name]
    if not named and any(map(role_of, cells)):
        return cells
    flat: Cells = {}
    for name, value in cells.items():
        if isinstance(value, dict) and name not in request.named_columns and (name in named or not named):
            flat |= {f"{name}.{inner}": part for inner, part in value.items()}
        else:
            flat[name] = value
    known = {name.casefold() for name in flat}
    paths = [name for name in request.named_columns if "." in name and name.casefold() not in known]
    return flat | dict(nested_fields(cells, paths))


def _with_missing_keys(flaw: Flaw, layouts: Layouts, cells: Cells | None) -> Flaw:
    missing = [name for name in layouts[tuple(cells)].columns.values() if name not in cells] if cells else []
    if not missing or not cells:
        return flaw
    return flaw._replace(message=f"{flaw.message} The row has {listed(cells, 6)} but no {listed(missing)}.")
