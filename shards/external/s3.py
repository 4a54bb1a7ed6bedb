"""Shards on S3, or on a compatible server that AWS_ENDPOINT_URL names."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import botocore.session
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from shards.errors import UserError
from shards.external.storage import (
    MAX_CONNECTIONS,
    TIMEOUT_SECONDS,
    Response,
    check_status,
    format_range,
    make_transient_error,
)

CREDENTIALS_ADVICE = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
    "To use an EC2 instance's role, set AWS_EC2_METADATA_DISABLED=false."
)
CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class S3Storage:
    def __init__(self, source: str) -> None:
        try:
            self.client = _create_client()
        except (exceptions.BotoCoreError, exceptions.ClientError, ValueError) as error:
            raise UserError(f"{source}: cannot use the AWS settings. {error}") from None

    def list_files(self, directory: str) -> list[str]:
        directory = directory.rstrip("/") + "/"
        bucket, prefix = _split_location(directory)
        with _translate_errors(directory):
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix)
            keys = [entry["Key"] for page in pages for entry in page.get("Contents", [])]
        return [directory + key.removeprefix(prefix) for key in keys if not key.endswith("/")]

    @contextmanager
    def open_range(self, location: str, start: int, stop: int | None) -> Iterator[Response]:
        bucket, key = _split_location(location)
        with _translate_errors(location):
            response = self.client.get_object(Bucket=bucket, Key=key, Range=format_range(start, stop))
            content_range = response.get("ContentRange")
            size = int(content_range.rpartition("/")[2]) if content_range else response.get("ContentLength")
            with closing(response["Body"]) as body:
                yield Response(body, size, response.get("ETag", ""), is_range=bool(content_range))


def _create_client() -> Any:
    session = botocore.session.Session()
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "true").lower() != "false":
        session.get_component("credential_provider").remove("iam-role")
    config = Config(
        signature_version=None if session.get_credentials() else UNSIGNED,
        defaults_mode="standard",  # "auto" queries the EC2 metadata service for the region
        retries={"total_max_attempts": 1},  # `iterate_chunks` retries, from the last byte received
        response_checksum_validation="when_required",
        connect_timeout=TIMEOUT_SECONDS,
        read_timeout=TIMEOUT_SECONDS,
        max_pool_connections=MAX_CONNECTIONS,
    )
    return session.create_client("s3", config=config)


def _split_location(location: str) -> tuple[str, str]:
    bucket, _, key = location[len("s3://") :].partition("/")
    return bucket, key


@contextmanager
def _translate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status != 400:  # only the error code tells an expired token from a wrong region
            check_status(location, status, CREDENTIALS_ADVICE)
        raise UserError(f"{location}: S3 error {error.response['Error'].get('Code')}.") from None
    except CONNECTION_ERRORS as error:
        raise make_transient_error(error) from None
    except exceptions.BotoCoreError as error:
        raise UserError(f"{location}: {' '.join(str(error).split())}") from None
