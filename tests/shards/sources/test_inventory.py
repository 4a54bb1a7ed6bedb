"""The report of the files that a layout leaves out."""

from pathlib import Path

import pytest

from shards.files import open_output_directory
from shards.sources.registry import list_source
from tests.shards.sources.support import make_names, write_file, write_source

LAYOUTS = {
    "folders": "good/0.png",
    "mvtec": "train/good/0.png",
    "aitex": "NODefect_images/0.png",
    "magnetic-tile": "MT_Free/Imgs/exp1_num_1.jpg",
    "kolektor": "kos01/Part0.jpg",
    "visa": "pcb/0.JPG",
    "annotated": "images/0.png",
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reports_what_it_leaves_out(layout):
    image = Path(LAYOUTS[layout])
    source = write_source([image, "extra.png", image.with_name(".hidden.png")])
    if layout == "visa":
        write_file(source / "split_csv/1cls.csv", f"object,split,label,image,mask\npcb,train,normal,{image},")
    if layout == "annotated":
        write_file(source / "labels/0.txt", "")
    (source / image.with_name("lot2")).symlink_to("missing")
    (source / image.with_name("loop")).symlink_to(".")
    write_file(source / image.with_name("photo.dng"), "")
    for directory in (source / "checked", source / image.with_name("checked")):
        with open_output_directory(directory, "predict"):
            write_source(["overlays/0.png"], root=directory)

    listing = list_source(source)
    assert (listing.layout, [sample.name for sample in listing.samples]) == (layout, [str(image)])
    reasons = dict(line.split(": ") for line in listing.ignored)
    names = [f"{image.parent}/{name}" for name in (".hidden.png", "lot2", "loop/", "photo.dng", "checked/")]
    assert reasons.keys() == {"extra.png", "checked/", *names}
    assert reasons[f"{image.parent}/lot2"] == "a dead symbolic link."
    assert reasons["checked/"] == "the output of a distill command."
    assert list_source(source.rename("moved").absolute()).ignored == listing.ignored


def test_similar_entries_share_a_line():
    source = write_source(
        ["train/good/0.png", "test/good/0.png", *make_names("test_private")], ["ground_truth/cut/0_mask.png"]
    )
    for name in (".DS_Store", "train/.DS_Store", "train/good/._0.png", "train/good/Thumbs.db"):
        write_file(source / name, "")
    assert list_source(source).ignored == [
        "./: 4 entries (.DS_Store, train/.DS_Store, train/good/._0.png and 1 more), "
        "each created by the operating system.",
        "ground_truth/cut/0_mask.png: a mask or annotation that belongs to no image.",
        "test_private/: 5 entries (0.png, 1.png, 2.png and 2 more), "
        "each not among the labeled images of the mvtec layout.",
    ]


def test_manifest_reports_unlisted_images_and_unused_columns():
    source = write_source(["images/0.png", "images/1.png"])
    manifest = write_file(source / "list.csv", "image,label,notes,_lot\nimages/0.png,good,clean,7")
    assert list_source(manifest).ignored == [
        "column 'notes': not one of image, label, split, mask, group, category, domain.",
        "images/1.png: not listed in the manifest.",
    ]
