import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

import distill
from shards import images
from shards.errors import UserError
from shards.files import open_output_directory
from tests.support import make_noise_image, save_image


def save_lossless_variants(gray_pixels):
    image, rgb_pixels = Image.fromarray(gray_pixels), np.dstack([gray_pixels] * 3)
    rotation = Image.Exif()
    rotation[ExifTags.Base.Orientation] = 6
    paths = [save_image(f"{mode}.png", image.convert(mode)) for mode in ("L", "LA", "RGB", "RGBA", "P")]
    paths += [
        save_image("a.BMP", rgb_pixels),
        save_image("a.tif", rgb_pixels),
        save_image("b.v2 图像.webp", rgb_pixels, lossless=True),
        save_image("cmyk.tiff", image.convert("CMYK")),
    ]
    for suffix in ("png", "tif"):
        cv2.imwrite(f"16-bit-color.{suffix}", rgb_pixels.astype(np.uint16) * 257)
        paths += [
            Path(f"16-bit-color.{suffix}"),
            save_image(f"16-bit.{suffix}", gray_pixels.astype(np.uint16) * 257),
            save_image(f"exif.{suffix}", np.rot90(gray_pixels), exif=rotation),
        ]
    return paths


def test_every_lossless_variant_has_the_same_score(trained_run, dataset_directory):
    gray_pixels = images.decode_image(dataset_directory / "test/stain/000.png")[:80, :, 1]
    detector = distill.load(trained_run.directory)
    scores = {path.name: detector.predict(path).score for path in save_lossless_variants(gray_pixels)}
    assert scores == pytest.approx(dict.fromkeys(scores, detector.predict(gray_pixels).score), abs=1e-3)


@pytest.mark.parametrize("side", [9000, 30000])
def test_oversized_image_is_refused_from_its_header(side):
    content = bytearray(images.encode_png(make_noise_image(0)))
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(UserError, match="huge.png: larger than the limit"):
        images.decode_image(Path("huge.png"))


def test_every_extension_of_the_supported_formats_is_listed_and_decoded():
    suffixes = [suffix for suffix, name in Image.registered_extensions().items() if name in images.FORMATS]
    assert ".jpe" in suffixes
    expected_paths = {save_image(f"photos/image{suffix.upper()}", make_noise_image(0)) for suffix in suffixes}
    assert set(images.walk_images(Path("photos"))) == expected_paths
    assert {images.decode_image(path).shape[:2] for path in expected_paths} == {(48, 48)}


def test_walk_skips_outputs_hidden_files_and_link_cycles():
    expected_paths = [save_image(f"photos/{name}.png", make_noise_image(0)) for name in ("9", "10", "lot/1")]
    save_image("photos/.hidden/1.png", make_noise_image(0))
    with open_output_directory(Path("photos/checked"), "predict") as output_directory:
        save_image(output_directory / "overlays/9.png", make_noise_image(0))
    Path("photos/lot/parent").symlink_to("..")
    assert list(images.walk_images(Path("photos"))) == expected_paths


@pytest.mark.parametrize("name", ["1.png", "unmounted-directory"])
def test_dead_link_is_listed_and_fails_to_decode(name):
    Path("photos").mkdir()
    Path("photos", name).symlink_to("missing")
    (path,) = images.walk_images(Path("photos"))
    with pytest.raises(UserError, match=f"{name}: No such file"):
        images.decode_image(path)
