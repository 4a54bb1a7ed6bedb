import logging
import os
import uuid
from http.server import SimpleHTTPRequestHandler

import pytest

from shards.external import storage
from tests.shards.external.support import RangeHandler, serve, serve_proxy, write_dataset


@pytest.fixture(autouse=True)
def storage_environment(tmp_path, monkeypatch):
    """Each test has its own cache, short retry delays, and none of the user's AWS or proxy settings."""
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    for name in ("DISTILL_CACHE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG", "NETRC"):
        monkeypatch.setenv(name, str(tmp_path / name))
    for name in ("AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"):
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    monkeypatch.setattr(storage, "MAX_RETRY_DELAY_SECONDS", 0.001)


@pytest.fixture
def shard_directory(tmp_path):
    return write_dataset(tmp_path / "shards")


@pytest.fixture
def http_proxy():
    """A faulty proxy of a server of the working directory."""
    with serve(RangeHandler) as server, serve_proxy(server.server_port) as proxy:
        yield proxy


@pytest.fixture
def no_range_proxy():
    """The same for `python -m http.server`, which ignores ranges."""
    with serve(SimpleHTTPRequestHandler) as server, serve_proxy(server.server_port) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def s3_port():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def s3_proxy(s3_port, shard_directory, storage_environment, monkeypatch):
    """A faulty proxy of an S3 server that has the public shards under `source`."""
    import boto3

    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    client = boto3.Session().client("s3", endpoint_url=f"http://127.0.0.1:{s3_port}")
    bucket = uuid.uuid4().hex
    client.create_bucket(Bucket=bucket)
    for path in shard_directory.iterdir():
        client.put_object(Bucket=bucket, Key=f"shards/{path.name}", Body=path.read_bytes(), ACL="public-read")
    client.put_object(Bucket=bucket, Key="shards-old/train-000.tar", Body=b"has the same prefix")
    with serve_proxy(s3_port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        proxy.source = f"s3://{bucket}/shards"
        yield proxy
