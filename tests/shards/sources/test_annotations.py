"""LabelMe, COCO and YOLO annotations as masks, and the exports of labeling tools."""

import base64
import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from shards.errors import UserError
from shards.images import encode_png
from shards.sources.registry import list_source
from tests.shards.sources.support import decode_masks, get_validation_errors, write_file, write_source
from tests.support import make_noise_image, save_image

HEIGHT, WIDTH = 40, 80
BOX_MASK = np.zeros((HEIGHT, WIDTH), bool)
BOX_MASK[10:20, 8:24] = True
RLE_COUNTS = [8 * HEIGHT + 10, *[10, 30] * 15, 10, 20 + 56 * HEIGHT]
COMPRESSED_COUNTS = coco_mask.encode(np.asfortranarray(BOX_MASK))["counts"].decode()
YOLO_BOX = "0 0.2 0.375 0.2 0.25"


def format_labelme(*shapes):
    shapes = [{"label": "crack"} | shape for shape in shapes]
    return json.dumps({"shapes": shapes, "imageHeight": HEIGHT, "imageWidth": WIDTH, "imageData": None})


def format_coco(region, file_names=("a.png",)):
    """Return a COCO file in which the first of `file_names` has the annotation `region`."""
    images = [
        {"id": index, "file_name": name, "height": HEIGHT, "width": WIDTH} for index, name in enumerate(file_names)
    ]
    annotations = [{"image_id": 0, "category_id": 1} | region]
    return json.dumps({"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "crack"}]})


def format_rle(counts):
    return format_coco({"segmentation": {"size": [HEIGHT, WIDTH], "counts": counts}})


def write_annotated_source(images, files):
    for seed, name in enumerate(images):
        save_image(f"set/{name}", make_noise_image(seed, (HEIGHT, WIDTH)))
    for name, text in files.items():
        write_file(f"set/{name}", text)
    return write_source()


def describe_samples(source):
    return {sample.name: (sample.label, sample.split) for sample in list_source(source).samples}


LABELME_BOX = format_labelme({"shape_type": "rectangle", "points": [[23, 19], [8, 10]]})
COCO_BOX = {"segmentation": [], "bbox": [8, 10, 16, 10]}
BITMAP = base64.b64encode(encode_png(np.ones((10, 16), np.uint8))).decode()
ANNOTATIONS = {
    "labelme polygon": ("bad/a.json", format_labelme({"points": [[8, 10], [23, 10], [23, 19], [8, 19]]})),
    "labelme rectangle": ("annotations/a.json", LABELME_BOX),
    "labelme mask": (
        "bad/a.json",
        format_labelme({"shape_type": "mask", "points": [[8, 10], [23, 19]], "mask": BITMAP}),
    ),
    "labelme hole": (
        "bad/a.json",
        format_labelme(
            {"shape_type": "rectangle", "points": [[8, 10], [40, 19]]},
            {"shape_type": "rectangle", "points": [[24, 0], [50, 30]], "label": "_background_"},
        ),
    ),
    "coco polygon": ("coco.json", format_coco({"segmentation": [[8, 10, 24, 10, 24, 20, 8, 20]]}, ["C:\\x\\a.png"])),
    "coco box": ("bad/_annotations.coco.json", format_coco(COCO_BOX)),
    "coco rotated box": (
        "coco.json",
        format_coco({"bbox": [11, 7, 10, 16], "attributes": {"rotation": 90}}, ["bad/a.png"]),
    ),
    "coco rle": ("annotations/instances.json", format_rle(RLE_COUNTS)),
    "coco compressed rle": ("annotations/instances.json", format_rle(COMPRESSED_COUNTS)),
    "yolo box": ("bad/a.txt", f"\ufeff{YOLO_BOX}\r\n\r\n"),
    "yolo box with confidence": ("bad/labels/a.txt", f"{YOLO_BOX} 0.9"),
    "yolo polygon": ("labels/a.txt", "3 0.1 0.25 0.2875 0.25 0.2875 0.475 0.1 0.475"),
}


@pytest.mark.parametrize("layout", ["folders", "manifest"])
@pytest.mark.parametrize("case", ANNOTATIONS)
def test_annotation_is_converted_to_a_mask(case, layout):
    name, text = ANNOTATIONS[case]
    source = write_annotated_source(["good/a.png", "bad/a.png"], {name: text})
    if layout == "manifest":
        good_mask = name if case.startswith("coco") else ""
        source = write_file(source / "list.csv", f"image,label,mask\ngood/a.png,good,{good_mask}\nbad/a.png,bad,{name}")
    masks = decode_masks(source)
    assert list(masks) == ["bad/a.png"]
    np.testing.assert_array_equal(masks["bad/a.png"], BOX_MASK)
    assert list_source(source).ignored == []


@pytest.mark.parametrize(
    ("shape_type", "points", "expected_area"),
    [
        ("circle", [[40, 20], [40, 30]], np.pi * 10.5**2),
        ("line", [[10, 20], [59, 20]], 500),
        ("point", [[40, 20]], np.pi * 5.5**2),
    ],
)
def test_labelme_shape_has_its_area(shape_type, points, expected_area):
    text = format_labelme({"shape_type": shape_type, "points": points})
    mask = decode_masks(write_annotated_source(["good/b.png", "bad/a.png"], {"bad/a.json": text}))["bad/a.png"]
    assert mask[20, 40] and mask.sum() == pytest.approx(expected_area, rel=0.05)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", LABELME_BOX[:-9], "damaged JSON"),
        ("a.json", format_labelme({"points": [[1, 1]]}), "a polygon needs 3 points"),
        ("a.json", LABELME_BOX.replace(f"{WIDTH}", "90000"), "the mask is 90000x40"),
        ("a.txt", "0 16 15 16 10", "line 1: YOLO coordinates are fractions"),
        ("a.txt", f"{YOLO_BOX}\n0 0.5", "line 2: expected a class index"),
        ("coco.json", format_rle(RLE_COUNTS[:-1]), "do not add up"),
        ("coco.json", format_rle(COMPRESSED_COUNTS[:-4]), "invalid annotation of a.png"),
        ("coco.json", format_coco({"segmentation": [[0, 0, 9e5, 0, 5, 5]]}), "far outside"),
    ],
)
def test_invalid_annotation_is_refused(name, text, message):
    (error,) = get_validation_errors(write_annotated_source(["good/b.png", "bad/a.png"], {f"bad/{name}": text}))
    assert error.startswith(f"set/bad/{name}") and message in error


