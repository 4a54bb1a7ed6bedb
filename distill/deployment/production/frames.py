"""The unit of work of `predict` and `serve`: an image file, a frame of a video, or a request's body."""

import hashlib
import io
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from PIL import Image

from distill.inference.detector import Detector
from distill.inference.prediction import Prediction
from shards.errors import UserError
from shards.images import translate_decode_errors

MAX_IMAGE_FILE_BYTES = 1_000_000_000  # more than an uncompressed 16-bit RGBA image of MAX_PIXELS pixels

type Result = Prediction | UserError


@dataclass(frozen=True)
class Frame:
    """`content` is an encoded image, a decoded frame of a video, or the error of reading either."""

    path: str
    content: bytes | Image.Image | UserError
    sha256: str = ""  # of the whole file
    file_time: str = ""
    index: int | None = None  # in a video
    video_seconds: float | None = None
    is_last_frame: bool | None = None
    warnings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.path if self.index is None else f"{self.path}#frame={self.index}"

    def open_content(self) -> io.BytesIO | Image.Image:
        """Return `content` with the name that `Detector` uses for the category and in messages."""
        assert not isinstance(self.content, UserError)
        if isinstance(self.content, Image.Image):
            self.content.filename = self.name  # type: ignore[attr-defined]
            return self.content
        file = io.BytesIO(self.content)
        file.name = self.name
        return file


def format_time(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="microseconds")


def read_image_file(path: str) -> Frame:
    """Read the file once, so that the hash, the score and the overlay are all of the same bytes."""
    file_time = ""
    try:
        with translate_decode_errors(path):
            status = Path(path).stat()
            file_time = format_time(status.st_mtime)
            if status.st_size > MAX_IMAGE_FILE_BYTES:
                raise UserError(f"{path}: larger than the limit of {MAX_IMAGE_FILE_BYTES:,} bytes for an image.")
            content = Path(path).read_bytes()
    except UserError as error:
        return Frame(path, error, file_time=file_time)
    return Frame(path, content, hashlib.sha256(content).hexdigest(), file_time)


def score_frames(detector: Detector, frames: Iterable[Frame], category: str | None) -> Iterator[tuple[Frame, Result]]:
    """Yield each of `frames` with its result, in order."""
    pending: deque[Frame] = deque()

    def open_contents() -> Iterator[io.BytesIO | Image.Image | bytes]:
        for frame in frames:
            pending.append(frame)
            yield b"" if isinstance(frame.content, UserError) else frame.open_content()  # b"" keeps the order

    for result in detector.predict_many(open_contents(), category):
        frame = pending.popleft()
        yield frame, frame.content if isinstance(frame.content, UserError) else result
