"""Random access to one version of a shard: in place, or through a local copy where that is impossible."""

import bz2
import gzip
import hashlib
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Sequence
from compression import zstd
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shards.cache_limit import LIMIT_VARIABLE, get_available_bytes
from shards.errors import UserError
from shards.external.archive import ChunkReader
from shards.external.listing import ListedShard
from shards.external.local import LocalStorage
from shards.external.storage import Storage, call_with_retries, iterate_chunks, make_changed_error
from shards.files import atomic_write, remove_path
from shards.locks import lock_file

MAGIC_BYTES = 10
COPY_BLOCK_BYTES = 2**20
CODECS_BY_MAGIC: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip,
    rb"BZh[1-9]1AY&SY": bz2,
    rb"\xfd7zXZ\x00": lzma,
    rb"\x28\xb5\x2f\xfd": zstd,
}


@dataclass(frozen=True)
class _Probe:
    magic: bytes
    size: int | None
    version: str
    has_ranges: bool


class Shard:
    """The constructor requests the first bytes. `cache_directory` holds the derived files of many shards."""

    def __init__(self, listed: ListedShard, storage: Storage, cache_directory: Path) -> None:
        self.listed, self.location, self._storage = listed, listed.location, storage
        probe = call_with_retries(self._request_probe, self.location)
        self.size, self._version = probe.size, probe.version
        self._codec = next((codec for magic, codec in CODECS_BY_MAGIC.items() if re.match(magic, probe.magic)), None)
        self.needs_copy = self._codec is not None or not probe.has_ranges
        # Equal for equal content. The size alone is not, since tar pads to blocks.
        self.state = _hash_value((probe.size, probe.version or self._hash_stored_bytes()))
        self._cache_directory = cache_directory  # this reference keeps the cache from removing the entry
        self._directory = Path(cache_directory, _hash_value(self.location))

    def get_cache_path(self, suffix: str) -> Path:
        return self._directory / f"{self.state}{suffix}"

    def get_or_create_file(self, suffix: str, create: Callable[[Path], object]) -> Path:
        """Return a cached file or directory that is derived from this version. One process calls `create`."""
        path = self.get_cache_path(suffix)
        if path.exists():
            return path
        self._directory.mkdir(exist_ok=True)
        with lock_file(self._directory / f"{suffix}.lock"):
            if not path.exists():
                for outdated_path in self._directory.glob(f"*{path.suffix}"):
                    remove_path(outdated_path)
                with atomic_write(path) as temporary:
                    create(temporary)
        return path

    def iterate_archive(self) -> Generator[bytes]:
        """Yield the whole uncompressed archive."""
        if self.needs_copy:
            return iterate_chunks(LocalStorage(), self._get_or_create_copy())
        return self._iterate_stored_bytes()

    def read_member(self, offset: int, length: int, checksum: int) -> bytes:
        storage: Storage = LocalStorage() if self.needs_copy else self._storage
        location = self._get_or_create_copy() if self.needs_copy else self.location
        content = b"".join(iterate_chunks(storage, location, offset, offset + length))
        if zlib.crc32(content) != checksum:
            raise make_changed_error(location)
        return content

    def _request_probe(self) -> _Probe:
        with self._storage.open_range(self.location, 0, MAGIC_BYTES) as response:
            magic = response.body.read(MAGIC_BYTES)
        if len(magic) < min(MAGIC_BYTES, response.size or 0):  # the connection dropped
            magic += b"".join(iterate_chunks(self._storage, self.location, len(magic), MAGIC_BYTES))
        return _Probe(magic, response.size, response.version, response.is_range)

    def _iterate_stored_bytes(self) -> Generator[bytes]:
        return iterate_chunks(self._storage, self.location, version=self._version)

    def _hash_stored_bytes(self) -> str:
        reader = ChunkReader(self._iterate_stored_bytes())
        reader.read_to_end()
        return reader.sha256.hexdigest()

    def _get_or_create_copy(self) -> str:
        return str(self.get_or_create_file(".tar", self._write_copy))

    def _write_copy(self, path: Path) -> None:
        available_bytes = get_available_bytes(path.parent)
        with closing(self._iterate_stored_bytes()) as chunks, path.open("wb") as copy:
            stored_file = io.BufferedReader(ChunkReader(chunks))
            archive_file = self._codec.open(stored_file) if self._codec else stored_file
            while block := self._read_block(archive_file):
                if copy.tell() + len(block) > available_bytes:
                    raise _make_copy_error(self.location, available_bytes)
                copy.write(block)

    def _read_block(self, file: io.BufferedIOBase) -> bytes:
        try:
            return file.read(COPY_BLOCK_BYTES)
        except (OSError, EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise UserError(f"{self.location}: truncated or damaged compressed data ({error}).") from None


def check_copies_fit(shards: Sequence[Shard], cache_directory: Path) -> None:
    """Raise `UserError` before any download if the missing copies exceed the cache's limit."""
    uncopied = [shard for shard in shards if shard.needs_copy and not shard.get_cache_path(".tar").exists()]
    available_bytes = get_available_bytes(cache_directory)
    if sum(shard.size or 0 for shard in uncopied) > available_bytes:
        raise _make_copy_error(uncopied[0].location, available_bytes)


def _make_copy_error(location: str, available_bytes: float) -> UserError:
    return UserError(
        f"{location}: shards that are compressed, or whose server ignores range requests, are copied to the cache, "
        f"and these exceed the {available_bytes / 1e9:.3g} GB available. To stream them, serve plain .tar files with "
        f"range requests. To copy them, set DISTILL_CACHE to a larger disk, or raise {LIMIT_VARIABLE}."
    )


def _hash_value(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:20]
