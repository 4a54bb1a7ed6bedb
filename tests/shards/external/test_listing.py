"""Which sources are external, and which shards, splits and categories they name."""

from pathlib import Path

import pytest

from distill import make_config
from shards.errors import UserError
from shards.external import is_external_source, normalize_source
from shards.external.listing import list_shards
from shards.external.local import LocalStorage
from tests.shards.external.support import open_shards


def create_files(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text("[]")


def list_source(source="data"):
    return list_shards(normalize_source(source), LocalStorage())


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["shard-0.tar"], True),
        (["train/0.tar.gz", "preview.png"], True),
        (["train-0.tar", "index.json"], True),  # another tool's index
        (["train-0.tar", "assets/a.png", "assets/b.png"], True),
        (["train.tar", "train/good/a.png", "train/good/b.png"], False),
        (["valve2.tar", "a.png", "b.png"], False),
        ([".backup/train-0.tar", "notes.txt"], False),
    ],
)
def test_shard_directory_is_told_from_image_directory(names, expected):
    create_files(*names)
    assert is_external_source("data") == expected


def test_pack_and_directory_with_braces_in_its_name_are_not_external():
    create_files("train-00000.tar", "lot {1,2}/a.png")
    Path("data/index.json").write_text('{"format": 1, "layout": "mvtec", "records": []}')
    assert not is_external_source("data")
    assert not is_external_source("data/lot {1,2}")
    assert is_external_source("data/lot {1,3}")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pipe:touch executed # SECRET", "never run"),
        ("gs://bucket/SECRET", "gs:// is not supported"),
        ("http://user:SECRET@127.0.0.1:9/train-0.tar", "netrc"),
        ("s3://key:SECRET/abc@bucket/shards", "AWS_SECRET_ACCESS_KEY"),
        ("https://127.0.0.1:9/train-0.tar?X-Amz-Signature=SECRET", "DISTILL_URL_QUERY"),
    ],
)
def test_commands_and_credentials_are_refused_without_being_quoted(source, message):
    for use_source in (open_shards, lambda source: make_config({"arch": "rd", "data.source": source})):
        with pytest.raises(UserError, match=message) as error:
            use_source(source)
        assert "SECRET" not in str(error.value).replace("AWS_SECRET", "")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("train.tar", "train"),
        ("Validation_3.tar", "val"),
        ("testset7.tgz", "test"),
        ("train-test-rig-0.tar", "train"),
        ("valve-test-0.tar", "test"),
        ("valve-0.tar", None),
        ("test/0.tar", "test"),
    ],
)
def test_split_is_read_from_the_name(name, split):
    create_files(name)
    assert [shard.split for shard in list_source().shards] == [split]


def test_directories_state_the_split_or_the_category():
    create_files("test/nut/0.tar", "bolt/train/0.tar", "bolt/train-10.tar", "bolt/train-9.tar", "._train-0.tar")
    assert [(shard.name, shard.split, shard.category) for shard in list_source().shards] == [
        ("bolt/train-9.tar", "train", "bolt"),
        ("bolt/train-10.tar", "train", "bolt"),
        ("bolt/train/0.tar", "train", "bolt"),
        ("test/nut/0.tar", "test", "nut"),
    ]


@pytest.mark.parametrize(
    ("names", "source", "message"),
    [
        (["train-0.tar", "extra-0.tar"], "data", "extra-0.tar: the name does not start with train, val or test"),
        (["trainval-0.tar"], "data", "trainval-0.tar: the name states no single split"),
        (["nut-train-val-0.tar"], "data", "no single split"),
        (["notes.txt"], "data", "lists no .tar shards"),
        ([], "data/train-{0,0}.tar", "train-0.tar 2 times"),
        ([], "data/{train-{0,1}.tar", "unbalanced"),
        ([], "data/train-{0..99999999999}.tar", "limit of 100,000 shards"),
    ],
)
def test_ambiguous_or_excessive_listing_is_refused(names, source, message):
    create_files(*names)
    with pytest.raises(UserError, match=message):
        list_source(source)


@pytest.mark.parametrize(
    ("names", "missing_number"),
    [
        (["train-0.tar", "train-2.tar", "test-1.tar"], 1),
        (["train-0-of-3.tar", "train-1-of-3.tar"], 2),
        (["train-20260101.tar", "train-20260108.tar"], None),
        (["train-1.tar", "train-2.tar"], None),
    ],
)
def test_gap_in_shard_numbers_is_detected(names, missing_number):
    create_files(*names)
    expected = f"{Path('data').absolute()}/train-*: lacks shard number {missing_number} (1 missing in all)."
    assert list_source().gaps == ([expected] if missing_number else [])
