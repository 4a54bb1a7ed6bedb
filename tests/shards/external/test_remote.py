"""Shards behind loopback HTTP and S3 servers that drop connections."""

import base64
import os
from pathlib import Path

import numpy as np
import pytest

from shards.errors import UserError
from shards.external import storage
from shards.geometry import Geometry
from shards.loader import ResizedImageDataset, get_batch_indices, iterate_training_batches
from tests.shards.external.support import RGB_SHAPE, get_seed, make_sample, open_shards, write_dataset, write_shard
from tests.support import make_noise_image

PATTERN = "shards/{train-{000..002},test-000}.tar"


@pytest.fixture(params=["http", "s3"])
def proxy(request, shard_directory):
    proxy = request.getfixturevalue(f"{request.param}_proxy")
    vars(proxy).setdefault("source", f"{proxy.url}/shards")
    return proxy


def assert_equals_local_dataset(dataset):
    assert dataset.hash == open_shards("shards").hash
    for record in dataset.records:
        assert np.array_equal(dataset.read_pixels(record), make_noise_image(get_seed(record), RGB_SHAPE))


def test_directory_and_pattern_survive_dropped_connections(proxy):
    assert_equals_local_dataset(open_shards(proxy.source))
    assert open_shards(proxy.source.removesuffix("shards") + PATTERN).hash == open_shards("shards").hash


