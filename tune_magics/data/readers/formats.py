"""Tell from a file's content what format it is in, and hand it to that reader."""

import gzip
import hashlib
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tune_magics.data import limits
from tune_magics.data.images import IMAGE_SUFFIXES
from tune_magics.data.readers.csv_rows import detect_dialect, read_csv
from tune_magics.data.readers.documents import read_document
from tune_magics.data.readers.folders import DATA_SUFFIXES, DOCUMENT_SUFFIXES, PROSE_SUFFIXES
from tune_magics.data.readers.json_rows import read_json
from tune_magics.data.readers.objects import read_arrow, read_parquet
from tune_magics.data.readers.tables import known_names
from tune_magics.data.readers.text import TextFile, encoding_remark, read_prose, text_file
from tune_magics.data.readers.workbook_rows import read_workbook
from tune_magics.data.readers.yaml_rows import read_yaml
from tune_magics.data.rows import Request, Row, Table
from tune_magics.data.sensitive import printable, quote
from tune_magics.errors import TuneError, is_disk_full

_COMMENTS = r"(?:\s++|(?://|#)[^\n]*+|/\*.*?\*/)*+"
_JSON = re.compile(_COMMENTS + r"""(?:\{\s*(?:["'}]|//)|\[\s*(?:[{\["]|//|\]\s*$)|"\{\\")""", re.DOTALL)
_JSON_LINE = re.compile(r"""^[ \t]*(?:\{\s*"[^"\n]*"\s*:|\{$)""", re.MULTILINE)
_YAML = re.compile(r"(?:\s++|#[^\n]*+|---)*+-\s+\{?[\"']?\w[\w ]*[\"']?:\s")
_HTML = re.compile(r"(?is)\s*(?:<!--.*?-->\s*)?<(?:!doctype html|html|head|body|\?xml|meta|script|table)\b")
_FENCE = re.compile(r"\s*```(?:jsonl?|[ct]sv|ya?ml|text|txt)?[ \t]*$", re.MULTILINE)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": (
        "an old or password-protected Office file",
        "Save it as .xlsx, CSV or .docx, with no password.",
    ),
    b"{\\rtf": ("rich text", "Save it as plain text."),
    b"\x28\xb5\x2f\xfd": ("packed with Zstandard", "Unpack it first."),
    b"\xfd7zXZ": ("packed with xz", "Unpack it first."),
    b"BZh91AY": ("packed with bzip2", "Unpack it first."),
    b"SQLite format 3": ("an SQLite database", "Query it into a DataFrame and pass that."),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
}


def read_file(
    path: Path, name: str, request: Request, scratch: Path, digest: Callable[[bytes], None]
) -> Table:
    with _read_errors():
        if path.is_fifo():  # A pipe can be read only once.
            with path.open("rb") as pipe, (path := scratch / "piped").open("wb") as copy:
                shutil.copyfileobj(pipe, copy)
        if not path.is_file():
            raise TuneError("This is a device or a socket, not a file.", "Pass a file of examples.")
        with path.open("rb") as stream:
            digest(hashlib.file_digest(stream, "sha256").digest())
        packed = _start(path).startswith(b"\x1f\x8b")
        table = _read_unpacked(_gunzip(path, scratch) if packed else path, name, request, scratch)
    return Table(table.format + (", gzip" if packed else ""), _guarded(table))


def read_typed(text: str, request: Request, scratch: Path) -> Table:
    path = scratch / "typed"
    path.write_bytes(text.encode(errors="surrogatepass"))
    return _read_text(TextFile(path), ".csv", request, scratch)


def _read_unpacked(path: Path, name: str, request: Request, scratch: Path) -> Table:
    start, suffix = _start(path), Path(name.lower().removesuffix(".gz")).suffix
    if suffix in IMAGE_SUFFIXES:
        return Table("image", [Row(1, {"image": str(path.absolute())})])
    if start.startswith(b"%PDF-") or suffix in DOCUMENT_SUFFIXES:
        return read_document(path, name, ".pdf" if start.startswith(b"%PDF-") else suffix, request, scratch)
    if start.startswith(b"PAR1"):
        return read_parquet(path)
    if start.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return read_arrow(path)
    if start.startswith(b"PK\x03\x04"):
        return read_workbook(path, request)
    if start[257:262] == b"ustar" and b"\0" in start:
        raise TuneError("This is a tar archive.", "Unpack it and pass the folder.")
    for signature, (what, fix) in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise TuneError(f"This is {what}, which cannot be read as examples.", fix)
    file = text_file(path, request.encoding)
    table = _read_text(file, suffix, request, scratch)
    if request.encoding is None and (remark := encoding_remark(file, printable(name))):
        request.remarks.append(remark)
    return Table(", ".join(filter(None, [table.format, file.encoding_name])), table.rows)


