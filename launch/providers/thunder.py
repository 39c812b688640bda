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
from loratrain.prepare.retries import is_transient_status
from loratrain.prepare.storage import key

GPUS = {"a6000": "a6000", "l40": "l40", "a100": "a100xl", "a100xl": "a100xl", "h100": "h100"}  # to the API's names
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
        """A POST if there is a body, or else a GET."""
        url = os.environ.get("TNR_API_URL", "https://api.thundercompute.com:8443").rstrip("/") + path
        headers = {
            "Authorization": f"Bearer {secret('TNR_API_TOKEN', 'the API token')}",
            "Content-Type": "application/json",
            "User-Agent": f"loratrain/{__version__}",
        }
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(url, content, headers)
        try:
            with urllib.request.build_opener(NoRedirects).open(request, timeout=60) as reply:
                return json.load(reply)
        except urllib.error.HTTPError as error:
            with error:
                why = f"{path} answered {error.code}: {error.read(300).decode(errors='replace')}"
            if is_transient_status(error.code):
                raise Fault(why) from None
            raise Unavailable(why) from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise Fault(cause(error)) from None

    def hourly(self) -> float:
        prices = self.call("/v2/pricing")["pricing"]
        paid_disk_gb = self.disk_gb - FREE_DISK_GB * self.gpus
        try:
            price = float(prices[self.kind])
            if paid_disk_gb > 0:
                price += paid_disk_gb * float(prices["disk_gb"])
            return price
        except KeyError as error:
            raise Unavailable(f"it names no price for {error}") from None

    def account(self) -> str:
        """Tells one API token from another, without giving it away."""
        return key(secret("TNR_API_TOKEN", "the API token"))[:8]

    def listed(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """Each instance's id and details, by its uuid, since the small ids are used again."""
        instances = self.call("/v1/instances/list") or {}
        return {instance["uuid"]: (id, instance) for id, instance in instances.items()}

    def _instance(self, machine: Machine) -> dict[str, Any]:
        """Empty if it is not listed."""
        _, instance = self.listed().get(machine.facts["uuid"], ("", {}))
        return instance

    def create(self, machine: Machine) -> None:
        if self.call("/v2/status")["specs"].get(self.kind) != "available":
            raise Unavailable(f"no {self.kind} is free")
        specs = self.call("/v2/specs")["specs"][self.kind]
        body = {
            "cpu_cores": min(specs["vcpuOptions"]),
            "template": "base",
            "gpu_type": GPUS[self.gpu.lower()],
            "num_gpus": self.gpus,
            "disk_size_gb": self.disk_gb,
            "public_key": self.new_key(machine),
        }
        machine.note(others=list(self.listed()), account=self.account(), created_at=time.time())  # for `recognise`
        created = self.call("/v1/instances/create", body)
        machine.note(uuid=created["uuid"])

    def is_ready(self, machine: Machine) -> bool:
        instance = self._instance(machine)
        if not instance:
            return False
        machine.note(was_listed=True, **_address_of(instance))
        return instance.get("status") == "RUNNING" and bool(instance.get("ip")) and self.lets_us_in(machine)

    def is_gone(self, machine: Machine) -> bool:
        instance = self._instance(machine)
        return not instance or instance.get("status") == "STOPPED"

    def recognise(self, machine: Machine) -> None:
        """The answer to `create` was lost. Instances have no label, but only ours takes this machine's key."""
        candidates: list[str] = []  # new instances that don't take it, perhaps because they are still starting

        def look() -> bool:
            candidates.clear()
            for uuid, (_, instance) in self.listed().items():
                if uuid in machine.facts["others"]:
                    continue
                trial = dataclasses.replace(machine, facts=_address_of(instance))
                if instance.get("ip") and self.lets_us_in(trial):
                    machine.note(uuid=uuid, was_listed=True)
                    return True
                candidates.append(uuid)
            return False

        is_found = until(machine.facts["created_at"] + LISTING_SECONDS, look)
        if not is_found and candidates:
            names = ", ".join(candidates)
            raise Fault(f"instance {names} may be ours, but does not take our key yet; see `tnr status`")

    def destroy(self, machine: Machine) -> None:
        if "others" in machine.facts and "uuid" not in machine.facts:
            self.recognise(machine)
        if machine.facts.get("uuid") and self._delete(machine):
            return
        if machine.facts.get("account", self.account()) != self.account():
            raise Fault("it was made with another TNR_API_TOKEN, and this one does not see it")

    def _delete(self, machine: Machine) -> bool:
        """Returns False if the instance is no longer listed."""
        uuid = machine.facts["uuid"]
        was_listed = machine.facts.get("was_listed")
        deadline = 0 if was_listed else machine.facts["created_at"] + LISTING_SECONDS
        entry = until(deadline, lambda: self.listed().get(uuid))
        if not entry:
            if not was_listed:
                raise Fault(f"instance {uuid} has not been listed yet")
            return False
        id, _ = entry
        machine.note(was_listed=True)
        self.call(f"/v1/instances/{id}/delete", {})
        if not until(time.time() + LISTING_SECONDS, lambda: uuid not in self.listed()):
            raise Fault(f"instance {uuid} is still listed")
        return True


def _address_of(instance: dict[str, Any]) -> dict[str, Any]:
    """As a machine's facts."""
    return {"address": instance.get("ip"), "port": instance.get("port", 22)}
