"""Validates and splits a source's images, and writes them as WebDataset shards with an index."""

import json
import tarfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shards import images
from shards.dataset import (
    FORMAT,
    INDEX_FILE,
    Record,
    ShardDataset,
    hash_content,
    hash_file,
    hash_index,
    select_categories,
)
from shards.errors import UserError
from shards.files import (
    LOCK_FILE,
    OUTPUT_MARKER,
    atomic_write,
    check_output_directory,
    open_output_directory,
    remove_path,
)
from shards.parallel import track_progress
from shards.parts import Parts, find_leaks, find_parts
from shards.samples import GOOD, SPLITS, Listing, Sample
from shards.sources.registry import list_source
from shards.splits import UNUSED, assign_splits, separate_images
from shards.validation import ValidatedSample, validate_samples
from shards.value_range import ValueRange, choose_value_range

SHARD_BYTES = 256 * 2**20
SHARD_IMAGES = 5000
MAX_IMAGES = 500_000
STAGING_DIRECTORY = ".shards"


@dataclass(frozen=True)
class PackOptions:
    layout: str | None = None
    category: str | None = None
    seed: int = 0
    by_image: bool = False
    val_defects: float | None = None
    skip_bad: bool = False
    val_fraction: float | None = None

    def get_val_defects(self, listing: Listing) -> float:
        return listing.val_defects if self.val_defects is None else self.val_defects


def list_selected_samples(source: Path, options: PackOptions, listing: Listing | None = None) -> Listing:
    """Return the samples of `options.category` in natural order."""
    listing = listing or list_source(source, options.layout)
    categories = select_categories({sample.category for sample in listing.samples}, options.category, source)
    listing.samples = [sample for sample in listing.samples if sample.category in categories]
    if not 0 < len(listing.samples) <= MAX_IMAGES:
        raise UserError(f"{source}: lists {len(listing.samples):,} images; a pack holds from 2 to {MAX_IMAGES:,}.")
    listing.samples.sort(key=lambda sample: (images.get_natural_sort_key(sample.name), sample.name))
    return listing


def pack_dataset(source: Path, output_directory: Path, options: PackOptions | None = None) -> ShardDataset:
    """Pack a dataset directory or a manifest into `output_directory`, which must be new or empty."""
    options = options or PackOptions()
    check_output_directory(output_directory, "pack")
    listing = list_selected_samples(source, options)
    with open_output_directory(output_directory, "pack"):
        _remove_unfinished_pack(output_directory)
        staging_directory = output_directory / STAGING_DIRECTORY
        with atomic_write(staging_directory) as temporary:
            write_pack(temporary, source, listing, options)
        # The index marks a finished pack, so it comes last.
        for path in sorted(staging_directory.iterdir(), key=lambda path: path.name == INDEX_FILE):
            path.rename(output_directory / path.name)
        staging_directory.rmdir()
    for name in (OUTPUT_MARKER, LOCK_FILE):  # the index identifies a pack, and no command writes to it again
        remove_path(output_directory / name)
    return ShardDataset(output_directory.resolve())


def _remove_unfinished_pack(directory: Path) -> None:
    shard_paths = [path for split in SPLITS for path in directory.glob(f"{split}-{'[0-9]' * 5}.tar")]
    for path in (directory / INDEX_FILE, directory / STAGING_DIRECTORY, *shard_paths):
        remove_path(path)


def write_pack(directory: Path, source: Path, listing: Listing, options: PackOptions) -> None:
    """Create `directory`, and write the shards and the index of `listing` to it."""
    items, problems = validate_source(source, listing, options)
    leaks, clusters = split_samples(source, items, listing, options)
    records, shards = write_shards(directory, items)
    for record in records:
        record.cluster = clusters.get(record.name, "")
    value_range = choose_pack_value_range(items)
    index: dict[str, Any] = {
        "format": FORMAT,
        "layout": listing.layout,
        "hash": hash_content(records, value_range),
        **value_range._asdict(),
        "shards": shards,
        "records": [asdict(record) for record in records],
        "leaks": leaks,
        "skipped": [*problems, *listing.ignored, *describe_unused_samples(items)],
    }
    (directory / INDEX_FILE).write_text(json.dumps(index | {"checksum": hash_index(index, "checksum")}))


def validate_source(source: Path, listing: Listing, options: PackOptions) -> tuple[list[ValidatedSample], list[str]]:
    """Return the usable samples, and the problems of those that `options.skip_bad` leaves out."""
    items, problems = validate_samples(listing)
    if not items or (problems and not options.skip_bad):
        advice = "Repair them, or leave them out with `distill pack --skip-bad` or `--set data.skip_bad=true`."
        summary = f"{source}: {len(problems)} unusable images or masks. {advice if items else 'No image is usable.'}"
        raise UserError("\n  ".join([summary, *problems]))
    root = source if source.is_dir() else source.parent
    return items, problems if root == Path() else [problem.replace(f"{root}/", "") for problem in problems]


def group_by_category(items: list[ValidatedSample]) -> dict[str, list[ValidatedSample]]:
    items_by_category = defaultdict(list)
    for item in items:
        items_by_category[item.sample.category].append(item)
    return items_by_category


