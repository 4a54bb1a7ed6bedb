"""Decoding of video files with the FFmpeg backend of OpenCV."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import cv2
from PIL import Image

from distill.deployment.production.frames import Frame, format_time
from shards.errors import UserError
from shards.images import MAX_PIXELS, translate_decode_errors

# These containers store a frame count. For the others, OpenCV estimates it from the duration.
COUNTED_SUFFIXES = {".avi", ".mp4", ".m4v", ".mov"}
VIDEO_SUFFIXES = COUNTED_SUFFIXES | {".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv"}
# FFmpeg detects the format from the content, and a playlist format would open other files and URLs.
CAPTURE_OPTIONS = "format_whitelist;avi,mov,matroska,mpeg,mpegts,asf"
FFMPEG_QUIET = "-8"
DURATION_TOLERANCE_SECONDS = 0.25


def is_video(path: str | Path) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def read_video_file(path: str) -> Iterator[Frame]:
    """Yield each frame of the video, and then a frame with an error if the file is unreadable or incomplete."""
    template = Frame(path, b"")
    try:
        with translate_decode_errors(path):
            template = replace(template, file_time=format_time(Path(path).stat().st_mtime))
            with Path(path).open("rb") as file:
                template = replace(template, sha256=hashlib.file_digest(file, "sha256").hexdigest())
                with _open_capture(file, path) as capture:
                    yield from _decode_frames(capture, template)
    except UserError as error:
        yield replace(template, content=error)


@contextmanager
def _open_capture(file: BinaryIO, path: str) -> Iterator[cv2.VideoCapture]:
    os.environ["OPENCV_FFMPEG_CAPTURE_OPTIONS"] = CAPTURE_OPTIONS
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", FFMPEG_QUIET)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    file.seek(0)
    # FFmpeg would interpret a path as a URL or a pattern.
    capture = cv2.VideoCapture(file, cv2.CAP_FFMPEG, [])  # type: ignore[call-overload]
    try:
        if not capture.isOpened():
            raise UserError(f"{path}: not an MP4, MOV, AVI, MKV, WebM, MPEG or WMV video, or an incomplete one.")
        if capture.get(cv2.CAP_PROP_FRAME_WIDTH) * capture.get(cv2.CAP_PROP_FRAME_HEIGHT) > MAX_PIXELS:
            raise Image.DecompressionBombError
        yield capture
    finally:
        capture.release()


def _decode_frames(capture: cv2.VideoCapture, template: Frame) -> Iterator[Frame]:
    """Decode one frame ahead, to mark the last one."""
    frame = _decode_frame(capture, template, 0)
    if frame is None:
        raise UserError(f"{template.path}: no frame could be decoded. It is damaged, or its codec is not supported.")
    frame_count = 1
    while next_frame := _decode_frame(capture, template, frame_count):
        yield frame
        frame, frame_count = next_frame, frame_count + 1

    expected_count = round(capture.get(cv2.CAP_PROP_FRAME_COUNT))
    shortfall = f"only {frame_count} of {expected_count} frames could be decoded."
    duration = expected_count / (capture.get(cv2.CAP_PROP_FPS) or 1)
    ends_early = (frame.video_seconds or 0) + DURATION_TOLERANCE_SECONDS < duration * (1 - 1 / max(expected_count, 1))
    if frame_count >= expected_count:
        yield replace(frame, is_last_frame=True)
    elif ends_early or Path(template.path).suffix.lower() in COUNTED_SUFFIXES:
        yield frame
        raise UserError(f"{template.path}: {shortfall} It is truncated or damaged.")
    else:
        warning = f"{frame.name}: {shortfall} The video is damaged, or its frame rate varies."
        yield replace(frame, is_last_frame=True, warnings=(warning,))


def _decode_frame(capture: cv2.VideoCapture, template: Frame, index: int) -> Frame | None:
    is_decoded, pixels = capture.read()
    if not is_decoded:
        return None
    image = Image.fromarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB))
    seconds = round(capture.get(cv2.CAP_PROP_POS_MSEC) / 1000, 3)
    return replace(template, content=image, index=index, video_seconds=seconds, is_last_frame=False)
