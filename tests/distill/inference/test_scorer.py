import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.ndimage import gaussian_filter

from distill.config import build_model
from distill.inference.scorer import Scorer
from shards.geometry import Geometry
from tests.support import make_test_config


def make_scorer(geometry, sigma):
    config = make_test_config("rd", "demo", {"score.sigma": sigma})
    return Scorer(build_model(config, pretrained=False), geometry, config)


def test_rendering_equals_upsampling_then_smoothing():
    coarse = torch.rand(1, 16, 24)
    expected = gaussian_filter(F.interpolate(coarse[None], (64, 96), mode="bilinear")[0, 0].numpy(), 4)
    np.testing.assert_allclose(make_scorer(Geometry((64, 96)), 4).render(coarse)[0], expected, atol=1e-5)


@pytest.mark.parametrize(("tiles", "overlap"), [((1, 4), 0.25), ((3, 1), 0.5), ((2, 3), 0.3), ((2, 2), 0)])
def test_tiles_are_stitched_without_seams(tiles, overlap):
    geometry = Geometry((64, 96), tiles, overlap)
    scorer = make_scorer(geometry, 0)
    scorer.rows, scorer.columns = torch.eye(64), torch.eye(96)
    canvas, count = torch.rand(geometry.canvas), geometry.tile_count
    torch.testing.assert_close(
        scorer.render(torch.stack([canvas[geometry.get_tile_slices(index)] for index in range(count)]))[0], canvas
    )
    if overlap:  # tiles with different values are blended
        levels = scorer.render((torch.arange(count) % 2.0).view(-1, 1, 1).expand(-1, 64, 96))[0]
        assert max(levels.diff(dim=dim).abs().max() for dim in (0, 1)) < 0.06


def test_tiles_that_exceed_one_chunk_give_the_same_maps(monkeypatch):
    scorer = make_scorer(Geometry((64, 64), (1, 3)), 0)
    canvases = np.random.default_rng(0).integers(0, 256, (2, *scorer.geometry.canvas, 3), np.uint8)
    _, expected = scorer.score(canvases)
    monkeypatch.setattr("distill.inference.scorer.CHUNK_PIXELS", 2 * 64 * 64)
    monkeypatch.setattr("distill.inference.scorer.get_batch_pixels", lambda device: 1)
    np.testing.assert_allclose(scorer.score(canvases)[1], expected, atol=1e-5)
