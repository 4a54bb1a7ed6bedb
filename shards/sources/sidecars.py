"""Separates the mask images in a directory from its photos."""

import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from shards.errors import UserError
from shards.images import decode_image
from shards.sources.common import MASK_NAMES, get_directory_names
from shards.sources.inventory import has_image_suffix

_MASK_WORD = r"(masks?|gt|ground[-_ ]?truth|labels?|lbl|seg|segmentation|annotations?|anno?)"
_MASK_AFFIX = re.compile(rf"[-_. ]{_MASK_WORD}[-_]?\d*$|^{_MASK_WORD}[-_. ]", re.IGNORECASE)
_PLAIN_MASK_SUFFIX = re.compile(r"[-_]mask[-_]?\d*$", re.IGNORECASE)
MIN_FLAT_FRACTION = 0.8
MAX_VALUE_COUNT = 8


def get_image_stems(mask: Path) -> list[str]:
    """Return the lowercase stems that the image of `mask` can have, the most literal one first."""
    stem = mask.stem.lower()
    stems = [stem, _PLAIN_MASK_SUFFIX.sub("", stem), _MASK_AFFIX.sub("", stem, count=1)]
    stems += [name.rpartition(".")[0] for name in stems if has_image_suffix(Path(name))]  # a.jpg.png
    return list(dict.fromkeys(stems))


def is_unmatched_mask(path: Path, pixels: np.ndarray) -> bool:
    """Return whether a file that was listed as a photo has both the name and the few values of a mask."""
    return bool(_MASK_AFFIX.search(path.stem) and np.count_nonzero(np.bincount(pixels.ravel())) <= MAX_VALUE_COUNT)


def _is_mask_like(pixels: np.ndarray) -> bool:
    """Return whether `pixels` consist of a few flat regions, with at most thin transitions between them."""
    values = np.atleast_3d(pixels).max(axis=2)
    is_flat = (values[1:, 1:] == values[:-1, 1:]) & (values[1:, 1:] == values[1:, :-1])
    flat_counts = np.sort(np.bincount(values[1:, 1:][is_flat]))
    return bool(flat_counts[-MAX_VALUE_COUNT:].sum() > MIN_FLAT_FRACTION * is_flat.size)


def separate_masks(files: list[Path], directory: Path) -> tuple[list[Path], list[Path]]:
    """Split `files`, which are below `directory`, into photos and masks."""
    masks = {file for file in files if any(name in MASK_NAMES for name in get_directory_names(file, directory))}
    files_by_stem = defaultdict(list)
    for file in files:
        files_by_stem[file.parent, file.stem.lower()].append(file)
    for file in files:
        related_files = [other for stem in get_image_stems(file) for other in files_by_stem[file.parent, stem]]
        if file not in masks and _is_sidecar(file, [other for other in related_files if other != file]):
            masks.add(file)
    return [file for file in files if file not in masks], sorted(masks)


def _is_sidecar(file: Path, related_files: list[Path]) -> bool:
    """`a_mask.png` is a mask only beside an image `a`. The pixels decide for `a_label.png`, and for `a.png`."""
    if not related_files:
        return False
    has_longer_stem = any(len(other.stem) < len(file.stem) for other in related_files)
    if has_longer_stem and _PLAIN_MASK_SUFFIX.search(file.stem):
        return True
    return _has_mask_pixels(file) and (has_longer_stem or not all(map(_has_mask_pixels, related_files)))


def _has_mask_pixels(path: Path) -> bool:
    try:
        return _is_mask_like(decode_image(path))
    except UserError:
        return False  # validation reports it, with all other unusable images
