"""An EC2 spot instance, which shuts itself down, and is thereby terminated, at its cap."""

import contextlib
import datetime
import functools
import json
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from loratrain import InputError, limits
from loratrain.launch.providers import Fault, Machine, Unavailable, until
from loratrain.launch.providers.ssh import OverSsh
from loratrain.plugins._services import cause, require, warn

IMAGE = "/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id"
METADATA = "http://169.254.169.254"
TAG = "loratrain-machine"
NO_ROOM = ("InsufficientInstanceCapacity", "UnfulfillableCapacity", "Unsupported", "SpotMaxPriceTooLow")
NO_ROOM_IN_SUBNET = ("InsufficientFreeAddressesInSubnet",)
PRICE_MARGIN = 1.25
LISTING_SECONDS = 60  # for which a new instance may not be found


class NoRoom(Unavailable):
    """In this zone."""


@dataclass
class Aws(OverSsh):
    """Finds credentials as boto3 does."""

    instance_type: str = "g4dn.xlarge"
    """Its GPUs are all used."""
    region: str | None = None
    """Default: AWS_DEFAULT_REGION, or the profile's."""
    security_group: str = ""
    """The id of one that lets this machine in on port 22."""
    subnets: tuple[str, ...] = ()
    """Tried in turn. Default: the default VPC's, from the cheapest zone up."""
    image: str | None = None
    """An Ubuntu AMI. Default: the newest Deep Learning Base GPU image."""
    disk_gb: int = limits(150, 8)
    """Of the root volume, which is deleted with the instance."""
    instance_profile: str | None = None
    """A role that may use the S3 store. Then no AWS key is sent to the instance."""
    max_price: float | None = limits(None, 1e-9)
    """Dollars an hour. Default: a quarter over the dearest zone's price now. Costs are counted at this rate."""
    metadata_url: str = METADATA
    """Where the instance finds its interruption notice."""

    def check(self) -> None:
        super().check()
        require("boto3", "s3", "The aws provider")

    def check_settings(self) -> None:
        if not self.security_group:
            raise InputError("compute.aws.security_group is missing. Give the id of one that lets you in on port 22.")

    @contextlib.contextmanager
    def client(self, service: str = "ec2") -> Iterator[Any]:
        """A boto3 client whose errors become ours."""
        from botocore import exceptions

        try:
            yield _client(service, self.region)
        except exceptions.ClientError as error:
            raise _our_error(error.response) from None
        except (exceptions.NoCredentialsError, exceptions.NoRegionError, exceptions.ProfileNotFound) as error:
            raise Unavailable(cause(error)) from None
        except exceptions.BotoCoreError as error:
            raise Fault(cause(error)) from None

    def prices(self) -> dict[str, float]:
        """By zone, the cheapest first."""
        with self.client() as ec2:
            history = ec2.describe_spot_price_history(
                InstanceTypes=[self.instance_type],
                ProductDescriptions=["Linux/UNIX"],
                StartTime=datetime.datetime.now(datetime.UTC),
            )
        prices = {entry["AvailabilityZone"]: float(entry["SpotPrice"]) for entry in history["SpotPriceHistory"]}
        if not prices:
            raise Unavailable(f"no zone has a spot {self.instance_type}")
        return dict(sorted(prices.items(), key=lambda pair: pair[1]))

    def hourly(self) -> float:
        if self.max_price:
            self.rate = self.max_price
        else:
            dearest = max(self.prices().values())
            self.rate = max(0.01, round(PRICE_MARGIN * dearest, 4))
        return self.rate

    def create(self, machine: Machine) -> None:
        request = self._launch_request(machine)
        places = self._places()
        for number, place in enumerate(places):
            try:
                with self.client() as ec2:
                    machine.note(region=ec2.meta.region_name)  # the default may be another at the clean-up
                    launched = ec2.run_instances(**request, **place, ClientToken=f"{machine.name}-{number}")
            except NoRoom:
                if number == len(places) - 1:
                    raise
            else:
                machine.note(id=launched["Instances"][0]["InstanceId"])
                return

    def _places(self) -> list[dict[str, Any]]:
        """Where to try, in order."""
        if self.subnets:
            return [{"SubnetId": subnet} for subnet in self.subnets]
        return [{"Placement": {"AvailabilityZone": zone}} for zone in self.prices()]

    def _launch_request(self, machine: Machine) -> dict[str, Any]:
        with self.client("ssm") as ssm:
            image = self.image or ssm.get_parameter(Name=IMAGE)["Parameter"]["Value"]
        with self.client() as ec2:
            (about_image,) = ec2.describe_images(ImageIds=[image])["Images"]
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate", "MaxPrice": str(self.rate)}
        disk = {"VolumeSize": self.disk_gb, "VolumeType": "gp3", "DeleteOnTermination": True}
        request = {
            "ImageId": image,
            "InstanceType": self.instance_type,
            "MinCount": 1,
            "MaxCount": 1,
            "InstanceInitiatedShutdownBehavior": "terminate",
            "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": spot},
            "MetadataOptions": {"HttpTokens": "required"},
            "SecurityGroupIds": [self.security_group],
            "BlockDeviceMappings": [{"DeviceName": about_image["RootDeviceName"], "Ebs": disk}],
            "TagSpecifications": [{"ResourceType": "instance", "Tags": [{"Key": TAG, "Value": machine.name}]}],
            "UserData": f"#cloud-config\n{json.dumps(self._first_boot(machine))}\n",
        }
        if self.instance_profile:
            request["IamInstanceProfile"] = {"Name": self.instance_profile}
        return request

    def _first_boot(self, machine: Machine) -> dict[str, Any]:
        """For cloud-init: our key, and a timer that powers the machine off at its cap."""
        config: dict[str, Any] = {"ssh_authorized_keys": [self.new_key(machine)]}
        if machine.seconds:
            # Not `shutdown +N`, which bars logins for its last five minutes: the job saves and is fetched in those.
            timer = ["systemd-run", f"--on-active={math.ceil(machine.seconds)}s", "--timer-property=AccuracySec=1s"]
            config["runcmd"] = [[*timer, "systemctl", "poweroff"]]
        return config

    def instances(self, machine: Machine) -> list[dict[str, Any]]:
        """Found by its tag, since the answer with its id may have been lost."""
        self.region = machine.facts["region"]
        with self.client() as ec2:
            found = ec2.describe_instances(Filters=[{"Name": f"tag:{TAG}", "Values": [machine.name]}])
        return [instance for reservation in found["Reservations"] for instance in reservation["Instances"]]

    def is_ready(self, machine: Machine) -> bool:
        for instance in self.instances(machine):
            if instance["State"]["Name"] == "running":
                machine.note(address=instance.get("PublicIpAddress") or instance["PrivateIpAddress"])
                return self.lets_us_in(machine)
        return False

    def notice_url(self) -> str:
        if self.metadata_url == METADATA and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            warn("AWS_EC2_METADATA_DISABLED is set, so a spot instance's revocation will come unannounced.")
            return ""
        return self.metadata_url

    def is_gone(self, machine: Machine) -> bool:
        return all(instance["State"]["Name"] not in ("pending", "running") for instance in self.instances(machine))

    def destroy(self, machine: Machine) -> None:
        if "region" not in machine.facts:  # it was never asked for
            return
        was_listed = "address" in machine.facts
        deadline = 0 if was_listed else machine.asked_at + LISTING_SECONDS
        instances = until(deadline, lambda: self.instances(machine))
        if instances:
            with self.client() as ec2:
                ec2.terminate_instances(InstanceIds=[instance["InstanceId"] for instance in instances])
        elif "id" in machine.facts and time.time() < machine.cap:
            raise Fault(f"these credentials don't see {machine.facts['id']}, which may also have ended long ago")


def _our_error(response: dict[str, Any]) -> Exception:
    code = response["Error"]["Code"]
    text = f"{code}: {response['Error'].get('Message')}"
    if code in NO_ROOM + NO_ROOM_IN_SUBNET:
        return NoRoom(text)
    if response["ResponseMetadata"]["HTTPStatusCode"] >= 500 or code == "RequestLimitExceeded":
        return Fault(text)
    return Unavailable(text)


@functools.cache
def _client(service: str, region: str | None) -> Any:
    """AWS_ENDPOINT_URL is mostly meant for a store elsewhere, so only the service's own variable counts."""
    import boto3
    from botocore.config import Config

    config = Config(connect_timeout=15, ignore_configured_endpoint_urls=True, retries={"mode": "standard"})
    endpoint = os.environ.get(f"AWS_ENDPOINT_URL_{service.upper()}")
    return boto3.Session(region_name=region).client(service, endpoint_url=endpoint, config=config)
