"""Conversion of the image types that the Python API accepts to pixels."""

import io
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from shards.errors import UserError
from shards.images import decode_image, get_pixels, translate_decode_errors

type AnyImage = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | np.ndarray | Any  # or a torch tensor

UNNAMED = "image"  # the name that `decode_image` gives to bytes
CHANNEL_COUNTS = (1, 3, 4)


@dataclass(frozen=True)
class CapturedImage:
    """An input that shares no memory with the caller's object, so that another thread can decode it later."""

    path: str | None
    content: Path | bytes | np.ndarray
    is_rescaled: bool = False  # from floats to uint8

    @property
    def name(self) -> str:
        return self.path or UNNAMED

    def decode(self) -> np.ndarray:
        """Return upright pixels, (H, W) or (H, W, 3), as uint8 or uint16."""
        if isinstance(self.content, np.ndarray):
            return self.content
        if isinstance(self.content, Path):
            return decode_image(self.content)
        try:
            return decode_image(self.content)
        except UserError as error:
            raise UserError(self.name + str(error).removeprefix(UNNAMED)) from None


def capture_image(image: Any, read_path: bool = False) -> CapturedImage:
    """Copy `image`, which the caller may then overwrite. A path is read only if `read_path` is true."""
    path = _get_path(image)
    with translate_decode_errors(path or UNNAMED):
        if isinstance(image, str | os.PathLike):
            return CapturedImage(path, Path(image).read_bytes() if read_path else Path(image))
        if isinstance(image, Image.Image):
            return CapturedImage(path, get_pixels(image))
        if _is_encoded(image):
            return CapturedImage(path, bytes(image))
        if hasattr(image, "read"):
            return CapturedImage(path, _read_file(image))
        return CapturedImage(path, _copy_array(image), is_rescaled="float" in str(getattr(image, "dtype", "")))


def require_iterable_of_images(images: Any) -> None:
    """Raise `UserError` if `images` is one image. Iteration would yield its characters, bytes, lines or rows."""
    if isinstance(images, str | os.PathLike | Image.Image) or _is_encoded(images) or hasattr(images, "read"):
        raise UserError(
            f"predict_many takes an iterable of images, but got one {type(images).__name__}. "
            "Use predict(image) or predict_many([image])."
        )
    shape = tuple(getattr(images, "shape", ()))
    if len(shape) == 2 or (len(shape) == 3 and (shape[0] in CHANNEL_COUNTS or shape[2] in CHANNEL_COUNTS)):
        raise UserError(
            f"predict_many takes an iterable of images, but an array of shape {shape} can be one image. "
            "Use predict(image), or predict_many(list(images)) for a stack of grayscale images."
        )


def _is_encoded(image: AnyImage) -> bool:
    return isinstance(image, bytes | bytearray) or (isinstance(image, memoryview) and image.ndim == 1)


def _get_path(image: AnyImage) -> str | None:
    if isinstance(image, str | os.PathLike):
        return os.fsdecode(image)
    path = getattr(image, "filename" if isinstance(image, Image.Image) else "name", None)
    return path if path and isinstance(path, str) else None


def _read_file(file: BinaryIO) -> bytes:
    """Read from the start, as Pillow does: a buffer that was just written is positioned at its end."""
    if isinstance(file, io.TextIOBase):
        raise ValueError("the file is open in text mode; open it with mode 'rb'")
    if hasattr(file, "seekable") and file.seekable():
        file.seek(0)
    return bytes(file.read())


def _copy_array(image: Any) -> np.ndarray:
    if hasattr(image, "detach"):  # a torch tensor; NumPy has no bfloat16
        image = (image.float() if image.is_floating_point() else image).detach().cpu().numpy()
    pixels = np.asarray(image)
    if pixels.ndim == 3 and pixels.shape[0] in CHANNEL_COUNTS and pixels.shape[2] > max(CHANNEL_COUNTS):
        pixels = pixels.transpose(1, 2, 0)
    has_channel_axis = pixels.ndim == 3 and pixels.shape[2] in CHANNEL_COUNTS
    if not pixels.size or not (pixels.ndim == 2 or has_channel_axis):
        raise UserError(f"An image must have the shape (H, W), (H, W, C) or (C, H, W) (got {pixels.shape}).")
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        pixels = np.rint(pixels * 255).astype(np.uint8)
    if pixels.dtype not in (np.uint8, np.uint16):
        raise UserError(f"Pixels must be uint8, uint16, or floats from 0 to 1 (got {pixels.dtype}).")
    if has_channel_axis:
        pixels = pixels[..., 0] if pixels.shape[2] == 1 else pixels[..., :3]
    return pixels.copy()
