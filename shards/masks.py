"""Decodes mask images and annotations to boolean masks that are aligned with their upright image."""

from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from shards.errors import UserError
from shards.images import choose_white_level, get_pixels, open_image
from shards.sources.annotations.registry import has_annotation_suffix, read_annotation

NOISE_LEVEL = 31  # the largest difference between 8-bit values that compression artifacts explain
MAX_CLASS_ID = 127
MAX_DIM_CLASS_COUNT = 8
MIN_BACKGROUND_FRACTION = 2 / 3  # of the border pixels
VIRIDIS_ZERO = (68, 1, 84)  # matplotlib saves an empty mask in this color
TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


class Frame(Enum):
    """The pixel grid in which a mask was drawn. Some labeling tools ignore an image's EXIF orientation."""

    UPRIGHT = auto()
    STORED = auto()


class UnknownFrameError(UserError):
    """A mask fits both frames of its image, with different results."""


def read_mask(
    paths: Sequence[Path],
    image: Path,
    size: tuple[int, ...],
    any_value: bool = False,
    default_frame: Frame | None = None,
) -> np.ndarray:
    """Return the union of the masks `paths` of `image`, whose upright (height, width) is `size`.

    With `any_value`, every nonzero pixel is a defect. `default_frame` applies to masks that fit both frames.
    """
    union = np.zeros(size, bool)
    for path in paths:
        mask, is_upright = _decode_file(path, image, size, any_value)
        if mask.shape != size:
            mask = _apply_orientation(mask, _read_orientation(image))
        elif not is_upright and mask.any():
            mask = _resolve_frame(mask, path, image, default_frame)
        _check_size(path, mask.shape, image, [size])
        union |= mask
    return union


def detect_frame(path: Path, image: Path, size: tuple[int, ...]) -> Frame | None:
    """Return the frame of the mask `path` if its size shows it, which needs a non-square, transposed `image`."""
    if size[0] == size[1] or _read_orientation(image) not in TRANSPOSING_ORIENTATIONS:
        return None
    mask, is_upright = _decode_file(path, image, size, any_value=True)
    if mask.shape != size:
        return Frame.STORED
    return None if is_upright else Frame.UPRIGHT  # a mask that states its frame is no evidence for the others


def is_empty_mask(path: Path, image: Path, size: tuple[int, ...]) -> bool:
    mask, _ = _decode_file(path, image, size, any_value=False)
    return not mask.any()


def get_border(pixels: np.ndarray) -> np.ndarray:
    return np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])


def _decode_file(path: Path, image: Path, size: tuple[int, ...], any_value: bool) -> tuple[np.ndarray, bool]:
    """Return the boolean mask, and whether the file states that it is upright."""
    if not has_annotation_suffix(path):
        return _decode_mask_image(path, any_value)
    annotation = read_annotation(path, image)
    annotated_size = annotation.size or (size[0], size[1])
    _check_size(path, annotated_size, image, [size, size[::-1]])
    try:
        return annotation.draw(annotated_size), annotation.is_upright
    except (ValueError, UserError) as error:
        raise UserError(f"{path}: invalid annotation of {image.name} ({str(error).rstrip('.')}).") from None


def _check_size(path: Path, size: tuple[int, ...], image: Path, allowed_sizes: list[tuple[int, ...]]) -> None:
    if size not in allowed_sizes:
        height, width = allowed_sizes[0]
        raise UserError(f"{path}: the mask is {size[1]}x{size[0]}, but its image {image} is {width}x{height}.")


def _read_orientation(path: Path) -> int:
    with open_image(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1)


def _apply_orientation(mask: np.ndarray, orientation: int) -> np.ndarray:
    image = Image.fromarray(mask)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def _resolve_frame(mask: np.ndarray, path: Path, image: Path, default_frame: Frame | None) -> np.ndarray:
    """Orient a `mask` that has the size of the upright image."""
    orientation = _read_orientation(image)
    if orientation == 1 or default_frame is Frame.UPRIGHT:
        return mask
    oriented_mask = _apply_orientation(mask, orientation)
    if oriented_mask.shape != mask.shape or np.array_equal(oriented_mask, mask):
        return mask
    if default_frame is Frame.STORED:
        return oriented_mask
    if has_annotation_suffix(path):
        advice = "Remove the image's orientation tag if the stored pixels were annotated, or else save it upright."
    else:
        advice = (
            f"Set the mask's EXIF orientation to {orientation} for the stored pixels, or to 1 for the upright image."
        )
    raise UnknownFrameError(
        f"{path}: {image} has the EXIF orientation {orientation}, and the mask fits both its stored pixels and the "
        f"upright image. {advice}"
    )


def _decode_mask_image(path: Path, any_value: bool) -> tuple[np.ndarray, bool]:
    with open_image(path) as image:
        has_orientation = ExifTags.Base.Orientation in image.getexif()
        pixels = get_pixels(image)
        alpha = None
        if image.has_transparency_data:
            alpha = np.asarray(ImageOps.exif_transpose(image).convert("RGBA"))[..., 3]
    mask = _binarize(pixels, alpha, any_value)
    if mask.all() and not any_value:
        mask = _subtract_background(pixels, path)
    return mask, has_orientation


def _binarize(pixels: np.ndarray, alpha: np.ndarray | None = None, any_value: bool = False) -> np.ndarray:
    is_colored = pixels.ndim == 3 and np.ptp(pixels, axis=2).max() > NOISE_LEVEL
    values = pixels.max(axis=2) if pixels.ndim == 3 else pixels
    if alpha is not None and alpha.min() < alpha.max():
        values = np.minimum(values, alpha) if values.any() else alpha
    max_value = int(values.max())
    if any_value or max_value <= MAX_CLASS_ID:
        return values > 0
    if is_colored:  # a dark color marks a defect just as a bright one does
        return values > NOISE_LEVEL
    midpoint = choose_white_level(max_value) // 2
    return values > (0 if _has_dim_classes(values, midpoint) else midpoint)


def _has_dim_classes(values: np.ndarray, midpoint: int) -> bool:
    """Distinguish flat gray regions (classes 85, 170, 255) from the thin gray edge of an anti-aliased shape."""
    is_dim = (values > 0) & (values <= midpoint)
    if not is_dim.any() or len(np.unique(values[is_dim])) > MAX_DIM_CLASS_COUNT:
        return False
    gradient = cv2.morphologyEx(values, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    return bool((gradient[is_dim] == 0).any())


def _subtract_background(pixels: np.ndarray, path: Path) -> np.ndarray:
    """Decode a mask without black pixels, such as a colormapped one, relative to the color of its border."""
    channels = np.atleast_3d(pixels).astype(np.int32)
    border = get_border(channels)
    background = np.median(border, axis=0).astype(np.int32)
    distances = np.abs(channels - background).max(axis=2)
    tolerance = NOISE_LEVEL if channels.max() > MAX_CLASS_ID else 0
    if distances.max() <= tolerance:  # one color: the whole image is defective
        return np.full(distances.shape, tuple(background) != VIRIDIS_ZERO)
    if (get_border(distances) <= tolerance).mean() < MIN_BACKGROUND_FRACTION:
        raise UserError(f"{path}: the mask has no uniform background. Save it with white defects on black.")
    if tolerance and distances.max() <= MAX_CLASS_ID:  # intensities with low contrast, not class ids
        return distances > distances.max() // 2
    return _binarize(distances.astype(np.uint16))