def test_each_rank_resumes_at_the_exact_sample_and_downloads_only_its_slice(proxy, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", "0")
    images = ResizedImageDataset(open_shards(proxy.source), "train", Geometry((48, 48)))
    for rank_slice in (slice(0, 1), slice(1, 2)):
        proxy.requests.clear()
        batches = list(iterate_training_batches(images, 2, 0, range(5, 9), rank_slice))
        indices = [get_batch_indices(len(images), 2, 0, step)[rank_slice.start] for step in range(5, 9)]
        records = [images.records[index] for index in indices]
        expected = [[make_noise_image(get_seed(record), RGB_SHAPE)] for record in records]
        assert np.array_equal([pixels for _, pixels in batches], expected)
        last_bytes = {(Path(path).name, int(headers["Range"].partition("-")[2])) for path, headers in proxy.requests}
        assert last_bytes == {(record.shard, record.image[0] + record.image[1] - 1) for record in records}


def test_compression_is_detected_although_the_first_responses_are_truncated(http_proxy):
    write_shard("test.tar.xz", [make_sample(1)])
    http_proxy.choose_fault = lambda count: "truncate" if count < 3 else None
    assert len(open_shards(f"{http_proxy.url}/test.tar.xz").records) == 1


def test_download_continues_from_the_last_byte_received(http_proxy, monkeypatch):
    write_shard("test.tar", [make_sample(1, shape=(400, 400, 3))])
    monkeypatch.setattr(storage, "READ_ATTEMPTS", 3)
    http_proxy.choose_fault = lambda count: "truncate" if 1 < count < 6 else None
    dataset = open_shards(f"{http_proxy.url}/test.tar")
    starts = [int(headers["Range"][len("bytes=") : -1]) for _, headers in http_proxy.requests[1:]]
    assert len(starts) == 5 and starts == sorted(set(starts))
    assert np.array_equal(dataset.read_pixels(dataset.records[0]), make_noise_image(1, (400, 400, 3)))


def test_cached_index_needs_only_the_first_bytes_of_each_shard(proxy):
    open_shards(proxy.source)
    proxy.requests.clear()
    proxy.choose_fault = lambda count: None
    open_shards(proxy.source)
    assert {headers["Range"] for _, headers in proxy.requests} == {None, "bytes=0-9"}


@pytest.mark.parametrize(
    ("fault", "message", "request_count"),
    [("disconnect", "12 consecutive", 12), (503, "12 consecutive.*503", 12), (403, "access denied", 1)],
)
def test_persistent_failure_names_the_shard(proxy, fault, message, request_count):
    dataset = open_shards(proxy.source)
    record = dataset.get_split("test")[0]
    proxy.requests.clear()
    proxy.choose_fault = lambda count: fault
    with pytest.raises(UserError, match=f"shards/test-000.tar: {message}"):
        dataset.read_pixels(record)
    assert len(proxy.requests) == request_count


def test_missing_shard_is_an_error(proxy):
    with pytest.raises(UserError, match="train-003.tar: not found"):
        open_shards(f"{proxy.source}/train-{{000..003}}.tar", skip_bad=True)


def test_shard_that_changes_during_its_download_is_refused(http_proxy, shard_directory):
    def replace_shard_before_the_retry(count):
        if count == 3:
            write_shard("shards/test-000.tar", map(make_sample, range(6)))
        return "truncate" if count == 2 else None

    http_proxy.choose_fault = replace_shard_before_the_retry
    with pytest.raises(UserError, match="test-000.tar: the shard changed"):
        open_shards(f"{http_proxy.url}/shards/test-000.tar")


@pytest.mark.parametrize("removed_headers", [(), ("ETag",)])
def test_replaced_shard_is_indexed_again(http_proxy, shard_directory, removed_headers):
    http_proxy.removed_headers = removed_headers
    old_hash = open_shards(f"{http_proxy.url}/{PATTERN}").hash
    write_shard("shards/train-001.tar", map(make_sample, range(30, 35)))
    assert old_hash != open_shards(f"{http_proxy.url}/{PATTERN}").hash == open_shards("shards").hash


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz"])
def test_shards_without_random_access_are_copied_if_they_fit(no_range_proxy, suffix, monkeypatch):
    write_dataset("shards", suffix)
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", "0.0001")
    with pytest.raises(UserError, match="ignores range requests.*DISTILL_CACHE"):
        open_shards(f"{no_range_proxy.url}/shards")
    monkeypatch.delenv("DISTILL_CACHE_LIMIT_GB")
    dataset = open_shards(f"{no_range_proxy.url}/shards")
    no_range_proxy.requests.clear()
    assert_equals_local_dataset(dataset)
    assert no_range_proxy.requests == []


def test_http_credentials_are_sent_but_not_stored_or_printed(http_proxy, shard_directory, monkeypatch):
    Path(os.environ["NETRC"]).write_text("machine 127.0.0.1 login user password SECRET")
    monkeypatch.setenv("DISTILL_URL_QUERY", "sig=SECRET%2B&v=1")
    dataset = open_shards(f"{http_proxy.url}/shards")
    credentials = {(path.partition("?")[2], headers["Authorization"]) for path, headers in http_proxy.requests}
    assert credentials == {("sig=SECRET%2B&v=1", f"Basic {base64.b64encode(b'user:SECRET').decode()}")}
    cached_files = [path for path in Path(os.environ["DISTILL_CACHE"]).rglob("*") if path.is_file()]
    assert cached_files and not any(b"SECRET" in path.read_bytes() for path in cached_files)
    http_proxy.choose_fault = lambda count: "disconnect"
    with pytest.raises(UserError, match="requests failed") as error:
        dataset.read_pixels(dataset.records[0])
    assert "SECRET" not in str(error.value)


def test_s3_queries_the_instance_metadata_service_only_on_request(s3_proxy, http_proxy, monkeypatch):
    """`http_proxy` is configured as the metadata service."""
    http_proxy.choose_fault = lambda count: 404
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", http_proxy.url)
    monkeypatch.setenv("AWS_DEFAULTS_MODE", "auto")
    open_shards(s3_proxy.source)
    assert all("test-key" in headers["Authorization"] for _, headers in s3_proxy.requests)

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    s3_proxy.requests.clear()
    assert len(open_shards(s3_proxy.source).records) == 21
    assert {headers["Authorization"] for _, headers in s3_proxy.requests} == {None}
    assert http_proxy.requests == []

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    open_shards(s3_proxy.source)
    assert http_proxy.requests[0][0].startswith("/latest/")
