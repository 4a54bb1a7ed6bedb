"""The directory layouts of public datasets."""

from collections import Counter
from pathlib import Path

import pytest

from shards.errors import UserError
from shards.sources.registry import list_source
from shards.writer import pack_dataset
from tests.shards.sources.support import decode_masks, make_names, write_source
from tests.support import DATA_DIRECTORY, make_square_mask, needs_real_data, save_image


def write_layout(names):
    masks = [name for name in names if "mask" in name or "ground_truth" in name]
    return write_source([name for name in names if name not in masks], masks)


def count_samples(source):
    """Count (category, split, label, domain, has a mask) of the samples outside a given training split."""
    masks = decode_masks(source)
    return Counter(
        (sample.category, sample.split, sample.label, sample.domain, sample.name in masks)
        for sample in list_source(source).samples
        if sample.split != "train"
    )


CASES = {
    "mvtec": (
        [
            *make_names("a/train/good"),
            *make_names("b/train/good"),
            "a/test/good/0.png",
            "a/test/cut/0.png",
            "b/test/cut/0.png",
        ]
        + ["a/ground_truth/cut/0_mask.png"],
        [("a", "test", "good", "", False), ("a", "test", "cut", "", True), ("b", "test", "cut", "", False)],
    ),
    "aebad": (
        [
            *make_names("AeBAD_S/train/good/view"),
            "AeBAD_S/test/groove/same/I.png",
            "AeBAD_S/ground_truth/groove/same/I.png",
        ]
        + [*make_names("AeBAD_V/train/good/video1_train"), *make_names("AeBAD_V/train/good/video2_train")]
        + ["AeBAD_S/test/good/view/I.png", "AeBAD_V/test/video3/anomaly/7.jpg", "AeBAD_V/test/video3/good/10.jpg"],
        [("AeBAD_S", "test", "groove", "same", True), ("AeBAD_S", "test", "good", "view", False)]
        + [("AeBAD_V", "test", "anomaly", "video3", False), ("AeBAD_V", "test", "good", "video3", False)],
    ),
    "btad": (
        [*make_names("BTech/01/train/ok", 5, "bmp"), "BTech/01/test/ok/0.bmp", "BTech/01/test/ko/0.bmp"]
        + ["BTech/01/ground_truth/ko/0.png"],
        [("01", "test", "good", "", False), ("01", "test", "ko", "", True)],
    ),
    "loco": (
        [*make_names("box/train/good"), "box/validation/good/0.png", "box/test/logical_anomalies/000.png"]
        + make_names("box/ground_truth/logical_anomalies/000", 2),
        [("box", "val", "good", "", False), ("box", "test", "logical_anomalies", "", True)],
    ),
    "mvtec2": (
        [*make_names("can/train/good"), "can/validation/good/0_regular.png", "can/test_public/bad/0_regular.png"]
        + ["can/test_public/ground_truth/bad/0_regular_mask.png", "can/test_private/0_regular.png"],
        [("can", "val", "good", "", False), ("can", "test", "bad", "", True)],
    ),
    "validation masks": (
        [*make_names("a/train/good"), "a/val/good/0.png", "a/val/cut/0.png", "a/val/ground_truth/cut/0_mask.png"]
        + ["a/val/dent/0.png", "a/test/dent/0.png", "a/ground_truth/dent/0_mask.png"],
        [("a", "val", "good", "", False), ("a", "val", "cut", "", True), ("a", "val", "dent", "", False)]
        + [("a", "test", "dent", "", True)],
    ),
    "folders": (
        [
            *make_names("Good"),
            "Bad/x.1.JPG",
            "Bad/x.2.JPG",
            "masks/x.1.png",
            "Bad/dent/x.1.png",
            "Bad/dent/x.1_mask.png",
        ],
        [("", None, "good", "", False)] * 5
        + [("", None, "dent", "", True), ("", None, "bad", "", True), ("", None, "bad", "", False)],
    ),
    "only good": (make_names("good"), [("", None, "good", "", False)] * 5),
}


@pytest.mark.parametrize("case", CASES)
def test_layout_is_recognized_among_system_files(case):
    names, expected = CASES[case]
    source = write_layout(names)
    for system_file in ("Thumbs.db", ".DS_Store", "._0.png"):
        (source / names[0]).with_name(system_file).write_bytes(b"metadata")
    assert count_samples(source) == Counter(expected)


def test_visa_masks_hold_class_ids():
    source = write_source([*make_names("pcb/Data/Images/Normal", 5, "JPG"), "pcb/Data/Images/Anomaly/0.JPG"])
    save_image(source / "pcb/Data/Masks/Anomaly/0.png", make_square_mask(1) + make_square_mask(200, at=30))
    rows = [f"pcb,train,normal,{name}," for name in make_names("pcb/Data/Images/Normal", 5, "JPG")]
    rows += ["pcb,test,anomaly,pcb/Data/Images/Anomaly/0.JPG,pcb/Data/Masks/Anomaly/0.png"]
    (source / "split_csv").mkdir()
    (source / "split_csv/1cls.csv").write_text("\r\n".join(["object,split,label,image,mask", *rows]))
    dataset = pack_dataset(source / "pcb", Path("out"))
    (defect,) = dataset.get_split("test")
    assert (defect.category, dataset.read_mask(defect).sum()) == ("pcb", 128)


def test_kolektor_keeps_each_item_in_one_split():
    source = write_source([*(f"kos{item:02d}/Part{part}.jpg" for item in range(10) for part in range(4))])
    for image in list(source.rglob("*.jpg")):
        save_image(image.with_name(f"{image.stem}_label.bmp"), make_square_mask(255 * (image.stem == "Part0")))
    dataset = pack_dataset(source, Path("out"))
    assert len({(record.group, record.split) for record in dataset.records}) == 10
    assert all(record.is_good for record in dataset.get_split("train"))
    non_test_items = {record.group for record in dataset.records if record.split != "test"}
    assert {line.partition(":")[0] for line in dataset.skipped} == {f"{item}/Part0.jpg" for item in non_test_items}


def test_aitex_is_split_as_in_the_bsdrd_paper():
    source = write_source(
        [*make_names("NODefect_images/f", 140), *(f"Defect_images/{index:04d}_010_03.png" for index in range(105))]
    )
    counts = Counter((record.split, record.is_good) for record in pack_dataset(source, Path("out")).records)
    assert counts == {
        ("train", True): 100,
        ("val", True): 20,
        ("val", False): 52,
        ("test", True): 20,
        ("test", False): 53,
    }


@pytest.mark.extended
@needs_real_data
def test_real_aitex_and_magnetic_tile():
    aitex = pack_dataset(DATA_DIRECTORY / "aitex", Path("aitex")).records
    assert (len(aitex), sum(record.mask is not None for record in aitex)) == (55, 32)
    tiles = pack_dataset(DATA_DIRECTORY / "magnetic-tile", Path("tiles")).records
    assert (len(tiles), sum(record.mask is not None for record in tiles)) == (1344, 388)
    assert len({(record.group, record.split) for record in tiles if record.is_good}) == 155


def test_unknown_layout_error_lists_actual_and_expected_entries():
    source = write_source(["photos/1.png"])
    (source / "good").symlink_to("missing")
    with pytest.raises(UserError, match=r"Found good \(a dead symbolic link\), photos/\. Expected good/"):
        list_source(source)
