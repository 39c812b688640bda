"""What is asked of a machine, and how its provider's answers are read. Nothing here starts one."""

import datetime
import fcntl
import os
import shlex
import sys
import tarfile
from pathlib import Path

import pytest
import yaml

from loratrain.arguments import parse
from loratrain.launch.pipeline import manifest as manifests
from loratrain.launch.pipeline.bundle import Bundle
from loratrain.launch.pipeline.machines import Machines
from loratrain.launch.pipeline.state import State
from loratrain.launch.providers import Fault, Machine, Unavailable, aws
from loratrain.launch.providers.colab import Colab
from loratrain.launch.providers.local import Local
from loratrain.launch.providers.ssh import Ssh

import pipelines
from helpers import ROOT, command


def test_colab_is_understood_whichever_stream_it_prints_to(monkeypatch, tmp_path):
    Path("colab").write_text(f'#!/bin/sh\nexec {sys.executable} -I {ROOT}/tests/fake_colab.py "$@"\n')
    Path("colab").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("FAKE_COLAB", str(tmp_path))
    colab, machine = Colab(), Machine("mine", "colab", {}, "", "", 60)
    for stream in ("stdout", "stderr"):
        Path("full").write_text(stream)
        with pytest.raises(Unavailable, match="Allocation refused"):
            colab.create(machine)
    with pytest.raises(Fault, match=r"colab upload: .*Session 'mine' not found"):
        colab.put(machine, Path("full"), "file")
    assert colab.is_gone(machine)
    Path("full").unlink()
    colab.create(machine)
    assert (colab.get(machine, "absent"), colab.is_gone(machine)) == (b"", False)


def test_the_bundle_has_the_reports_template_and_no_env_file(project):
    Path("extra").mkdir()
    for name in ("notes.txt", ".env", ".env.local", "my.env"):
        Path("extra", name).touch()
    Bundle(manifests.read(["manifest.yaml", "compute.files=[extra]"], "pipeline"), Ssh(), "").pack(Path("bundle.tgz"))
    with tarfile.open("bundle.tgz") as archive:
        names = archive.getnames()
    assert "loratrain/plugins/report/page.html" in names
    assert [name for name in names if name.startswith("extra/")] == ["extra/notes.txt"]


def test_a_local_agent_is_alive_while_it_holds_its_lock():
    """The agent has only fcntl, and the controller looks with filelock."""
    local, machine = Local(), Machine("mine", "local", {}, "run", "", None)
    assert local.is_gone(machine)
    local.workspace(machine).mkdir(parents=True)
    with (local.workspace(machine) / "agent.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert not local.is_gone(machine)
    assert local.is_gone(machine)


def test_a_pod_that_asks_for_gpus_insists_on_them_and_the_image_finds_gkes_driver():
    for name in ("job.yaml", "cronjob.yaml"):
        *_, job = yaml.safe_load_all((ROOT / "launch/kubernetes" / name).read_text())
        (container,) = job["spec"].get("jobTemplate", job)["spec"]["template"]["spec"]["containers"]
        assert container["resources"]["limits"]["nvidia.com/gpu"]
        assert parse([word for word in container["args"] if word.startswith("--device")]).device == "cuda"
    lines = (ROOT / "launch/Dockerfile").read_text().splitlines()
    variables = dict(word.split("=") for line in lines if line.startswith("ENV ") for word in shlex.split(line)[1:])
    assert "/usr/local/nvidia/bin" in variables["PATH"].split(":")
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")


@pytest.fixture
def on_aws(project, monkeypatch):
    """A manifest for AWS with an S3 store, and temporary credentials."""
    variables = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_SESSION_TOKEN": "test"}
    for name, value in (variables | {"AWS_CONFIG_FILE": os.devnull}).items():
        monkeypatch.setenv(name, value)
    compute = {"aws": {"security_group": "sg-1", "max_price": 0.5, "max_hours": 3}}
    pipelines.amend(compute=compute, output={"store": "s3", "path": "s3://bucket"})


@pytest.mark.services
@pytest.mark.parametrize(
    ("hours_left", "flags", "variables", "refusal"),
    [
        (None, [], {}, "AWS_CREDENTIAL_EXPIRATION does not say when"),
        (2, [], {}, "they expire within the 3 h that it may run"),
        (2, ["compute.max_hours=1.5"], {}, ""),
        (2, ["compute.aws.instance_profile=role"], {}, ""),
        (2, [], {"LORATRAIN_REMOTE_AWS_ACCESS_KEY_ID": "lasting"}, ""),
        (None, [], {"AWS_SESSION_TOKEN": ""}, ""),
    ],
)
def test_no_machine_is_rented_that_would_outlast_its_keys(
    on_aws, monkeypatch, capsys, hours_left, flags, variables, refusal
):
    def create(self, machine):
        raise Unavailable("it was asked for")

    monkeypatch.setattr(aws.Aws, "create", create)
    monkeypatch.setattr(aws.Aws, "check", lambda self: None)
    if hours_left:
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(hours=hours_left)
        monkeypatch.setenv("AWS_CREDENTIAL_EXPIRATION", expiry.isoformat())
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    manifest = manifests.read(["manifest.yaml", *flags], "pipeline")
    (manifest.folder() / "pipeline").mkdir(parents=True)
    machines = Machines(manifest, State(manifest.folder(), manifest.name), "", [], print)
    assert machines() == "exhausted"
    assert (refusal or "it was asked for") in machines.reasons["aws"]
    assert ("passed over" in command(capsys, "pipeline", "manifest.yaml", "--dry-run", *flags)) == bool(refusal)


@pytest.mark.services
def test_the_instance_ends_itself_at_its_cap_without_barring_logins(on_aws, monkeypatch):
    import boto3
    from botocore.stub import Stubber

    ec2, sent = boto3.client("ec2", "us-east-1", endpoint_url="http://127.0.0.1:1"), {}
    ec2.meta.events.register("provide-client-params.ec2.RunInstances", lambda params, **_: sent.update(params))
    monkeypatch.setattr(aws, "_client", lambda service, region: ec2)
    monkeypatch.setattr(aws.Aws, "new_key", lambda self, machine: "key")
    provider = aws.Aws(security_group="sg-1", max_price=0.5, image="ami-1", subnets=("subnet-1",))
    provider.hourly()
    with Stubber(ec2) as stub:
        stub.add_response("describe_images", {"Images": [{"RootDeviceName": "/dev/sda1"}]})
        stub.add_response("run_instances", {"Instances": [{"InstanceId": "i-1"}]})
        provider.create(Machine("mine", "aws", {}, "", "", 1234.5))
    (timer,) = yaml.safe_load(sent["UserData"])["runcmd"]
    assert (timer[:2], timer[-2:]) == (["systemd-run", "--on-active=1235s"], ["systemctl", "poweroff"])
    assert sent["InstanceInitiatedShutdownBehavior"] == "terminate"
