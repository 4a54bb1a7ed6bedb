"""ROC and PRO curves at fixed false-positive rates, so that those of several runs can be averaged."""

import numpy as np

from distill.evaluation.metrics import MAX_FPR, PixelHistogram, compute_roc_curve

POINT_COUNT = 201
CURVE_RATES = {"roc": np.linspace(0, 1, POINT_COUNT), "pro": np.linspace(0, MAX_FPR, POINT_COUNT)}


def sample_curves(scores: np.ndarray, is_good: np.ndarray, histogram: PixelHistogram) -> dict[str, list[float]]:
    """Return each defined curve's values at its `CURVE_RATES`."""
    curves = {"roc": compute_roc_curve(scores, is_good), "pro": histogram.compute_curves()}
    return {
        name: np.interp(CURVE_RATES[name], curve[0], curve[-1]).round(4).tolist()
        for name, curve in curves.items()
        if curve is not None
    }
