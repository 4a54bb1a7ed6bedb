import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shards import writer
from shards.errors import UserError
from shards.geometry import Geometry
from shards.images import to_rgb
from shards.loader import ResizedImageDataset, get_batch_indices, iterate_training_batches
from shards.synthetic import write_demo_dataset
from shards.writer import pack_dataset

GEOMETRY = Geometry((32, 32), tiles=(2, 3))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    directory = tmp_path_factory.mktemp("loader") / "washer"
    write_demo_dataset(directory, train=9, test=1, side=64)
    return directory


@pytest.fixture(scope="module")
def dataset(source):
    return pack_dataset(source, source.parent / "pack")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", str(tmp_path / "cache"))


@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 9))
def test_batches_are_slices_of_consecutive_permutations(count, batch_size, seed):
    indices = np.concatenate([get_batch_indices(count, batch_size, seed, step) for step in range(count)])
    assert (np.sort(indices.reshape(batch_size, count)) == np.arange(count)).all()


@pytest.mark.parametrize("limit", ["", "0"])
def test_batches_do_not_depend_on_shards_ranks_workers_or_first_step(dataset, source, limit, monkeypatch):
    in_memory = ResizedImageDataset(dataset, "train", GEOMETRY)
    expected = [pixels for _, pixels in iterate_training_batches(in_memory, 10, 3, range(20))][7:]
    monkeypatch.setattr(writer, "SHARD_IMAGES", 3)
    monkeypatch.setenv("DISTILL_CACHE", "other-cache")
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", limit)
    images = ResizedImageDataset(pack_dataset(source, Path("pack")), "train", GEOMETRY, memory=0)
    assert len(images.dataset.shards) > len(dataset.shards)
    assert images.is_streaming == (limit == "0")
    ranks = [iterate_training_batches(images, 10, 3, range(7, 20), slice(n, n + 5), workers=3) for n in (0, 5)]
    actual = [np.concatenate([first_pixels, second_pixels]) for (_, first_pixels), (_, second_pixels) in zip(*ranks)]
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(("limit", "memory"), [("", 2**30), ("", 0), ("0", 2**30)])
def test_reads_follow_the_order_of_the_indices(dataset, limit, memory, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", limit)
    images = ResizedImageDataset(dataset, "train", GEOMETRY, memory=memory)
    first, third = (to_rgb(dataset.read_pixels(images.records[n]), dataset.value_range, (56, 80)) for n in (0, 2))
    assert np.array_equal(images.read_images([2, 0, 2]), [third, first, third])
    assert np.array_equal(images.read_tiles([17, 1, 12]), [third[24:, 48:], first[:32, 24:56], third[:32, :32]])


def test_split_streams_if_its_copy_needs_over_half_of_the_free_space(dataset, monkeypatch):
    byte_count = len(dataset.get_split("train")) * 56 * 80 * 3

    def is_streaming(free_bytes):
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_bytes))
        return ResizedImageDataset(dataset, "train", GEOMETRY).is_streaming

    assert is_streaming(2 * byte_count - 1)
    assert byte_count not in [path.stat().st_size for path in Path("cache").rglob("*")]
    assert not is_streaming(2 * byte_count)
    assert not is_streaming(0)  # the copy exists now


@pytest.mark.parametrize("limit", ["10GB", "-1", "nan"])
def test_invalid_cache_limit_is_refused(dataset, limit, monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE_LIMIT_GB", limit)
    with pytest.raises(UserError, match=f"DISTILL_CACHE_LIMIT_GB must be a number.*'{limit}'"):
        ResizedImageDataset(dataset, "train", GEOMETRY)
