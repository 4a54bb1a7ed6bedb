"""How a run reads its images: the default tile grid, the printed scale, and 16-bit ranges."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from distill import UserError, load, train
from distill.data import choose_geometry, describe_scale, open_data
from shards.images import decode_image
from tests.support import make_noise_image, make_test_config, save_image

IMAGE_SHAPE = (600, 900)


def write_large_images(defect_width):
    for seed in range(8):
        image = Image.fromarray(make_noise_image(seed)).resize(IMAGE_SHAPE[::-1])
        save_image(f"photos/good/{seed}.jpg" if seed < 6 else f"photos/bad/{seed}.jpg", image)
    mask = np.zeros(IMAGE_SHAPE, np.uint8)
    mask[100 : 100 + defect_width, 100 : 100 + defect_width] = 255
    for seed in (6, 7):
        save_image(f"photos/masks/{seed}.png", mask)
    return Path("photos")


@pytest.mark.parametrize(
    ("defect_width", "settings", "expected_tiles"),
    [(20, {}, (3, 5)), (100, {}, (1, 1)), (20, {"image.tiles": (1, 1)}, (1, 1))],
)
def test_images_are_tiled_if_resizing_would_erase_their_defects(defect_width, settings, expected_tiles):
    config = make_test_config("rd", write_large_images(defect_width), settings)
    dataset = open_data(config)
    geometry = choose_geometry(config, dataset)
    assert geometry.tiles == expected_tiles
    description = " ".join(describe_scale(config, dataset, geometry))
    assert f"900x600 pixels are resized to {geometry.canvas[1]}x{geometry.canvas[0]}" in description
    assert ("tiled because the masks" in description) == (expected_tiles != (1, 1))
    assert ("narrower than about 34 pixels vanish" in description) == (expected_tiles == (1, 1))


def test_a_resumed_run_keeps_its_tile_grid():
    config = make_test_config("rd", write_large_images(20))
    dataset = open_data(config)
    assert choose_geometry(config, dataset, {"format": 1}).tiles == (1, 1)
    assert choose_geometry(config, dataset, {"format": 1, "tiles": [2, 2]}).tiles == (2, 2)


def test_strips_are_tiled_by_default(dataset_directory):
    for seed in range(5):
        save_image(f"strips/good/{seed}.png", make_noise_image(seed, (40, 400)))
    detector = load(train(make_test_config("rd", "strips"), quiet=True).directory)
    assert detector.metadata.geometry.canvas == (64, 640)
    assert detector.predict("strips/good/0.png").anomaly_map.shape == (40, 400)


def test_blank_frames_in_a_narrow_16_bit_range_are_audited(dataset_directory):
    files = sorted(dataset_directory.glob("train/good/*.png"))
    frames = [decode_image(file)[..., 0].astype(np.uint16) + 30000 for file in files]
    for index, frame in enumerate(frames):
        save_image(f"washer/{'train' if index < 20 else 'val'}/good/{index}.png", frame)
    save_image("washer/val/good/blank.png", make_noise_image(0, (96, 96)).astype(np.uint16) // 64)
    run = train(make_test_config("rd", "washer", {"train.steps": 1}), quiet=True)
    assert [image["name"] for image in run.metrics["calibration"]["excluded"]] == ["val/good/blank.png"]
    with pytest.raises(UserError, match="Pass the camera's uint16 values"):
        load(run.directory).predict(frames[0] / 65535)
