"""Pillow's bilinear resize as ONNX operators, so that an export sees the pixels that `to_rgb` returns.

ONNX's antialiased Resize rounds up to a quarter of the pixels differently, and takes seconds in OpenVINO.
"""
# mypy: ignore-errors

import onnx
from onnx import TensorProto, helper, inliner, shape_inference
from onnxscript import FLOAT, INT64, UINT8, ir, optimizer, script
from onnxscript import opset20 as op

OPSET = op.version
WEIGHT_SCALE = 2.0**22  # Pillow's weights are fixed-point numbers
LOW_SCALE = 2.0**8  # the low bits of the weights are summed separately, so that float32 is exact
HIGH_SCALE = WEIGHT_SCALE / LOW_SCALE


@script()
def _compute_taps(input_length: INT64, output_length: INT64) -> tuple[INT64, FLOAT]:
    """Return the input indices and the fixed-point weights of a triangle filter, each (output_length, taps)."""
    source, target = op.Cast(input_length, to=TensorProto.DOUBLE), op.Cast(output_length, to=TensorProto.DOUBLE)
    # Coordinates are in units of 1 / (2 * target) input pixels, which makes them integers.
    radius = 2.0 * op.Max(source, target)
    output_indices = op.Cast(op.Range(0, output_length, 1), to=TensorProto.DOUBLE)
    centers = op.Unsqueeze((2.0 * output_indices + 1.0) * source, [1])
    first_indices = op.Max(op.Floor((centers - radius + target) / (2.0 * target)), 0.0)
    tap_count = op.Cast(op.Ceil(radius / target), to=TensorProto.INT64)
    indices = first_indices + op.Cast(op.Range(0, tap_count, 1), to=TensorProto.DOUBLE)
    weights = op.Max(radius - op.Abs((2.0 * indices + 1.0) * target - centers), 0.0)
    weights = weights * op.Cast(indices < source, to=TensorProto.DOUBLE)
    weights = op.Floor(weights / op.ReduceSum(weights, [1]) * WEIGHT_SCALE + 0.5)
    return op.Cast(op.Min(indices, source - 1.0), to=TensorProto.INT64), op.Cast(weights, to=TensorProto.FLOAT)


@script()
def _resize_first_axis(pixels: UINT8, length: INT64) -> UINT8:
    """(N, ...) -> (length, ...)"""
    indices, weights = _compute_taps(op.Gather(op.Shape(pixels), 0), length)
    taps = op.Cast(op.Gather(op.Flatten(pixels, axis=1), indices), to=TensorProto.FLOAT)  # (length, taps, M)
    weights = op.Unsqueeze(weights, [1])
    high_weights = op.Floor(weights / LOW_SCALE)
    high_sums, low_sums = op.MatMul(high_weights, taps), op.MatMul(weights - high_weights * LOW_SCALE, taps)
    rounded = op.Floor((high_sums + op.Floor(low_sums / LOW_SCALE)) / HIGH_SCALE + 0.5)
    shape = op.Concat(op.Unsqueeze(length, [0]), op.Shape(pixels, start=1), axis=0)
    return op.Reshape(op.Cast(rounded, to=TensorProto.UINT8), shape)


@script()
def _resize_columns_first(
    frames: UINT8[None, None, None, 3], height: INT64, width: INT64
) -> UINT8[None, None, None, 3]:
    columns = _resize_first_axis(op.Transpose(frames, perm=[2, 1, 0, 3]), width)
    return op.Transpose(_resize_first_axis(op.Transpose(columns, perm=[1, 0, 2, 3]), height), perm=[2, 0, 1, 3])


@script()
def _resize_frames(frames: UINT8[None, None, None, 3], height: INT64, width: INT64) -> UINT8[None, None, None, 3]:
    """(B, H, W, 3) -> (B, height, width, 3). Each pass rounds, so they have Pillow's order."""
    removed_rows, removed_columns = op.Gather(op.Shape(frames), 1) - height, op.Gather(op.Shape(frames), 2) - width
    if op.And(removed_rows == 0, removed_columns == 0):
        resized = op.Identity(frames)
    elif op.And(removed_rows > 0, removed_rows > 2 * removed_columns):
        rows = _resize_first_axis(op.Transpose(frames, perm=[1, 2, 0, 3]), height)
        resized = op.Transpose(_resize_first_axis(op.Transpose(rows, perm=[1, 0, 2, 3]), width), perm=[2, 1, 0, 3])
    else:
        resized = _resize_columns_first(frames, height, width)
    return resized


def build_resize_graph(height: int, width: int, use_branches: bool = True) -> onnx.GraphProto:
    """Return a graph from uint8 (B, H, W, 3) to (B, `height`, `width`, 3). Its names start with `resize/`.

    Without `use_branches`, the order of the two passes is fixed, so some pixels differ from Pillow's by one level.
    """
    model = (_resize_frames if use_branches else _resize_columns_first).to_model_proto()
    del model.graph.input[1:]
    for name, length in (("height", height), ("width", width)):
        model.graph.initializer.append(helper.make_tensor(name, TensorProto.INT64, [], [length]))
    model = shape_inference.infer_shapes(inliner.inline_local_functions(model))
    graph = optimizer.optimize(ir.from_proto(model)).graph
    for index, value in enumerate([*graph.inputs, *graph.initializers.values()]):
        value.name = f"resize/input{index}"
    for index, node in enumerate(graph.all_nodes()):
        node.metadata_props.clear()
        (output,) = node.outputs
        node.name = output.name = f"resize/{index}"
        output.shape = None  # its generated dimension names could clash with those of the model
    return ir.to_proto(graph)
