from dataclasses import replace

import numpy as np

from distill import Prediction
from distill.reports.visualization import draw_heat_map
from shards.geometry import Geometry


def test_heat_map_color_depends_only_on_the_pixel_score():
    low_peak = Prediction(0, 10, (4, 4), np.full((4, 4), 8, np.float32), Geometry((4, 4)))
    high_peak = replace(low_peak, canvas_map=np.where(np.eye(4), 50, low_peak.canvas_map))
    first, second = (draw_heat_map(np.zeros((4, 4, 3), np.uint8), prediction) for prediction in (low_peak, high_peak))
    assert (first[0, 3] == second[0, 3]).all() and (first[0, 0] != second[0, 0]).any()
