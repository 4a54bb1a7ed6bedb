"""Checksummed tensor files, and `model.safetensors`, which has all weights that prediction needs, the teacher's too."""

import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.config import Config, build_model, parse_stored_config
from distill.device import get_device
from distill.inference.metadata import CHECKSUM_KEY, METADATA_KEY, ModelMetadata
from distill.inference.scorer import Scorer
from shards.errors import UserError
from shards.files import atomic_write, name_io_errors, open_scratch_directory
from shards.parallel import prefetch

TRAINED_ON = "trained_on"


def compute_checksum(tensors: dict[str, Tensor], header: str) -> str:
    """Return a CRC-32 of `header` and of each tensor's name, dtype, shape and bytes. Tensors are read in parallel."""

    def describe_tensor(name: str) -> list[Any]:
        tensor = tensors[name]
        content = tensor.flatten().view(torch.uint8).numpy()
        return [name, str(tensor.dtype), list(tensor.shape), zlib.crc32(content.data)]

    description = json.dumps([header, *prefetch(describe_tensor, sorted(tensors))])
    return f"{zlib.crc32(description.encode()):08x}"


def _move_to_host(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}


def write_tensors(path: Path, tensors: dict[str, Tensor], header: str) -> None:
    """Write `tensors`, `header` and their checksum to the safetensors file `path`, atomically."""
    tensors = _move_to_host(tensors)
    metadata = {METADATA_KEY: header, CHECKSUM_KEY: compute_checksum(tensors, header)}
    try:
        with atomic_write(path) as temporary, open_scratch_directory(temporary) as scratch_directory:
            # safetensors creates a randomly named file beside its target, with mode 0600.
            scratch_file = scratch_directory / path.name
            save_file(tensors, scratch_file, metadata)
            temporary.touch()
            scratch_file.chmod(temporary.stat().st_mode)
            scratch_file.replace(temporary)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path}: could not be written ({cause}). Earlier files are intact.") from None


@contextmanager
def _open_tensor_file(path: Path) -> Iterator[Any]:
    with name_io_errors(path):
        path.open("rb").close()  # safetensors reports every failure to open as a missing file
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise UserError(f"{path}: damaged ({error}).") from None


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata of `path`. Raise `UserError` only if it is damaged, otherwise `OSError`."""
    with _open_tensor_file(path) as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        metadata = file.metadata() or {}
    expected_checksum = metadata.get(CHECKSUM_KEY)  # version 0.1 wrote none
    if expected_checksum is not None and expected_checksum != compute_checksum(tensors, metadata.get(METADATA_KEY, "")):
        raise UserError(f"{path}: damaged (checksum mismatch).")
    return tensors, metadata


def read_training_digests(path: Path) -> set[str]:
    """Return the pixel digests of the training images of the model at `path`, without reading its weights."""
    with _open_tensor_file(path) as file:
        return _decode_digests(file.get_tensor(TRAINED_ON))


def read_metadata(path: Path) -> ModelMetadata:
    """Return the metadata of the model at `path`, without reading its weights."""
    with _open_tensor_file(path) as file:
        return ModelMetadata.read(file.metadata(), path)


def _decode_digests(digests: Tensor) -> set[str]:
    return {bytes(row).hex() for row in digests.tolist()}


def _set_model_id(metadata: ModelMetadata, weights: dict[str, Tensor]) -> ModelMetadata:
    return metadata.model_copy(update={"model_id": compute_checksum(weights, metadata.geometry.ignore_mask or "")})


@dataclass
class SavedModel:
    scorer: Scorer
    metadata: ModelMetadata
    trained_on: Iterable[str]  # pixel digests, so that calibration can exclude the training images

    @property
    def config(self) -> Config:
        return parse_stored_config(self.metadata.config, Path("model.safetensors"))

    def save(self, path: Path) -> None:
        digests = torch.tensor([list(bytes.fromhex(digest)) for digest in sorted(self.trained_on)], dtype=torch.uint8)
        weights = _move_to_host(self.scorer.state_dict())
        self.metadata = _set_model_id(self.metadata, weights)
        write_tensors(path, weights | {TRAINED_ON: digests}, self.metadata.to_json())

    @classmethod
    def load(cls, path: Path, device: torch.device | None = None) -> Self:
        tensors, header = read_tensors(path)
        metadata = ModelMetadata.read(header, path)
        config = parse_stored_config(metadata.config, path)
        scorer = Scorer(build_model(config, pretrained=False), metadata.geometry, config)
        try:
            trained_on = _decode_digests(tensors.pop(TRAINED_ON))
            scorer.load_state_dict(tensors)
        except KeyError, RuntimeError:
            raise UserError(f"{path}: its weights do not match the installed model '{config.arch}'.") from None
        if not metadata.model_id:  # formats 1 and 2
            metadata = _set_model_id(metadata, tensors)
        scorer.to(device or get_device(), memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cls(scorer.eval(), metadata, trained_on)
