"""Magnetic Tile: MT_<class>/Imgs/ has a JPEG image and a PNG mask for each frame."""

import re
from pathlib import Path

from shards.samples import GOOD, Listing, Sample
from shards.sources.common import find_subdirectory, get_relative_name, list_image_files, list_subdirectories

MAX_FRAME_GAP = 150  # between consecutive frames of one physical tile


def read_magnetic_tile(root: Path) -> Listing | None:
    if not find_subdirectory(root, "mt_free"):
        return None
    directories = [path for path in list_subdirectories(root) if path.name.lower().startswith("mt_")]
    return Listing("magnetic-tile", [sample for directory in directories for sample in _list_class(root, directory)])


def _list_class(root: Path, directory: Path) -> list[Sample]:
    class_name = directory.name.lower().removeprefix("mt_")
    files = list_image_files(directory)
    masks = {file.with_suffix(""): [file] for file in files if file.suffix.lower() == ".png"}
    frames = sorted((_get_frame_number(file), file) for file in files if file.suffix.lower() != ".png")

    samples = []
    tile_index = previous_number = 0
    for frame_number, image in frames:
        if frame_number - previous_number > MAX_FRAME_GAP:
            tile_index += 1
        previous_number = frame_number
        name, group = get_relative_name(image, root), f"{class_name}-{tile_index}" if frame_number else ""
        image_masks = masks.get(image.with_suffix(""), [])
        if class_name == "free":
            samples.append(Sample(image, name, GOOD, group=group, empty_masks=image_masks))
        else:
            samples.append(Sample(image, name, class_name, masks=image_masks, group=group))
    return samples


def _get_frame_number(image: Path) -> int:
    match = re.search(r"num_(\d+)", image.name)
    return int(match[1]) if match else 0
