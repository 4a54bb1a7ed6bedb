from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from shards.errors import UserError
from shards.geometry import Geometry
from shards.ignore_mask import apply_ignore_mask, read_ignore_mask
from shards.images import to_rgb
from shards.value_range import ValueRange
from tests.distill.evaluation.support import make_record
from tests.support import make_noise_image, make_square_mask, save_image

MASK = make_square_mask()
OPAQUE = np.full_like(MASK, 255)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("gray.png", MASK),
        ("bits.png", MASK > 0),
        ("ids.png", MASK // 255),
        ("16-bit.png", MASK.astype(np.uint16) * 257),
        ("rgb.bmp", np.dstack([MASK] * 3)),
        ("red.png", np.dstack([MASK, 0 * MASK, 0 * MASK])),
        ("dark background.png", np.maximum(MASK, 40)),
        ("opaque.png", np.dstack([MASK, MASK, MASK, OPAQUE])),
        ("white layer.png", np.dstack([OPAQUE, OPAQUE, OPAQUE, MASK])),
        ("alpha only.png", np.dstack([0 * MASK, MASK])),
        ("palette.png", Image.fromarray(np.dstack([MASK] * 3)).quantize(2)),
        ("lossy.jpg", MASK),
    ],
)
def test_mask_is_read_as_editors_save_it(name, pixels):
    np.testing.assert_array_equal(read_ignore_mask(save_image(name, pixels)), MASK > 0)


@pytest.mark.parametrize(
    ("pixels", "message"),
    [(OPAQUE, "the whole image"), (0 * MASK, "ignore nothing"), (make_noise_image(0), "not a black and white mask")],
)
def test_unusable_mask_is_refused(pixels, message):
    with pytest.raises(UserError, match=f"mask.png: .*{message}"):
        read_ignore_mask(save_image("mask.png", pixels))


def make_records(height, width):
    record = make_record()
    record.height, record.width = height, width
    return [record]


@pytest.mark.parametrize("geometry", [Geometry((32, 32)), Geometry((64, 64), (2, 3)), Geometry((224, 224), crop=0.875)])
@pytest.mark.parametrize("side", [48, 100, 500])
def test_no_masked_pixel_reaches_the_canvas(geometry, side):
    mask = make_square_mask(at=13) > 0
    geometry = apply_ignore_mask(geometry, mask, make_records(side, side), Path("mask.png"))
    is_masked = np.asarray(Image.fromarray(mask).resize((side, side), Image.Resampling.NEAREST))
    frames = (np.where(is_masked, value, make_noise_image(0, (side, side))) for value in (0, 255))
    black, white = (geometry.fill_ignored(to_rgb(frame, ValueRange(), geometry.canvas)) for frame in frames)
    np.testing.assert_array_equal(black, white)
    assert geometry.ignored.mean() < 2.5 * mask.mean()


def test_mask_must_have_the_aspect_ratio_of_the_images_and_leave_a_pixel():
    with pytest.raises(UserError, match="is 48x48 pixels, but the training images are 120x100"):
        apply_ignore_mask(Geometry((32, 32)), MASK > 0, make_records(100, 120), Path("mask.png"))
    with pytest.raises(UserError, match="no pixel to score"):
        apply_ignore_mask(Geometry((32, 32), crop=0.5), np.pad(OPAQUE > 0, 4), make_records(96, 96), Path("mask.png"))
