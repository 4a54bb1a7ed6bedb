"""The `manifest` layout: a CSV file with one row for each image."""

import os
from collections import defaultdict
from pathlib import Path

from shards.errors import UserError
from shards.images import get_natural_sort_key, is_ignored_name
from shards.samples import GOOD, Listing, Sample
from shards.sources.annotations.coco import match_coco_samples
from shards.sources.annotations.registry import identify_format
from shards.sources.columns import ALIASES, is_header, is_missing, resolve_columns
from shards.sources.common import SPLIT_NAMES
from shards.sources.inventory import format_lines, has_image_suffix
from shards.sources.labels import read_labels
from shards.sources.table import Table, read_table


def read_manifest(path: Path) -> Listing:
    table = read_table(path, is_header)
    if table is None:
        raise UserError(
            f"{path}: no header found. A manifest is a CSV file with the columns 'image' and 'label', "
            "and optionally 'split', 'mask', 'group', 'category' and 'domain'."
        )
    columns = resolve_columns(table)
    samples = _create_samples(table, columns)
    _check_samples(table, samples, columns)
    _resolve_coco_files(table, samples)

    unused_columns = [column for column in table.header if column not in columns.values()]
    ignored = [
        f"column '{column}': not one of {', '.join(ALIASES)}."
        for column in unused_columns
        if not column.startswith("_") and any(table.get_column(column))
    ]
    return Listing("manifest", samples, ignored=ignored + _describe_unlisted_images(samples))


def _create_samples(table: Table, columns: dict[str, str]) -> list[Sample]:
    cells = {
        field: table.get_column(columns[field]) if field in columns else [""] * len(table.rows) for field in ALIASES
    }
    for field in ("image", "label"):
        if "" in cells[field]:
            raise UserError(f"{table.locate_row(cells[field].index(''))}: the column '{columns[field]}' is empty.")
    directory = table.path.parent
    splits = _parse_splits(table, cells["split"], columns.get("split"))
    masks = [_parse_masks(cell, directory) for cell in cells["mask"]]
    labels = read_labels(table, columns["label"], splits, [bool(paths) for paths in masks])

    samples = []
    for index, name in enumerate(map(_normalize_path, cells["image"])):
        group = "" if is_missing(cells["group"][index]) else cells["group"][index].casefold()
        details = cells["category"][index], cells["domain"][index], group
        samples.append(Sample(directory / name, name, labels[index], splits[index], masks[index], *details))
    return samples


def _parse_splits(table: Table, cells: list[str], column: str | None) -> list[str | None]:
    for index, cell in enumerate(cells):
        if not is_missing(cell) and cell.lower() not in SPLIT_NAMES:
            raise UserError(
                f"{table.locate_row(index)}: the split '{cell}' in the column '{column}' is not train, val or test."
            )
        if is_missing(cell) != is_missing(cells[0]):
            raise UserError(
                f"{table.locate_row(index)}: some rows have a split and some have none. Fill in all of them, or none."
            )
    return [SPLIT_NAMES.get(cell.lower()) for cell in cells]


def _parse_masks(cell: str, directory: Path) -> list[Path]:
    return [directory / _normalize_path(name) for name in cell.split("|") if not is_missing(name.strip())]


def _normalize_path(cell: str) -> str:
    return Path(os.path.normpath(cell.strip().replace("\\", "/"))).as_posix()


def _check_samples(table: Table, samples: list[Sample], columns: dict[str, str]) -> None:
    first_indices: dict[str, int] = {}
    for index, sample in enumerate(samples):
        if sample.split == "train" and sample.label != GOOD:
            label = table.get_column(columns["label"])[index]
            raise UserError(f"{table.locate_row(index)}: training images must be good, but the label is '{label}'.")
        first_index = first_indices.setdefault(sample.name, index)
        if first_index != index:
            raise UserError(
                f"{table.locate_row(index)}: {sample.name} is already listed on line {table.line_numbers[first_index]}."
            )


def _resolve_coco_files(table: Table, samples: list[Sample]) -> None:
    """Check that each COCO file lists the defective images whose rows name it. It can omit good ones."""
    samples_by_file = defaultdict(list)
    for sample in samples:
        for mask in set(sample.masks):
            samples_by_file[mask].append(sample)
    for path, file_samples in samples_by_file.items():
        if identify_format(path) != "coco":
            continue
        for sample in file_samples:
            sample.masks = [mask for mask in sample.masks if mask != path]
        listed_names = {sample.name for sample in match_coco_samples(path, file_samples)[0]}
        for sample in file_samples:
            if sample.name in listed_names:
                sample.masks.append(path)
            elif sample.label != GOOD:
                raise UserError(f"{table.locate_row(samples.index(sample))}: {path} has no entry for {sample.name}.")


def _describe_unlisted_images(samples: list[Sample]) -> list[str]:
    """Describe the images that no row names, in the directories of those that one does."""
    listed_paths = {path for sample in samples for path in (sample.image, *sample.masks)}
    directories = {Path(sample.name).parent.as_posix(): sample.image.parent for sample in samples}
    lines = []
    for name, directory in sorted(directories.items()):
        paths = (path for path in directory.glob("*") if path not in listed_paths and not is_ignored_name(path.name))
        names = sorted((path.name for path in paths if has_image_suffix(path)), key=get_natural_sort_key)
        lines += format_lines(name, names, "not listed in the manifest")
    return lines
