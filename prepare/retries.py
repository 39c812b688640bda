"""Which of a server's failures may pass, how long it asks us to wait, and trying again."""

import contextlib
import email.utils
import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

LONGEST_PAUSE = 330  # seconds. The Hub counts requests over five minutes
UNITS = {"second": 1, "minute": 60, "hour": 3600}
Result = TypeVar("Result")


def retry_after(headers: Mapping[str, str]) -> float:
    """In seconds; 0 if none are asked for. Retry-After has seconds or a date, and the Hub also sends RateLimit."""
    seconds = [0.0]
    header = headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        if re.fullmatch(r"[\d.]+", header):
            seconds.append(float(header))
        else:
            seconds.append(email.utils.parsedate_to_datetime(header).timestamp() - time.time())
    if used_up := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        seconds.append(float(used_up[1]))
    return max(seconds)


def causes(error: BaseException) -> list[BaseException]:
    """Clients wrap the server's answer in errors of their own."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def response_of(error: BaseException) -> Any:
    """None if the server did not answer."""
    responses = (getattr(cause, "response", None) for cause in causes(error))
    return next((response for response in responses if hasattr(response, "status_code")), None)


def status_of(error: BaseException) -> int | None:
    response = response_of(error)
    return None if response is None else int(response.status_code)


def asked_pause(error: BaseException) -> float:
    """The Hub's limit on commits may say how long only in words."""
    if status_of(error) not in (429, 503):
        return 0.0
    in_words = re.search(r"retry this action in (?:about )?(\d+) (second|minute|hour)", str(error))
    seconds = int(in_words[1]) * UNITS[in_words[2]] if in_words else 0
    return max(seconds, retry_after(response_of(error).headers))


def is_transient_status(status: int) -> bool:
    return status in (408, 429) or status >= 500


def is_transient(error: BaseException) -> bool:
    """An overloaded server, a timeout or a broken connection, as against an answer."""
    from huggingface_hub.errors import HTTPError

    if status := status_of(error):
        return is_transient_status(status)
    return any(isinstance(cause, HTTPError) for cause in causes(error))


def retried(action: Callable[[], Result], pauses: Sequence[float], seconds: float = 20) -> Result:
    """Tries again after a transient error. `seconds` is a limit too, since the Hub's client retries on its own."""
    deadline = time.monotonic() + seconds
    for pause in pauses:
        try:
            return action()
        except Exception as error:
            asked = asked_pause(error)
            if not is_transient(error) or time.monotonic() > deadline or asked > LONGEST_PAUSE:
                raise
            if asked >= 4:
                print(f"warning: the server asks for a pause. Trying again in {asked:.0f} s.", file=sys.stderr)
            time.sleep(max(pause, asked))
    return action()
