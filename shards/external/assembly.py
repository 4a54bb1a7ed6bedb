"""Joins the indexes of a source's shards into one dataset, with the split rules of `distill pack`."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event
from typing import Any, cast

import numpy as np

from shards import writer
from shards.cache_entries import EntrySource, get_or_create_entry
from shards.dataset import CONTENT_HASH_LENGTH, FORMAT, INDEX_FILE, Record, hash_content, hash_index, select_categories
from shards.duplicates import FINGERPRINT_SIDE, ImageSummary
from shards.errors import UserError
from shards.external.dataset import INDEX_SUFFIX, ExternalShardDataset
from shards.external.index import FINGERPRINTS_FILE, IndexedSample, get_or_create_index, read_index
from shards.external.listing import ShardListing, list_shards, open_storage
from shards.external.shard import Shard, check_copies_fit
from shards.external.source import get_url_scheme
from shards.files import atomic_write
from shards.parallel import MAX_WORKERS, prefetch, track_progress
from shards.samples import Listing, Sample
from shards.splits import UNUSED
from shards.validation import ValidatedSample
from shards.value_range import ValueRange
from shards.writer import MAX_IMAGES, PackOptions

LAYOUT = "webdataset"
UNSPLIT_LAYOUT = "folders"  # as for a directory of images, `distill eval` then tests every new sample
INDEXING_WORKERS = 4  # shards that download at a time
MAX_LISTED_PROBLEMS = 50


def open_shards(source: str, options: PackOptions) -> ExternalShardDataset:
    if options.layout not in (None, LAYOUT):
        raise UserError(f"{source}: is WebDataset shards, so data.layout must not be set (got '{options.layout}').")
    storage = open_storage(source)
    listing = list_shards(source, storage)
    is_remote = get_url_scheme(source) is not None
    local_paths = [] if is_remote else [Path(listing.root)]
    cache_directory = get_or_create_entry("shards", listing.root, Path.mkdir, EntrySource.from_paths(local_paths))

    # If a directory is the requested category, the other directories are not read.
    selected = [shard for shard in listing.shards if shard.category == options.category] or listing.shards
    shards = list(prefetch(lambda listed: Shard(listed, storage, cache_directory), selected, MAX_WORKERS))
    check_copies_fit(shards, cache_directory)
    _index_shards(shards)

    def write_index(entry: Path) -> None:
        index = _build_index(source, listing, shards, options)
        with atomic_write(entry) as directory:
            directory.mkdir()
            (directory / INDEX_FILE).write_text(json.dumps(index | {"checksum": hash_index(index, "checksum")}))

    version = hashlib.sha256(repr([(shard.listed, shard.state) for shard in shards]).encode()).hexdigest()
    entry_source = EntrySource.from_paths(local_paths, repr((source, options.category)), version)
    identity = FORMAT, INDEX_SUFFIX, source, version, options
    return ExternalShardDataset(get_or_create_entry("index", identity, write_index, entry_source), shards, is_remote)


def _index_shards(shards: list[Shard]) -> None:
    new_shards = [shard for shard in shards if not shard.get_cache_path(INDEX_SUFFIX).exists()]
    cancellation = Event()

    def count_samples(shard: Shard) -> int:
        get_or_create_index(shard, cancellation)
        return len(read_index(shard).samples)

    with ThreadPoolExecutor(INDEXING_WORKERS) as executor:
        try:
            sample_counts = executor.map(count_samples, new_shards, buffersize=2 * INDEXING_WORKERS)
            total_count = 0
            for sample_count in track_progress(sample_counts, "Indexing", len(new_shards), "shards"):
                total_count += sample_count
                _check_sample_count(total_count)
        finally:
            cancellation.set()  # after an error or Ctrl-C, do not wait for whole shards


def _check_sample_count(sample_count: int) -> None:
    if sample_count > MAX_IMAGES:
        raise UserError(f"data.source: has over {MAX_IMAGES:,} samples. Select fewer shards with a brace pattern.")


@dataclass(slots=True)
class _StoredFingerprint:
    """Converts to an array by reading it from disk. In memory, fingerprints would be most of a sample's cost."""

    path: Path
    offset: int

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        values = np.fromfile(self.path, np.int8, FINGERPRINT_SIDE**2, offset=self.offset)
        return np.asarray(values.reshape(FINGERPRINT_SIDE, FINGERPRINT_SIDE), dtype)

    def astype(self, dtype: Any) -> np.ndarray:
        return np.asarray(self, dtype)


