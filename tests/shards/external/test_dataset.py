"""Samples, labels and splits of local shards, and the errors for damaged ones."""

import pickle
import shutil
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from shards.errors import UserError
from shards.external import index
from shards.synthetic import write_demo_dataset
from shards.writer import pack_dataset
from tests.shards.external.support import RGB_SHAPE, get_seed, make_sample, open_shards, write_dataset, write_shard
from tests.support import make_noise_image, make_square_mask


class CreatesFileWhenUnpickled:
    def __reduce__(self):
        return open, ("unpickled", "w")


def get_seeds(dataset, *splits):
    return sorted(get_seed(record) for split in splits for record in dataset.get_split(split))


@pytest.mark.parametrize("suffix", [".tar", ".tar.gz", ".tar.xz"])
def test_stock_shards_give_their_pixels_labels_and_masks(suffix):
    dataset = open_shards(write_dataset("shards", suffix))
    assert get_seeds(dataset, "train", "val") == list(range(15))
    assert get_seeds(dataset, "test") == list(range(100, 106))
    assert 0 < len(dataset.get_split("val")) < len(dataset.get_split("train"))
    assert dataset.skipped == dataset.leaks == []
    for record in dataset.records:
        is_defect = get_seed(record) >= 103
        assert np.array_equal(dataset.read_pixels(record), make_noise_image(get_seed(record), RGB_SHAPE))
        assert record.label == ("defect" if is_defect else "good")
        assert np.array_equal(dataset.read_mask(record), make_square_mask() > 0 if is_defect else None)
    dataset.verify()


def test_brace_pattern_selects_shards_and_the_hash_does_not_depend_on_their_location(shard_directory):
    assert get_seeds(open_shards("shards/train-{000,002}.tar"), "train", "val") == [*range(5), *range(10, 15)]
    assert get_seeds(open_shards("shards/test-000.tar"), "test") == list(range(100, 106))
    shutil.copytree("shards", "moved")
    assert open_shards("moved/{test-000,train-{000..002}}.tar").hash == open_shards("shards").hash


@pytest.mark.parametrize(
    ("members", "label"),
    [
        ({"cls": b" 0\n"}, "good"),
        ({"cls": 3}, "defect-3"),
        ({"json": {"label": 0}}, "good"),
        ({"json": {"label": "0"}}, "good"),
        ({"json": {"label": 1.0}}, "defect"),
        ({"json": {"label": "OK"}}, "good"),
        ({"json": {"label": "crack"}}, "crack"),
        ({"json": {"label": "crack"}, "cls": 2}, "crack"),
        ({"json": {"caption": "a nut"}, "cls": 1}, "defect"),
        ({"mask.png": make_square_mask()}, "defect"),
        ({"mask.png": make_square_mask(0)}, "good"),
    ],
)
def test_label_is_read_from_cls_json_or_mask(members, label):
    write_shard("test.tar", [make_sample(1, **members)])
    assert [record.label for record in open_shards("test.tar").records] == [label]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"txt": "a nut"}, "has no label"),
        ({"cls": -1}, "-1"),
        ({"cls": b"\xff"}, "cls"),
        ({"json": b"{"}, "not valid JSON"),
        ({"json": {"label": True}}, "true"),
        ({"json": {"label": "unknown"}}, "does not state"),
        ({"json": {"label": "False"}}, "does not state"),
        ({"json": {"label": [0, 1]}}, r"\[0, 1\]"),
        ({"json": {"label": "crack"}, "cls": 0}, "contradicts"),
        ({"json": {"label": 0, "split": "train"}}, "split"),
        ({"cls": 0, "depth.png": make_square_mask()}, "two image members"),
        ({"cls": 0, "png": b"text"}, "not a PNG"),
        ({"cls": 0, "mask.png": make_square_mask()}, "mask"),
        ({"cls": 1, "mask.png": make_square_mask(shape=(20, 30))}, "30x20"),
    ],
)
def test_unusable_sample_is_refused_or_listed_as_skipped(members, message):
    write_shard("test.tar", [make_sample(1), make_sample(2, **members)])
    with pytest.raises(UserError, match=rf"data.skip_bad(.|\n)*test.tar/0002.*{message}"):
        open_shards("test.tar")
    dataset = open_shards("test.tar", skip_bad=True)
    assert get_seeds(dataset, "test") == [1]
    assert [line[:13] for line in dataset.skipped] == ["test.tar/0002"]


def test_members_are_never_unpickled():
    pickles = dict.fromkeys(["pyd", "pkl", "pickle", "pth", "npy"], pickle.dumps(CreatesFileWhenUnpickled()))
    write_shard("test.tar", [make_sample(1, cls=0, **pickles), {"__key__": "0002", "cls": 0, **pickles}])
    dataset = open_shards("test.tar", skip_bad=True)
    assert get_seeds(dataset, "test") == [1]
    assert "0002: has no image" in dataset.skipped[0]
    assert not Path("unpickled").exists()


def test_training_shard_may_have_no_labels_but_not_some():
    samples = [{"__key__": f"{seed}", "png": make_noise_image(seed)} for seed in range(5)]
    write_shard("train.tar", samples)
    assert [record.label for record in open_shards("train.tar").records] == ["good"] * 5
    write_shard("train.tar", [*samples, make_sample(9, cls=1)])
    with pytest.raises(UserError, match="5 unusable(.|\n)*has no label"):
        open_shards("train.tar")


