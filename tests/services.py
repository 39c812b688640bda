"""Servers on loopback, and readers for what the trackers' clients write."""

import contextlib
import json
import random
import socket
import struct
import subprocess
import threading
import time
import uuid
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


def free_ports(count):
    """From below the range that the kernel hands out, so that no other socket gets one before its server is up."""
    ports = set()
    while len(ports) < count:
        port = random.SystemRandom().randrange(12_000, 29_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


class Inbox(ThreadingHTTPServer):
    """Takes JSON posts. `answers` are given first, in turn, as (status, headers, body)."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Poster)
        self.url, self.posts, self.answers, self.delay = f"http://127.0.0.1:{self.server_port}", [], [], 0
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def to(self, service):
        return [post["json"] for post in self.posts if post["path"].startswith(f"/{service}/")]

    def handle_error(self, request, address):
        pass  # a client that has given up


class Poster(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        content = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.posts.append({"path": self.path, "json": content, "headers": self.headers, "at": time.monotonic()})
        time.sleep(self.server.delay)
        status, headers, body = self.server.answers.pop(0) if self.server.answers else (200, {}, b"ok")
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)


class Seaweed:
    """A real S3 server, which checks signatures and keeps its data over a kill."""

    def __init__(self, folder):
        self.folder, self.process = folder, None
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "writer",
            "AWS_SECRET_ACCESS_KEY": "planted-s3-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        rights = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
        identities = [
            {"name": name, "credentials": [{"accessKey": name, "secretKey": "planted-s3-secret"}], "actions": actions}
            for name, actions in rights.items()
        ]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def start(self):
        import boto3
        from botocore.config import Config

        flags = "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=256"
        flags += " -volume.max=500 -s3 -s3.config=s3.json -s3.port.iceberg=0"
        command = ["weed", "server", *flags.split(), *(f"-{name}={port}" for name, port in self.ports.items())]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)
        url, *keys, region = self.environment.values()
        config = Config(retries={"total_max_attempts": 1}, read_timeout=10)
        self.client = boto3.Session(*keys, region_name=region).client("s3", endpoint_url=url, config=config)
        wait_until(self.takes_a_file)

    def takes_a_file(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()[-3000:]
        time.sleep(0.2)
        with contextlib.suppress(Exception):
            return self.client.put_object(Bucket=self.new_bucket(), Key="ready", Body=b"x" * 5000)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def new_bucket(self):
        self.client.create_bucket(Bucket=(name := uuid.uuid4().hex))
        return name

    def keys(self, bucket):
        return [found["Key"] for found in self.client.list_objects_v2(Bucket=bucket).get("Contents", [])]


def wandb_records(file):
    """W&B's log: blocks of 32 KiB, with chunks that each have a 7-byte head, and are a record or a part of one."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, place, parts = Path(file).read_bytes(), 7, b""
    while place + 7 <= len(content):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


def everything_in(folder):
    """Each file's bytes, and those of the files in archives."""
    for path in Path(folder).rglob("*"):
        if path.is_file():
            yield path, path.read_bytes()
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                yield from ((path / name, archive.read(name)) for name in archive.namelist())


def last_step(folder):
    with contextlib.suppress(OSError, ValueError, IndexError):
        return json.loads((Path(folder) / "metrics.jsonl").read_text().splitlines()[-1])["step"]
    return -1


@contextlib.contextmanager
def started(*command, log, **options):
    """A process that is gone when the block ends."""
    with Path(log).open("a") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def listening_addresses(pid):
    """As the kernel writes them: 127.0.0.1 is 0100007F."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(str(descriptor.readlink()))
    rows = [
        line.split() for kind in ("tcp", "tcp6") for line in Path(f"/proc/{pid}/net/{kind}").read_text().splitlines()
    ]
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