def _read_text(file: TextFile, suffix: str, request: Request, scratch: Path) -> Table:
    if request.wants_documents and suffix in (".md", ".markdown"):
        return read_prose(file, file.head(), named_as_markdown=True)
    if _FENCE.match(file.head()) and suffix not in (".md", ".markdown"):
        file = _without_fence(file, scratch)
    head = file.head()
    if _HTML.match(head):
        raise TuneError(
            "This is an HTML or XML page, not data. A download may have saved the page that shows the file.",
            'Download the file itself (look for "Raw" or "Download"), signing in first if it is private.',
        )
    if _JSON.match(head):
        return read_json(file, request)
    first_line = head.strip().partition("\n")[0]
    has_header = known_names(re.split("[,;\t]", first_line.replace('"', "")), request) > 1
    if len(_CONTROL.findall(head)) > 4 + len(head) / 50 and not has_header:
        raise TuneError(
            "This is a binary file, not text.", "Use JSONL, JSON, CSV, TSV, xlsx, Parquet or plain text."
        )
    if suffix in (".yaml", ".yml") or (_YAML.match(head) and suffix not in PROSE_SUFFIXES):
        return read_yaml(file)
    named_as_table = suffix in (".csv", ".tsv")
    if dialect := detect_dialect(head, request, named_as_table):
        return read_csv(file, dialect, request)
    # JSON whose first line is broken or is a title is still JSON.
    json_lines = len(_JSON_LINE.findall(head))
    if json_lines > head.count("\n") / 2 or (json_lines and suffix in DATA_SUFFIXES):
        return read_json(file, request)
    if suffix in DATA_SUFFIXES and head.strip():
        raise TuneError(
            f"Found neither JSON nor a table with a header. It starts with {quote(first_line)}.",
            "Add a header such as prompt,response, or name a lone column with --columns text=NAME. "
            "Plain text belongs in a file that ends in .txt.",
        )
    return read_prose(file, head, named_as_markdown=suffix in (".md", ".markdown"))


def _without_fence(file: TextFile, scratch: Path) -> TextFile:
    """Rows copied from a chat bring their code fence. It is blanked, so line numbers stay true."""
    with (path := scratch / "unfenced").open("w", encoding="utf-8", errors="surrogateescape") as copy:
        filled = [number for number, line in enumerate(file.lines()) if line.strip()]
        for number, line in enumerate(file.lines()):
            copy.write("\n" if number in (filled[0], filled[-1]) and _FENCE.match(line) else line)
    return TextFile(path)


def _gunzip(path: Path, scratch: Path) -> Path:
    unpacked, packed_bytes = scratch / "unpacked", path.stat().st_size
    try:
        with gzip.open(path) as source, unpacked.open("wb") as target:
            while chunk := source.read(1 << 20):
                target.write(chunk)
                limits.require_unpackable(packed_bytes, target.tell())
    except (EOFError, gzip.BadGzipFile, zlib.error):
        raise TuneError("The gzip file is damaged or cut off.", "Download or pack it again.") from None
    return unpacked


def _start(path: Path) -> bytes:
    with path.open("rb") as stream:
        return stream.read(512)


@contextmanager
def _read_errors() -> Iterator[None]:
    try:
        yield
    except UnicodeError:
        raise TuneError(
            "The text is damaged or cut off mid-character.", "Save it again as UTF-8, or check --encoding."
        ) from None
    except OSError as error:
        if is_disk_full(error):
            raise
        raise TuneError(
            f"Could not read it: {error.strerror or error}.", "Check the file and its permissions."
        ) from None


def _guarded(table: Table) -> Iterator[Row]:
    with _read_errors():
        yield from table.rows
