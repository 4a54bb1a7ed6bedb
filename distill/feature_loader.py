"""The teacher's features of the training tiles, as `Model.fit` receives them."""

import itertools
import math
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from distill import distributed
from distill.data import TrainingData
from distill.models.base import FeatureBatch, Features
from distill.models.holdout import get_image_id
from distill.signals import StoppedError, StopRequest
from shards.files import name_io_errors
from shards.parallel import track_progress

PREPARE_TILE_COUNT = 256
MAX_SPILL_BYTES = 16 * 2**30
SPILL_FRACTION = 1 / 4  # of the disk's free space


class FeatureSpill:
    """Keeps batches of features in an unnamed file, so that later passes need neither the teacher nor memory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.max_bytes = min(MAX_SPILL_BYTES, SPILL_FRACTION * shutil.disk_usage(directory).free)
        self.file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self.offsets: dict[int, list[int]] = {}
        self.byte_count = 0

    def write(self, key: int, features: Features) -> None:
        """Store `features`, unless the file has reached this rank's share of the limit."""
        if self.byte_count * distributed.get_world_size() > self.max_bytes:
            return
        self.file.seek(self.byte_count)
        self.offsets[key] = []
        with name_io_errors(self.directory):
            for level in features:
                self.offsets[key].append(self.file.tell())
                np.save(self.file, level.permute(0, 2, 3, 1).float().cpu().numpy())
        self.byte_count = self.file.tell()

    def read(self, key: int) -> Features:
        features = []
        for offset in self.offsets.get(key, []):
            self.file.seek(offset)
            features.append(torch.from_numpy(np.load(self.file)).permute(0, 3, 1, 2))
        return features

    def close(self) -> None:
        self.file.close()


class TeacherFeatureLoader:
    """Implements `FeatureLoader`."""

    def __init__(self, data: TrainingData, seed: int, stop: StopRequest, spill: FeatureSpill) -> None:
        self.data, self.stop, self.spill = data, stop, spill
        self.generator = torch.Generator().manual_seed(seed)
        self.tile_count, records = data.images.tile_count, data.images.records
        self.sample_indices = torch.arange(self.tile_count, device=data.device) // data.images.geometry.tile_count
        ids_by_image = (
            data.images.get_group_ids(range(len(records))),
            [get_image_id(record.digest) for record in records],
            np.unique([record.category for record in records], return_inverse=True)[1],
        )
        self.group_ids, self.image_ids, self.category_ids = (
            torch.tensor(ids, device=data.device)[self.sample_indices] for ids in ids_by_image
        )

    def __iter__(self) -> Iterator[FeatureBatch]:
        """Each rank computes one batch of each round, and every rank yields all of them in order."""
        rank, world_size = distributed.get_rank(), distributed.get_world_size()
        rounds = list(itertools.batched(self.data.split_into_batches(), world_size, strict=False))
        for batches in track_progress(rounds, "Fitting", len(rounds)) if world_size == 1 else rounds:
            features = self._read_features(batches[rank]) if rank < len(batches) else []
            if world_size > 1:
                features = [level.cpu() for level in features]  # a pickled tensor keeps its sender's device
            gathered = distributed.all_gather_objects((features, bool(self.stop)))
            if any(must_stop for _, must_stop in gathered):
                raise StoppedError("Stopped before the model was fitted. Repeat the command with the same --out.")
            for tile_indices, (levels, _) in zip(batches, gathered):
                yield self._make_batch(levels, tile_indices)

    def sample(self) -> Iterator[Features]:
        stride = math.ceil(self.tile_count / PREPARE_TILE_COUNT)
        return map(self.data.read_features, self.data.split_into_batches(stride))

    def _read_features(self, tile_indices: Sequence[int]) -> Features:
        if not (features := self.spill.read(tile_indices[0])):
            features = self.data.read_features(tile_indices)
            self.spill.write(tile_indices[0], features)
        return features

    def _make_batch(self, features: Features, tile_indices: Sequence[int]) -> FeatureBatch:
        rows, device = list(tile_indices), self.data.device
        return FeatureBatch([level.to(device) for level in features], self.sample_indices[rows], self.group_ids[rows])
