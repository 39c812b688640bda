"""A file behind a URL, read a range at a time. A dropped connection is picked up where it broke.

Not fsspec: its HTTP files give up at a dropped connection or a 503, need a server that knows ranges, put a URL's
secrets in their errors, and join two versions of a file that changes meanwhile.
"""

import contextlib
import functools
import io
import itertools
import os
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import IO, Any
from urllib.parse import unquote, urlsplit

from loratrain import InputError
from loratrain.prepare import retries
from loratrain.redaction import REDACTED, without_url_secrets

FIRST_RANGE = 2**18  # bytes; ranges grow while reading is sequential
LARGEST_RANGE = 2**23
PAUSES = (0.1, 0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60)  # seconds before each further try: five minutes in all
FIRST_CONTACT_TRIES = 4  # a wrong address should fail soon
WHOLE_FILE = HTTPStatus.OK  # from a server that knows no ranges
PART_OF_FILE = HTTPStatus.PARTIAL_CONTENT
PAST_THE_END = HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE  # as for an empty file


@dataclass(frozen=True)
class Remote:
    url: str
    hub: tuple[str, str, str] | None = None  # a Hub data set's id and commit, and the file's path in it

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2].strip(".") or "download"

    def __str__(self) -> str:
        """Without the password or the query, either of which may be a secret."""
        if self.hub:
            dataset, _, path = self.hub
            return f"{dataset}/{path}"
        parts = urlsplit(without_url_secrets(self.url))
        host = parts.netloc.rpartition("@")[2]
        return f"{parts.scheme}://{host}{parts.path}"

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
        self.remote = remote
        self.host = urlsplit(remote.url).netloc
        self.size = -1  # where the server does not say
        self.asked_pause = 0.0  # by the server's last answer, in seconds
        self.version: str | None = None  # the server's ETag or date
        self.position = 0
        self.range = FIRST_RANGE  # how many bytes to ask for
        self.held = b""  # what the last fetch gave
        self.held_from = 0  # and its place in the file
        self.chunks: Iterator[bytes] = iter(())  # the unread rest of the response
        self._fetch()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_CUR:
            offset += self.position
        elif whence == os.SEEK_END:
            offset += self.size
        self.position = offset
        return self.position

    def close(self) -> None:
        self.response.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        if not self.held_from <= self.position < self.held_from + len(self.held):
            if 0 <= self.size <= self.position:
                return 0
            self._fetch()
        start = self.position - self.held_from
        part = self.held[start : start + len(buffer)]
        buffer[: len(part)] = part
        self.position += len(part)
        return len(part)

    def _fetch(self) -> None:
        """Makes `held` begin at `position`."""
        from huggingface_hub.errors import HTTPError, OfflineModeIsEnabled

        is_sequential = bool(self.held) and self.position == self.held_from + len(self.held)
        if is_sequential:
            self.range = min(LARGEST_RANGE, 2 * self.range)
        else:
            self.range = FIRST_RANGE
            self.chunks = iter(())
        self.held_from = self.position

        received = bytearray()
        for tries in itertools.count(1):
            try:
                self._receive(received)  # a server that knows no ranges is still sending
                if not received:
                    self._request()
                    self._receive(received)
                if not received and self.position < self.size:
                    raise ConnectionError("the answer was empty")
                break
            except OfflineModeIsEnabled:
                raise InputError(f"Cannot fetch {self.remote}: HF_HUB_OFFLINE is set. Unset it.") from None
            except (HTTPError, OSError) as error:
                self.chunks = iter(())
                if received:
                    break  # the next fetch goes on from there
                self._wait_or_give_up(error, tries)
        self.held = bytes(received)

    def _wait_or_give_up(self, error: Exception, tries: int) -> None:
        # The client's own messages hold the whole URL.
        problem = str(error) if type(error) is ConnectionError else type(error).__name__
        is_wrong_address = tries == FIRST_CONTACT_TRIES and self.host not in self.answered
        if is_wrong_address or tries > len(PAUSES):
            raise InputError(
                f"Cannot fetch {self.remote} ({problem}, {tries} tries). Check address and connection."
            ) from None
        pause = max(PAUSES[tries - 1], min(self.asked_pause, retries.LONGEST_PAUSE))
        self.asked_pause = 0.0
        if pause >= 4:
            print(f"warning: {self.remote}: {problem}. Trying again in {pause:.0f} s.", file=sys.stderr)
        time.sleep(pause)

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
        status = response.status_code
        if retries.is_transient_status(status):
            self.asked_pause = retries.retry_after(response.headers)
            raise ConnectionError(f"status {status}")
        if status not in (WHOLE_FILE, PART_OF_FILE, PAST_THE_END):
            access = "; a private or gated data set needs HF_TOKEN" if self.remote.hub else ""
            raise InputError(f"Cannot fetch {self.remote}: the server answers {status}. Check the address{access}.")
        self.answered.add(self.host)

        size = _file_size(response)
        version = response.headers.get("ETag") or response.headers.get("Last-Modified")
        if self.held and (size, version) != (self.size, self.version):
            raise InputError(f"{self.remote} changed while it was being read. Run the command again.")
        self.size = size
        self.version = version
        if status == WHOLE_FILE:
            self.chunks = _skipping(response.iter_raw(), self.position)
        elif status == PART_OF_FILE:
            self.chunks = response.iter_raw()


def _file_size(response: Any) -> int:
    if response.status_code == WHOLE_FILE:
        size = response.headers.get("Content-Length", "")
    else:
        size = response.headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdigit() else -1


def _skipping(chunks: Iterator[bytes], skipped: int) -> Iterator[bytes]:
    for chunk in chunks:
        if len(chunk) > skipped:
            yield chunk[skipped:]
        skipped = max(0, skipped - len(chunk))
