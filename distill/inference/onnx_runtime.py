"""Opens an ONNX export with ONNX Runtime, without torch."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from distill.inference.metadata import CHECKSUM_KEY, ModelMetadata
from shards.errors import UserError
from shards.files import name_io_errors
from shards.parallel import get_cpu_count

CHECKSUM_LENGTH = 8
FATAL_LOG_LEVEL = 4


def disable_telemetry() -> None:
    """Call this before anything imports onnxruntime, which starts the uploader. Its API switch acts too late."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def compute_checksum(content: bytes) -> str:
    """Return the CRC-32 of an export's bytes, other than the last `CHECKSUM_LENGTH`, which store it."""
    return f"{zlib.crc32(memoryview(content)[:-CHECKSUM_LENGTH]):08x}"


def create_session(model: Path | bytes) -> Any:
    disable_telemetry()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()  # the default ignores the CPU affinity that SLURM sets
    options.enable_mem_pattern = False  # it allocates another block for each batch size, and is no faster
    options.log_severity_level = FATAL_LOG_LEVEL  # errors are also raised
    providers: list[Any] = ["CPUExecutionProvider"]
    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        providers.insert(0, ("CUDAExecutionProvider", {"use_tf32": 0}))
    return onnxruntime.InferenceSession(model, options, providers)


def run_session(session: Any, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores and maps. `inputs` are the canvases, then the group ids if the graph reads them."""
    scores, maps = session.run(["score", "anomaly_map"], dict(zip(["image", "group_ids"], inputs)))
    return scores, maps


def open_session(path: Path) -> tuple[Any, ModelMetadata]:
    """Return the `InferenceSession` and the metadata of the export at `path`, after verifying its checksum."""
    with name_io_errors(path):
        actual_checksum = compute_checksum(path.read_bytes())
    try:
        session = create_session(path)
        header = session.get_modelmeta().custom_metadata_map
    except Exception as error:  # ONNX Runtime's exceptions have no common base class
        raise UserError(f"{path}: damaged, or not an ONNX file ({type(error).__name__}).") from None
    metadata = ModelMetadata.read(header, path)
    has_checksum = metadata.format > 1 or CHECKSUM_KEY in header
    if has_checksum and header.get(CHECKSUM_KEY) != actual_checksum:
        raise UserError(f"{path}: damaged or edited (checksum mismatch). Copy or export it again.")
    return session, metadata
