"""Sorts the files and directories that `distill calibrate` gets into good images, defects and other files."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from shards.errors import UserError
from shards.images import walk_images
from shards.sources.common import BAD_NAMES, GOOD_NAMES, MASK_NAMES
from shards.sources.inventory import SYSTEM_NAMES, has_image_suffix, walk_entries
from shards.sources.sidecars import separate_masks


class FileLabel(NamedTuple):
    name: Literal["good", "unlabeled", "defect", "other"]
    reason: str = ""  # continues "N images ..."


@dataclass(frozen=True)
class LabeledFiles:
    good: list[str]
    defects: list[str]
    left_out_lines: list[str]
    defect_lines: list[str]  # why the defects count as such


def list_images(inputs: Sequence[Path]) -> list[str]:
    """Return each image in or below `inputs` once. A missing file is included, so that reading it reports it."""
    files: dict[str, None] = {}
    for path in inputs:
        paths = list(walk_images(path)) if path.is_dir() else [path]
        if not paths:
            raise UserError(f"{path}: contains no images.")
        files |= dict.fromkeys(map(str, paths))
    return list(files)


def list_labeled_files(inputs: Sequence[Path], with_defects: bool = False) -> LabeledFiles:
    """An image without a label is good, unless defects are requested and no name marks any."""
    labels: dict[Path, FileLabel] = {}
    for path in inputs:
        root = path if path.is_dir() else path.parent
        files = [Path(file) for file in list_images([path])]
        directories = {directory for file in files for directory in _list_directories(file, root)}
        labeled_directories = {directory.parent for directory in directories if directory.name.lower() in GOOD_NAMES}
        labels |= {file: _find_label(file, root, labeled_directories) for file in files}
    photos = [file for file, label in labels.items() if label.name != "other"]
    masks = []
    for directory, files in _group_by_directory(photos).items():
        masks += separate_masks(files, directory)[1]
    for mask in masks:
        del labels[mask]
    if with_defects and all(label.name != "defect" for label in labels.values()):
        unlabeled_files = [file for file, label in labels.items() if label.name == "unlabeled"]
        labels |= {file: FileLabel("defect", f"in {file.parent}/, which has no label") for file in unlabeled_files}

    lines, defect_lines = [], []
    for label, count in Counter(labels.values()).items():
        if with_defects and label.name == "defect":
            defect_lines.append(f"Defects: {count} images {label.reason}.")
        elif label.reason:
            lines.append(f"Left out {count} images {label.reason}.")
    lines += [f"Left out {mask}: the mask of an image beside it." for mask in masks]
    lines += [line for path in inputs if path.is_dir() for line in _describe_other_entries(path)]
    return LabeledFiles(
        good=[str(file) for file, label in labels.items() if label.name in ("good", "unlabeled")],
        defects=[str(file) for file, label in labels.items() if with_defects and label.name == "defect"],
        left_out_lines=lines,
        defect_lines=defect_lines,
    )


def _describe_other_entries(directory: Path) -> list[str]:
    """Return a line for each entry below `directory` that is not searched for images."""
    return [
        f"Left out {path}: {reason or 'not an image in a supported format'}."
        for path, reason in walk_entries(directory)
        if (reason or not has_image_suffix(path)) and path.name.lower() not in SYSTEM_NAMES
    ]


def _group_by_directory(files: list[Path]) -> dict[Path, list[Path]]:
    groups = defaultdict(list)
    for file in files:
        groups[file.parent].append(file)
    return groups


def _list_directories(file: Path, root: Path) -> list[Path]:
    """Return the directories between `root` and `file`, outermost first."""
    return [root / directory for directory in reversed(file.relative_to(root).parents[:-1])]


def _find_label(file: Path, root: Path, labeled_directories: set[Path]) -> FileLabel:
    """`labeled_directories` have a subdirectory of good images."""
    directories = _list_directories(file, root)
    name_by_directory = {directory: directory.name.lower() for directory in directories}
    for names in (name_by_directory, {root: root.resolve().name.lower()}):
        for directory, name in names.items():
            if name in MASK_NAMES:
                return FileLabel("other", f"in {directory}/, whose name marks masks")
        for directory, name in names.items():
            if name in BAD_NAMES:
                return FileLabel("defect", f"in {directory}/, whose name marks defects")
        if any(name in GOOD_NAMES for name in name_by_directory.values()):
            return FileLabel("good")
    for parent, child in zip([root, *directories], [*directories, file.parent]):
        if parent in labeled_directories:  # as in test/good and test/scratch
            reason = f"in {child}/, because {parent}/ has a separate directory of good images"
            return FileLabel("other" if child == parent else "defect", reason)
    return FileLabel("good" if root.resolve().name.lower() in GOOD_NAMES else "unlabeled")
