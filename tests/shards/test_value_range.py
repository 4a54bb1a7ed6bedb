from pathlib import Path

import cv2
import numpy as np
import pytest

from shards.errors import UserError
from shards.images import to_rgb
from shards.value_range import ValueRange, check_value_range
from shards.writer import pack_dataset
from tests.support import make_noise_image, save_image

NARROW_RANGE = ValueRange(29984, 30272)
RANGE_12_BIT = ValueRange(0, 4095)


def make_block_image(seed):
    """Return a uint16 image of flat 4x4 blocks, with values from 0 to 255."""
    blocks = make_noise_image(seed, (12, 12)).astype(np.uint16)
    blocks[0, :2] = 0, 255
    return blocks.repeat(4, axis=0).repeat(4, axis=1)


def pack_images(training_images, test_images=()):
    for directory, images in {"train/good": training_images, "test/crack": test_images}.items():
        for number, image in enumerate(images):
            save_image(f"photos/{directory}/{number}.png", image)
    return pack_dataset(Path("photos"), Path("shards"))


def add_faulty_pixels(image):
    faulty_image = image.copy()
    faulty_image[21, 21] = faulty_image[-1, -1] = 65535
    faulty_image[9, 9] = 0
    return faulty_image


@pytest.mark.parametrize("bit_depth", [10, 12])
@pytest.mark.parametrize("shape", [(48, 48), (48, 48, 3)])
def test_one_bit_depth_applies_to_the_whole_dataset(bit_depth, shape):
    white_level = 2**bit_depth - 1
    Path("photos/good").mkdir(parents=True)
    images = [make_noise_image(seed, shape) // (4 if seed else 1) for seed in range(5)]
    for number, image in enumerate(images):
        stored_image = np.rint(image * (white_level / 255)).astype(np.uint16)
        cv2.imwrite(f"photos/good/{number}.png", stored_image[..., ::-1] if len(shape) == 3 else stored_image)
    dataset = pack_dataset(Path("photos"), Path("shards"))
    assert dataset.value_range == (0, white_level)
    dim_record = next(record for record in dataset.records if record.name == "good/1.png")
    assert (to_rgb(dataset.read_pixels(dim_record), dataset.value_range) == images[1].reshape(48, 48, -1)).all()
    with pytest.raises(UserError, match=f"range ends at {white_level}"):
        to_rgb(np.full((4, 4), white_level + 1, np.uint16), dataset.value_range)


@pytest.mark.parametrize(("offset", "gain"), [(30000, 1), (2000, 1), (20000, 20), (65280, 1)])
def test_narrow_range_keeps_its_contrast(offset, gain):
    images = [make_block_image(seed) * gain + offset for seed in range(4)]
    pixels = to_rgb(images[0], pack_images(images).value_range)[..., 0]
    assert np.ptp(pixels) >= 220
    assert np.corrcoef(pixels.ravel(), images[0].ravel())[0, 1] > 0.9999


@pytest.mark.parametrize(("offset", "gain", "expected"), [(30000, 1, NARROW_RANGE), (0, 16, RANGE_12_BIT)])
@pytest.mark.parametrize("change", [np.copy, add_faulty_pixels])
def test_faulty_pixels_do_not_change_the_range(offset, gain, expected, change):
    assert pack_images([change(make_block_image(seed) * gain + offset) for seed in range(4)]).value_range == expected


def test_black_frames_reflections_and_test_images_do_not_change_a_narrow_range():
    images = [make_block_image(seed) + 30000 for seed in range(5)]
    images[0][:8, 8:16] = 65535
    dataset = pack_images([*images, np.zeros_like(images[0])], [images[1] + 300])
    assert dataset.value_range == NARROW_RANGE


def test_faulty_pixels_outside_the_range_are_interpolated():
    image = make_block_image(0) + 30000
    assert np.array_equal(to_rgb(add_faulty_pixels(image), NARROW_RANGE), to_rgb(image, NARROW_RANGE))
    image = make_block_image(0) * 16
    hot_image = image.copy()
    hot_image[21, 21] = 65535
    assert np.array_equal(to_rgb(hot_image, RANGE_12_BIT), to_rgb(image, RANGE_12_BIT))


def test_defect_outside_a_narrow_range_is_clipped():
    image = make_block_image(0) + 30000
    image[10, 5:25], image[30:40, 30:40] = 40000, 100
    pixels = to_rgb(image, NARROW_RANGE)
    assert (pixels[10, 5:25] == 255).all() and (pixels[30:40, 30:40] == 0).all()


@pytest.mark.parametrize("offset", [0, 30200, 50000])
def test_image_outside_a_narrow_range_is_refused(offset):
    with pytest.raises(UserError, match="range ends at 30272 and starts at 29984"):
        to_rgb(make_block_image(0) + offset, NARROW_RANGE)


def test_values_within_a_bit_depth_are_only_scaled():
    image = np.random.default_rng(0).integers(0, 4096, (48, 48), np.uint16)
    assert np.array_equal(to_rgb(image, RANGE_12_BIT)[..., 0], np.rint(image * np.float32(255 / 4095)))


def test_12_bit_image_with_a_hot_pixel_is_refused_by_a_full_range_model():
    with pytest.raises(UserError, match="12-bit data"):
        check_value_range(add_faulty_pixels(make_block_image(0) * 16), ValueRange())
