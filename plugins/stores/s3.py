"""Stores checkpoints and the final model in S3, or a compatible service such as IDrive e2."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from loratrain import InputError
from loratrain.plugins._services import require
from loratrain.plugins.stores._store import Store

PART_BYTES = 2**24


@dataclass
class S3(Store):
    """Finds credentials as boto3 does: AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, a profile, or a role."""

    url: str = ""
    """s3://BUCKET/PREFIX. Each run gets a folder there, by its run folder's name."""
    endpoint: str | None = None
    """The address of a service other than AWS. Default: AWS_ENDPOINT_URL."""
    region: str | None = None
    """Default: AWS_DEFAULT_REGION, or the profile's."""

    def connect(self, run_name: str) -> str:
        url = re.fullmatch(r"s3://(?P<bucket>[\w.-]+)(?P<prefix>/.*)?", self.url)
        if not url:
            raise InputError(f"{self.flag('url')} must be given, in the form s3://BUCKET/PREFIX.")
        require("boto3", "s3")
        import boto3
        from boto3.s3.transfer import TransferConfig
        from botocore.config import Config

        endpoint = self.endpoint or os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if endpoint and "://" not in endpoint:
            endpoint = f"https://{endpoint}"
        config = Config(
            connect_timeout=10,
            retries={"total_max_attempts": 2, "mode": "standard"},
            s3={"addressing_style": "path" if endpoint else "auto"},
            request_checksum_calculation="when_required",  # many look-alikes refuse boto3's CRC headers
            response_checksum_validation="when_required",
        )
        self.client = boto3.Session(region_name=self.region).client("s3", endpoint_url=endpoint, config=config)
        self.transfer = TransferConfig(
            multipart_threshold=PART_BYTES,
            multipart_chunksize=PART_BYTES,
            max_concurrency=4,
            preferred_transfer_client="classic",
        )
        self.bucket = url["bucket"]
        top = (url["prefix"] or "").strip("/")
        self.prefix = f"{top}/{run_name}/".lstrip("/")
        self.client.head_bucket(Bucket=self.bucket)  # some services make a misspelt one at the first write
        return f"s3://{self.bucket}/{self.prefix.removesuffix('/')}"

    def names(self) -> list[str]:
        files = self.listed("list_objects_v2", "Contents", self.prefix)  # some servers list folders that are empty
        return sorted({file["Key"].removeprefix(self.prefix).partition("/")[0] for file in files})

    def put(self, name: str, folder: Path, files: list[str]) -> None:
        for file in files:
            self.client.upload_file(str(folder / file), self.bucket, self.key(name, file), Config=self.transfer)

    def get(self, name: str, file: str, target: Path) -> None:
        try:
            self.client.download_file(self.bucket, self.key(name, file), str(target), Config=self.transfer)
        except self.client.exceptions.ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] == 404:
                raise FileNotFoundError(file) from None
            raise

    def holds(self, name: str, folder: Path, file: str, checksum: str) -> bool:
        """The server's ETag is mostly an MD5 of the file, or of its parts' MD5s. Where it is not, reads back."""
        etag = self.client.head_object(Bucket=self.bucket, Key=self.key(name, file))["ETag"].strip('"')
        if etag == _etag(folder / file, is_multipart="-" in etag):
            return True
        return super().holds(name, folder, file, checksum)

    def delete(self, name: str, file: str | None = None) -> None:
        prefix = self.key(name, file or "")
        for found in list(self.listed("list_objects_v2", "Contents", prefix)):  # a bulk delete needs a CRC header
            self.client.delete_object(Bucket=self.bucket, Key=found["Key"])
        if file:
            return
        with contextlib.suppress(self.client.exceptions.ClientError):  # parts that a kill left are billed, unseen
            for upload in list(self.listed("list_multipart_uploads", "Uploads", prefix)):
                self.client.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    def key(self, name: str, file: str) -> str:
        return f"{self.prefix}{name}/{file}"

    def listed(self, call: str, part: str, prefix: str) -> Iterator[dict[str, Any]]:
        for page in self.client.get_paginator(call).paginate(Bucket=self.bucket, Prefix=prefix):
            yield from page.get(part, [])


def _etag(path: Path, is_multipart: bool) -> str:
    with path.open("rb") as file:
        digests = [md5(file.read(PART_BYTES))]
        while part := file.read(PART_BYTES):
            digests.append(md5(part))
    if is_multipart or len(digests) > 1:
        return f"{md5(b''.join(digests)).hex()}-{len(digests)}"
    return digests[0].hex()


def md5(content: bytes) -> bytes:
    return hashlib.md5(content, usedforsecurity=False).digest()
