"""Opens a dataset, packing its source into the cache if necessary."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from shards.cache_entries import EntrySource, get_or_create_entry
from shards.cache_entries import get_cache_directory as get_cache_directory
from shards.dataset import FORMAT, INDEX_HASH_LENGTH, ShardDataset, is_shard_dataset
from shards.errors import UserError
from shards.external import is_external_source, open_external_dataset
from shards.files import atomic_write
from shards.format_1 import write_format_1_pack
from shards.samples import DEMO, Listing
from shards.sources.registry import list_source
from shards.synthetic import write_demo_dataset
from shards.writer import PackOptions, list_selected_samples, write_pack

_PACK_WRITERS: dict[int, Callable[[Path, Path, Listing, PackOptions], None]] = {
    1: write_format_1_pack,
    FORMAT: write_pack,
}


def get_demo_source() -> Path:
    def create_demo(entry: Path) -> None:
        with atomic_write(entry) as directory:
            write_demo_dataset(directory / "washer")

    return get_or_create_entry("demo", 1, create_demo) / "washer"


def open_dataset(
    source: str | Path, options: PackOptions, expected_hash: str | None = None, listing: Listing | None = None
) -> ShardDataset:
    """Return `open_source`'s dataset, with the good validation images that a model needs."""
    dataset = open_source(source, options, expected_hash, listing)
    dataset.fill_validation_split()
    return dataset


def open_source(
    source: str | Path, options: PackOptions, expected_hash: str | None = None, listing: Listing | None = None
) -> ShardDataset:
    """Open a pack, external shards, or the cached pack of a source.

    `expected_hash` is the hash that a run or sweep stored. If it is that of the source's format 1 pack, that pack is
    returned. The caller still compares the hashes. `listing` is the result of `list_source`, if the caller has it.
    """
    if is_external_source(str(source)):
        return open_external_dataset(str(source), options)
    path = get_demo_source() if source == DEMO else Path(source)
    if is_shard_dataset(path):
        # A val_fraction of 0 keeps any given validation split, so a pack's too.
        requested = replace(options, category=None, skip_bad=False, val_fraction=options.val_fraction or None)
        if requested != PackOptions():
            raise UserError(f"{path}: is packed and split already. Give split options to `distill pack` instead.")
        return ShardDataset(path, options.category)
    listing = list_selected_samples(path, options, listing)
    if expected_hash and len(expected_hash) == INDEX_HASH_LENGTH:
        with suppress(UserError):  # the current format reports the error, if it has it too
            dataset = _open_cached_pack(path, listing, options, 1)
            if dataset.hash == expected_hash:
                return dataset
    return _open_cached_pack(path, listing, options, FORMAT)


def list_categories(source: str, options: PackOptions) -> set[str]:
    """Return all categories of `source`, without packing it."""
    path, options = get_demo_source() if source == DEMO else Path(source), replace(options, category=None)
    if is_external_source(source) or is_shard_dataset(path):
        return open_source(source, options).categories
    return {sample.category for sample in list_source(path, options.layout).samples}


def _open_cached_pack(source: Path, listing: Listing, options: PackOptions, pack_format: int) -> ShardDataset:
    def create_pack(entry: Path) -> None:
        with atomic_write(entry) as directory:
            _PACK_WRITERS[pack_format](directory, source, replace(listing, ignored=[]), options)

    entry_source = _describe_source(source, listing, options)
    identity = pack_format, options, entry_source.name, entry_source.version
    dataset = ShardDataset(get_or_create_entry("pack", identity, create_pack, entry_source), options.category)
    dataset.skipped += listing.ignored  # not stored, so that an unrelated new file causes no second pack
    return dataset


def _describe_source(source: Path, listing: Listing, options: PackOptions) -> EntrySource:
    version = hashlib.sha256()
    directories: set[Path] = set()
    for sample in listing.samples:
        fields = sample.name, sample.label, sample.split, sample.category, sample.domain, sample.group
        files = [sample.image, *sample.masks, *sample.empty_masks]
        version.update(repr((fields, [_get_file_state(file) for file in files])).encode())
        directories.update(file.parent for file in files)
        if sample.image.is_symlink():
            directories.add(sample.image.resolve().parent)
    paths = [source, *directories] if source.is_file() else directories
    name = repr((str(source.resolve()), listing.layout, options.category))
    return EntrySource.from_paths(paths, name, version.hexdigest())


def _get_file_state(file: Path) -> tuple[int, int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None  # packing reports it, together with every other problem
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