def test_validation_shard_is_kept_and_defects_never_train(shard_directory):
    write_shard("shards/val-000.tar", map(make_sample, range(50, 54)))
    write_shard("shards/train-003.tar", [make_sample(60, cls=1)])
    dataset = open_shards("shards")
    assert get_seeds(dataset, "train") == list(range(15))
    assert get_seeds(dataset, "val") == list(range(50, 54))
    assert [line.partition(":")[0] for line in dataset.skipped] == ["train-003.tar/0060.png"]


def test_validation_holds_out_whole_groups_and_a_copy_in_test_is_a_leak():
    write_shard("shards/train.tar", [make_sample(n, json={"label": 0, "group": n % 8}) for n in range(24)])
    write_shard("shards/test.tar", [make_sample(3)])
    dataset = open_shards("shards")
    group_sizes = Counter(seed % 8 for seed in get_seeds(dataset, "val"))
    assert set(group_sizes.values()) == {3}
    assert [(image.name, duplicate.name) for image, duplicate in dataset.leaks] == [
        ("test.tar/0003.png", "train.tar/0003.png")
    ]
    assert get_seeds(open_shards("shards", seed=1), "val") != get_seeds(dataset, "val")


def test_shards_without_a_split_are_split_like_a_directory_of_images():
    write_shard("shard-0.tar", [make_sample(seed, cls=int(seed >= 20)) for seed in range(23)])
    dataset = open_shards("shard-0.tar")
    assert dataset.layout == "folders"
    assert get_seeds(dataset, "train", "val", "test") == list(range(23))
    assert {(record.split, record.is_good) for record in dataset.records} == {
        ("train", True),
        ("val", True),
        ("test", True),
        ("test", False),
    }


def test_placeholder_group_is_empty():
    write_shard("test.tar", [make_sample(n, json={"label": 0, "group": g}) for n, g in enumerate(["N/A", None, 0])])
    assert [record.group for record in open_shards("test.tar").records] == ["", "", "0"]


def test_category_selects_samples():
    samples = [make_sample(n, json={"label": 0, "category": ["bolt", "nut"][n % 2]}) for n in range(12)]
    write_shard("train.tar", samples)
    assert open_shards("train.tar", category="pooled").categories == {"bolt", "nut"}
    assert get_seeds(open_shards("train.tar", category="nut"), "train", "val") == list(range(1, 12, 2))
    with pytest.raises(UserError, match="Did you mean 'nut'"):
        open_shards("train.tar", category="nuts")
    with pytest.raises(UserError, match="layout"):
        open_shards("train.tar", layout="mvtec")


def test_shards_of_a_pack_keep_their_splits_and_labels():
    write_demo_dataset(Path("washer"), train=5, test=1, side=64)
    packed = pack_dataset(Path("washer"), Path("pack"))
    external = open_shards("pack/{train,val,test}-00000.tar")
    expected, actual = (
        sorted((r.digest, r.split, r.label, r.category, r.mask is None) for r in dataset.records)
        for dataset in (packed, external)
    )
    assert actual == expected


@pytest.mark.parametrize("damage", ["between members", "in a header", "in a member", "checksum", "empty", "appended"])
def test_damaged_shard_is_refused_even_with_skip_bad(shard_directory, damage):
    path = shard_directory / "train-001.tar"
    content = path.read_bytes()
    with tarfile.open(path) as archive:
        header, image = archive.getmembers()[4:6]
    damaged_content = {
        "between members": content[: header.offset],
        "in a header": content[: header.offset + 100],
        "in a member": content[: image.offset_data + 100],
        "checksum": content[: header.offset] + b"x" * 512 + content[header.offset + 512 :],
        "empty": b"",
        "appended": content + content,
    }
    path.write_bytes(damaged_content[damage])
    with pytest.raises(UserError, match="train-001.tar: (truncated|a damaged header)"):
        open_shards(shard_directory, skip_bad=True)


def test_truncated_compressed_shard_is_refused():
    path = write_dataset("shards", ".tar.gz") / "train-001.tar.gz"
    path.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(UserError, match="train-001.tar.gz: truncated or damaged compressed data"):
        open_shards("shards")


def test_missing_shard_is_refused(shard_directory):
    Path("shards/train-001.tar").unlink()
    with pytest.raises(UserError, match="train-001.tar: No such file"):
        open_shards("shards/train-{000..002}.tar", skip_bad=True)
    with pytest.raises(UserError, match="lacks shard number 1"):
        open_shards("shards")
    assert open_shards("shards", skip_bad=True).skipped == ["train-*: lacks shard number 1 (1 missing in all)."]


def test_changed_shard_stops_reads_and_is_the_only_one_indexed_again(shard_directory, monkeypatch):
    dataset = open_shards("shards")
    old_size = Path("shards/train-001.tar").stat().st_size
    write_shard("shards/train-001.tar", map(make_sample, range(30, 35)))
    assert Path("shards/train-001.tar").stat().st_size == old_size
    with pytest.raises(UserError, match="train-001.tar: the shard changed"):
        dataset.read_pixels(next(record for record in dataset.records if get_seed(record) == 7))
    with pytest.raises(UserError, match="train-001.tar: the shard changed"):
        dataset.verify()

    indexed_names, iterate_samples = [], index.iterate_samples

    def record_call(reader, location):
        indexed_names.append(Path(location).name)
        return iterate_samples(reader, location)

    monkeypatch.setattr(index, "iterate_samples", record_call)
    reopened = open_shards("shards")
    assert indexed_names == ["train-001.tar"]
    assert get_seeds(reopened, "train", "val") == [*range(5), *range(10, 15), *range(30, 35)]
    assert reopened.hash != dataset.hash
