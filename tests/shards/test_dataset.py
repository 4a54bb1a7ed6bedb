from pathlib import Path

import pytest

from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.writer import pack_dataset
from tests.support import get_error_message, make_noise_image, save_image


@pytest.fixture
def dataset():
    for seed in range(4):
        save_image(f"photos/good/{seed}.png", make_noise_image(seed))
    return pack_dataset(Path("photos"), Path("shards"))


def test_error_names_the_damaged_shard(dataset, capsys):
    shard, record = Path("shards/train-00000.tar"), dataset.get_split("train")[0]
    content = bytearray(shard.read_bytes())
    content[record.image[0] + 100] ^= 1
    shard.write_bytes(content)
    with pytest.raises(UserError, match="train-00000.tar: damaged"):
        dataset.read_pixels(record)
    assert "train-00000.tar: damaged" in get_error_message(capsys, "inspect", "shards")

    shard.write_bytes(content[: len(content) // 1024 * 512])
    with pytest.raises(UserError, match="train-00000.tar: damaged"):
        ShardDataset(Path("shards"))


def test_edited_index_is_refused(dataset):
    index_file = dataset.directory / "index.json"
    index_file.write_text(index_file.read_text().replace("good/0.png", "good/9.png"))
    with pytest.raises(UserError, match="index.json: damaged or edited"):
        ShardDataset(dataset.directory)
