"""INT8 quantization of an ONNX graph. All ranges are static, so that a score does not depend on its batch."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from onnxscript import optimizer

from distill.deployment.matrix_quantization import Feed, quantize_matrix_products, quantize_tables
from distill.deployment.onnx_graph import suppress_warnings
from distill.inference.onnx_runtime import disable_telemetry

CONVOLUTION_OPERATORS = ["Conv", "Add", "Relu", "MaxPool", "Concat", "DepthToSpace"]


def quantize_graph(model: onnx.ModelProto, feeds: Sequence[Feed], scratch_directory: Path) -> onnx.ModelProto:
    """Return `model` with INT8 convolutions and constant matrices, for the ranges that `feeds` reach."""
    with suppress_warnings():
        # Without size limits, this also folds the transposition and the norms of a memory bank.
        model = optimizer.optimize(model, input_size_limit=2**31, output_size_limit=2**31)
    quantize_matrix_products(model, feeds)
    quantize_tables(model.graph)
    optimizer.remove_unused_nodes(model)
    return _quantize_convolutions(model, feeds, scratch_directory)


def _quantize_convolutions(model: onnx.ModelProto, feeds: Sequence[Feed], scratch_directory: Path) -> onnx.ModelProto:
    if not (node_names := _list_convolution_nodes(model.graph)):
        return model
    disable_telemetry()
    from onnxruntime import quantization

    remaining_feeds = iter(feeds)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Feed | None:
            return next(remaining_feeds, None)

    path = scratch_directory / "quantized.onnx"
    with suppress_warnings(), _redirect_temporary_files(scratch_directory):  # it writes several copies of the model
        quantization.quantize_static(
            model,
            path,
            Reader(),
            op_types_to_quantize=CONVOLUTION_OPERATORS,
            nodes_to_quantize=node_names,
            per_channel=True,
            reduce_range=True,  # full-range weights overflow on CPUs without VNNI
            activation_type=quantization.QuantType.QUInt8,
            weight_type=quantization.QuantType.QInt8,
        )
    return onnx.load(path)


def _list_convolution_nodes(graph: onnx.GraphProto) -> list[str]:
    """Return the convolutions and the nodes that join them, except those that write to a residual stream of tokens."""
    node_names: list[str] = []
    quantized_values: set[str] = set()
    token_values = {node.input[0] for node in graph.node if node.op_type in ("Reshape", "Transpose")}
    for node in graph.node:
        is_convolution = node.op_type == "Conv" and node.output[0] not in token_values
        joins_quantized_values = node.op_type in CONVOLUTION_OPERATORS and set(node.input) <= quantized_values
        if is_convolution or joins_quantized_values:
            node_names.append(node.name)
            quantized_values.update(node.output)
    return node_names


@contextmanager
def _redirect_temporary_files(directory: Path) -> Iterator[None]:
    previous, tempfile.tempdir = tempfile.tempdir, str(directory.absolute())
    try:
        yield
    finally:
        tempfile.tempdir = previous
