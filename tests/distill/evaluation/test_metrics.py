import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from sklearn import metrics as sklearn_metrics

from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from distill.evaluation.curves import CURVE_RATES, sample_curves
from distill.evaluation.metrics import compute_image_metrics, compute_margin
from distill.inference.threshold import Calibration
from shards.geometry import Geometry
from tests.distill.evaluation.support import make_record

SCORE_ARRAYS = st.lists(st.integers(0, 12), min_size=1, max_size=30).map(np.array)


def compute_reference_best_f1(labels, scores):
    precision, recall, _ = sklearn_metrics.precision_recall_curve(labels, scores)
    return (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max()


@given(SCORE_ARRAYS, SCORE_ARRAYS, st.integers(0, 12))
def test_image_metrics_match_scikit_learn(good_scores, defect_scores, threshold):
    labels, scores = np.array([0] * len(good_scores) + [1] * len(defect_scores)), np.r_[good_scores, defect_scores]
    is_rejected = scores > threshold
    assert compute_image_metrics(scores, labels == 0, is_rejected) == pytest.approx(
        {
            "image_auroc": sklearn_metrics.roc_auc_score(labels, scores),
            "image_f1": sklearn_metrics.f1_score(labels, is_rejected),
            "image_accuracy": sklearn_metrics.accuracy_score(labels, is_rejected),
            "false_alarm_rate": 1 - sklearn_metrics.recall_score(labels, is_rejected, pos_label=0),
            "miss_rate": 1 - sklearn_metrics.recall_score(labels, is_rejected),
            "image_ap": sklearn_metrics.average_precision_score(labels, scores),
            "image_f1_max": compute_reference_best_f1(labels, scores),
        }
    )


def compute_reference_aupro(maps, masks):
    regions = []
    for anomaly_map, mask in zip(maps, masks):
        labels, count = ndimage.label(mask, np.ones((3, 3)))
        regions += [anomaly_map[labels == label] for label in range(1, count + 1)]
    thresholds = np.r_[np.inf, np.unique(maps)[::-1]][:, None]
    fpr = (maps[~masks] >= thresholds).mean(1)
    overlap = np.mean([(region >= thresholds).mean(1) for region in regions], axis=0)
    return np.interp(np.linspace(0, 0.3, 100_001), fpr, overlap).mean()


def accumulate_maps(maps, masks):
    accumulator = SplitAccumulator(torch.device("cpu"))
    for anomaly_map, mask in zip(torch.tensor(maps), masks):
        truth = GroundTruth.from_mask(make_record("dent"), mask, Geometry(anomaly_map.shape))
        accumulator.add_image(anomaly_map.max(), anomaly_map, truth)
    return accumulator.get_results()


def compute_pixel_metrics(maps, masks):
    return accumulate_maps(maps, masks).sum_histograms().compute_metrics()


@given(st.integers(0, 1000), st.floats(0, 3), st.sampled_from([1, 10, 100]))
def test_pixel_metrics_match_reference_implementations(seed, defect_offset, scale):
    rng = np.random.default_rng(seed)
    masks = ndimage.binary_dilation(rng.random((4, 20, 20)) < 0.02, np.ones((1, 2, 2)))
    masks[0], masks[1, 0, 0] = False, True
    maps = ((rng.normal(size=masks.shape) + defect_offset * masks) * scale).astype(np.float32)
    actual = compute_pixel_metrics(maps, masks)
    assert actual["pixel_auroc"] == pytest.approx(sklearn_metrics.roc_auc_score(masks.ravel(), maps.ravel()), abs=1e-4)
    assert actual["aupro"] == pytest.approx(compute_reference_aupro(maps, masks), abs=3e-4)


@pytest.mark.parametrize("threshold", [-1.0, 0.7, 4.0])
def test_precision_metrics_and_curves_match_scikit_learn(threshold):
    rng = np.random.default_rng(0)
    masks = rng.random((4, 40, 40)) < 0.1
    maps = (2 * rng.normal(size=masks.shape) + 3 * masks).astype(np.float32)
    results, labels, scores = accumulate_maps(maps, masks), masks.ravel(), maps.ravel()
    actual = results.compute_metrics(Calibration(threshold=threshold, requested_rate=0.1, supported_rate=0.1, images=9))
    precision, recall, thresholds = sklearn_metrics.precision_recall_curve(labels, scores)
    best_threshold = thresholds[np.argmax((precision * recall / (precision + recall + 1e-12))[:-1])]
    expected = {
        "pixel_ap": sklearn_metrics.average_precision_score(labels, scores),
        "pixel_f1_max": sklearn_metrics.f1_score(labels, scores >= best_threshold),
        "pixel_iou_max": sklearn_metrics.jaccard_score(labels, scores >= best_threshold),
        "pixel_iou": sklearn_metrics.jaccard_score(labels, scores > threshold),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=1e-3)

    curves = sample_curves(scores, ~labels, results.sum_histograms())
    fpr, tpr, _ = sklearn_metrics.roc_curve(labels, scores)
    assert curves["roc"] == pytest.approx(np.interp(CURVE_RATES["roc"], fpr, tpr), abs=1e-4)
    assert np.mean(curves["pro"]) == pytest.approx(actual["aupro"], abs=5e-3)


@pytest.mark.parametrize("size", [(150, 211), (48, 40)])
def test_maps_are_resized_as_in_prediction(size):
    rng = np.random.default_rng(0)
    maps, masks = rng.normal(size=(3, 64, 64)).astype(np.float32), rng.random((3, *size)) < 0.1
    resized_maps = np.stack([cv2.resize(anomaly_map, size[::-1]) for anomaly_map in maps])
    assert compute_pixel_metrics(maps, masks) == pytest.approx(compute_pixel_metrics(resized_maps, masks), abs=1e-5)


def test_accumulation_reads_nothing_from_the_device():
    """A meta tensor has no values, so a host read or a data-dependent shape would raise."""
    accumulator, anomaly_map = SplitAccumulator(torch.device("meta")), torch.empty(8, 8, device="meta")
    accumulator.add_image(anomaly_map.max(), anomaly_map, GroundTruth.from_mask(make_record(), None, Geometry((8, 8))))
    assert [counts.is_meta for counts in accumulator.counts_by_group.values()] == [True]


def test_margin_grows_after_auroc_saturates():
    scores = np.arange(10.0)
    assert 0.5 < compute_margin(scores, scores + 20) < compute_margin(scores, scores + 40) < 1
