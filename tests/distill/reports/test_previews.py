import numpy as np
import pytest
import torch

from distill.evaluation import accumulator
from distill.evaluation.accumulator import GroundTruth, SplitAccumulator
from distill.reports.previews import PEAK_OPACITY, draw_heat_layer, trace_outline
from shards.dataset import Record


def draw_layer(anomaly_map, threshold=10, crop=1.0):
    return np.asarray(draw_heat_layer(anomaly_map, threshold, crop).convert("RGBA")).astype(int)


@pytest.mark.parametrize(("peak", "color"), [(2, (40, 110, 255)), (10, (255, 225, 0)), (1e5, (255, 0, 0))])
def test_a_one_pixel_peak_is_visible_whatever_its_score(peak, color):
    anomaly_map = np.zeros((392, 392), np.float32)
    anomaly_map[101, 301] = peak
    layer = draw_layer(anomaly_map)
    assert layer[16, 49] == pytest.approx((*color, PEAK_OPACITY), abs=5)
    assert np.count_nonzero(layer[..., 3]) <= 4


def test_the_heat_layer_of_a_cropped_input_has_a_transparent_border():
    opacity = draw_layer(np.full((32, 32), 15, np.float32), crop=0.5)[..., 3]
    assert opacity.shape == (64, 64) and opacity[16:48, 16:48].all() and np.count_nonzero(opacity) == 32 * 32


def test_a_one_pixel_defect_has_an_outline():
    mask = np.zeros((1024, 2048), bool)
    mask[400, 800] = True
    assert trace_outline(mask) == "M100 100Z"


def test_the_kept_maps_of_a_large_split_shrink_and_keep_their_peaks(monkeypatch):
    monkeypatch.setattr(accumulator, "MAX_MAP_PIXELS", 4 * 64 * 64)
    split = SplitAccumulator(torch.device("cpu"))
    for index in range(30):
        anomaly_map = torch.zeros(256, 256)
        anomaly_map[7 * index, 5] = index
        record = Record(str(index), "test", "bad", "", "", "", 256, 256, "", "", [], None)
        split.add_image(anomaly_map.max(), anomaly_map, GroundTruth(record, None))
    maps = split.get_results().maps
    assert [maps[str(index)].max() for index in range(30)] == list(range(30))
    assert sum(small_map.size for small_map in maps.values()) <= 4 * 64 * 64
