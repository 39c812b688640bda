"""Thunder Compute, by its REST API. It has no spot machines, and no way for one to end itself."""

import dataclasses
import http.client
import json
import os
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from typing import Any

from loratrain import InputError, __version__, limits
from loratrain.launch.providers import Fault, Machine, Unavailable, until
from loratrain.launch.providers.ssh import OverSsh
from loratrain.plugins._services import cause, secret, warn
from loratrain.plugins.notify._notifier import NoRedirects
from loratrain.prepare.storage import key

GPUS = {"a6000": "a6000", "l40": "l40", "a100": "a100xl", "a100xl": "a100xl", "h100": "h100"}
FREE_DISK_GB = 100  # for each GPU
LISTING_SECONDS = 120  # for which a new instance may be missing from the list


@dataclass
class Thunder(OverSsh):
    """Needs TNR_API_TOKEN."""

    gpu: str = "A100"
    """A6000, L40, A100 or H100."""
    disk_gb: int = limits(100, 1)
    """Of the machine."""
    spot: bool = False
    """Thunder has none, so this only gives a warning."""

    ends_itself = False

    def check(self) -> None:
        super().check()
        secret("TNR_API_TOKEN", "Thunder Compute's API token")

    def check_settings(self) -> None:
        if self.gpu.lower() not in GPUS or self.gpus < 1:
            raise InputError("compute.thunder.gpu must be A6000, L40, A100 or H100, and its gpus at least 1.")
        if self.spot:
            warn("Thunder Compute has no spot machines, so it runs on demand.")

    @property
    def kind(self) -> str:
        return f"{GPUS[self.gpu.lower()]}_x{self.gpus}"

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url = os.environ.get("TNR_API_URL", "https://api.thundercompute.com:8443").rstrip("/") + path
        headers = {"Authorization": f"Bearer {secret('TNR_API_TOKEN', 'the API token')}"}
        headers |= {"Content-Type": "application/json", "User-Agent": f"loratrain/{__version__}"}
        request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
        try:
            with urllib.request.build_opener(NoRedirects).open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            with error:
                why = f"{path} answered {error.code}: {error.read(300).decode(errors='replace')}"
            raise (Fault if error.code >= 500 or error.code in (408, 429) else Unavailable)(why) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Fault(cause(error)) from None

    def hourly(self) -> float:
        prices, more_disk = self.call("/v2/pricing")["pricing"], max(0, self.disk_gb - FREE_DISK_GB * self.gpus)
        try:
            return float(prices[self.kind]) + (more_disk and more_disk * float(prices["disk_gb"]))
        except KeyError as error:
            raise Unavailable(f"it names no price for {error}") from None

    def account(self) -> str:
        return key(secret("TNR_API_TOKEN", "the API token"))[:8]

    def listed(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """By uuid, since the small ids are used again."""
        return {found["uuid"]: (id, found) for id, found in (self.call("/v1/instances/list") or {}).items()}

    def create(self, machine: Machine) -> None:
        if self.call("/v2/status")["specs"].get(self.kind) != "available":
            raise Unavailable(f"no {self.kind} is free")
        body = {"cpu_cores": min(self.call("/v2/specs")["specs"][self.kind]["vcpuOptions"]), "template": "base"}
        body |= {"gpu_type": GPUS[self.gpu.lower()], "num_gpus": self.gpus, "disk_size_gb": self.disk_gb}
        body |= {"public_key": self.new_key(machine)}
        machine.note(others=list(self.listed()), account=self.account(), created_at=time.time())
        machine.note(uuid=self.call("/v1/instances/create", body)["uuid"])

    def is_ready(self, machine: Machine) -> bool:
        _, found = self.listed().get(machine.facts["uuid"], ("", {}))
        if found:
            machine.note(was_listed=True, address=found.get("ip"), port=found.get("port", 22))
        return found.get("status") == "RUNNING" and bool(found.get("ip")) and self.lets_us_in(machine)

    def is_gone(self, machine: Machine) -> bool:
        _, found = self.listed().get(machine.facts["uuid"], ("", {"status": "STOPPED"}))
        return bool(found.get("status") == "STOPPED")

    def recognise(self, machine: Machine) -> None:
        """The answer to `create` was lost. Instances have no label, but only ours takes this machine's key."""
        starting: list[str] = []

        def look() -> bool:
            starting.clear()
            for uuid, (_, found) in self.listed().items():
                if uuid in machine.facts["others"]:
                    continue
                trial = dataclasses.replace(machine, facts={"address": found.get("ip"), "port": found.get("port", 22)})
                if found.get("ip") and self.lets_us_in(trial):
                    machine.note(uuid=uuid, was_listed=True)
                    return True
                starting.append(uuid)
            return False

        if not until(machine.facts["created_at"] + LISTING_SECONDS, look) and starting:
            raise Fault(f"instance {', '.join(starting)} may be ours, but does not take our key yet; see `tnr status`")

    def destroy(self, machine: Machine) -> None:
        if "others" in machine.facts and "uuid" not in machine.facts:
            self.recognise(machine)
        if uuid := machine.facts.get("uuid"):
            deadline = 0 if machine.facts.get("was_listed") else machine.facts["created_at"] + LISTING_SECONDS
            if entry := until(deadline, lambda: self.listed().get(uuid)):
                machine.note(was_listed=True)
                self.call(f"/v1/instances/{entry[0]}/delete", {})
                if not until(time.time() + LISTING_SECONDS, lambda: uuid not in self.listed()):
                    raise Fault(f"instance {uuid} is still listed")
            elif not machine.facts.get("was_listed"):
                raise Fault(f"instance {uuid} has not been listed yet")
        if machine.facts.get("account", self.account()) != self.account() and not (uuid and entry):
            raise Fault("it was made with another TNR_API_TOKEN, and this one does not see it")
