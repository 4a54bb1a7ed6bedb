"""One pass over a tar stream, which groups its members into samples and checks that the archive is complete."""

import hashlib
import io
import re
import tarfile
import zlib
from collections.abc import Buffer, Iterator
from dataclasses import dataclass, field

from shards.errors import UserError
from shards.images import OTHER_SUFFIXES, SUFFIXES, is_ignored_name

IMAGE_EXTENSIONS = {suffix[1:] for suffix in SUFFIXES | OTHER_SUFFIXES} | {"img", "image"}
MAX_MEMBER_BYTES = {"image": 512 * 2**20, "mask": 512 * 2**20, "json": 16 * 2**20, "cls": 1024}
# As in WebDataset, the key ends at the first dot of the file name.
MEMBER_NAME_PATTERN = re.compile(r"(?P<key>(.*/)?[^./]+)\.(?P<extension>[^/]*)")


@dataclass
class Member:
    name: str
    offset: int
    content: bytes

    @property
    def extent(self) -> list[int]:
        """[offset, length, CRC-32], as `Record.image` stores them."""
        return [self.offset, len(self.content), zlib.crc32(self.content)]


@dataclass
class RawSample:
    """The adjacent members that share `key`. Only those with a role are read, so no pickle is ever loaded."""

    key: str
    member_names: list[str] = field(default_factory=list)
    members: dict[str, Member] = field(default_factory=dict)  # by role, a key of MAX_MEMBER_BYTES
    error: str | None = None


class ChunkReader(io.RawIOBase):
    """A file over an iterator of chunks, which hashes and counts the bytes that it reads."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self.sha256 = hashlib.sha256()
        self.byte_count = 0
        self.nonzero_end = 0  # the offset after the last byte that is not zero
        self._chunks = chunks
        self._pending = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer)
        self._pending = self._pending or memoryview(self._read_chunk())
        count = min(len(view), len(self._pending))
        view[:count], self._pending = self._pending[:count], self._pending[count:]
        return count

    def read_to_end(self) -> None:
        while self._read_chunk():
            pass

    def _read_chunk(self) -> bytes:
        chunk = next(self._chunks, b"")
        if nonzero_length := len(chunk.rstrip(b"\0")):
            self.nonzero_end = self.byte_count + nonzero_length
        self.byte_count += len(chunk)
        self.sha256.update(chunk)
        return chunk


def iterate_samples(reader: ChunkReader, location: str) -> Iterator[RawSample]:
    """Yield the samples of a tar stream. Raise `UserError` if it is truncated or damaged."""
    try:
        with tarfile.open(fileobj=reader, mode="r|", stream=True) as archive:  # type: ignore[call-overload]
            yield from _group_members(archive)
            members_end = archive.offset
    except (tarfile.TarError, ValueError) as error:
        raise UserError(f"{location}: truncated, or not a tar archive ({error}).") from None
    # tarfile takes a missing or damaged header for the end of the archive.
    reader.read_to_end()
    if reader.byte_count < members_end + tarfile.BLOCKSIZE:
        raise UserError(f"{location}: truncated after {members_end:,} bytes; the end-of-archive marker is missing.")
    if reader.nonzero_end > members_end:
        raise UserError(f"{location}: a damaged header or a second archive follows byte {members_end:,}.")


def _group_members(archive: tarfile.TarFile) -> Iterator[RawSample]:
    sample = None
    while header := archive.next():
        name = header.name.removeprefix("./")
        if header.isdir() or any(map(is_ignored_name, name.replace("../", "").split("/"))):
            continue
        match = MEMBER_NAME_PATTERN.fullmatch(name)
        key, extension = (match["key"], match["extension"].lower()) if match else (name, "")
        if sample is None or sample.key != key:
            if sample:
                yield sample
            sample = RawSample(key)
        sample.member_names.append(name)
        if role := _get_role(extension):
            _add_member(sample, role, archive, header)
    if sample:
        yield sample


def _get_role(extension: str) -> str | None:
    if extension in ("cls", "json"):
        return extension
    *qualifiers, file_type = extension.split(".")
    if file_type not in IMAGE_EXTENSIONS:
        return None
    return "mask" if "mask" in qualifiers else "image"


def _add_member(sample: RawSample, role: str, archive: tarfile.TarFile, header: tarfile.TarInfo) -> None:
    name = sample.member_names[-1]
    if role in sample.members:
        sample.error = f"has two {role} members, {sample.members[role].name} and {name}."
    elif not header.isfile() or header.issparse():
        sample.error = f"{name} is a link or a sparse file. Write the shard with `tar --dereference`."
    elif header.size > MAX_MEMBER_BYTES[role]:
        sample.error = f"{name} is larger than the limit of {MAX_MEMBER_BYTES[role]:,} bytes."
    else:
        file = archive.extractfile(header)
        assert file
        sample.members[role] = Member(name, header.offset_data, file.read())
