"""The encodings and EXIF orientations of mask images."""

from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imsave
from PIL import ExifTags, Image

from shards.errors import UserError
from shards.images import decode_image
from shards.masks import read_mask
from tests.shards.sources.support import decode_masks, get_validation_errors, write_file, write_source
from tests.support import make_noise_image, make_square_mask, save_image


def make_mask_encodings():
    palette = Image.fromarray(make_square_mask(1)).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0])
    black, white = make_square_mask(0), np.full((48, 48), 255, np.uint8)
    anti_aliased = make_square_mask(200)
    anti_aliased[7, 8:16] = 60
    classes = make_square_mask(255)
    classes[8:12, 8:16] = 85
    return {
        "0/1": make_square_mask(1),
        "0/255": make_square_mask(),
        "1/2": make_square_mask(1) + 1,
        "50/255": make_square_mask(205) + 50,
        "bits": make_square_mask() > 0,
        "16-bit": make_square_mask().astype(np.uint16) * 257,
        "anti-aliased": anti_aliased,
        "gray classes": classes,
        "palette": palette,
        "dark blue": np.dstack([black, black, make_square_mask(100)]),
        "red on white": np.dstack([white, ~make_square_mask(), ~make_square_mask()]),
        "opaque alpha": np.dstack([make_square_mask(), white]),
        "white on transparent": np.dstack([white, make_square_mask()]),
        "black on transparent": np.dstack([black, make_square_mask()]),
    }


def decode_mask(path):
    return read_mask([Path(path)], save_image("photo.png", make_noise_image(0)), (48, 48))


@pytest.mark.parametrize("encoding", make_mask_encodings())
def test_mask_encoding_is_decoded(encoding):
    mask = decode_mask(save_image("mask.png", make_mask_encodings()[encoding]))
    np.testing.assert_array_equal(mask, make_square_mask() > 0)


@pytest.mark.parametrize(("colormap", "value"), [("viridis", 255), ("viridis", 0), ("jet", 255), ("plasma", 255)])
def test_colormapped_mask_is_decoded(colormap, value):
    imsave("mask.png", make_square_mask(value), cmap=colormap)
    np.testing.assert_array_equal(decode_mask("mask.png"), make_square_mask(value) > 0)


def test_white_mask_marks_the_whole_image():
    assert decode_mask(save_image("mask.png", ~make_square_mask(0))).all()


def test_mask_without_a_background_is_refused():
    with pytest.raises(UserError, match="mask.png: the mask has no uniform background"):
        decode_mask(save_image("mask.png", make_noise_image(1) // 3 + 1))


@pytest.mark.parametrize(("offset", "regular_count", "is_refused"), [(8, 2, True), (0, 0, True), (0, 2, False)])
def test_inverted_mask_is_refused_unless_it_can_be_a_large_defect(offset, regular_count, is_refused):
    source = write_source(["good/g.png", *(f"bad/{index}.png" for index in range(3))])
    write_source(masks=[f"masks/{index + 1}.png" for index in range(regular_count)])
    save_image(source / "masks/0.png", ~make_square_mask(at=offset))
    errors = get_validation_errors(source)
    assert ["masks/0.png" in error and "inverted" in error for error in errors] == [True] * is_refused


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def write_oriented_sample(name, orientation, frame, shape=(32, 48)):
    """Write a photo that shows its own mask, and that mask in `frame`. Return the upright mask."""
    stored_mask = np.roll(make_square_mask(at=2, shape=shape), 5, axis=1)
    upright_mask = decode_image(save_image(f"set/bad/{name}", stored_mask, exif=make_exif(orientation)))
    save_image(f"set/masks/{name}", stored_mask if frame == "stored" else upright_mask)
    return upright_mask > 0


@pytest.mark.parametrize("frame", ["stored", "upright"])
def test_masks_follow_every_orientation_in_the_frame_that_their_sizes_show(frame):
    expected_masks = {f"bad/{value}.png": write_oriented_sample(f"{value}.png", value, frame) for value in range(1, 9)}
    expected_masks["bad/square.png"] = write_oriented_sample("square.png", 6, frame, shape=(48, 48))
    np.testing.assert_equal(decode_masks(write_source(["good/g.png"])), expected_masks)


@pytest.mark.parametrize("other_frames", [[], ["stored", "upright"]])
def test_mask_in_an_unknown_frame_is_refused(other_frames):
    write_oriented_sample("a.png", 3, "stored")
    for frame in other_frames:
        write_oriented_sample(f"{frame}.png", 6, frame)
    (error,) = get_validation_errors(write_source(["good/g.png"]))
    assert "set/bad/a.png has the EXIF orientation 3" in error


@pytest.mark.parametrize(("frame", "orientation"), [("stored", 3), ("upright", 1)])
def test_orientation_tag_of_a_mask_states_its_frame(frame, orientation):
    expected_mask = write_oriented_sample("a.png", 3, frame)
    save_image("set/masks/a.png", decode_image(Path("set/masks/a.png")), exif=make_exif(orientation))
    np.testing.assert_equal(decode_masks(write_source(["good/g.png"])), {"bad/a.png": expected_mask})


def test_yolo_coordinates_refer_to_the_upright_image():
    save_image("set/bad/a.png", make_noise_image(1), exif=make_exif(3))
    write_file("set/bad/a.txt", f"0 0.25 0.25 {8 / 48} {8 / 48}")
    np.testing.assert_equal(decode_masks(write_source(["good/g.png"])), {"bad/a.png": make_square_mask() > 0})
