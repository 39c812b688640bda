"""Who is at a DiLoCo lighthouse.

A replica's name there holds digests of its settings, so one that belongs to another group, a stranger, can be told.
"""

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
    "model": "--model.*, --scratch.*, --lora.*, --quant.*, --task and --regression.scaling",
    "fragment plan": "--diloco.fragments, .pattern and .modules",
    "schedule": "--diloco.replicas, .every, .delay, .mix, .outer-* and .bf16, and the number of steps",
    "data": "--data.*, --split.*, --batch-size, --seed and, for a stream, ranks; or give each --diloco.own-data",
}
ALIVE_SECONDS = 3  # several heartbeats
HEARTBEAT = re.compile(
    r"(?P<id>loratrain-(?P<digests>[\w-]+)-replica-(?P<replica>\d+):[\w-]+): seen (?P<age>[\d.e-]+)s"
)


class Member(NamedTuple):
    replica: int
    digests: list[str]  # one for each part of AGREED
    has_synced: bool  # it is in the last quorum, so its group is running


def torchft(module: str) -> Any:
    """Imports torchft.MODULE."""
    require("torchft", "diloco")
    os.environ.setdefault("RUST_LOG", "error")
    # Leaves out its telemetry, which imports only with an OpenTelemetry so old that W&B refuses it.
    sys.modules.setdefault("torchft.otel", types.SimpleNamespace(setup_logger=lambda name: None))  # type: ignore[arg-type]
    return importlib.import_module(f"torchft.{module}")


def host_and_port(address: str, flag: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:http://)?([\w.-]+):(\d{1,5})/?", address)
    if not found or int(found[2]) > 65535:
        raise InputError(f"{flag} {address} is no address. Write HOST:PORT, such as 10.0.0.1:29510.")
    return found[1], int(found[2])


def digest(settings: Any) -> str:
    return key(settings)[:8]


def name_of(replica: int, agreed: dict[str, Any]) -> str:
    digests = "-".join(digest(agreed[part]) for part in AGREED)
    return f"loratrain-{digests}-replica-{replica}"


def members(host: str, port: int) -> list[Member] | None:
    """The live ones, from the lighthouse's status page. None if it does not answer."""
    try:
        # http.client, since urllib would go through any proxy that the environment names.
        with contextlib.closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", "/status")
            page = connection.getresponse().read().decode()
    except (OSError, ValueError, http.client.HTTPException):
        return None
    quorum, heading, heartbeats = page.partition("<h2>Heartbeats")
    if not heading:  # some other server
        return None
    return [
        Member(int(seen["replica"]), seen["digests"].split("-"), has_synced=seen["id"] in quorum)
        for seen in HEARTBEAT.finditer(heartbeats)
        if float(seen["age"]) < ALIVE_SECONDS
    ]


def refuse_strangers(name: str, present: list[Member]) -> None:
    own_digests = name.split("-")[1 : 1 + len(AGREED)]
    for member in present:
        for part, own, theirs in zip(AGREED, own_digests, member.digests, strict=False):
            if own != theirs:
                raise InputError(
                    f"Replica {member.replica} at this lighthouse has another {part}. "
                    f"Give all the same {AGREED[part]}. Another group needs a lighthouse of its own."
                )
