"""Identifies the format of an annotation file, and reads it."""

from functools import lru_cache
from pathlib import Path
from typing import Literal

from shards.errors import UserError
from shards.files import read_text
from shards.sources.annotations.base import MAX_BYTES, Annotation
from shards.sources.annotations.coco import read_coco
from shards.sources.annotations.labelme import read_labelme
from shards.sources.annotations.yolo import is_yolo_text, read_yolo

type Format = Literal["labelme", "coco", "yolo"]


def has_annotation_suffix(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".txt")


def identify_format(path: Path) -> Format | None:
    """Return the format of `path`, or None for any other file. A damaged annotation still has its format."""
    if not has_annotation_suffix(path) or not path.is_file():
        return None
    status = path.stat()
    if status.st_size > MAX_BYTES:
        raise UserError(f"{path}: an annotation file may have at most {MAX_BYTES // 2**20} MiB.")
    return _identify_content(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=64)
def _identify_content(path: Path, file_state: tuple[int, ...]) -> Format | None:
    """Cached, because each image of a COCO file asks again. `file_state` invalidates the cache."""
    try:
        text = read_text(path)
    except UserError:
        text = repr(path.read_bytes())  # keeps the JSON keys, so that the reader reports the wrong encoding
    if path.suffix.lower() == ".txt":
        return "yolo" if is_yolo_text(text) else None
    if '"images"' in text and '"file_name"' in text and '"annotations"' in text:
        return "coco"
    return "labelme" if '"shapes"' in text else None


def read_annotation(path: Path, image: Path) -> Annotation:
    """Read the annotation of `image` from the file `path`."""
    match identify_format(path):
        case "labelme":
            return read_labelme(path)
        case "coco":
            return read_coco(path, image)
        case "yolo":
            return read_yolo(path)
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    raise UserError(f"{path}: not a LabelMe, COCO or YOLO annotation.")
