"""The report of `distill predict`. It imports no torch, and its memory does not grow with the log."""

import hashlib
import heapq
import re
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self

from distill.inference.drift import WARNING_PREFIX, DriftMonitor
from distill.inference.metadata import ModelMetadata
from distill.inference.prediction import INPUT_FAULTS, Prediction
from distill.reports.gallery import MAX_PREVIEW_COUNT, GalleryItem, get_product_name
from distill.reports.pages import write_page
from distill.reports.preview_store import CHANGED_FILE_REASON, PreviewStore
from distill.reports.previews import LARGE_PIXELS, encode_thumbnail

type LogRow = Mapping[str, Any]

OUTCOMES = {"good": "passed", "defect": "rejected", "error": "error"}
LARGE_COUNT = 250  # of the latest passed images, and again of the others
MAX_REFRESH_TIME_FRACTION = 0.05
DRIFT = WARNING_PREFIX.removesuffix(": ")
_WARNING_TYPE = re.compile(rf"(?:^|\s)({'|'.join([*INPUT_FAULTS, DRIFT])}): ")


@dataclass(slots=True)
class Entry:
    index: int  # in the log
    key: str  # of its preview
    path: str
    sha256: str
    time: str
    verdict: str
    score: float | None
    threshold: float | None
    warnings: str
    large_thumbnail: str | None = None

    @classmethod
    def from_row(cls, index: int, row: LogRow) -> Self:
        path = str(row["path"]).removeprefix("./")  # which a CSV log puts before a path that looks like a formula
        sha256, timestamp = row["sha256"] or "", row["time"]
        key = hashlib.sha256(ascii((path, sha256, timestamp)).encode()).hexdigest()[:32]
        score, threshold = (None if row[name] in (None, "") else float(row[name]) for name in ("score", "threshold"))
        return cls(index, key, path, sha256, timestamp, row["verdict"], score, threshold, row["warnings"] or "")

    @property
    def warning_types(self) -> list[str]:
        if self.verdict == "error" or not self.warnings:
            return []
        return sorted(set(_WARNING_TYPE.findall(self.warnings))) or ["other"]


class PredictionReport:
    """Counts every row of a log, and lists MAX_PREVIEW_COUNT of them in `directory`/report.html.

    `logged_rows` are the rows that an earlier process wrote. `model_path` names the product of an export.
    """

    def __init__(
        self, directory: Path, metadata: ModelMetadata, logged_rows: Iterable[LogRow] = (), model_path: Path = Path()
    ) -> None:
        self.path, self.metadata = directory / "report.html", metadata
        self._product = get_product_name(metadata, metadata.calibration.by_category, model_path.stem or "Parts")
        self._previews = PreviewStore(directory / ".previews")
        self._passed_entries: deque[Entry] = deque()
        self._other_entries: deque[Entry] = deque()
        self._verdict_counts: Counter[str] = Counter()
        self._warning_counts: Counter[str] = Counter()
        self._id_counts: Counter[tuple[str, str]] = Counter()  # by model id and calibration id
        self._last_drift: Entry | None = None
        self._dates: list[date] = []  # of the first and the last row
        self._written_row_count: int | None = None
        self._next_refresh_time = 0.0
        for row in logged_rows:
            self._append_entry(row)
            self._evict_entry()
        self._previews.remove_all_except({entry.key for entry in self._iterate_entries()})

    def add(self, row: LogRow, prediction: Prediction | None, is_video_frame: bool = False) -> None:
        """Add a row of the log. `prediction` is None if its verdict is `error`."""
        entry = self._append_entry(row)
        if prediction is not None:
            self._previews.write(entry.key, None if is_video_frame else Path(entry.path), prediction)
            if prediction.canvas is not None:
                entry.large_thumbnail = encode_thumbnail(prediction.canvas, LARGE_PIXELS)
        if evicted_entry := self._evict_entry():
            self._previews.remove(evicted_entry.key)

    def refresh(self) -> None:
        """Write the page if it is outdated, but so seldom that writing takes MAX_REFRESH_TIME_FRACTION of the time."""
        started_at = time.monotonic()
        if self._written_row_count != self._verdict_counts.total() and started_at >= self._next_refresh_time:
            self.write()
            self._next_refresh_time = started_at + (time.monotonic() - started_at) / MAX_REFRESH_TIME_FRACTION

    def write(self) -> Path:
        write_page(
            self.path,
            "predictions.html",
            product=self._product,
            date=" to ".join(dict.fromkeys(map(str, self._dates or [date.today()]))),
            written_at=f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S %Z}",
            has_ignore_mask=bool(self.metadata.geometry.ignore_mask),
            is_demo=self.metadata.is_demo,
            calibration=self.metadata.calibration,
            verdict_counts=self._verdict_counts,
            warning_counts=self._warning_counts,
            id_counts=self._id_counts,
            input_faults=INPUT_FAULTS,
            last_drift=self._last_drift,
            drift_description=DriftMonitor(self.metadata.calibration).describe(),
            max_preview_count=MAX_PREVIEW_COUNT,
            items=self._iterate_items(),
            charts={},
            config=None,
        )
        self._written_row_count = self._verdict_counts.total()
        return self.path

    def remove_previews(self) -> None:
        """Delete the previews, which only a later `write` needs."""
        self._previews.clear()

    def _append_entry(self, row: LogRow) -> Entry:
        entry = Entry.from_row(self._verdict_counts.total(), row)
        self._verdict_counts[entry.verdict] += 1
        self._warning_counts.update(entry.warning_types)
        self._id_counts[row["model_id"] or "", row["calibration_id"] or ""] += 1
        if DRIFT in entry.warning_types:
            self._last_drift = entry
        local_date = datetime.fromisoformat(entry.time).astimezone().date()
        self._dates = [*self._dates[:1], local_date]
        entries = self._passed_entries if entry.verdict == "good" else self._other_entries
        entries.append(entry)
        if len(entries) > LARGE_COUNT:
            entries[-LARGE_COUNT - 1].large_thumbnail = None
        return entry

    def _evict_entry(self) -> Entry | None:
        """Past the limit, remove the oldest entry of the longer queue, so that rare rejects stay listed longest."""
        if len(self._passed_entries) + len(self._other_entries) <= MAX_PREVIEW_COUNT:
            return None
        return max(self._passed_entries, self._other_entries, key=len).popleft()

    def _iterate_entries(self) -> Iterator[Entry]:
        return iter(heapq.merge(self._passed_entries, self._other_entries, key=lambda entry: entry.index))

    def _iterate_items(self) -> Iterator[GalleryItem]:
        latest_hashes = {entry.path: entry.sha256 for entry in self._iterate_entries()}
        for entry in self._iterate_entries():
            item = GalleryItem(
                name=entry.path,
                outcome=OUTCOMES[entry.verdict],
                verdict=entry.verdict,
                score=entry.score,
                threshold=entry.threshold,
                time=entry.time,
                warnings=entry.warnings,
                warning_types=entry.warning_types,
            )
            if entry.verdict == "error":
                item["unmarkable_reason"] = "it could not be scored"
            else:
                item |= self._previews.read(entry.key)
            if entry.large_thumbnail:
                item["thumbnail"] = entry.large_thumbnail
            if latest_hashes[entry.path] != entry.sha256 and item.pop("file", ""):
                item["unmarkable_reason"] = CHANGED_FILE_REASON
            yield item
