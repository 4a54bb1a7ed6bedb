"""The charts of a run's report."""

from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from distill.evaluation.metrics import MAX_FPR, PixelHistogram
from distill.reports.html import BLUE, RED, Charts

CURVE_POINT_COUNT = 400
HISTOGRAM_BIN_COUNT = 40


def draw_score_histogram(
    charts: Charts, good_scores: np.ndarray, defect_scores: np.ndarray, threshold: float, x_label: str
) -> None:
    with charts.draw("Scores", x_label, "images") as axes:
        edges = np.histogram_bin_edges(np.r_[good_scores, defect_scores, threshold], HISTOGRAM_BIN_COUNT).tolist()
        for label, scores, color in (("good", good_scores, BLUE), ("defective", defect_scores, RED)):
            if len(scores):
                axes.hist(scores, edges, histtype="stepfilled", color=color, alpha=0.6, label=label)
        axes.axvline(threshold, color="black", linestyle="--", label="threshold")
        axes.locator_params(axis="y", integer=True)


def draw_roc_curve(charts: Charts, good_scores: np.ndarray, defect_scores: np.ndarray, metrics: dict[str, Any]) -> None:
    if not len(good_scores) or not len(defect_scores):
        return
    labels = [0] * len(good_scores) + [1] * len(defect_scores)
    fpr, tpr, _ = roc_curve(labels, np.r_[good_scores, defect_scores])
    with charts.draw("ROC curve of images", "false-alarm rate", "fraction of defects detected") as axes:
        axes.plot(fpr, tpr, color=BLUE)
        axes.plot(metrics["false_alarm_rate"], 1 - metrics["miss_rate"], "ko", label="threshold")
        axes.set(xlim=(-0.02, 1), ylim=(0, 1.02))


def draw_pro_curve(charts: Charts, histogram: PixelHistogram) -> None:
    if (curves := histogram.compute_curves()) is None:
        return
    fpr, _, overlap = curves
    rates = np.linspace(0, MAX_FPR, CURVE_POINT_COUNT)
    with charts.draw(
        "PRO curve of pixels", "fraction of good pixels marked", "mean fraction of a defect marked"
    ) as axes:
        axes.plot(rates, np.interp(rates, fpr, overlap), color=BLUE)
        axes.set(xlim=(-0.005, MAX_FPR), ylim=(0, 1.02))


def draw_loss_curves(charts: Charts, log_rows: list[dict[str, Any]]) -> None:
    if not log_rows:
        return
    term_names = [name for name in log_rows[0] if name not in ("step", "lr")]
    table = np.array([[row[name] for name in ("step", *term_names)] for row in log_rows])
    chunks = np.array_split(table, min(len(table), CURVE_POINT_COUNT))
    steps, *term_means = np.array([chunk.mean(0) for chunk in chunks]).T
    with charts.draw("Training loss and its terms", "step", "value") as axes:
        for name, means in zip(term_names, term_means):
            axes.plot(steps, means, label=name, linewidth=2 if name == "loss" else 1)
