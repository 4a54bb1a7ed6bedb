"""KolektorSDD: one directory for each item, with a mask beside every image."""

import re
from pathlib import Path

from shards.samples import Listing, Sample
from shards.sources.common import get_relative_name, list_image_files, list_subdirectories


def read_kolektor(root: Path) -> Listing | None:
    item_directories = [path for path in list_subdirectories(root) if re.fullmatch(r"kos\d+", path.name)]
    samples = []
    for directory in item_directories:
        for image in list_image_files(directory):
            if not image.stem.endswith("_label"):
                mask = image.with_name(f"{image.stem}_label.bmp")
                samples.append(Sample(image, get_relative_name(image, root), None, masks=[mask], group=directory.name))
    return Listing("kolektor", samples, masks_hold_ids=True) if samples else None
