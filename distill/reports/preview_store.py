"""The previews of `predict`'s report on disk, so that memory stays flat and a restart keeps them."""

import json
from collections.abc import Collection
from pathlib import Path

from distill.inference.prediction import Prediction
from distill.reports.gallery import GalleryItem, describe_file
from distill.reports.previews import SMALL_PIXELS, encode_heat_layer, encode_thumbnail
from shards.files import name_io_errors, remove_path

CHANGED_FILE_REASON = "its file was changed or removed after it was scored"


def get_file_version(path: Path) -> list[int] | None:
    """Return the size and modification time of `path`, or None if it cannot be read."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]


class PreviewStore:
    """One JSON file for each key. Unlike a database, this needs no locks, which network file systems may lack."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def write(self, key: str, path: Path | None, prediction: Prediction) -> None:
        """`path` is None for a video frame."""
        height, width = prediction.size
        fields = describe_file(path) if path else GalleryItem(unmarkable_reason="it is a video frame")
        if prediction.canvas is not None:
            fields["aspect_ratio"] = width / height
            fields["thumbnail"] = encode_thumbnail(prediction.canvas, SMALL_PIXELS)
            fields["heat_map"] = encode_heat_layer(
                prediction.canvas_map, prediction.threshold, prediction.geometry.crop
            )
        self.directory.mkdir(exist_ok=True)
        with name_io_errors(self.directory / key):
            (self.directory / key).write_text(json.dumps([fields, get_file_version(path) if path else None]))

    def read(self, key: str) -> GalleryItem:
        try:
            fields, file_version = json.loads((self.directory / key).read_bytes())
        except FileNotFoundError, ValueError:  # deleted, or truncated by a power failure
            return {"unmarkable_reason": "its preview is missing"}
        if "file" in fields and (file_version is None or get_file_version(Path(fields["file"])) != file_version):
            del fields["file"]
            fields["unmarkable_reason"] = CHANGED_FILE_REASON
        return fields

    def remove(self, key: str) -> None:
        (self.directory / key).unlink(missing_ok=True)

    def remove_all_except(self, keys: Collection[str]) -> None:
        for path in self.directory.glob("*"):
            if path.name not in keys:
                path.unlink()

    def clear(self) -> None:
        remove_path(self.directory)