def test_annotation_in_a_legacy_encoding_is_refused():
    source = write_annotated_source(["good/b.png", "bad/a.png"], {})
    (source / "bad/a.json").write_bytes(LABELME_BOX.replace("crack", "rayé").encode("cp1252"))
    (error,) = get_validation_errors(source)
    assert error.startswith("set/bad/a.json") and "utf-8" in error.lower()


def test_coco_file_name_of_two_images_is_refused():
    source = write_annotated_source(
        ["good/b.png", "bad/cut/a.png", "bad/dent/a.png"], {"coco.json": format_coco(COCO_BOX)}
    )
    with pytest.raises(UserError, match="matches both bad/cut/a.png and bad/dent/a.png"):
        list_source(source)


def test_other_sidecar_files_are_reported_and_a_mask_image_takes_precedence():
    files = {"bad/a.txt": YOLO_BOX, "bad/b.txt": "2 dents", "bad/b.json": '{"exposure": 4}'}
    source = write_annotated_source(["good/c.png", "bad/a.png", "bad/b.png"], files)
    save_image(source / "masks/a.png", np.roll(BOX_MASK, 5))
    np.testing.assert_array_equal(decode_masks(source)["bad/a.png"], np.roll(BOX_MASK, 5))
    assert {line.partition(":")[0] for line in list_source(source).ignored} == files.keys()


@pytest.mark.parametrize(("image_pattern", "label_pattern"), [("images/{}", "labels/{}"), ("{}/images", "{}/labels")])
def test_yolo_export_keeps_defects_out_of_training(image_pattern, label_pattern):
    train, val = image_pattern.format("train"), image_pattern.format("val")
    train_labels, val_labels = label_pattern.format("train"), label_pattern.format("val")
    images = [f"{train}/a.png", f"{train}/b.png", f"{train}/c.png", f"{val}/a.png", "unlabeled/z.png"]
    files = {f"{train_labels}/a.txt": YOLO_BOX, f"{train_labels}/b.txt": "1 0.5 0.5 1 1", f"{val_labels}/a.txt": ""}
    source = write_annotated_source(images, files | {"data.yaml": "names:\n  0: crack\n  1: ok"})
    assert list(map(describe_samples(source).get, images)) == [
        ("crack", "test"),
        ("good", "train"),
        ("good", "train"),
        ("good", "test"),
        None,
    ]
    assert list_source(source).ignored == ["unlabeled/z.png: not annotated, so its label is unknown."]


def test_coco_export_labels_the_images_that_it_lists():
    text = format_coco(COCO_BOX, ["a.png", "b.png", "deleted.png"])
    source = write_annotated_source(
        ["images/a.png", "images/b.png", "images/c.png"], {"annotations/default.json": text}
    )
    assert describe_samples(source) == {"images/a.png": ("crack", None), "images/b.png": ("good", None)}
    assert list_source(source).ignored == [
        "annotations/default.json: the entries deleted.png match no image.",
        "images/c.png: not annotated, so its label is unknown.",
    ]


def test_labelme_export_needs_a_file_for_every_image():
    source = write_annotated_source(["a.png", "b.png"], {"a.json": LABELME_BOX})
    with pytest.raises(UserError, match=r"without a LabelMe file \(b.png\)"):
        list_source(source)
    write_file(source / "b.json", format_labelme())
    assert describe_samples(source) == {"a.png": ("crack", None), "b.png": ("good", None)}
