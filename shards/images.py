"""Listing, decoding and encoding of image files, for packing, training and prediction."""

import hashlib
import io
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from shards.errors import UserError
from shards.files import is_output_directory, name_io_errors
from shards.value_range import FULL_RANGE as FULL_RANGE
from shards.value_range import ValueRange, check_pixels_in_range, to_uint8
from shards.value_range import check_value_range as check_value_range
from shards.value_range import choose_white_level as choose_white_level

type Source = Path | bytes

COMMON_SUFFIXES = {".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".tif", ".tiff", ".webp"}
RARE_SUFFIXES = {".apng", ".jpe", ".jif", ".jfi", ".pjp", ".pjpeg", ".mpo", ".dib"}
SUFFIXES = COMMON_SUFFIXES | RARE_SUFFIXES
# Unsupported formats. They are listed too, so that such an image is reported.
OTHER_SUFFIXES = {".gif", ".heic", ".heif", ".avif", ".jp2", ".jxl", ".pgm", ".ppm"}
FORMATS = ("PNG", "JPEG", "BMP", "DIB", "TIFF", "WEBP")
MAX_PIXELS = 80_000_000

# MAX_PIXELS is below Pillow's limit.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_ignored_name(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir")


def get_natural_sort_key(path: object) -> list[str | int]:
    """Return a key that sorts frame 9 before frame 10."""
    tokens = re.split(r"([0-9]+)", str(path))
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)]


def walk_images(directory: Path) -> Iterator[Path]:
    """Yield the images below `directory` in natural order, skipping the output directories of commands.

    A dead link is yielded whatever its name, so that reading it reports it.
    """

    def raise_error(error: OSError) -> None:
        raise error

    for parent, directory_names, file_names in os.walk(directory, followlinks=True, onerror=raise_error):
        searched_names = (name for name in directory_names if _is_searched(Path(parent, name)))
        directory_names[:] = sorted(searched_names, key=get_natural_sort_key)
        for name in sorted(file_names, key=get_natural_sort_key):
            path = Path(parent, name)
            if not is_ignored_name(name) and (_has_image_suffix(path) or _is_dead_link(path)):
                yield path


def _is_searched(directory: Path) -> bool:
    is_link_cycle = directory.parent.resolve().is_relative_to(directory.resolve())
    return not (is_ignored_name(directory.name) or is_link_cycle or is_output_directory(directory))


def _has_image_suffix(path: Path) -> bool:
    suffix = path.suffix.lower()
    return suffix in SUFFIXES or suffix in OTHER_SUFFIXES


def _is_dead_link(path: Path) -> bool:
    return path.is_symlink() and not path.exists()


@contextmanager
def translate_decode_errors(name: object) -> Iterator[None]:
    """Convert the exceptions of decoders to a `UserError` that starts with `name`."""
    try:
        yield
    except Image.DecompressionBombError:
        raise UserError(f"{name}: larger than the limit of {MAX_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise UserError(f"{name}: not a PNG, JPEG, BMP, TIFF or WebP image.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, cv2.error) as error:
        cause = getattr(error, "strerror", None) or f"unusable image ({error})"
        raise UserError(f"{name}: {cause}.") from None


@contextmanager
def open_image(source: Source) -> Iterator[Image.Image]:
    name, file = (source, source) if isinstance(source, Path) else ("image", io.BytesIO(source))
    with translate_decode_errors(name), Image.open(file, formats=FORMATS) as image:
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield image


def decode_image(source: Source) -> np.ndarray:
    """Return the upright pixels, (H, W) or (H, W, 3), as uint8, or as uint16 for a 16-bit file."""
    with open_image(source) as image:
        if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
            raise ValueError("it has several pages; save one per file")
        if image.format in ("PNG", "TIFF") and _is_16_bit_color(image):
            return _decode_16_bit_color(source)
        return get_pixels(image)


def _is_16_bit_color(image: Image.Image) -> bool:
    return image.mode in ("RGB", "RGBA") and any(";16" in str(tile.args) for tile in getattr(image, "tile", ()))


def _decode_16_bit_color(source: Source) -> np.ndarray:
    """Decode with OpenCV, because Pillow drops the low byte."""
    content = source.read_bytes() if isinstance(source, Path) else source
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
    if pixels is None:
        raise ValueError("its 16-bit data is incomplete")
    return pixels[..., ::-1]


def get_pixels(image: Image.Image) -> np.ndarray:
    """Like `decode_image`, for an image that is already open."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        pixels = np.asarray(image)
        if image.mode == "F" or pixels.min() < 0 or pixels.max() > FULL_RANGE:
            raise ValueError("only 8- and 16-bit integer pixels are supported")
        return pixels.astype(np.uint16)
    return np.asarray(image if image.mode in ("L", "RGB") else image.convert("RGB"))


def to_rgb(
    pixels: np.ndarray, value_range: ValueRange, size: tuple[int, int] | None = None, clip: bool = False
) -> np.ndarray:
    """Return uint8 (H, W, 3), resized to `size` (height, width). `value_range` applies to uint16 `pixels`.

    An image outside `value_range` raises `UserError`, unless `clip` is true.
    """
    if pixels.dtype != np.uint8:
        if not clip:
            check_pixels_in_range(pixels, value_range)
        pixels = to_uint8(pixels, value_range)
    if size and size != pixels.shape[:2]:
        pixels = np.asarray(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BILINEAR))
    return _to_three_channels(pixels)


def _to_three_channels(pixels: np.ndarray) -> np.ndarray:
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def hash_pixels(pixels: np.ndarray) -> str:
    """Return a digest of `pixels`, which depends on neither the file name nor the lossless format."""
    rgb_pixels = _to_three_channels(pixels)
    digest = hashlib.sha256(repr(rgb_pixels.shape).encode())
    digest.update(np.ascontiguousarray(rgb_pixels).data)
    return digest.hexdigest()[:16]


def encode_png(pixels: np.ndarray) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=3)
    return encoded.getvalue()


def write_png(path: Path, pixels: np.ndarray) -> None:
    """Write `pixels` to `path`, creating its parent directories."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with name_io_errors(path):
        path.write_bytes(encode_png(pixels))
