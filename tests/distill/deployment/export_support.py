"""Helpers of the export tests."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image

from distill import load
from distill.deployment import export
from distill.inference.onnx_runtime import open_session
from distill.inference.openvino_runtime import import_openvino
from shards.images import decode_image
from tests.support import ROOT

# Fails the import of a runtime, before it can start, unless its telemetry is disabled by then.
TELEMETRY_CHECK = """
import os, sys
variables = {"onnxruntime.capi": "ORT_DISABLE_TELEMETRY", "openvino": "OPENVINO_TELEMETRY_OPTOUT"}
for variable in variables.values():
    del os.environ[variable]

class TelemetryCheck:
    def find_spec(self, name, *_):
        assert name not in variables or os.environ.get(variables[name]) == "1", "telemetry is enabled"

sys.meta_path.insert(0, TelemetryCheck())
"""


@contextmanager
def reuse_graphs(graphs):
    """Trace one float and one INT8 graph into the dictionary `graphs`, because tracing takes most of an export."""
    build_graph = export.build_graph

    def get_graph(scorer, for_int8):
        if for_int8 not in graphs:
            graphs[for_int8] = build_graph(scorer, for_int8)
        return graphs[for_int8]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "build_graph", get_graph)
        yield


def assert_scores_agree(run_directory, export_file, images):
    expected, actual = (list(load(path).predict_many(images)) for path in (run_directory, export_file))
    expected_scores = np.array([prediction.score for prediction in expected])
    tolerance = 1e-3 * np.ptp(expected_scores)
    assert [prediction.score for prediction in actual] == pytest.approx(expected_scores, abs=tolerance)
    assert [prediction.verdict for prediction in actual] == [prediction.verdict for prediction in expected]


def open_runtime(export_file):
    """Return a function from frames to scores and verdicts that uses only the export's runtime."""
    names = ["score", "is_defect"]
    if export_file.suffix == ".onnx":
        session, _ = open_session(export_file)
        return lambda frames: session.run(names, {"image": frames})
    model = import_openvino().Core().compile_model(export_file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda frames: list(map(model({"image": frames}).__getitem__, names))


def assert_raw_frames_agree(model_path, export_file, images):
    """The runtime alone must score frames of other sizes than the canvas as the product does with `model_path`."""
    detector, run_frames = load(model_path), open_runtime(export_file)
    for size in ((201, 150), (50, 170)):
        frames = np.stack([Image.fromarray(decode_image(path)).convert("RGB").resize(size) for path in images])
        expected = list(detector.predict_many(list(frames)))
        scores, verdicts = run_frames(frames)
        tolerance = 1e-3 if export_file.suffix == ".onnx" else 2e-2  # OpenVINO rounds a few pixels differently
        assert scores == pytest.approx([each.score for each in expected], rel=tolerance, abs=tolerance)
        assert verdicts.tolist() == [each.score > each.threshold for each in expected]


def assert_no_private_text(path, *texts):
    content = path.read_bytes()
    forbidden_texts = [*texts, ROOT, sys.prefix, "pytest-of", ".png", "wandb"]
    assert [text for text in forbidden_texts if str(text).encode() in content] == []
