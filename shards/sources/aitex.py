"""AITEX fabric. File names are <number>_<defect code>_<fabric>."""

import re
from pathlib import Path

from shards.samples import GOOD, Listing, Sample
from shards.sources.common import find_subdirectory, get_relative_name, list_image_files
from shards.sources.matching import SampleIndex, attach_masks

DEFECT_TYPES = {
    2: "broken_end", 6: "broken_yarn", 10: "broken_pick", 16: "weft_curling", 19: "fuzzyball", 22: "cut_selvage",
    23: "crease", 25: "warp_ball", 27: "knots", 29: "contamination", 30: "nep", 36: "weft_crack",
}  # fmt: skip


def read_aitex(root: Path) -> Listing | None:
    good_directory = find_subdirectory(root, "nodefect_images")
    if not good_directory:
        return None
    defect_directory = find_subdirectory(root, "defect_images")
    mask_directory = find_subdirectory(root, "mask_images")
    good_samples = [Sample(image, get_relative_name(image, root), GOOD) for image in list_image_files(good_directory)]
    defective_samples = [
        Sample(image, get_relative_name(image, root), _get_defect_type(image))
        for image in list_image_files(defect_directory)
    ]
    # The BSDRD paper splits the 140 good images 100 / 20 / 20, and validates on half of the defects.
    listing = Listing(
        "aitex", good_samples + defective_samples, test_fraction=1 / 7, val_fraction=1 / 6, val_defects=0.5
    )
    if defect_directory and mask_directory:
        index = SampleIndex(defective_samples, mask_directory, [defect_directory])
        attach_masks(listing, index, list_image_files(mask_directory))
    return listing


def _get_defect_type(image: Path) -> str:
    code = re.match(r"\d+_(\d+)_", image.name)
    return DEFECT_TYPES.get(int(code[1]), "defect") if code else "defect"
