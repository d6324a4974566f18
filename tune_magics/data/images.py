"""Find, check and decode the images that rows refer to, and write them back in a form that other tools read."""

import base64
import binascii
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from tune_magics import units
from tune_magics.data import limits
from tune_magics.data.rows import BrokenRow
from tune_magics.data.sensitive import quote
from tune_magics.errors import TuneError
from tune_magics.records.examples import Message
from tune_magics.records.images import IMAGE_SIGN, MARK, Image, digest_of, image_files, images_in

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

# Pillow knows many more, some of which start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
IMAGE_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jfif",
    ".png",
    ".webp",
    ".gif",
    ".bmp",
    ".tif",
    ".tiff",
    ".avif",
    ".heic",
)
THUMBNAIL_PIXELS = 224

_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|....ftypavi", re.S
)
_BARE_BASE64 = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")


def is_image(content: bytes) -> bool:
    return bool(_SIGNATURE.match(content))


def data_url(content: bytes) -> str:
    kind = {b"\xff": "jpeg", b"\x89": "png", b"G": "gif", b"R": "webp", b"B": "bmp", b"\0": "avif"}
    return f"data:image/{kind.get(content[:1], 'tiff')};base64,{base64.b64encode(content).decode()}"


def is_embedded(reference: str) -> bool:
    return reference.startswith(("data:image/", "data:application/octet-stream", *_BARE_BASE64))


def is_url(reference: str) -> bool:
    return reference[:8].lower().startswith(("http://", "https://"))


