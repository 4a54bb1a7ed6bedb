"""Compares the files of a source with its samples, and describes those that are left out."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from shards.files import is_output_directory
from shards.images import OTHER_SUFFIXES, SUFFIXES, get_natural_sort_key, is_ignored_name
from shards.samples import Listing

SYSTEM_NAMES = {".ds_store", "thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "@eadir"}
MAX_EXAMPLE_COUNT = 3
_SYSTEM_FILE = "created by the operating system"
_NOT_AN_IMAGE = "not an image, mask or annotation in a supported format"


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or path.suffix.lower() in OTHER_SUFFIXES


def walk_entries(directory: Path) -> Iterator[tuple[Path, str | None]]:
    """Yield the files and skipped directories below `directory`, each with the reason why no layout reads it."""
    try:
        with os.scandir(directory) as iterator:
            entries = sorted(iterator, key=lambda entry: (get_natural_sort_key(entry.name), entry.name))
    except OSError as error:
        yield directory, f"cannot be read ({error.strerror})"
        return
    for entry in entries:
        path = directory / entry.name
        reason = _get_skip_reason(entry, path)
        if reason is None and entry.is_dir():
            yield from walk_entries(path)
        else:
            yield path, reason


def _get_skip_reason(entry: os.DirEntry[str], path: Path) -> str | None:
    if entry.name.lower() in SYSTEM_NAMES or entry.name.startswith("._"):
        return _SYSTEM_FILE
    if is_ignored_name(entry.name):
        return "hidden, because its name starts with a dot"
    if entry.is_symlink() and not path.exists():
        return "a dead symbolic link"
    if not entry.is_dir():
        return None if entry.is_file() else "not a regular file"
    if entry.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()):
        return "a symbolic link to a directory that contains it"
    return "the output of a distill command" if is_output_directory(path) else None


def describe_unused_files(root: Path, listing: Listing) -> list[str]:
    """Return a line for each entry below `root` that `listing` does not use. Similar entries share a line."""
    used_paths = set(listing.metadata_files)
    for sample in listing.samples:
        used_paths.update((sample.image, *sample.masks, *sample.empty_masks))

    names_by_reason: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, skip_reason in walk_entries(root):
        if path in used_paths:
            continue
        name = path.relative_to(root)
        reason = skip_reason or listing.exclusion_reasons.get(path) or _get_default_reason(path, listing.layout)
        directory = Path() if reason == _SYSTEM_FILE else name.parent
        entry_name = name.relative_to(directory).as_posix() + ("/" if path.is_dir() else "")
        names_by_reason[directory.as_posix(), reason].append(entry_name)
    return [
        line
        for (directory, reason), names in names_by_reason.items()
        for line in format_lines(directory, names, reason)
    ]


def _get_default_reason(path: Path, layout: str) -> str:
    return f"not among the labeled images of the {layout} layout" if has_image_suffix(path) else _NOT_AN_IMAGE


def format_lines(directory: str, names: list[str], reason: str) -> list[str]:
    """Return a line for each of `names` in `directory`, or one line with their count if there are many."""
    if len(names) > MAX_EXAMPLE_COUNT:
        return [f"{directory}/: {len(names):,} entries ({format_examples(names)}), each {reason}."]
    prefix = "" if directory == "." else f"{directory}/"
    return [f"{prefix}{name}: {reason}." for name in names]


def format_examples(items: Iterable[object], max_count: int = MAX_EXAMPLE_COUNT) -> str:
    texts = [str(item) for item in items]
    remainder = f" and {len(texts) - max_count:,} more" if len(texts) > max_count else ""
    return ", ".join(texts[:max_count]) + remainder
