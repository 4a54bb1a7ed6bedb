"""The file formats of `distill export`. Each runs and saves the graph that `build_graph` returns."""

import errno
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from distill.deployment.onnx_graph import complete_graph, get_canvas_size, prepend_nodes, suppress_warnings
from distill.inference.metadata import CHECKSUM_KEY, METADATA_KEY, ModelMetadata
from distill.inference.onnx_runtime import CHECKSUM_LENGTH, compute_checksum, create_session, run_session
from distill.inference.openvino_runtime import OpenVinoBackend, format_checksum_line, import_openvino

# Takes the canvases, and the group ids if the model supports holdout. Returns the scores and maps.
type Runner = Callable[..., tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class ExportFormat:
    suffixes: tuple[str, ...]  # the first is that of the file that users name
    create_runner: Callable[[onnx.ModelProto], Runner]
    save: Callable[[onnx.ModelProto, ModelMetadata, Path, bool], None]

    def list_files(self, path: Path) -> list[Path]:
        return [path.with_suffix(suffix) for suffix in self.suffixes]


def _get_properties(metadata: ModelMetadata) -> dict[str, str]:
    return {
        METADATA_KEY: metadata.redact().to_json(),
        "model_id": metadata.model_id,
        "calibration_id": metadata.calibration.id,
    }


def _create_onnx_runner(model: onnx.ModelProto) -> Runner:
    return partial(run_session, create_session(model.SerializeToString()))


def _save_onnx(model: onnx.ModelProto, metadata: ModelMetadata, path: Path, resize: bool) -> None:
    canvas_type = model.graph.input[0].type
    model = complete_graph(model, metadata.calibration, resize)
    if resize:
        _add_canvas_input(model.graph, canvas_type)
    helper.set_model_props(model, _get_properties(metadata))
    # Concatenated protobuf messages merge, so this entry is valid metadata and its value ends the file.
    checksum_entry = onnx.StringStringEntryProto(key=CHECKSUM_KEY, value="0" * CHECKSUM_LENGTH)
    content = model.SerializeToString() + onnx.ModelProto(metadata_props=[checksum_entry]).SerializeToString()
    path.write_bytes(content[:-CHECKSUM_LENGTH] + compute_checksum(content).encode())


def _add_canvas_input(graph: onnx.GraphProto, canvas_type: onnx.TypeProto) -> None:
    """Add `canvas`, an alternative to `image`, as the first input: programs read the size to resize to from that."""
    image_type = graph.input[0].type

    def create_branch(name: str) -> onnx.GraphProto:
        node = helper.make_node("OptionalGetElement", [name], [f"{name}/element"])
        return helper.make_graph([node], name, [], [helper.make_value_info(node.output[0], image_type)])

    branches = {"then_branch": create_branch("canvas"), "else_branch": create_branch("image")}
    nodes = [
        helper.make_node("OptionalHasElement", ["canvas"], ["has_canvas"]),
        helper.make_node("If", ["has_canvas"], ["frames"], **branches),
    ]
    prepend_nodes(graph, nodes, "frames")
    inputs = [
        helper.make_value_info(name, helper.make_optional_type_proto(tensor_type))
        for name, tensor_type in (("canvas", canvas_type), ("image", image_type))
    ]
    del graph.input[:]
    graph.input.extend(inputs)


def _create_openvino_runner(model: onnx.ModelProto) -> Runner:
    converted = import_openvino().Core().read_model(model.SerializeToString())
    return OpenVinoBackend(converted, get_canvas_size(model.graph))


def _save_openvino(model: onnx.ModelProto, metadata: ModelMetadata, path: Path, resize: bool) -> None:
    openvino = import_openvino()
    # With a resize inside an If, the first inference of OpenVINO 2026.5 can return wrong scores.
    model = complete_graph(model, metadata.calibration, resize, use_branches=False)
    converted = openvino.Core().read_model(model.SerializeToString())
    with suppress_warnings():  # the key is deprecated, but Python has no other way to set the attribute
        for operation in converted.get_ops():
            operation.get_rt_info()["precise_0"] = ""  # asks the runtime not to lower it to bf16 or fp16
    for key, value in _get_properties(metadata).items():
        converted.set_rt_info(value, key)
    try:
        openvino.save_model(converted, path, compress_to_fp16=False)
    except RuntimeError as error:
        raise OSError(errno.EIO, f"OpenVINO could not write it ({str(error).strip().splitlines()[-1]})") from None
    graph = path.read_bytes()
    path.write_bytes(graph + format_checksum_line(graph, path.with_suffix(".bin").read_bytes()))


FORMATS = {
    "onnx": ExportFormat((".onnx",), _create_onnx_runner, _save_onnx),
    "openvino": ExportFormat((".xml", ".bin"), _create_openvino_runner, _save_openvino),
}
