"""The expected hashes are those of the packs that version 0.1 writes from the same sources."""

import json
from pathlib import Path

import numpy as np
import pytest

from shards.cache import open_dataset
from shards.dataset import ShardDataset
from shards.writer import PackOptions
from tests.support import make_noise_image, make_square_mask, save_image


def write_directory_source():
    """Include second exposures, an exact copy, a mask, and files that version 0.1 did not list."""
    for seed in range(20):
        save_image(f"source/good/{seed}.bmp", make_noise_image(seed))
    for seed in range(6):
        save_image(f"source/good/{seed}-dim.bmp", make_noise_image(seed) // 2)
        save_image(f"source/bad/{'dent' if seed % 2 else 'crack'}/{seed}.bmp", make_noise_image(100 + seed))
    save_image("source/good/copy.bmp", make_noise_image(7))
    save_image("source/masks/dent/1.png", make_square_mask())
    save_image("source/good/extra.jpe", make_noise_image(200))
    Path("source/notes.txt").touch()
    shape = {"label": "crack", "points": [[5, 5], [20, 20]], "shape_type": "rectangle"}
    Path("source/bad/crack/0.json").write_text(json.dumps({"shapes": [shape], "imagePath": "0.bmp"}))
    return "source"


def write_source_with_unusable_files():
    write_directory_source()
    Path("source/good/empty.png").touch()
    save_image("source/masks/dent/3.png", make_square_mask(shape=(32, 32)))
    return "source"


def write_16_bit_mvtec_source():
    """Include a narrow range, a hot pixel and a leak."""
    for seed in range(14):
        pixels = make_noise_image(seed % 12).astype(np.uint16) + 3000 + seed
        pixels[5, 5] = 16000
        save_image(f"bolt/{'train/good' if seed < 10 else 'test/crack'}/{seed}.tif", pixels)
    return "bolt"


def write_manifest_with_groups():
    rows = ["image,label,group"]
    for seed in range(24):
        save_image(f"images/{seed}.bmp", make_noise_image(seed))
        rows.append(f"images/{seed}.bmp,{'good' if seed % 3 else 'crack'},item{seed // 3}")
    Path("manifest.csv").write_text("\n".join(rows))
    return "manifest.csv"


CASES = {
    "directory": (write_directory_source, {}, "d0afcb9bf5edea3a"),
    "val_defects": (write_directory_source, {"seed": 3, "val_defects": 0.5}, "593fb104ff86a292"),
    "by_image": (write_directory_source, {"by_image": True}, "bfc0fb1814e98dab"),
    "skip_bad": (write_source_with_unusable_files, {"skip_bad": True}, "df49b63ec5d80fff"),
    "16_bit": (write_16_bit_mvtec_source, {}, "bc2ccf51ca92d55d"),
    "groups": (write_manifest_with_groups, {}, "e259b299c83f2800"),
}


@pytest.mark.parametrize(("write_source", "options", "stored_hash"), CASES.values(), ids=CASES)
def test_stored_hash_selects_the_format_1_pack(write_source, options, stored_hash):
    dataset = open_dataset(write_source(), PackOptions(**options), stored_hash)
    assert dataset.hash == ShardDataset(dataset.directory).hash == stored_hash


def test_changed_source_gets_the_current_format():
    source = write_16_bit_mvtec_source()
    Path(source, "train/good/0.tif").unlink()
    assert open_dataset(source, PackOptions(), CASES["16_bit"][2]).hash == open_dataset(source, PackOptions()).hash
