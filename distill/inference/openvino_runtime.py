"""Opens an OpenVINO export, which is a graph (.xml) and its weights (.bin), without torch."""

import os
import threading
import zlib
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from distill.inference.metadata import CHECKSUM_KEY, METADATA_KEY, ModelMetadata
from shards.errors import UserError
from shards.files import name_io_errors
from shards.parallel import get_cpu_count


def import_openvino() -> ModuleType:
    """Without the variable, the import sends a usage event and writes a client id to the home directory."""
    os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    import openvino

    return openvino


def format_checksum_line(graph: bytes, weights: bytes) -> bytes:
    """Return the last line of the .xml file: a comment with the CRC-32 of the lines before it and of the weights."""
    return f"<!-- {CHECKSUM_KEY} {zlib.crc32(weights, zlib.crc32(graph)):08x} -->\n".encode()


class OpenVinoBackend:
    """Scores one canvas at a time, because static shapes let OpenVINO fold the resize and choose its kernels."""

    def __init__(self, model: Any, canvas: tuple[int, int]) -> None:
        shapes = {"image": [1, *canvas, 3], "group_ids": [1]}
        model.reshape(dict(list(shapes.items())[: len(model.inputs)]))
        properties = {
            "INFERENCE_PRECISION_HINT": "f32",  # the default is bf16 where the CPU has it, which changes verdicts
            "INFERENCE_NUM_THREADS": get_cpu_count(),
            "ENABLE_CPU_PINNING": False,  # several processes would be pinned to the same cores
        }
        self.compiled_model = import_openvino().Core().compile_model(model, "CPU", properties)
        self._lock = threading.Lock()  # calls share one inference request

    def __call__(self, *inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores and maps. `inputs` are the canvases, then the group ids if the graph reads them."""
        with self._lock:
            outputs = [self.compiled_model([row[None] for row in rows]) for rows in zip(*inputs)]
        scores, maps = (np.concatenate([output[name] for output in outputs]) for name in ("score", "anomaly_map"))
        return scores, maps


def open_compiled_model(path: Path) -> tuple[ModelMetadata, OpenVinoBackend]:
    """Open the .xml file at `path`, after verifying its checksum."""
    with name_io_errors(path):
        content = path.read_bytes()
    if METADATA_KEY.encode() not in content:
        raise UserError(f"{path}: damaged, or not a distill-ad model.")
    if not (weights_file := path.with_suffix(".bin")).is_file():
        raise UserError(f"{weights_file}: is missing. It has the weights of {path.name}; copy both files.")
    with name_io_errors(weights_file):
        weights = weights_file.read_bytes()
    graph = content.rpartition(b"<!--")[0]
    if content != graph + format_checksum_line(graph, weights):
        raise UserError(
            f"{path}: damaged or edited, or {weights_file.name} is (checksum mismatch). Copy or export both again."
        )
    try:
        model = import_openvino().Core().read_model(graph, weights)
        header = {METADATA_KEY: model.get_rt_info(METADATA_KEY).astype(str)}
    except RuntimeError:
        raise UserError(f"{path}: the installed OpenVINO cannot read it. Upgrade it, or export again.") from None
    metadata = ModelMetadata.read(header, path)
    return metadata, OpenVinoBackend(model, metadata.geometry.canvas)
