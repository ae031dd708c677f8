"""Downloads an image or a video into the cache, if `--fetch-urls` allows it."""

import time
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import Request, urlopen

from vlm_finetune import __version__
from vlm_finetune.config.data import DataSettings
from vlm_finetune.data.media.images import suffix_of
from vlm_finetune.data.media.videos import video_suffix_of
from vlm_finetune.data.row import BadRow
from vlm_finetune.utils.errors import first_line
from vlm_finetune.utils.files import fingerprint, write_atomically


def fetch(url: str, settings: DataSettings, cache: Path) -> Path:
    """Return the cached file for a URL, and download it first if necessary. Raise BadRow if that fails."""
    if not settings.fetch_urls:
        raise BadRow(f"its image is the URL {url}. Pass --fetch-urls to download it.")
    path = cache / "urls" / fingerprint(url)
    if not path.exists():
        try:
            content = _download(url, settings)
        except (OSError, ValueError, HTTPException) as error:
            raise BadRow(f"cannot download {url}: {_cause(error, settings)}") from error
        if not (suffix_of(content) or video_suffix_of(content)):
            raise BadRow(f"what {url} gives is no image that can be read.")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
    return path


def _download(url: str, settings: DataSettings) -> bytes:
    """Return a URL's content. Raise OSError if it is incomplete, or passes the limit on size or time."""
    deadline, limit = time.monotonic() + settings.url_seconds, settings.url_megabytes * 10**6
    request = Request(quote(url, safe="%/:=&?~#+!$,;'@()*[]"), headers={"User-Agent": f"vlm-finetune/{__version__}"})
    with urlopen(request, timeout=settings.url_seconds) as response:
        announced, content = int(response.headers.get("Content-Length") or 0), bytearray()
        while max(announced, len(content)) <= limit:
            if time.monotonic() > deadline:
                raise TimeoutError
            piece = response.read1(1 << 16)
            if not piece:
                if len(content) < announced:
                    raise OSError(f"the connection closed after {len(content):,} of {announced:,} bytes.")
                return bytes(content)
            content += piece
    raise OSError(f"it is over the limit of {settings.url_megabytes:g} MB. See data.url_megabytes.")


def _cause(error: Exception, settings: DataSettings) -> str:
    """Return one line that says why a download failed."""
    cause = error.reason if isinstance(error, URLError) and not isinstance(error, HTTPError) else error
    if isinstance(cause, TimeoutError):
        return f"it took over {settings.url_seconds:g} s. See data.url_seconds."
    return first_line(cause) if isinstance(cause, BaseException) else cause
