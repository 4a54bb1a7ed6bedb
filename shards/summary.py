"""Summaries of a pack, as text and as a contact sheet."""

from collections import Counter, defaultdict

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from shards.dataset import Record, ShardDataset
from shards.images import to_rgb
from shards.samples import SPLITS
from shards.value_range import ValueRange, to_uint8

CELL_SIZE = 192
TITLE_HEIGHT = 20
COLUMN_COUNT = 6
MAX_ROW_COUNT = 40


def build_count_table(dataset: ShardDataset) -> list[list[str]]:
    """Return a header, and a row of image counts for each category and split."""
    rows = [["category", "split", "good", "defective", "with mask"]]
    for category in sorted(dataset.categories):
        for split in SPLITS:
            records = [record for record in dataset.get_split(split) if record.category == category]
            good_count = sum(record.is_good for record in records)
            mask_count = sum(record.mask is not None for record in records)
            rows.append([category or "-", split, str(good_count), str(len(records) - good_count), str(mask_count)])
    return rows


def describe_sizes(dataset: ShardDataset) -> str:
    sizes = {(record.width, record.height) for record in dataset.records}
    widths, heights = zip(*sizes)
    description = f"Images of {min(widths)}x{min(heights)}"
    if len(sizes) > 1:
        description += f" to {max(widths)}x{max(heights)}"
    description += " pixels"
    if dataset.value_range != ValueRange():
        description += (
            f", 16-bit files range from {dataset.value_range.black_level} to {dataset.value_range.white_level}"
        )
    megabytes = sum(shard["bytes"] for shard in dataset.shards.values()) / 1e6
    return f"{description}; {megabytes:.1f} MB in {len(dataset.shards)} shards; hash {dataset.hash}."


def describe_leaks(dataset: ShardDataset) -> list[str]:
    """Return a line for the good and for the defective images of each split that has leaks."""
    image_counts = Counter((record.split, record.is_good) for record in dataset.records)
    duplicate_splits: dict[tuple[str, bool], Counter[str]] = defaultdict(Counter)
    for record, duplicate in dataset.leaks:
        duplicate_splits[record.split, record.is_good][duplicate.split] += 1
    lines = []
    for (split, is_good), counts in sorted(duplicate_splits.items(), reverse=True):
        leak_count, image_count = counts.total(), image_counts[split, is_good]
        note = f" ({counts['val']} of those duplicates are held out for validation)" if counts["val"] else ""
        lines.append(
            f"Leak: {leak_count} of {image_count} {'good' if is_good else 'defective'} {split} images "
            f"({leak_count / image_count:.0%}) have a duplicate in the training data{note}."
        )
    return lines


def draw_outline(image: np.ndarray, mask: np.ndarray, color: tuple[int, int, int]) -> np.ndarray:
    """Return a copy of `image` with the contours of `mask`, which is resized so that no region vanishes."""
    resized_mask = cv2.resize(mask.astype(np.float32), image.shape[1::-1], interpolation=cv2.INTER_AREA) > 0
    contours, _ = cv2.findContours(resized_mask.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    thickness = max(1, min(image.shape[:2]) // 250)
    return cv2.drawContours(image.copy(), contours, -1, color, thickness)


def draw_contact_sheet(dataset: ShardDataset) -> Image.Image:
    """Draw a row of evenly spaced examples for each split and label, with masks outlined in red."""
    records_by_title: dict[str, list[Record]] = defaultdict(list)
    for record in dataset.records:
        records_by_title[f"{record.category} {record.split} / {record.label}".strip()].append(record)
    rows = list(records_by_title.items())[:MAX_ROW_COUNT]

    aspect_ratio = float(np.median([record.width / record.height for record in dataset.records]))
    column_count = 1 if aspect_ratio > 4 else COLUMN_COUNT
    cell_width = CELL_SIZE * COLUMN_COUNT // column_count
    cell_height = min(CELL_SIZE, max(24, round(cell_width / aspect_ratio)))
    row_height = TITLE_HEIGHT + cell_height

    sheet = Image.new("RGB", (CELL_SIZE * COLUMN_COUNT, row_height * len(rows)), "white")
    for row, (title, records) in enumerate(rows):
        top = row * row_height
        ImageDraw.Draw(sheet).text((4, top + 3), f"{title} ({len(records)})", "black", font_size=13)
        step = max(1, len(records) // column_count)
        for column, record in enumerate(records[::step][:column_count]):
            thumbnail = _draw_thumbnail(dataset, record, (cell_width - 4, cell_height))
            sheet.paste(thumbnail, (column * cell_width + 2, top + TITLE_HEIGHT))
    return sheet


def _draw_thumbnail(dataset: ShardDataset, record: Record, max_size: tuple[int, int]) -> Image.Image:
    pixels = dataset.read_pixels(record)
    if pixels.dtype != np.uint8:  # an image that is out of range is shown, not refused
        pixels = to_uint8(pixels, dataset.value_range)
    thumbnail = ImageOps.contain(Image.fromarray(to_rgb(pixels, dataset.value_range, clip=True)), max_size)
    mask = dataset.read_mask(record)
    return thumbnail if mask is None else Image.fromarray(draw_outline(np.asarray(thumbnail), mask, (255, 0, 0)))
