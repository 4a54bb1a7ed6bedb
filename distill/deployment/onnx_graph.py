"""Converts a scorer to an ONNX graph, and adds the inputs and outputs that an export has."""

import copy
import logging
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import nn

from distill.deployment.onnx_resize import OPSET, build_resize_graph
from distill.inference.onnx_runtime import disable_telemetry
from distill.inference.scorer import Scorer
from distill.inference.threshold import Calibration

NO_GROUP_ID = -1  # of an image whose part the model has not seen


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """The exporter and the quantizer warn about operators that these graphs do not contain."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _convert_to_pixel_shuffle(layer: nn.ConvTranspose2d) -> nn.Sequential:
    """A 2x2 transposed convolution of stride 2 equals a 1x1 convolution, which has an INT8 kernel, and a shuffle."""
    convolution = nn.Conv2d(layer.in_channels, 4 * layer.out_channels, 1, bias=layer.bias is not None)
    convolution.weight.data = layer.weight.data.flatten(1).T[..., None, None].contiguous()
    if layer.bias is not None and convolution.bias is not None:
        convolution.bias.data = layer.bias.data.repeat_interleave(4)
    return nn.Sequential(convolution, nn.PixelShuffle(2))


def _simplify_scorer(scorer: Scorer, for_int8: bool) -> Scorer:
    """Return a CPU copy of `scorer` in which each upsampling convolution is fused with its batch normalization."""
    scorer = copy.deepcopy(scorer).cpu().eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    for sequence in [module for module in scorer.modules() if isinstance(module, nn.Sequential)]:
        for index, layer in enumerate(sequence):
            if not (isinstance(layer, nn.ConvTranspose2d) and layer.kernel_size == layer.stride == (2, 2)):
                continue
            next_layer = sequence[index + 1] if index + 1 < len(sequence) else None
            if isinstance(next_layer, nn.BatchNorm2d):
                layer = nn.utils.fuse_conv_bn_eval(layer, next_layer, transpose=True)
                sequence[index + 1] = nn.Identity()
            sequence[index] = _convert_to_pixel_shuffle(layer) if for_int8 else layer
    return scorer


def build_graph(scorer: Scorer, for_int8: bool) -> onnx.ModelProto:
    """Return `scorer.forward`. Its inputs are `image`, at the canvas size, and `group_ids` if the model reads them."""
    disable_telemetry()  # torch.onnx and onnxscript import onnxruntime on demand
    examples = {"image": torch.zeros(2, *scorer.geometry.canvas, 3, dtype=torch.uint8)}
    if scorer.model.supports_holdout:
        examples["group_ids"] = torch.zeros(2, dtype=torch.int64)
    with suppress_warnings(), torch.no_grad():
        program = torch.onnx.export(
            _simplify_scorer(scorer, for_int8),
            tuple(examples.values()),
            input_names=list(examples),
            output_names=["score", "anomaly_map"],
            dynamic_shapes=tuple({0: "batch"} for _ in examples),
            opset_version=OPSET,
            verbose=False,
        )
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which contain absolute paths
    return program.model_proto


def complete_graph(
    model: onnx.ModelProto, calibration: Calibration, resize: bool, use_branches: bool = True
) -> onnx.ModelProto:
    """Return a copy of the result of `build_graph` with verdict outputs, and with `image` as its only input."""
    model = copy.deepcopy(model)
    if len(model.graph.input) > 1:
        _fix_group_ids(model.graph)
    if resize:
        _add_resize(model.graph, use_branches)
    for category, category_calibration in calibration.list_calibrations():
        _add_verdict_output(model.graph, "" if category is None else f"/{category}", category_calibration.threshold)
    return model


def get_canvas_size(graph: onnx.GraphProto) -> tuple[int, int]:
    _, height, width, _ = graph.input[0].type.tensor_type.shape.dim
    return height.dim_value, width.dim_value


def prepend_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto], replacement: str | None = None) -> None:
    """Insert `nodes` at the start of `graph`. The other nodes then read `replacement`, if any, instead of `image`."""
    for node in graph.node if replacement else ():
        node.input[:] = [replacement if name == "image" else name for name in node.input]
    for index, node in enumerate(nodes):
        graph.node.insert(index, node)


def _fix_group_ids(graph: onnx.GraphProto) -> None:
    del graph.input[1]
    value = numpy_helper.from_array(np.array([NO_GROUP_ID], np.int64))
    nodes = [
        helper.make_node("Shape", ["image"], ["group_ids/shape"], end=1),
        helper.make_node("ConstantOfShape", ["group_ids/shape"], ["group_ids"], value=value),
    ]
    prepend_nodes(graph, nodes)


def _add_resize(graph: onnx.GraphProto, use_branches: bool) -> None:
    resize_graph = build_resize_graph(*get_canvas_size(graph), use_branches)
    input_node = helper.make_node("Identity", ["image"], [resize_graph.input[0].name])
    prepend_nodes(graph, [input_node, *resize_graph.node], resize_graph.output[0].name)
    graph.initializer.extend(resize_graph.initializer)
    _, height, width, _ = graph.input[0].type.tensor_type.shape.dim
    height.dim_param, width.dim_param = "height", "width"


def _add_verdict_output(graph: onnx.GraphProto, suffix: str, threshold: float) -> None:
    threshold_name, output_name = f"threshold{suffix}", f"is_defect{suffix}"
    graph.initializer.append(numpy_helper.from_array(np.array(threshold, np.float32), threshold_name))
    graph.node.append(helper.make_node("Greater", ["score", threshold_name], [output_name]))
    graph.output.append(helper.make_tensor_value_info(output_name, onnx.TensorProto.BOOL, ["batch"]))
