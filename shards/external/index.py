"""The cached index of one shard: its validated samples, with their positions, fingerprints and masks."""

import json
import re
import shutil
import zlib
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path
from threading import Event

from shards.errors import UserError
from shards.external.archive import ChunkReader, RawSample, iterate_samples
from shards.external.dataset import INDEX_SUFFIX, MASKS_FILE
from shards.external.labels import get_text_field, read_fields, read_label
from shards.external.shard import Shard
from shards.external.source import SPLIT_PATTERN
from shards.files import read_json
from shards.samples import GOOD, Listing, Sample
from shards.validation import ValidatedSample, validate_samples

SAMPLES_FILE = "samples.json"
FINGERPRINTS_FILE = "fingerprints.bin"
STAGING_DIRECTORY = "staging"
BATCH_BYTES = 64 * 2**20
BATCH_SAMPLE_COUNT = 256
DOCUMENT_PATTERN = re.compile(r"[^.]*(\.(md|txt))?")


@dataclass(slots=True)
class IndexedSample:
    """`image` is [offset, length, CRC-32] in the shard, and `mask` the same in MASKS_FILE."""

    name: str
    label: str
    split: str | None
    category: str
    domain: str
    group: str
    size: list[int]
    value_range: list[int] | None
    digest: str
    fingerprint_offset: int
    image: list[int]
    mask: list[int] | None


@dataclass
class ShardIndex:
    """Names and messages are relative to the shard, whose own name depends on the source."""

    byte_count: int = 0
    sha256: str = ""
    has_images_only: bool = True
    samples: list[IndexedSample] = field(default_factory=list)
    unlabeled_names: list[str] = field(default_factory=list)  # samples that are stored as good
    problems: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)


def get_or_create_index(shard: Shard, cancellation: Event) -> Path:
    return shard.get_or_create_file(INDEX_SUFFIX, lambda directory: _IndexWriter(directory).write(shard, cancellation))


def read_index(shard: Shard) -> ShardIndex:
    fields = read_json(shard.get_cache_path(INDEX_SUFFIX) / SAMPLES_FILE)
    return ShardIndex(**fields | {"samples": [IndexedSample(**sample) for sample in fields["samples"]]})


class _IndexWriter:
    """Stages one batch of samples at a time as files, so that they are validated as any other source is."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.staging_directory = directory / STAGING_DIRECTORY
        self.index = ShardIndex()
        self.keys: set[str] = set()
        self.batch: list[Sample] = []
        self.batch_bytes = 0
        self.image_extents: dict[str, list[int]] = {}  # of the batch, by sample name
        self.member_names: dict[str, str] = {}  # of the batch, by staged path

    def write(self, shard: Shard, cancellation: Event) -> None:
        self.staging_directory.mkdir(parents=True)
        with closing(shard.iterate_archive()) as chunks:
            reader = ChunkReader(chunks)
            for raw_sample in iterate_samples(reader, shard.location):
                if cancellation.is_set():
                    raise CancelledError
                self._add_sample(raw_sample)
                if len(self.batch) == BATCH_SAMPLE_COUNT or self.batch_bytes >= BATCH_BYTES:
                    self._validate_batch()
        self._validate_batch()
        self.staging_directory.rmdir()
        self.index.byte_count, self.index.sha256 = reader.byte_count, reader.sha256.hexdigest()
        (self.directory / SAMPLES_FILE).write_text(json.dumps(asdict(self.index)))

    def _add_sample(self, raw_sample: RawSample) -> None:
        names = raw_sample.member_names
        if all(DOCUMENT_PATTERN.fullmatch(Path(name).name) for name in names):
            self.index.ignored += [f"{name}: not part of a sample." for name in names]
            return
        if len(names) > 1 or "image" not in raw_sample.members:
            self.index.has_images_only = False
        try:
            self._check_members(raw_sample)
            self.batch.append(self._stage_sample(raw_sample))
        except UserError as error:
            self.index.problems.append(f"{raw_sample.key}: {error}")

    def _check_members(self, raw_sample: RawSample) -> None:
        if raw_sample.key in self.keys:
            raise UserError("this key occurs twice. A sample's members must be adjacent, as after `tar --sort=name`.")
        self.keys.add(raw_sample.key)
        if raw_sample.error:
            raise UserError(raw_sample.error)
        if "image" not in raw_sample.members:
            raise UserError(f"has no image file, only {', '.join(raw_sample.member_names[:8])}.")

    def _stage_sample(self, raw_sample: RawSample) -> Sample:
        fields = read_fields(raw_sample)
        label = read_label(raw_sample, fields)
        split = _parse_json_split(fields["split"]) if "split" in fields else None
        image = raw_sample.members["image"]
        masks = [self._stage_member(raw_sample, "mask")] if "mask" in raw_sample.members else []
        if label is None and not masks:
            self.index.unlabeled_names.append(image.name)
            label = GOOD
        self.image_extents[image.name] = image.extent
        category, domain, group = (get_text_field(fields, key) for key in ("category", "domain", "group"))
        return Sample(self._stage_member(raw_sample, "image"), image.name, label, split, masks, category, domain, group)

    def _stage_member(self, raw_sample: RawSample, role: str) -> Path:
        member = raw_sample.members[role]
        path = self.staging_directory / f"{len(self.member_names)}.img"  # a member's own name may be any path
        path.write_bytes(member.content)
        self.member_names[str(path)] = member.name
        self.batch_bytes += len(member.content)
        return path

    def _validate_batch(self) -> None:
        items, problems = validate_samples(Listing("webdataset", self.batch))
        staged_path_pattern = re.compile(rf"{re.escape(str(self.staging_directory))}/\d+\.img")
        self.index.problems += [
            staged_path_pattern.sub(lambda match: self.member_names[match[0]], problem) for problem in problems
        ]
        self.index.samples += self._store_items(items)
        shutil.rmtree(self.staging_directory)
        self.staging_directory.mkdir()
        self.batch, self.batch_bytes, self.image_extents, self.member_names = [], 0, {}, {}

    def _store_items(self, items: list[ValidatedSample]) -> Iterator[IndexedSample]:
        with (
            (self.directory / FINGERPRINTS_FILE).open("ab") as fingerprints,
            (self.directory / MASKS_FILE).open("ab") as masks,
        ):
            for item in items:
                sample, summary, mask_png = item.sample, item.image, item.mask_png
                yield IndexedSample(
                    name=sample.name,
                    label=str(sample.label),
                    split=sample.split,
                    category=sample.category,
                    domain=sample.domain,
                    group=sample.group,
                    size=list(summary.size),
                    value_range=list(summary.value_range) if summary.value_range else None,
                    digest=summary.digest,
                    fingerprint_offset=fingerprints.tell(),
                    image=self.image_extents[sample.name],
                    mask=[masks.tell(), len(mask_png), zlib.crc32(mask_png)] if mask_png else None,
                )
                fingerprints.write(summary.fingerprint.tobytes())
                masks.write(mask_png or b"")


def _parse_json_split(value: object) -> str | None:
    match = SPLIT_PATTERN.fullmatch(str(value))
    if match is None:
        raise UserError(f"the json split must be train, val or test (got {json.dumps(value)[:40]}).")
    return match.lastgroup
