"""The scores of a split, and the metrics that are computed from them."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from distill.evaluation.curves import sample_curves
from distill.evaluation.input_faults import find_split_faults
from distill.evaluation.intervals import compute_image_intervals, compute_pixel_intervals
from distill.evaluation.metrics import (
    METRIC_NAMES,
    PRECISION_METRIC_NAMES,
    Metrics,
    PixelHistogram,
    compute_image_auroc,
    compute_image_metrics,
    compute_margin,
    compute_pixel_iou,
)
from distill.inference.input_checks import Faults
from distill.inference.serialization import SavedModel
from distill.inference.threshold import Calibration
from distill.runs import FORMAT
from shards.dataset import Record, ShardDataset
from shards.samples import GOOD


class GroupKey(NamedTuple):
    label: str
    category: str
    domain: str

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(record.label, record.category, record.domain)


@dataclass
class SplitResults:
    scored: list[tuple[Record, float]] = field(default_factory=list)
    histograms_by_group: dict[GroupKey, PixelHistogram] = field(default_factory=dict)
    histograms_by_block: dict[int, PixelHistogram] = field(default_factory=dict)  # for the jackknife
    cropped_away_count: int = 0
    maps: dict[str, np.ndarray] = field(default_factory=dict)  # small anomaly maps for the report, by record name
    input_faults: dict[str, Faults] = field(default_factory=dict)  # by record name; each rejects its image

    @classmethod
    def merge(cls, all_results: list[SplitResults]) -> Self:
        merged = cls(cropped_away_count=sum(results.cropped_away_count for results in all_results))
        for results in all_results:
            merged.scored += results.scored
            merged.maps |= results.maps
            merged.input_faults |= results.input_faults
            for group, histogram in results.histograms_by_group.items():
                merged.histograms_by_group.setdefault(group, PixelHistogram()).counts += histogram.counts
            for block, histogram in results.histograms_by_block.items():
                merged.histograms_by_block.setdefault(block, PixelHistogram()).counts += histogram.counts
        merged.scored.sort(key=lambda pair: (pair[0].shard, pair[0].image[0]))
        return merged

    def select(self, predicate: Callable[[GroupKey], bool]) -> SplitResults:
        """Return the results of the groups that satisfy `predicate`, without jackknife blocks."""
        scored = [(record, score) for record, score in self.scored if predicate(GroupKey.from_record(record))]
        histograms = {group: histogram for group, histogram in self.histograms_by_group.items() if predicate(group)}
        return SplitResults(scored, histograms, maps=self.maps, input_faults=self.input_faults)

    def split_by(self, attribute: str) -> dict[str, SplitResults]:
        """Return the results for each value of the `GroupKey` field `attribute`."""

        def select_value(value: str) -> SplitResults:
            return self.select(lambda group: getattr(group, attribute) == value)

        values = {getattr(record, attribute) for record, _ in self.scored}
        return {value: select_value(value) for value in sorted(values)}

    @property
    def scores(self) -> np.ndarray:
        return np.array([score for _, score in self.scored])

    @property
    def is_good(self) -> np.ndarray:
        return np.array([record.is_good for record, _ in self.scored], bool)

    def get_scores(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of the good images, and those of the defective images."""
        return self.scores[self.is_good], self.scores[~self.is_good]

    def get_verdicts(self, calibration: Calibration) -> np.ndarray:
        """Return whether each image is rejected, by the threshold of its category or for an input fault."""
        verdicts = [
            calibration.is_defect(score, record.category) or record.name in self.input_faults
            for record, score in self.scored
        ]
        return np.array(verdicts, bool)

    def sum_histograms(self) -> PixelHistogram:
        return PixelHistogram.sum(self.histograms_by_group.values())

    def compute_metrics(self, calibration: Calibration) -> dict[str, Any]:
        is_good = self.is_good
        metrics = compute_image_metrics(self.scores, is_good, self.get_verdicts(calibration))
        histogram = self.sum_histograms()
        metrics |= histogram.compute_metrics() | histogram.compute_precision_metrics()
        metrics["pixel_iou"] = compute_pixel_iou(
            (group_histogram, calibration.get_threshold(group.category))
            for group, group_histogram in self.histograms_by_group.items()
        )
        counts = {"good": int(is_good.sum()), "defective": int((~is_good).sum())}
        return {name: metrics[name] for name in (*METRIC_NAMES, *PRECISION_METRIC_NAMES)} | counts

    def compute_objective(self) -> Metrics:
        """Return what sweeps rank by: the mean of image AUROC and a metric that does not saturate with it."""
        good_scores, defect_scores = self.get_scores()
        metrics = {
            "image_auroc": compute_image_auroc(good_scores, defect_scores),
            **self.sum_histograms().compute_metrics(),
            "margin": compute_margin(good_scores, defect_scores),
        }
        secondary_metric = metrics["margin"] if metrics["aupro"] is None else metrics["aupro"]
        return {"objective": ((metrics["image_auroc"] or 0) + (secondary_metric or 0)) / 2, **metrics}

    def summarize(self, calibration: Calibration) -> dict[str, Any]:
        """Return a split's entry of metrics.json."""
        by_category = self.split_by("category")
        by_domain = self.split_by("domain")
        summary = self._summarize_with_intervals(calibration)
        summary |= {"cropped_away": self.cropped_away_count, "by_category": {}, "by_domain": {}}
        fault_codes = (code for record, _ in self.scored for code in self.input_faults.get(record.name, ()))
        summary["input_faults"] = dict(Counter(fault_codes))
        summary["by_defect"] = _compute_defect_metrics(by_category, calibration)
        if len(by_category) > 1:
            summary["by_category"] = {
                name: results._summarize_with_intervals(calibration) for name, results in by_category.items()
            }
        if len(by_domain) > 1:
            summary["by_domain"] = {name: results.compute_metrics(calibration) for name, results in by_domain.items()}
        return summary

    def _summarize_with_intervals(self, calibration: Calibration) -> dict[str, Any]:
        parts = [record.part for record, _ in self.scored]
        intervals = compute_image_intervals(self.scores, self.is_good, self.get_verdicts(calibration), parts)
        intervals |= compute_pixel_intervals([histogram for _, histogram in sorted(self.histograms_by_block.items())])
        good_records = [record for record, _ in self.scored if record.is_good]
        stated_rates = [calibration.select_category(record.category).stated_rate for record in good_records]
        stated_rate = float(np.mean(np.array(stated_rates))) if stated_rates and None not in stated_rates else None
        return self.compute_metrics(calibration) | {
            "good_parts": len({record.part for record in good_records}),
            "stated_false_alarm_rate": stated_rate,
            "contradicts_stated_rate": stated_rate is not None and intervals["false_alarm_rate"][0] > stated_rate,
            "intervals": intervals,
        }


