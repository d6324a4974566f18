"""Fetch data from a URL."""

import base64
import http.client
import re
import urllib.error
import urllib.request
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from tune_magics import units
from tune_magics.data import limits
from tune_magics.data.sensitive import mask
from tune_magics.errors import TuneError, is_disk_full
from tune_magics.specs.base import Reporter

_TIMEOUT_SECONDS = 30


def url_name(url: str) -> str:
    """The file's name or else the host's: never the credentials, folders or query, which may be secret."""
    try:
        parts = urlsplit(url)
        if parts.hostname and parts.port != 0:
            return mask(unquote(PurePosixPath(parts.path).name).partition(";")[0]) or parts.hostname
    except ValueError:
        pass
    raise TuneError("The URL is not valid.", "Check it, and percent-encode any / ? # or @ in a password.")


def download(url: str, scratch: Path, reporter: Reporter | None) -> Path:
    name, target = url_name(url), scratch / "download"
    failure = f"Could not download {name} from {urlsplit(url).hostname}"
    try:
        with (
            urllib.request.urlopen(_request(url), timeout=_TIMEOUT_SECONDS) as response,
            target.open("wb") as file,
        ):
            total = response.length
            while chunk := response.read(1 << 20):
                file.write(chunk)
                if max(file.tell(), total or 0) > limits.UNPACKED_BYTES:
                    message = (
                        f"{failure}: it is larger than the limit of {units.size(limits.UNPACKED_BYTES)}."
                    )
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
        re.sub(r"[^!-~]+", lambda match: quote(match[0]), address),
        headers={"User-Agent": "tune-magics"},
    )
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {login}")  # Not for the host of a redirect.
    return request
