import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from distill.evaluation.results import SplitResults
from distill.inference.threshold import Calibration
from distill.reports.tables import describe_contradictions
from shards.geometry import Geometry
from tests.distill.evaluation.support import make_record


def make_calibration(threshold):
    return Calibration(threshold=threshold, requested_rate=0.05, supported_rate=0.05, images=19)


def test_defects_without_a_mask_or_outside_the_crop_count_as_defects():
    accumulator, geometry = SplitAccumulator(torch.device("cpu")), Geometry((8, 8), crop=0.5)
    corner_mask = np.zeros((16, 16), bool)
    corner_mask[0, 0] = True
    for label, domain, score, mask in [("good", "a", 1, None), ("dent", "a", 0, None), ("chip", "b", 2, corner_mask)]:
        truth = GroundTruth.from_mask(make_record(label, domain=domain), mask, geometry)
        accumulator.add_image(torch.tensor(score), torch.rand(8, 8), truth)
    results = accumulator.get_results()
    summary = results.summarize(make_calibration(1.5))
    assert (summary["defective"], summary["cropped_away"], summary["image_auroc"]) == (2, 1, 0.5)
    assert summary["pixel_auroc"] is None and results.sum_histograms().counts.sum() == 2 * 64
    assert {name: metrics["image_auroc"] for name, metrics in summary["by_defect"].items()} == {"chip": 1, "dent": 0}
    assert {name: metrics["miss_rate"] for name, metrics in summary["by_domain"].items()} == {"a": 1, "b": 0}


def test_pooled_metrics_use_the_threshold_and_the_good_images_of_each_category():
    scores = {"nut": {"good": 1, "dent": 3, "chip": 3}, "bolt": {"good": 10, "dent": 30}}
    results = SplitResults(
        [(make_record(label, category), score) for category in scores for label, score in scores[category].items()]
    )
    summary = results.summarize(Calibration.combine({"nut": make_calibration(2), "bolt": make_calibration(20)}))
    assert (summary["false_alarm_rate"], summary["miss_rate"]) == (0, 0)
    by_defect = {name: (metrics["image_auroc"], metrics["good"]) for name, metrics in summary["by_defect"].items()}
    assert by_defect == {"chip": (1, 1), "nut/dent": (1, 1), "bolt/dent": (1, 1)}
    assert {name: metrics["image_auroc"] for name, metrics in summary["by_category"].items()} == {"nut": 1, "bolt": 1}


@pytest.mark.parametrize(
    ("rejected_count", "part_count", "is_contradicted"), [(0, 5, False), (1, 5, False), (8, 50, True)]
)
def test_false_alarm_interval_counts_parts(rejected_count, part_count, is_contradicted):
    shots = [
        (make_record(group=f"part-{index // 10}"), index // 10 < rejected_count) for index in range(10 * part_count)
    ]
    summary = SplitResults([(record, float(score)) for record, score in shots]).summarize(make_calibration(0.5))
    expected = binomtest(rejected_count, part_count).proportion_ci()
    assert summary["intervals"]["false_alarm_rate"] == pytest.approx([expected.low, expected.high])
    assert summary["contradicts_stated_rate"] is is_contradicted
    assert ["5.0%: 16.0%" in line for line in describe_contradictions(summary)] == [True] * is_contradicted