def _compute_defect_metrics(by_category: dict[str, SplitResults], calibration: Calibration) -> dict[str, Any]:
    """Compare each defect type with the good images of its category. A label of several categories is prefixed."""
    by_label = {category: results.split_by("label") for category, results in by_category.items()}
    category_counts = Counter(label for labels in by_label.values() for label in labels)
    metrics = {}
    for category, results_by_label in by_label.items():
        good_results = results_by_label.pop(GOOD, SplitResults())
        for label, defect_results in results_by_label.items():
            name = label if category_counts[label] == 1 else f"{category}/{label}"
            metrics[name] = SplitResults.merge([good_results, defect_results]).compute_metrics(calibration)
    return metrics


@dataclass
class EvaluationResult:
    model: SavedModel
    dataset: ShardDataset
    val: SplitResults
    test: SplitResults
    notes: list[str] = field(default_factory=list)  # for the user, such as which images were left out
    source_files: dict[str, Path] | None = None  # the image files by record name, if the source is listed already

    def __post_init__(self) -> None:
        for split, results in (("val", self.val), ("test", self.test)):
            results.input_faults = find_split_faults(self.model.metadata, self.dataset, split)

    @property
    def calibration(self) -> Calibration:
        return self.model.metadata.calibration

    @property
    def reported_split(self) -> str:
        return "test" if self.test.scored else "val"

    @property
    def reported_results(self) -> SplitResults:
        return self.test if self.test.scored else self.val

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """The content of metrics.json."""
        is_in_sample = self.dataset.validates_on_training_images and not self.model.scorer.model.supports_holdout
        return {
            "format": FORMAT,
            "generated_data": self.model.metadata.is_demo,
            "data_hash": self.dataset.hash,
            "calibration": self.calibration.summarize(),
            "notes": self.notes,
            "val": self.val.summarize(self.calibration) | {"is_in_sample": is_in_sample},
            "test": self.test.summarize(self.calibration),
            "curves": {
                category: sample_curves(results.scores, results.is_good, results.sum_histograms())
                for category, results in self.test.split_by("category").items()
            },
        }