def split_samples(
    source: Path | str, items: list[ValidatedSample], listing: Listing, options: PackOptions
) -> tuple[list[tuple[str, str]], dict[str, str]]:
    """Complete the splits of `items`. Return the leaks, and the clusters of duplicates by sample name."""
    leaks: list[tuple[str, str]] = []
    clusters: dict[str, str] = {}
    for category, category_items in group_by_category(items).items():
        parts = find_parts(category_items)
        try:
            _split_category(parts, listing, options)
        except UserError as error:
            location = f"{source}, category '{category}'" if category else source
            raise UserError(f"{location}: {error}") from None
        leaks += find_leaks(parts.samples, parts.duplicates)
        clusters |= parts.get_clusters()
    return leaks, clusters


def _split_category(parts: Parts, listing: Listing, options: PackOptions) -> None:
    samples = parts.samples
    if all(sample.split == "test" for sample in samples):  # a pack for `distill eval`
        return
    samples_by_key = separate_images(parts.group_samples()) if options.by_image else parts.group_samples()
    assign_splits(samples_by_key, listing, options.get_val_defects(listing), options.seed, options.val_fraction)
    good_counts = {split: sum(s.label == GOOD and s.split == split for s in samples) for split in ("train", "val")}
    if not good_counts["train"] or not (good_counts["val"] or options.val_fraction == 0):
        raise UserError(
            "needs at least 2 images labeled 'good' outside the test split, one to train and one to validate, "
            f"but has {good_counts['train']} and {good_counts['val']}."
        )


def describe_unused_samples(items: list[ValidatedSample]) -> list[str]:
    return [_describe_unused_sample(item.sample) for item in items if item.sample.split == UNUSED]


def _describe_unused_sample(sample: Sample) -> str:
    if sample.label == GOOD:
        return f"{sample.name}: a good image of a part or group whose defect is held out."
    return f"{sample.name}: a defect of a part or group whose good images train or validate."


def choose_pack_value_range(items: list[ValidatedSample]) -> ValueRange:
    peak = max((item.image.value_range.white_level for item in items if item.image.value_range), default=0)
    training_items = [item for item in items if item.sample.label == GOOD and item.sample.split in ("train", "val")]
    ranges_by_category = [
        [item.image.value_range for item in category_items if item.image.value_range]
        for category_items in group_by_category(training_items or items).values()
    ]
    return choose_value_range(peak, ranges_by_category)


def write_shards(directory: Path, items: list[ValidatedSample]) -> tuple[list[Record], dict[str, dict[str, Any]]]:
    """Create `directory`, write the shards, and return their records and each shard's size and checksum."""
    directory.mkdir()
    records: list[Record] = []
    for name, shard_items in _divide_into_shards(items):
        records += _write_shard(directory / name, shard_items, first_number=len(records))
    paths = sorted(directory.iterdir())
    return records, {path.name: {"bytes": path.stat().st_size, "sha256": hash_file(path)} for path in paths}


def _divide_into_shards(items: list[ValidatedSample]) -> Iterator[tuple[str, list[ValidatedSample]]]:
    for split in SPLITS:
        shards: list[list[ValidatedSample]] = []
        byte_count = 0
        for item in (item for item in items if item.sample.split == split):
            if not shards or byte_count >= SHARD_BYTES or len(shards[-1]) == SHARD_IMAGES:
                shards.append([])
                byte_count = 0
            shards[-1].append(item)
            byte_count += item.sample.image.stat().st_size
        for number, shard_items in enumerate(shards):
            yield f"{split}-{number:05d}.tar", shard_items


def _write_shard(path: Path, items: list[ValidatedSample], first_number: int) -> list[Record]:
    from webdataset import TarWriter

    keys = [f"{first_number + index:07d}" for index in range(len(items))]
    checksums = {}
    with path.open("wb") as file, TarWriter(file, encoder=False, mtime=0) as writer:
        for key, item in zip(keys, track_progress(items, path.name, len(items))):
            members = _read_members(item)
            checksums.update({f"{key}.{extension}": zlib.crc32(content) for extension, content in members.items()})
            writer.write({"__key__": key, **members})
    with tarfile.open(path) as archive:
        locations = {member.name: [member.offset_data, member.size, checksums[member.name]] for member in archive}
    return [
        Record(
            **_describe_sample(item.sample),
            height=item.image.size[0],
            width=item.image.size[1],
            digest=item.image.digest,
            shard=path.name,
            image=locations[f"{key}.{_get_extension(item.sample)}"],
            mask=locations.get(f"{key}.mask.png"),
        )
        for key, item in zip(keys, items)
    ]


def _read_members(item: ValidatedSample) -> dict[str, bytes]:
    """Return the contents of a sample's tar members, by extension."""
    sample = item.sample
    members = {_get_extension(sample): sample.image.read_bytes(), "json": json.dumps(_describe_sample(sample)).encode()}
    if item.mask_png:
        members["mask.png"] = item.mask_png
    return members


def _describe_sample(sample: Sample) -> dict[str, Any]:
    return {field: getattr(sample, field) for field in ("name", "split", "label", "category", "domain", "group")}


def _get_extension(sample: Sample) -> str:
    suffix = sample.image.suffix.lower()
    return suffix[1:] if suffix in images.COMMON_SUFFIXES else "img"
