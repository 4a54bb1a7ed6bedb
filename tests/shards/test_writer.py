import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import webdataset

from shards import writer
from shards.dataset import ShardDataset, is_shard_dataset
from shards.errors import UserError
from shards.writer import PackOptions, pack_dataset
from tests.support import get_error_message, make_noise_image, make_square_mask, run_cli, run_process, save_image

# Packs photos/ into packs/shards, and exits without any cleanup when it is about to rename the file named argv[1].
KILLED_PACK_SCRIPT = """
import os, sys
from pathlib import Path
from shards.writer import pack_dataset

def exit_on_rename(event, arguments):
    if event == "os.rename" and Path(arguments[1]).name == sys.argv[1]:
        os._exit(9)

sys.addaudithook(exit_on_rename)
pack_dataset(Path("photos"), Path("packs/shards"))
"""


def read_files(directory):
    return {file.name: file.read_bytes() for file in Path(directory).iterdir()}


def write_noise_images(directory, seeds):
    for seed in seeds:
        save_image(f"{directory}/{seed}.png", make_noise_image(seed))


def test_same_input_gives_same_bytes_at_any_location(dataset_directory, capsys):
    shutil.copytree(dataset_directory, "elsewhere/washer")
    assert run_cli("pack", dataset_directory, "a") == run_cli("pack", "elsewhere/washer", "b") == 0
    assert read_files("a") == read_files("b")
    assert ["washer", "test", "4", "8", "8"] in [line.split() for line in capsys.readouterr().out.splitlines()]
    assert run_cli("pack", dataset_directory, "c", "--seed", 1) == 0
    assert read_files("a") != read_files("c")


@pytest.mark.parametrize("by_image", [False, True])
def test_hash_does_not_depend_on_directory_names(by_image):
    options = PackOptions(by_image=by_image)
    write_noise_images("data/bolt/train/good", range(5))
    write_noise_images("data/nut/train/good", range(5, 10))
    category_hash = pack_dataset(Path("data/bolt"), Path("bolt-1"), options).hash
    pooled_hash = pack_dataset(Path("data"), Path("pooled-1"), options).hash

    Path("data/bolt").rename("data/screw")
    Path("data").rename("renamed")
    renamed_category = pack_dataset(Path("renamed/screw"), Path("bolt-2"), options)
    assert (renamed_category.hash, renamed_category.categories) == (category_hash, {"screw"})
    assert pack_dataset(Path("renamed"), Path("pooled-2"), options).hash == pooled_hash


def test_hash_depends_on_pixels_labels_and_masks():
    write_noise_images("photos/good", range(4))
    write_noise_images("photos/bad/dent", [4])
    changes = [
        lambda: None,
        lambda: save_image("photos/good/0.png", make_noise_image(9)),
        lambda: Path("photos/bad/dent").rename("photos/bad/crack"),
        lambda: save_image("photos/masks/crack/4.png", make_square_mask()),
        lambda: save_image("photos/masks/crack/4.png", make_square_mask(at=20)),
    ]
    hashes = set()
    for number, apply_change in enumerate(changes):
        apply_change()
        hashes.add(pack_dataset(Path("photos"), Path(f"pack-{number}")).hash)
    assert len(hashes) == len(changes)


def test_stock_webdataset_reads_the_original_files(dataset_directory):
    pack_dataset(dataset_directory, Path("shards"))
    samples = list(webdataset.WebDataset(sorted(map(str, Path("shards").glob("*.tar"))), shardshuffle=False))
    assert len(samples) == 42
    for sample in samples:
        description = json.loads(sample["json"])
        assert sample["png"] == (dataset_directory / description["name"]).read_bytes()
        assert ("mask.png" in sample) == (description["label"] != "good")


def test_all_unusable_files_are_listed_at_once_or_skipped(dataset_directory, capsys):
    source = Path(shutil.copytree(dataset_directory, "photos"))
    (source / "train/good/000.png").write_bytes(b"")
    (source / "train/good/001.png").write_bytes((dataset_directory / "train/good/001.png").read_bytes()[:2000])
    save_image(source / "ground_truth/stain/002_mask.png", make_square_mask())
    assert run_cli("pack", source, "shards") == 1
    error = capsys.readouterr().err
    assert all(text in error for text in ("000.png: not a PNG", "001.png: unusable", "002_mask.png: the mask is 48x48"))
    assert list(Path().iterdir()) == [source]

    assert run_cli("pack", source, "shards", "--skip-bad") == 0
    dataset = ShardDataset(Path("shards"))
    assert (len(dataset.records), len(dataset.skipped)) == (39, 3)


def test_error_names_the_category_that_is_too_small():
    write_noise_images("data/bolt/train/good", range(3))
    write_noise_images("data/nut/train/good", [3])
    with pytest.raises(UserError, match="data, category 'nut': needs at least 2 images labeled 'good'"):
        pack_dataset(Path("data"), Path("shards"))


def test_no_command_replaces_other_files(dataset_directory, trained_run, capsys):
    save_image("mine/photo.png", make_noise_image(0))
    commands = [
        ("pack", dataset_directory),
        ("inspect", dataset_directory, "--out"),
        ("train", "--out"),
        ("eval", trained_run.directory, "--out"),
        ("predict", trained_run.directory, dataset_directory, "--out"),
    ]
    for command in commands:
        assert "already holds other files" in get_error_message(capsys, *command, "mine")
    assert list(read_files("mine")) == ["photo.png"]


def test_pack_writes_into_the_working_directory(monkeypatch):
    write_noise_images("photos/good", range(3))
    Path("shards").mkdir()
    monkeypatch.chdir("shards")
    assert run_cli("pack", "../photos", ".") == 0
    assert sorted(path.name for path in Path().iterdir()) == ["index.json", "train-00000.tar", "val-00000.tar"]
    assert os.path.samestat(Path().stat(), Path("../shards").stat())


@pytest.mark.slow
@pytest.mark.parametrize("file_name", [writer.STAGING_DIRECTORY, "index.json"])
def test_rerun_replaces_the_files_of_a_killed_pack(file_name):
    write_noise_images("photos/good", range(4))
    write_noise_images("photos/bad", [4])
    run_process(sys.executable, "-c", KILLED_PACK_SCRIPT, file_name, status=9)
    assert list(Path("packs").rglob("test-00000.tar")) and not is_shard_dataset(Path("packs/shards"))

    shutil.rmtree("photos/bad")
    assert len(pack_dataset(Path("photos"), Path("packs/shards")).records) == 4
    names = sorted(path.name for path in Path("packs").rglob("*"))
    assert names == ["index.json", "shards", "train-00000.tar", "val-00000.tar"]


def test_second_pack_into_one_directory_is_refused(monkeypatch):
    write_noise_images("first/good", range(3))
    write_noise_images("second/good", range(3, 8))
    write_shards = writer.write_shards

    def write_shards_and_pack_again(*arguments):
        result = write_shards(*arguments)
        with pytest.raises(UserError, match="another process is writing"):
            pack_dataset(Path("second"), Path("shards"))
        return result

    monkeypatch.setattr(writer, "write_shards", write_shards_and_pack_again)
    pack_dataset(Path("first"), Path("shards"))
    with pytest.raises(UserError, match="already holds other files"):
        pack_dataset(Path("second"), Path("shards"))
    dataset = ShardDataset(Path("shards"))
    dataset.verify()
    assert len(dataset.records) == 3