@dataclass
class _Contents:
    """The samples of all shards. `items` and `records` correspond."""

    items: list[ValidatedSample] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)

    def add_shard(self, shard: Shard) -> None:
        index, listed = read_index(shard), shard.listed
        self.shards[listed.name] = {"bytes": index.byte_count, "sha256": index.sha256}
        self.problems += [f"{listed.name}/{problem}" for problem in index.problems]
        self.ignored += [f"{listed.name}/{line}" for line in index.ignored]
        if not index.samples and not index.problems:
            self.ignored.append(f"{listed.name}: has no samples.")
        unlabeled_names = set() if index.has_images_only and listed.split == "train" else set(index.unlabeled_names)
        fingerprints_path = shard.get_cache_path(INDEX_SUFFIX) / FINGERPRINTS_FILE
        for indexed in index.samples:
            name = f"{listed.name}/{indexed.name}"
            if indexed.name in unlabeled_names:
                self.problems.append(f"{name}: has no label. Add a cls member, or a label to its json member.")
            elif indexed.split and listed.split not in (None, indexed.split):
                self.problems.append(f"{name}: the json split is {indexed.split}, but the shard's is {listed.split}.")
            else:
                self._add_sample(name, indexed, shard, fingerprints_path)

    def _add_sample(self, name: str, indexed: IndexedSample, shard: Shard, fingerprints_path: Path) -> None:
        listed, (height, width) = shard.listed, indexed.size
        fields: dict[str, Any] = {
            "name": name,
            "label": indexed.label,
            "split": listed.split or indexed.split,
            "category": listed.category or indexed.category,
            "domain": indexed.domain,
            "group": indexed.group,
        }
        value_range = ValueRange(*indexed.value_range) if indexed.value_range else None
        fingerprint = cast(np.ndarray, _StoredFingerprint(fingerprints_path, indexed.fingerprint_offset))
        summary = ImageSummary((height, width), value_range, indexed.digest, fingerprint)
        self.items.append(ValidatedSample(Sample(Path(), **fields), summary, mask_png=None))
        self.records.append(
            Record(
                **fields,
                height=height,
                width=width,
                digest=indexed.digest,
                shard=listed.name,
                image=indexed.image,
                mask=indexed.mask,
            )
        )


def _build_index(source: str, listing: ShardListing, shards: list[Shard], options: PackOptions) -> dict[str, Any]:
    """Return the content of a pack's index.json."""
    contents = _Contents(problems=[gap.removeprefix(f"{listing.root}/") for gap in listing.gaps])
    for shard in shards:
        contents.add_shard(shard)
        _check_sample_count(len(contents.items))
    _check_problems(source, contents, options)

    categories = select_categories({record.category for record in contents.records}, options.category, Path(source))
    items = [item for item in contents.items if item.sample.category in categories]
    unassigned_names = [item.sample.name for item in items if item.sample.split is None]
    if 0 < len(unassigned_names) < len(items):
        raise UserError(f"{source}: {unassigned_names[0]} has no json split, but other samples have one.")
    leaks, clusters = writer.split_samples(source, items, Listing(LAYOUT, [item.sample for item in items]), options)
    for item, record in zip(contents.items, contents.records, strict=True):
        record.split, record.cluster = str(item.sample.split), clusters.get(record.name, "")
    records = [record for record in contents.records if record.category in categories and record.split != UNUSED]
    value_range = writer.choose_pack_value_range(items)
    # The order is part of the hash, because it determines the batches of a resumed run.
    ordered_content = hash_content(records, value_range), [record.digest for record in records]
    return {
        "format": FORMAT,
        "layout": UNSPLIT_LAYOUT if unassigned_names else LAYOUT,
        "hash": hashlib.sha256(repr(ordered_content).encode()).hexdigest()[:CONTENT_HASH_LENGTH],
        **value_range._asdict(),
        "shards": contents.shards,
        "records": [asdict(record) for record in records],
        "leaks": leaks,
        "skipped": [*contents.problems, *contents.ignored, *writer.describe_unused_samples(items)],
    }


def _check_problems(source: str, contents: _Contents, options: PackOptions) -> None:
    problems = contents.problems
    if contents.items and (options.skip_bad or not problems):
        return
    advice = "Repair them, or leave them out with `--set data.skip_bad=true`." if contents.items else "None is usable."
    lines = [f"{source}: {len(problems)} unusable or missing samples. {advice}", *problems[:MAX_LISTED_PROBLEMS]]
    if len(problems) > MAX_LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - MAX_LISTED_PROBLEMS} more.")
    raise UserError("\n  ".join(lines))
