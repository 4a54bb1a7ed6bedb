"""Masks and overlays of `predict`."""

import errno
import hashlib
import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from distill.deployment.production.frames import Frame
from distill.inference.inputs import capture_image
from distill.inference.prediction import Prediction
from distill.reports.visualization import draw_heat_map
from shards.images import ValueRange, to_rgb, write_png


@dataclass(frozen=True)
class ImageWriter:
    """Writes masks and overlays. Their paths mirror those below `input_root`, so that equal names do not collide."""

    input_root: Path
    output_directory: Path
    overlays: bool
    masks: bool

    def write(self, frame: Frame, prediction: Prediction, value_range: ValueRange) -> Prediction:
        """Return `prediction`, with a further warning if the file system rejects the length of an output path."""
        try:
            if self.overlays:
                image = to_rgb(capture_image(frame.open_content()).decode(), value_range, prediction.size)
                write_png(self._get_output_path("overlays", frame), draw_heat_map(image, prediction))
            if self.masks:
                write_png(self._get_output_path("masks", frame), prediction.mask.astype(np.uint8) * 255)
        except OSError as error:
            if error.errno != errno.ENAMETOOLONG:
                raise
            warning = f"has no overlay or mask, because its path below {self.output_directory} is too long."
            return replace(prediction, warnings=(*prediction.warnings, f"{frame.name}: {warning}"))
        return prediction

    def _get_output_path(self, subdirectory: str, frame: Frame) -> Path:
        file = Path(frame.path)
        parent = file.parent.resolve()
        root = self.input_root if parent.is_relative_to(self.input_root) else parent.anchor  # a link may leave the root
        directory = self.output_directory / subdirectory / parent.relative_to(root)
        if frame.index is not None:
            return directory / file.name / f"{frame.index:06d}.png"
        return directory / _get_png_name(file.name, os.pathconf(self.output_directory, "PC_NAME_MAX"))


def _get_png_name(name: str, max_byte_count: int) -> str:
    """Append `.png`. If the result is too long, a hash of `name` replaces its end."""
    encoded_name = os.fsencode(name)
    if len(encoded_name) + len(".png") <= max_byte_count:
        return f"{name}.png"
    suffix = f"-{hashlib.sha256(encoded_name).hexdigest()[:16]}.png"
    return encoded_name[: max_byte_count - len(suffix)].decode(errors="ignore") + suffix
