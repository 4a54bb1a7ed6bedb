"""Opens an export with its runtime, without torch."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from distill.inference.metadata import ModelMetadata
from distill.inference.onnx_runtime import open_session, run_session
from distill.inference.openvino_runtime import open_compiled_model
from shards.errors import UserError

Backend = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # uint8 (B, H, W, 3) -> scores and maps


def open_backend(path: Path) -> tuple[ModelMetadata, Backend]:
    if path.suffix == ".bin":
        raise UserError(f"{path}: is not a model by itself. For an OpenVINO export, give {path.with_suffix('.xml')}.")
    if path.suffix == ".xml":
        return open_compiled_model(path)
    session, metadata = open_session(path)
    return metadata, partial(run_session, session)


def list_export_files(run_directory: Path) -> list[Path]:
    """Return the files of the exports in `run_directory`."""
    return sorted(path for path in run_directory.glob("model*") if path.suffix in (".onnx", ".xml", ".bin"))
