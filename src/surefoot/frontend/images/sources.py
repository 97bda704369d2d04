"""Gets the bytes behind an image's URL, from the places that the operator has allowed."""

import binascii
import os
import time
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import httpx

from surefoot.core.config import EngineConfig
from surefoot.core.errors import ConfigError, InvalidRequest
from surefoot.frontend.requests.cancellation import check_cancelled

MAX_BYTES = 20 * 2**20
MAX_REDIRECTS = 5
FETCH_SECONDS = 10.0


class Sources:
    def __init__(self, config: EngineConfig) -> None:
        self._hosts = frozenset(map(_host, config.allowed_media_domains))
        self._folder = None
        if given := config.allowed_local_media_path:
            self._folder = Path(given).expanduser().resolve()
            if not self._folder.is_dir():
                raise ConfigError(f"--allowed-local-media-path is {given}, which is not a folder.")

    def read(self, url: str) -> bytes:
        """Takes a data URL, a web address, a file's URL or its absolute path."""
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return within_limit(_data(url))
        if scheme in ("http", "https"):
            return self._fetch(url)
        if scheme == "file":
            return self._open(unquote(url[5:].removeprefix("//localhost").removeprefix("//")))
        if url.startswith("/"):
            return self._open(url)
        raise InvalidRequest("Its URL must start with data:, http:, https: or file:.")

    def _fetch(self, address: str) -> bytes:
        deadline = time.monotonic() + FETCH_SECONDS
        try:
            url = httpx.URL(address)
            for _ in range(MAX_REDIRECTS + 1):
                self._require_allowed(url)
                # Images are compressed already, and a small body could unpack to any size.
                headers, seconds = {"Accept-Encoding": "identity"}, _seconds_left(deadline)
                with httpx.stream("GET", url, headers=headers, timeout=seconds) as reply:
                    if not reply.has_redirect_location:
                        return _body(reply, deadline)
                    url = url.join(reply.headers["Location"])
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError, OverflowError) as error:
            raise InvalidRequest(f"It could not be fetched: {str(error)[:200]}.") from None
        raise InvalidRequest(f"Its address redirects more than {MAX_REDIRECTS} times.")

    def _require_allowed(self, url: httpx.URL) -> None:
        if url.host not in self._hosts:
            raise InvalidRequest(
                f"It lies on the host {url.host[:100]!r}, which is not in --allowed-media-domains. "
                "Send it as a data URL."
            )

    def _open(self, name: str) -> bytes:
        try:
            path = Path(os.path.realpath(name))  # Links and `..` must not lead out of the folder.
            if self._folder and path.is_relative_to(self._folder):
                if not path.is_file():
                    raise InvalidRequest(f"There is no file {name[:200]!r}.")
                with path.open("rb") as file:
                    return within_limit(file.read(MAX_BYTES + 1))
        except InvalidRequest:
            raise
        except (OSError, ValueError) as error:
            raise InvalidRequest(f"Its file cannot be read: {str(error)[:200]}.") from None
        raise InvalidRequest(
            "Its file is not under --allowed-local-media-path. Send it as a data URL."
        )


def within_limit(data: bytes) -> bytes:
    _require_size(len(data))
    return data


def _require_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InvalidRequest(f"It is over the limit of {MAX_BYTES // 2**20} MiB.")


def _host(given: str) -> str:
    """As httpx spells it, so that the check and the connection mean the same host."""
    try:
        return httpx.URL(scheme="http", host=given).host
    except httpx.InvalidURL:
        raise ConfigError(
            f"--allowed-media-domains takes host names, without a scheme or a port, not {given!r}."
        ) from None


def _data(url: str) -> bytes:
    """The stated type is often wrong, so only the bytes count."""
    header, _, payload = url.partition(",")
    try:
        if not header.lower().endswith(";base64"):
            return unquote_to_bytes(payload)
        # Also as clients write it: escaped, in the alphabet for URLs, or without its padding.
        return binascii.a2b_base64(unquote(payload).replace("-", "+").replace("_", "/") + "==")
    except ValueError:
        raise InvalidRequest("Its data is not valid base64.") from None


def _seconds_left(deadline: float) -> float:
    check_cancelled()
    if (seconds := deadline - time.monotonic()) <= 0:
        raise InvalidRequest(f"It could not be fetched within {FETCH_SECONDS:g} s.")
    return seconds


def _body(reply: httpx.Response, deadline: float) -> bytes:
    if not reply.is_success:
        raise InvalidRequest(f"It could not be fetched: its host answered {reply.status_code}.")
    data = bytearray()
    for chunk in reply.iter_raw():
        data += chunk
        _require_size(len(data))
        _seconds_left(deadline)
    return bytes(data)
