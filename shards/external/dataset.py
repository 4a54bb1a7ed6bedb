"""External shards behind the interface of a pack."""

import zlib
from pathlib import Path

import numpy as np

from shards.dataset import Record, ShardDataset
from shards.errors import UserError
from shards.external.archive import ChunkReader
from shards.external.shard import Shard
from shards.external.storage import make_changed_error
from shards.images import decode_image

INDEX_SUFFIX = ".v1.index"  # raise the version when the content of a shard's index changes
MASKS_FILE = "masks.bin"


class ExternalShardDataset(ShardDataset):
    """`directory` has only the index. Images are read from `shards`, and binarized masks from the shards' indexes."""

    def __init__(self, directory: Path, shards: list[Shard], is_remote: bool) -> None:
        self.is_remote = is_remote
        self._shards_by_name = {shard.listed.name: shard for shard in shards}
        super().__init__(directory)

    def read_pixels(self, record: Record) -> np.ndarray:
        return decode_image(self._shards_by_name[record.shard].read_member(*record.image))

    def read_mask(self, record: Record) -> np.ndarray | None:
        if record.mask is None:
            return None
        offset, length, checksum = record.mask
        index_directory = self._shards_by_name[record.shard].get_cache_path(INDEX_SUFFIX)
        with (index_directory / MASKS_FILE).open("rb") as file:
            file.seek(offset)
            content = file.read(length)
        if zlib.crc32(content) != checksum:
            raise UserError(f"{index_directory}: damaged cache directory. Delete it.")
        return decode_image(content) > 0

    def verify(self) -> None:
        for name, shard in self._shards_by_name.items():
            reader = ChunkReader(shard.iterate_archive())
            reader.read_to_end()
            if reader.sha256.hexdigest() != self.shards[name]["sha256"]:
                raise make_changed_error(shard.location)

    def _check_shard_sizes(self) -> None:
        """The shards' sizes and versions are part of the index's cache key."""
