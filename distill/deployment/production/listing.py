"""Finds the images and videos among the inputs of `predict`, and names the other files."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from distill.deployment.production.video import is_video
from shards.sources.inventory import format_examples, has_image_suffix, walk_entries

MAX_PRINTED_NAME_COUNT = 10  # for each reason


@dataclass
class Listing:
    files: dict[str, None] = field(default_factory=dict)  # an ordered set
    skipped: dict[str, str] = field(default_factory=dict)  # the reason by path
    empty_directories: list[Path] = field(default_factory=list)  # inputs without any image or video


def list_inputs(inputs: Sequence[Path]) -> Listing:
    """List each file once. A missing file, a dead link and an unreadable directory are listed, to get an error row."""
    listing = Listing()
    files = []
    for root in inputs:
        if not root.is_dir():
            files.append(str(root))
            continue
        previous_count = len(files)
        for path, reason in walk_entries(root):
            if reason is None and not (has_image_suffix(path) or is_video(path)):
                listing.skipped[str(path)] = "not named like an image or a video"
            elif reason is None or reason.startswith(("a dead symbolic link", "cannot be read")):
                files.append(str(path))
            else:
                listing.skipped[str(path)] = reason
        if len(files) == previous_count:
            listing.empty_directories.append(root)
    working_directory = Path.cwd()
    unique_files = {os.path.normpath(working_directory / file): file for file in files}
    listing.files = dict.fromkeys(unique_files.values())
    listing.skipped = {path: reason for path, reason in listing.skipped.items() if path not in listing.files}
    return listing


def describe_skipped_files(skipped: dict[str, str]) -> list[str]:
    paths_by_reason = defaultdict(list)
    for path, reason in skipped.items():
        paths_by_reason[reason].append(path)
    return [
        f"Skipped {format_examples(paths, MAX_PRINTED_NAME_COUNT)}: {reason}."
        for reason, paths in paths_by_reason.items()
    ]
