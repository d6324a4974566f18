"""Rows from typed tables: Parquet and Arrow files, data frames, datasets and lists."""

import datetime
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np

from tune_magics.data import limits
from tune_magics.data.images import data_url, is_image, png_of
from tune_magics.data.readers.json_rows import as_row, rows_of_columns
from tune_magics.data.readers.tables import marking_totals
from tune_magics.data.rows import Request, Row, Table
from tune_magics.data.sensitive import quote
from tune_magics.errors import TuneError

_BATCH_ROWS = 256


def read_object(source: Any, request: Request, digest: Callable[[bytes], None]) -> Table:
    """Read rows that are in memory. Libraries are told apart by name, so that none has to be imported."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(source).__mro__}
    if isinstance(source, Mapping) and source and all(map(_holds_rows, source.items())):
        return read_object(source[request.choose_part(list(source), "split")], request, digest)
    if "pandas" in libraries:
        name, rows = "pandas DataFrame", marking_totals(_pandas_rows(source))
    elif "polars" in libraries:
        frame = source.lazy().collect() if hasattr(source, "lazy") else source.to_frame()
        name, rows = "polars DataFrame", marking_totals(_typed_rows(frame.iter_rows(named=True), padded=True))
    elif "datasets" in libraries and hasattr(source, "features"):
        features = (source.features or {}).items()
        class_names = {column: feature.names for column, feature in features if hasattr(feature, "names")}
        for column, feature in features:
            if type(feature).__name__ == "Image":  # As stored, so that a broken one spoils only its row.
                source = source.cast_column(column, type(feature)(decode=False))
        name, rows = "Dataset", _typed_rows(source.with_format(None), class_names, padded=True)
    elif "pyarrow" in libraries and hasattr(source, "to_batches"):
        name, rows = "Arrow table", _arrow_rows(source.to_batches(_BATCH_ROWS), source.schema)
    elif isinstance(source, Mapping) and all(isinstance(cells, list | tuple) for cells in source.values()):
        name, rows = "dict of columns", _typed_rows(row.cells for row in rows_of_columns(dict(source)))
    elif (
        isinstance(source, Iterable)
        and not isinstance(source, Mapping | bytes | set)
        and not hasattr(source, "read")
    ):
        name, rows = "list of rows", _typed_rows(source)
    else:
        raise TuneError(
            "This cannot be read as examples.",
            "Pass a path, a URL, a hub dataset id, a DataFrame, a Dataset or a list of dicts.",
        )
    return Table(name, _digested(rows, digest))


def read_parquet(path: Path) -> Table:
    def rows() -> Iterator[Row]:
        import pyarrow.parquet

        with _damage_as_error("Parquet"), pyarrow.parquet.ParquetFile(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            limits.require_unpackable(path.stat().st_size, sum(group.total_byte_size for group in groups))
            yield from _arrow_rows(file.iter_batches(_BATCH_ROWS), file.schema_arrow)

    return Table("Parquet", rows())


def read_arrow(path: Path) -> Table:
    def rows() -> Iterator[Row]:
        import pyarrow.ipc

        with _damage_as_error("Arrow"), path.open("rb") as stream:
            is_feather = stream.read(6) == b"ARROW1"
            stream.seek(0)
            reader = pyarrow.ipc.open_file(stream) if is_feather else pyarrow.ipc.open_stream(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches)) if is_feather else reader
            yield from _arrow_rows(batches, reader.schema)

    return Table("Arrow", rows())


@contextmanager
def _damage_as_error(format_name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError):
        raise TuneError(
            f"The {format_name} file is damaged or cut off.", "Download or write it again."
        ) from None


def _arrow_rows(batches: Iterable[Any], schema: Any) -> Iterator[Row]:
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    class_names = {column: feature["names"] for column, feature in features.items() if "names" in feature}
    return _typed_rows((row for batch in batches for row in batch.to_pylist()), class_names, padded=True)


def _holds_rows(item: tuple[Any, Any]) -> bool:
    """Whether this entry of a dict is a split, as in a `DatasetDict`, and not a column."""
    key, value = item
    return hasattr(value, "features") or hasattr(value, "columns") or key in ("train", "validation", "test")


def _digested(rows: Iterable[Row], digest: Callable[[bytes], None]) -> Iterator[Row]:
    for row in rows:
        digest(json.dumps(row.cells, sort_keys=True).encode())
        yield row


def _pandas_rows(frame: Any) -> Iterator[Row]:
    frame = frame.to_frame(frame.name or "text") if frame.ndim == 1 else frame
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()][0]
        raise TuneError(f"Two columns are named {quote(repeated)}.", "Rename or drop one of them.")
    if all(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    # One missing value makes pandas store whole numbers as floats, and the answer 7 is not 7.0.
    floats = [name for name, cells in frame.items() if cells.dtype.kind == "f" and cells.hasnans]
    whole = [
        name for name in floats if (frame[name].dropna() % 1 == 0).all() and frame[name].abs().max() < 2**53
    ]
    frame = frame.astype(dict.fromkeys(whole, "Int64")) if whole else frame
    names = list(frame.columns)
    records = (dict(zip(names, cells, strict=True)) for cells in frame.itertuples(index=False, name=None))
    return compress(_typed_rows(records), frame.notna().any(axis=1))  # `read_excel` keeps empty rows.


def _typed_rows(
    records: Iterable[Any], class_names: Mapping[str, list[str]] | None = None, padded: bool = False
) -> Iterator[Row]:
    for number, record in enumerate(records, 1):
        value = _plain(record, number, padded, depth=0)
        for column, names in (class_names or {}).items():
            if isinstance(index := value.get(column), int):
                value[column] = names[index] if 0 <= index < len(names) else None
        yield as_row(number, value)


def _plain(value: Any, line: int, padded: bool, depth: int) -> Any:
    """The value in JSON's types. Arrow gives all objects of a column the same keys: `padded` drops those."""
    if isinstance(value, str):
        if len(value) > limits.ROW_CHARACTERS:
            raise limits.row_too_long(line)
        return str.__str__(value)  # Of a subclass, such as an enum, only the text.
    if depth > limits.NESTING:
        raise limits.nested_too_deeply(line)
    if value is None or type(value) in (bool, int, float):
        return value
    if isinstance(value, Mapping):
        items = ((str(key), _plain(item, line, padded, depth + 1)) for key, item in value.items())
        return {key: item for key, item in items if item is not None or not (padded and depth)}
    if isinstance(value, list | tuple):
        return [_plain(item, line, padded, depth + 1) for item in value]
    if isinstance(value, np.ndarray):  # How pandas holds the lists that it read from Parquet.
        return _plain(value.tolist(), line, True, depth)
    if isinstance(value, np.floating):
        return float(str(value))
    if isinstance(value, np.bool_ | np.integer):
        return value.item()
    if isinstance(value, bytes):
        return data_url(value) if is_image(value) else value.decode(errors="surrogateescape")
    if hasattr(value, "getexif"):  # One of Pillow's images.
        return data_url(png_of(value))
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return str(value)
