"""INT8 for the constant matrices of an ONNX graph: a transformer's linear layers, and a memory bank.

ONNX Runtime's quantizer gives all channels of an input one range. A few channels of a transformer are so large that
the others would keep a few levels each, so part of each channel's range moves into the weights, as in SmoothQuant.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from distill.inference.onnx_runtime import create_session

type Feed = dict[str, np.ndarray]

MAX_WEIGHT = 63  # full-range weights overflow on CPUs without VNNI
MAX_INPUT = 255
MAX_TABLE_VALUE = 127
MIN_RANGE = 1e-6
SMOOTHING_EXPONENTS = (0.2, 0.3, 0.4, 0.5, 0.6, 0.7)


class ChannelStatistics(NamedTuple):
    minima: np.ndarray  # at most 0
    maxima: np.ndarray  # at least 0
    means: np.ndarray
    variances: np.ndarray


@dataclass(frozen=True)
class ProductScales:
    """The quantization of `inputs @ weights`, as `(inputs / channel_scales) @ (channel_scales * weights)`."""

    channel_scales: np.ndarray
    input_scale: float
    input_zero_point: int
    weight_scales: np.ndarray  # of each column
    expected_error: float  # proportional to the variance that rounding adds to the product


def quantize_matrix_products(model: onnx.ModelProto, feeds: Sequence[Feed]) -> None:
    """Quantize both operands of each product with a constant matrix. Its result stays in float."""
    graph = model.graph
    matrices = _get_float_constants(graph, rank=2)
    indices = [index for index, node in enumerate(graph.node) if node.op_type == "MatMul"]
    del indices[-1]  # it upsamples the anomaly map
    indices = [index for index in indices if graph.node[index].input[1] in matrices]
    statistics = _measure_channels(model, sorted({graph.node[index].input[0] for index in indices}), feeds)
    for index in reversed(indices):
        input_name, weights_name = graph.node[index].input
        _quantize_product(graph, index, numpy_helper.to_array(matrices[weights_name]), statistics[input_name])


def quantize_tables(graph: onnx.GraphProto) -> None:
    """Store each float16 matrix whose rows are looked up, such as a memory bank, with a scale for each column."""
    matrices = {tensor.name: tensor for tensor in graph.initializer if len(tensor.dims) == 2}
    producers = {output: node for node in graph.node for output in node.output}
    for index, cast in reversed(list(enumerate(graph.node))):
        lookup = producers.get(cast.input[0]) if cast.op_type == "Cast" else None
        if lookup is None or lookup.op_type != "Gather" or lookup.input[0] not in matrices:
            continue
        table, output = numpy_helper.to_array(matrices[lookup.input[0]]), cast.output[0]
        if table.dtype != np.float16 or any(attribute.i for attribute in lookup.attribute):  # its axis must be 0
            continue
        scales = np.maximum(np.abs(table).max(0).astype(np.float32), MIN_RANGE) / MAX_TABLE_VALUE
        levels = _add_constant(graph, f"{output}/table", np.rint(table / scales), np.int8)
        cast.input[0], cast.output[0] = f"{output}/int8", f"{output}/float"
        factors = [cast.output[0], _add_constant(graph, f"{output}/scales", scales, np.float32)]
        gather = helper.make_node("Gather", [levels, lookup.input[1]], cast.input)
        graph.node.insert(index + 1, helper.make_node("Mul", factors, [output]))
        graph.node.insert(index, gather)


def _get_float_constants(graph: onnx.GraphProto, rank: int) -> dict[str, TensorProto]:
    return {each.name: each for each in graph.initializer if (len(each.dims), each.data_type) == (rank, each.FLOAT)}


def _add_constant(graph: onnx.GraphProto, name: str, value: np.ndarray | float, dtype: type) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value).astype(dtype), name))
    return name


def _measure_channels(model: onnx.ModelProto, names: list[str], feeds: Sequence[Feed]) -> dict[str, ChannelStatistics]:
    """Return the statistics of each of the tensors `names`, (..., C). The graph reduces them, to save memory."""
    if not names:
        return {}
    model = copy.deepcopy(model)
    graph = model.graph
    first_axis = _add_constant(graph, "first_axis", np.array([0]), np.int64)
    del graph.output[:]
    for name in names:
        rows, squares = f"{name}/rows", f"{name}/squares"
        reductions = [("ReduceMin", rows), ("ReduceMax", rows), ("ReduceMean", rows), ("ReduceMean", squares)]
        outputs = [f"{source}/{operator}" for operator, source in reductions]
        graph.node.append(helper.make_node("Flatten", [name], [rows], axis=-1))
        graph.node.append(helper.make_node("Mul", [rows, rows], [squares]))
        for (operator, source), output in zip(reductions, outputs):
            graph.node.append(helper.make_node(operator, [source, first_axis], [output]))
        graph.node.append(helper.make_node("Concat", outputs, [f"{name}/statistics"], axis=0))
        graph.output.append(helper.make_tensor_value_info(f"{name}/statistics", TensorProto.FLOAT, None))
    session = create_session(model.SerializeToString())
    statistics = {}
    for name, results in zip(names, zip(*(session.run(None, feed) for feed in feeds))):
        minima, maxima, means, mean_squares = np.stack(results, 1)  # each (feeds, C)
        variances = np.maximum(mean_squares.mean(0) - means.mean(0) ** 2, 0)
        statistics[name] = ChannelStatistics(
            minima.min(0, initial=0), maxima.max(0, initial=0), means.mean(0), variances
        )
    return statistics


def _compute_scales(weights: np.ndarray, statistics: ChannelStatistics, exponent: float) -> ProductScales:
    magnitudes = np.abs(weights)
    input_ranges = np.maximum(statistics.maxima - statistics.minima, MIN_RANGE)
    channel_scales = input_ranges**exponent / np.maximum(magnitudes.max(1), MIN_RANGE) ** (1 - exponent)
    minimum, maximum = (statistics.minima / channel_scales).min(), (statistics.maxima / channel_scales).max()
    input_scale = max(maximum - minimum, MIN_RANGE) / MAX_INPUT
    weight_scales = np.maximum((magnitudes * channel_scales[:, None]).max(0), MIN_RANGE) / MAX_WEIGHT
    input_error = input_scale**2 * (np.square(weights).sum(1) * channel_scales**2).sum()
    weight_error = (weight_scales**2).sum() * (statistics.variances / channel_scales**2).sum()
    zero_point = round(-minimum / input_scale)
    return ProductScales(channel_scales, input_scale, zero_point, weight_scales, input_error + weight_error)


def _quantize_product(graph: onnx.GraphProto, index: int, weights: np.ndarray, statistics: ChannelStatistics) -> None:
    """Insert the nodes that quantize the operands of the MatMul at `index`."""
    node, nodes = graph.node[index], []
    candidates = (_compute_scales(weights, statistics, exponent) for exponent in SMOOTHING_EXPONENTS)
    scales = min(candidates, key=lambda candidate: candidate.expected_error)
    steps = scales.weight_scales / scales.channel_scales[:, None]
    levels = np.rint(weights / steps)
    _correct_bias(graph, node.output[0], statistics.means @ (weights - levels * steps))

    def add_constant(name: str, value: np.ndarray | float, dtype: type) -> str:
        return _add_constant(graph, f"{node.name}/{name}", value, dtype)

    def add_node(operator: str, inputs: list[str], name: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(operator, inputs, [f"{node.name}/{name}"], f"{node.name}/{name}", **attributes))
        return nodes[-1].output[0]

    input_parameters = [
        add_constant("input_scale", scales.input_scale, np.float32),
        add_constant("input_zero_point", scales.input_zero_point, np.uint8),
    ]
    quantized_weights = [
        add_constant("weights", levels, np.int8),
        add_constant("weight_scales", scales.weight_scales, np.float32),
        add_constant("weight_zero_points", np.zeros_like(scales.weight_scales), np.int8),
    ]
    smoothing = add_constant("smoothing", 1 / scales.channel_scales, np.float32)
    smoothed = add_node("Mul", [node.input[0], smoothing], "smoothed")
    quantized = add_node("QuantizeLinear", [smoothed, *input_parameters], "quantized")
    node.input[0] = add_node("DequantizeLinear", [quantized, *input_parameters], "dequantized")
    node.input[1] = add_node("DequantizeLinear", quantized_weights, "dequantized_weights", axis=1)
    for new_node in reversed(nodes):
        graph.node.insert(index, new_node)


def _correct_bias(graph: onnx.GraphProto, product_name: str, mean_error: np.ndarray) -> None:
    """Add the mean error that the rounding of weights causes to the layer's bias, if it has one."""
    vectors = _get_float_constants(graph, rank=1)
    for node in graph.node:
        if node.op_type == "Add" and node.input[0] == product_name and node.input[1] in vectors:
            bias = numpy_helper.to_array(vectors[node.input[1]]) + mean_error
            node.input[1] = _add_constant(graph, f"{node.name}/bias", bias, np.float32)
