import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from onnx import helper

from distill.deployment.onnx_resize import OPSET, build_resize_graph
from distill.inference.onnx_runtime import create_session
from shards.images import FULL_RANGE, ValueRange, to_rgb
from tests.support import make_noise_image

CANVAS = (42, 56)


@pytest.fixture(scope="module")
def session():
    model = helper.make_model(
        build_resize_graph(*CANVAS), opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10
    )
    return create_session(model.SerializeToString())


@given(st.integers(1, 300), st.integers(1, 300))
@example(*CANVAS)
@example(42, 3000)
@example(3000, 56)
@example(62, 66)  # the last height at which Pillow resizes the width first
@example(63, 66)
def test_resize_equals_that_of_the_product(session, height, width):
    frames = make_noise_image(height, (2, height, width, 3))
    (canvases,) = session.run(None, {session.get_inputs()[0].name: frames})
    assert np.array_equal(canvases, [to_rgb(frame, ValueRange(0, FULL_RANGE), CANVAS) for frame in frames])
