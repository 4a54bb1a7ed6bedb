"""Label directories and mask files in the `folders` and `mvtec` layouts."""

import pytest

from shards.errors import UserError
from shards.sources.registry import list_source
from tests.shards.sources.support import get_mask_names, get_validation_errors, write_source
from tests.support import make_square_mask, save_image


@pytest.mark.parametrize(
    ("good_name", "bad_name"), [("OK", "NG"), ("Pass", "Fail"), ("no defect", "defects"), ("non-defective", "Not_OK")]
)
def test_label_directories_have_synonyms(good_name, bad_name):
    source = write_source([f"{good_name}/1.png", f"{bad_name}/2.png"])
    assert [sample.label for sample in list_source(source).samples] == ["good", "bad"]


def test_source_named_like_a_label_can_contain_both_labels():
    source = write_source(["good/1.png", "bad/2.png"], root="normal")
    assert [sample.label for sample in list_source(source).samples] == ["good", "bad"]


@pytest.mark.parametrize(
    "mask",
    [
        *(f"bad/dent/{name}" for name in ("a_mask.png", "A_GT.png", "a-label.bmp", "mask_a.png", "a.mask.png")),
        *(f"bad/dent/{name}" for name in ("a.png", "a.jpg.png", "a_seg.jpg", "masks/a.png")),
        *("bad/masks/a.png", "masks/a.png", "masks/bad/dent/a.png", "GT/dent/a_gt.png", "labels/dent/a/0.png"),
    ],
)
def test_mask_is_matched_to_its_image(mask):
    source = write_source(["good/a.jpg", "bad/dent/a.jpg"], [mask])
    assert get_mask_names(source) == {"good/a.jpg": [], "bad/dent/a.jpg": [mask]}
    assert list_source(source).ignored == []


def test_mvtec_layout_has_sidecar_masks():
    source = write_source(["train/good/0.png", "test/cut/0.png"], ["test/cut/0_gt.png"])
    assert get_mask_names(source) == {"train/good/0.png": [], "test/cut/0.png": ["test/cut/0_gt.png"]}


def test_photos_with_mask_like_names_stay_photos():
    names = ["good/solder_mask_01.png", "bad/a.png", "bad/a_label.png", "bad/a.jpg", "bad/label/a.png"]
    source = write_source(names)
    assert get_mask_names(source) == {name: [] for name in names}
    assert get_validation_errors(source) == []


@pytest.mark.parametrize(
    ("images", "masks", "message"),
    [
        (["good2/1.png"], [], "good2: holds images"),
        (["ok/1.png"], [], "both good/ and ok/"),
        (["bad/1.png"], ["masks/2.png"], "2.png: belongs to no image"),
        (["bad/cut/1.png", "bad/dent/1.png"], ["masks/1.png"], "1.png: matches several images"),
        (["good/NG/1.png"], [], "good/NG: every image below set/good is labeled good"),
        ([], ["good/lot1/masks/0.png"], "good/lot1/masks: every image"),
        (["bad/ok/1.png"], [], "bad/ok: every image below set/bad is labeled defective"),
        (["train/good/0.png", "train/good/bad/1.png"], [], "train/good/bad: every image"),
        (["train/good/0.png", "test/good_2/1.png"], [], "test/good_2: the name does not state"),
        (["train/good/0.png", "test/good/defects/1.png"], [], "test/good/defects: every image"),
    ],
)
def test_ambiguous_directory_is_refused(images, masks, message):
    with pytest.raises(UserError, match=message):
        list_source(write_source(["good/0.png", *images], masks))


def test_mask_without_an_image_is_not_packed_as_a_photo():
    (error,) = get_validation_errors(write_source(["good/0.png"], ["bad/1_mask.png"]))
    assert "1_mask.png: has the name and pixels of a mask" in error


def test_mask_of_a_good_image_must_be_empty():
    source = write_source(["good/0.png", "good/1.png"], ["masks/good/1.png"])
    save_image(source / "good/0_mask.png", make_square_mask(0))
    assert get_validation_errors(source) == [
        "set/good/1.png: labeled good, but its mask set/masks/good/1.png marks a defect."
    ]
