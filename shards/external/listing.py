"""The shards that a source names, with the split and category that their names state."""

import itertools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from braceexpand import braceexpand

from shards.errors import UserError
from shards.external.local import LocalStorage
from shards.external.source import SPLIT_PATTERN, get_url_scheme, is_brace_pattern, is_shard_name
from shards.external.storage import Storage, call_with_retries
from shards.images import get_natural_sort_key, is_ignored_name

MAX_SHARDS = 100_000
SHARD_NUMBER_PATTERN = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(-of-(?P<count>\d+))?\.t[a-z0-9.]+")


@dataclass(frozen=True)
class ListedShard:
    location: str  # a path or URL
    name: str  # relative to the directory that contains all shards
    split: str | None
    category: str


@dataclass(frozen=True)
class ShardListing:
    root: str
    shards: list[ListedShard]
    gaps: list[str]  # a message for each numbered sequence in a directory that lacks shards


def open_storage(source: str) -> Storage:
    match get_url_scheme(source):
        case None:
            return LocalStorage()
        case "s3":
            from shards.external.s3 import S3Storage

            return S3Storage(source)
        case _:
            from shards.external.http import HttpStorage

            return HttpStorage()


def list_shards(source: str, storage: Storage) -> ShardListing:
    locations: list[str] = []
    gaps: list[str] = []
    for location in _expand_braces(source) if is_brace_pattern(source) else [source]:
        if is_shard_name(location) and not Path(location).is_dir():
            locations.append(location)
        else:
            listed_locations = _list_directory(location, storage)
            locations += listed_locations
            gaps += _describe_gaps(listed_locations)
    if len(locations) > MAX_SHARDS:
        raise _make_shard_count_error(source)
    location, count = Counter(locations).most_common(1)[0]
    if count > 1:
        raise UserError(f"{source}: names {location} {count} times.")
    locations.sort(key=lambda location: (get_natural_sort_key(location), location))
    root = _get_common_directory(locations)
    return ShardListing(root, _describe_shards(root, locations), gaps)


def _expand_braces(source: str) -> list[str]:
    # braceexpand builds each range in memory before it yields the first name.
    range_lengths = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", source)]
    if max(range_lengths, default=0) > MAX_SHARDS:
        raise _make_shard_count_error(source)
    try:
        locations = list(itertools.islice(braceexpand(source), MAX_SHARDS + 1))
    except ValueError:
        raise UserError(f"{source}: the braces are unbalanced.") from None
    if len(locations) > MAX_SHARDS:
        raise _make_shard_count_error(source)
    return locations


def _make_shard_count_error(source: str) -> UserError:
    return UserError(f"{source}: names more than the limit of {MAX_SHARDS:,} shards.")


def _list_directory(directory: str, storage: Storage) -> list[str]:
    locations = [
        location
        for location in call_with_retries(lambda: storage.list_files(directory), directory)
        if is_shard_name(location) and not is_ignored_name(location.rpartition("/")[2])
    ]
    if not locations:
        raise UserError(
            f"{directory}: lists no .tar shards. "
            "Give their directory, or a brace pattern such as {train-{000..041},test-000}.tar."
        )
    return locations


def _describe_gaps(locations: list[str]) -> list[str]:
    """Find the numbers missing from sequences that start at 0 or 1. Others may be dates or lot numbers."""
    numbers: dict[str, set[int]] = defaultdict(set)
    stated_counts: dict[str, int] = {}
    for match in filter(None, map(SHARD_NUMBER_PATTERN.fullmatch, locations)):
        numbers[match["stem"]].add(int(match["number"]))
        stated_counts[match["stem"]] = int(match["count"] or 0)
    gaps = []
    for stem, present in sorted(numbers.items()):
        first = min(present)
        missing_count = max(max(present) - first + 1, stated_counts[stem]) - len(present)
        if missing_count and (first <= 1 or stated_counts[stem]):
            first_missing = next(n for n in itertools.count(first if first <= 1 else 0) if n not in present)
            gaps.append(f"{stem}*: lacks shard number {first_missing} ({missing_count} missing in all).")
    return gaps


def _get_common_directory(locations: list[str]) -> str:
    directories = (location.split("/")[:-1] for location in locations)
    common_parts = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*directories))
    return "/".join(parts[0] for parts in common_parts)


def _describe_shards(root: str, locations: list[str]) -> list[ListedShard]:
    shards = []
    for location in locations:
        name = location.removeprefix(f"{root}/")
        path = PurePosixPath(unquote(name) if get_url_scheme(root) in ("http", "https") else name)
        category = "/".join(part for part in path.parts[:-1] if not SPLIT_PATTERN.fullmatch(part))
        shards.append(ListedShard(location, str(path), _parse_split(location, path), category))
    unassigned = [shard for shard in shards if shard.split is None]
    if 0 < len(unassigned) < len(shards):
        raise UserError(
            f"{unassigned[0].location}: the name does not start with train, val or test, as those of other shards do. "
            "Rename it, or select shards with a brace pattern."
        )
    return shards


def _parse_split(location: str, relative_path: PurePosixPath) -> str | None:
    """Read the split from the start of the file name, else from a word in it, else from the names of directories."""
    file_name = relative_path.name
    directory_names = relative_path.parts[:-1] or location.split("/")[-2:-1]
    first_word = SPLIT_PATTERN.match(file_name)
    words = [first_word] if first_word else list(SPLIT_PATTERN.finditer(file_name))
    words = words or list(filter(None, map(SPLIT_PATTERN.fullmatch, directory_names)))
    splits = {word.lastgroup for word in words}
    if len(splits) > 1 or (not splits and file_name.lower().startswith(("train", "test"))):
        raise UserError(f"{location}: the name states no single split. Start it with train-, val- or test-.")
    return splits.pop() if splits else None
