"""Who is at a DiLoCo lighthouse. A replica's name there says what it trains, so strangers are told by it."""

import contextlib
import http.client
import importlib
import os
import re
import sys
import types
from typing import Any, NamedTuple

from loratrain import InputError
from loratrain.plugins._services import require
from loratrain.prepare.storage import key

# What all replicas of a group must agree on, with the settings that change it.
AGREED = {
    "model": "--model.*, --scratch.*, --lora.*, --quant.* and --task",
    "fragment plan": "--diloco.fragments, .pattern and .modules",
    "schedule": "--diloco.replicas, .every, .delay, .mix, .outer-* and .bf16, and the number of steps",
    "data": "--data.*, --split.*, --batch-size, --seed and, for a stream, ranks; or give each --diloco.own-data",
}
ALIVE_SECONDS = 3  # several heartbeats


class Member(NamedTuple):
    replica: int
    digests: list[str]
    has_synced: bool


def torchft(module: str) -> Any:
    require("torchft", "diloco")
    os.environ.setdefault("RUST_LOG", "error")
    # Its telemetry, which imports only with an OpenTelemetry so old that W&B refuses it.
    sys.modules.setdefault("torchft.otel", types.SimpleNamespace(setup_logger=lambda name: None))  # type: ignore[arg-type]
    return importlib.import_module(f"torchft.{module}")


def host_and_port(address: str, flag: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"(?:http://)?([\w.-]+):(\d{1,5})/?", address)) or int(found[2]) > 65535:
        raise InputError(f"{flag} {address} is no address. Write HOST:PORT, such as 10.0.0.1:29510.")
    return found[1], int(found[2])


def name_of(replica: int, agreed: dict[str, Any]) -> str:
    return f"loratrain-{'-'.join(key(agreed[part])[:8] for part in AGREED)}-replica-{replica}"


def members(host: str, port: int) -> list[Member] | None:
    """The live ones, from the lighthouse's status page. None if it does not answer."""
    try:
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:  # past any proxy
            connection.request("GET", "/status")
            quorum, found, heartbeats = connection.getresponse().read().decode().partition("<h2>Heartbeats")
    except (OSError, ValueError, http.client.HTTPException):
        return None
    seen = re.findall(r"(loratrain-([\w-]+)-replica-(\d+):[\w-]+): seen ([\d.e-]+)s", heartbeats)
    alive = [(name, digests, replica) for name, digests, replica, age in seen if float(age) < ALIVE_SECONDS]
    return [Member(int(n), digests.split("-"), name in quorum) for name, digests, n in alive] if found else None


def refuse_strangers(name: str, present: list[Member]) -> None:
    for member in present:
        for (part, settings), own, theirs in zip(AGREED.items(), name.split("-")[1:], member.digests, strict=False):
            if own != theirs:
                raise InputError(
                    f"Replica {member.replica} at this lighthouse has another {part}. Give all the same {settings}. "
                    "Another group needs a lighthouse of its own."
                )