def png_of(pixels: "Pixels") -> bytes:
    upright(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def upright(pixels: "Pixels") -> "Pixels":
    """RGB, as a viewer shows it: turned as its EXIF says, and on white where it is transparent."""
    from PIL import Image, ImageOps

    pixels = ImageOps.exif_transpose(pixels)
    if pixels.mode.startswith("I"):  # Converting 16-bit grey would clip nearly all of it to white.
        pixels = pixels.convert("I").point(lambda value: value / 257).convert("L")
    if pixels.has_transparency_data:
        pixels = Image.alpha_composite(Image.new("RGBA", pixels.size, "white"), pixels.convert("RGBA"))
    return pixels.convert("RGB")


def pixels_of(image: Image) -> "Pixels":
    with _opened(image_files.read(image), "The image") as opened:
        return upright(opened)


def thumbnail(image: Image) -> str:
    """As a data URL. Empty if the file is gone, since a page is still worth showing."""
    try:
        with _opened(image_files.read(image), "The image") as opened:
            opened.draft("RGB", (THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
            small = upright(opened)
    except TuneError:
        return ""
    small.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    small.save(file := io.BytesIO(), "JPEG", quality=85)
    return data_url(file.getvalue())


@contextmanager
def _opened(content: bytes, name: str) -> Iterator["Pixels"]:
    from PIL import Image, UnidentifiedImageError

    too_large = BrokenRow("large-image", f"{name} has more than {limits.IMAGE_PIXELS:,} pixels.")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(io.BytesIO(content), formats=FORMATS) as opened,
        ):
            if opened.width * opened.height > limits.IMAGE_PIXELS:
                raise too_large
            if max(opened.size) > limits.IMAGE_ASPECT * min(opened.size):
                raise BrokenRow(
                    "large-image", f"{name} is over {limits.IMAGE_ASPECT} times as long as it is wide."
                )
            yield opened
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        what = "an HEIC photo, which cannot be read" if content[4:10] == b"ftyphe" else "no image"
        raise BrokenRow("broken-image", f"{name} is {what}.") from None
    except (OSError, ValueError, SyntaxError, EOFError):  # Pillow's decoders raise each of these.
        raise BrokenRow("broken-image", f"{name} is damaged or cut off.") from None


def _checked(content: bytes, name: str) -> Image:
    from PIL import ExifTags

    with _opened(content, name) as opened:
        size = opened.size[:: -1 if opened.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8) else 1]
        opened.draft("RGB", (64, 64))  # A JPEG is read to its end all the same, and far sooner.
        opened.load()
    return Image(digest_of(content), *size)


def take_bytes(content: bytes, name: str = "The image") -> Image:
    image_files.add_bytes(image := _checked(content, name), content)
    return image


def take_embedded(reference: str) -> Image:
    try:
        return take_bytes(base64.b64decode(reference.rpartition(",")[2] + "=="))
    except (binascii.Error, ValueError):
        raise BrokenRow("broken-image", "The image's base64 is damaged or cut off.") from None


def take_file(path: Path, name: str) -> Image:
    try:
        if path.stat().st_size > limits.IMAGE_BYTES:
            raise BrokenRow("large-image", f"{name} is larger than {units.size(limits.IMAGE_BYTES)}.")
        image = _checked(path.read_bytes(), name)
    except OSError as error:
        raise BrokenRow("broken-image", f"{name} cannot be read: {error.strerror}.") from None
    image_files.add_file(image, path)
    return image


def find_file(reference: str, folders: Sequence[Path]) -> Path | None:
    name = (
        unquote(reference.removeprefix("file://")) if reference.startswith("file://") else reference.strip()
    )
    places = (
        place / Path(spelling).expanduser()
        for folder in folders
        for place in (folder, folder / "images")
        for spelling in dict.fromkeys([name, name.replace("\\", "/")])
    )
    try:
        return next(filter(Path.is_file, places), None)
    except (OSError, ValueError, RuntimeError):  # No file could have such a name.
        return None


class ImageLoader:
    """Checks each image of a source once."""

    def __init__(self, fetch: Callable[[str], bytes]) -> None:
        self._fetch = fetch
        self._known: dict[Path | str, Image] = {}

    def __call__(self, reference: str, folders: Sequence[Path]) -> Image:
        """`folders` are where a path may start. There are none for rows from the network."""
        if is_embedded(reference):
            return take_embedded(reference)
        if is_url(reference):
            if reference not in self._known:
                try:
                    self._known[reference] = take_bytes(self._fetch(reference))
                except TuneError as error:
                    raise BrokenRow("missing-image", error.message) from None
            return self._known[reference]
        name = quote(reference, 200)
        if (path := find_file(reference, folders)) is None:
            where = "" if folders else " Downloaded rows cannot name files: download their whole folder."
            raise BrokenRow("missing-image", f"There is no file {name}.{where}")
        if path not in self._known:
            self._known[path] = take_file(path, name)
        return self._known[path]


def given_image(value: Any) -> Image:
    """For a chat: a path, a data URL, bytes, or one of Pillow's images."""
    try:
        if isinstance(value, bytes) or hasattr(value, "getexif"):
            return take_bytes(value if isinstance(value, bytes) else png_of(value))
        if not isinstance(value, str | Path) or is_url(str(value)):
            raise BrokenRow(
                "missing-image", "An image is given as a file, as bytes or as one of Pillow's images."
            )
        return ImageLoader(lambda _: b"")(str(value), [Path()])
    except BrokenRow as broken:
        raise TuneError(broken.flaw.message, "Give a JPEG, PNG or WebP file.") from None


def with_typed_parts(fields: dict[str, Any]) -> dict[str, Any]:
    """An example's dict, with TRL's typed parts in each turn that has an image."""
    return {
        name: list(map(_typed_turn, value)) if isinstance(value, list) and name != "tools" else value
        for name, value in fields.items()
    }


def _typed_turn(turn: Message) -> Message:
    if IMAGE_SIGN not in turn["content"]:
        return turn
    texts, parts = MARK.split(turn["content"])[::4], []
    for text, image in zip(texts, [*images_in(turn["content"]), None], strict=True):
        parts += [{"type": "text", "text": text}] if text else []
        if image:
            source = image_files.original(image) or data_url(image_files.read(image))
            parts.append({"type": "image", "image": str(source)})
    return turn | {"content": parts}
