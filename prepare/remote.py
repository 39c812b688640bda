"""A file behind a URL, read a range at a time. A dropped connection is picked up where it broke."""

import contextlib
import functools
import io
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from loratrain import InputError
from loratrain.prepare import retries
from loratrain.redaction import REDACTED, without_url_secrets

FIRST_RANGE, LARGEST_RANGE = 2**18, 2**23  # bytes; ranges grow while reading goes straight on
PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds before each further try: five minutes in all
FIRST_CONTACT_TRIES = 4  # a wrong address should fail soon


@dataclass(frozen=True)
class Remote:
    url: str
    hub: tuple[str, str, str] | None = None  # a Hub data set's id and commit, and the file's path in it

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2].strip(".") or "download"

    def __str__(self) -> str:
        """Without the password or the query, either of which may be a secret."""
        parts = urlsplit(without_url_secrets(self.url))
        shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        return f"{self.hub[0]}/{self.hub[2]}" if self.hub else shown

    def open(self, mode: str = "rb") -> IO[bytes]:
        return io.BufferedReader(RemoteBytes(self))


@functools.cache
def _client(hub: bool) -> Any:
    import huggingface_hub

    session = huggingface_hub.get_session()
    return session if hub else type(session)(follow_redirects=True)  # the Hub's offline mode is not about other hosts


class RemoteBytes(io.RawIOBase):
    answered: set[str] = set()  # noqa: RUF012  the hosts that are known to exist

    def __init__(self, remote: Remote) -> None:
        self.response = contextlib.ExitStack()  # first, since close() runs even if this method raises
        if REDACTED in remote.url:
            raise InputError(f"The address of {remote} was saved without its secrets. Give the whole one again.")
        self.remote, self.host = remote, urlsplit(remote.url).netloc
        self.size = -1
        self.asked_pause = 0.0  # by the server's last answer, in seconds
        self.version: str | None = None  # the server's ETag or date
        self.position, self.range = 0, FIRST_RANGE
        self.held, self.held_from = b"", 0
        self.chunks: Iterator[bytes] = iter(())
        self._fetch()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def close(self) -> None:
        self.response.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self.position - self.held_from < len(self.held) and not 0 <= self.size <= self.position:
            self._fetch()
        start = max(0, self.position - self.held_from)
        part = self.held[start : start + len(buffer)] if self.position >= self.held_from else b""
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)

    def _fetch(self) -> None:
        from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled

        straight_on = bool(self.held) and self.position == self.held_from + len(self.held)
        self.range = min(LARGEST_RANGE, 2 * self.range) if straight_on else FIRST_RANGE
        self.held_from = self.position
        for tries, pause in enumerate([*PAUSES, None], start=1):
            received = bytearray()
            try:
                if straight_on:  # a server that knows no ranges is still sending
                    self._receive(received)
                if not received:
                    self._request()
                    self._receive(received)
                if not received and self.position < self.size:
                    raise ConnectionError("the answer was empty")
            except OfflineModeIsEnabled:
                raise InputError(f"Cannot fetch {self.remote}: HF_HUB_OFFLINE is set. Unset it.") from None
            except (HTTPError, OSError) as error:
                straight_on, self.chunks = False, iter(())
                problem = str(error) if type(error) is ConnectionError else type(error).__name__  # not the whole URL
                if not received:
                    if pause is None or (tries == FIRST_CONTACT_TRIES and self.host not in self.answered):
                        raise InputError(
                            f"Cannot fetch {self.remote} ({problem}, {tries} tries). Check address and connection."
                        ) from None
                    pause, self.asked_pause = max(pause, min(self.asked_pause, retries.LONGEST_PAUSE)), 0.0
                    if pause >= 4:
                        print(f"warning: {self.remote}: {problem}. Trying again in {pause:.0f} s.", file=sys.stderr)
                    time.sleep(pause)
                    continue
            self.held = bytes(received)
            return

    def _receive(self, received: bytearray) -> None:
        for chunk in self.chunks:
            received += chunk
            if len(received) > self.range:
                return

    def _request(self) -> None:
        from huggingface_hub.utils import build_hf_headers

        self.response.close()
        headers = build_hf_headers() if self.remote.hub else {}  # the token goes to the Hub alone
        headers |= {"Range": f"bytes={self.position}-{self.position + self.range - 1}", "Accept-Encoding": "identity"}
        request = _client(bool(self.remote.hub)).stream("GET", self.remote.url, headers=headers, timeout=30)
        response = self.response.enter_context(request)
        status, told = response.status_code, response.headers
        if retries.is_transient_status(status):
            self.asked_pause = retries.retry_after(told)
            raise ConnectionError(f"status {status}")
        if status not in (200, 206, 416):  # the last: the file is empty
            access = "; a private or gated data set needs HF_TOKEN" * bool(self.remote.hub)
            raise InputError(f"Cannot fetch {self.remote}: the server answers {status}. Check the address{access}.")
        self.answered.add(self.host)
        size = told.get("Content-Length", "") if status == 200 else told.get("Content-Range", "").rpartition("/")[2]
        size, version = int(size) if size.isdigit() else -1, told.get("ETag") or told.get("Last-Modified")
        if self.held and (size, version) != (self.size, self.version):
            raise InputError(f"{self.remote} changed while it was being read. Run the command again.")
        self.size, self.version = size, version
        self.chunks = iter(()) if status == 416 else _after(response.iter_raw(), self.position * (status == 200))


def _after(chunks: Iterator[bytes], skipped: int) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > skipped:
            yield chunk[skipped:]
        skipped = max(0, skipped - len(chunk))
