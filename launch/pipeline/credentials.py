"""A store's credentials, as variables for a machine, and whether they will last as long as it runs."""

import json
import math
import os
import subprocess

from loratrain.launch.pipeline.manifest import Manifest
from loratrain.launch.providers import Provider, Unavailable
from loratrain.plugins._services import cause, require
from loratrain.plugins.stores._store import Store

INSTEAD = "LORATRAIN_REMOTE_"  # LORATRAIN_REMOTE_X here is X on the machine
AWS_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_EC2_METADATA_DISABLED")


def has_role(provider: Provider) -> bool:
    """Whether its machines get AWS credentials of their own."""
    return bool(getattr(provider, "instance_profile", None))


def aws_variables(with_keys: bool) -> dict[str, str]:
    """From a profile too."""
    import boto3

    session = boto3.Session()
    variables = {name: os.environ.get(name) for name in AWS_SETTINGS}
    variables["AWS_DEFAULT_REGION"] = session.region_name
    credentials = session.get_credentials() if with_keys else None
    if credentials:
        keys = credentials.get_frozen_credentials()
        variables["AWS_ACCESS_KEY_ID"] = keys.access_key
        variables["AWS_SECRET_ACCESS_KEY"] = keys.secret_key
        variables["AWS_SESSION_TOKEN"] = keys.token
    return {name: value for name, value in variables.items() if value}


def rclone_variables(remote: str) -> dict[str, str]:
    dump = subprocess.run(["rclone", "config", "dump"], capture_output=True, check=True).stdout
    settings = json.loads(dump).get(remote, {})
    return {f"RCLONE_CONFIG_{remote}_{name}".upper(): value for name, value in settings.items()}


def check_credentials(manifest: Manifest, provider: Provider, seconds: float) -> None:
    """A machine can't renew the AWS keys that it is sent, and would store nothing more once they have expired."""
    if not provider.is_remote or "s3" not in manifest.sections(Store):
        return
    if has_role(provider) or f"{INSTEAD}AWS_ACCESS_KEY_ID" in os.environ:
        return
    problem = _expiry_problem(seconds)
    if not problem:
        return
    remedy = f"give lasting keys in {INSTEAD}AWS_ACCESS_KEY_ID and {INSTEAD}AWS_SECRET_ACCESS_KEY"
    if hasattr(provider, "instance_profile"):
        remedy += ", or a role in compute.aws.instance_profile"
    raise Unavailable(f"the AWS credentials for the store are temporary, and {problem}, or {remedy}")


def _expiry_problem(seconds: float) -> str:
    """Empty if our AWS credentials last that long."""
    require("boto3", "s3")
    import boto3
    from botocore.credentials import RefreshableCredentials
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        credentials = boto3.Session().get_credentials()
        is_temporary = credentials and credentials.get_frozen_credentials().token
    except (BotoCoreError, ClientError) as error:
        raise Unavailable(cause(error)) from None
    if not is_temporary:
        return ""
    if not isinstance(credentials, RefreshableCredentials):
        return "AWS_CREDENTIAL_EXPIRATION does not say when they expire. Set that"
    if not credentials.refresh_needed(seconds):
        return ""
    span = f"the {seconds / 3600:.3g} h that it may run" if seconds < math.inf else "a run that has no cap"
    return f"they expire within {span}. Lower max_hours"
