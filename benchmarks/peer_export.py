"""Exports a model with anomalib, in its own environment: `peer_export.py MODEL FRAME RUNTIME...`.

It then reads lines of a runtime and files, and prints the seconds per file. Exports go to the working directory.
Untrained weights and a random bank of the true size take as long as trained ones.
"""

import os

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before anomalib imports both

import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any

import onnxruntime
import torch
from anomalib.data.utils import read_image
from anomalib.deploy import CompressionType, OpenVINOInferencer
from anomalib.models import Dinomaly, Patchcore, ReverseDistillation
from torch.utils.data import DataLoader

PATCHCORE_BANK_SHAPE = (300 * 32 * 32 // 10, 1536)  # a tenth of the patches of 300 images
type Predictor = Callable[[str], Any]


def build_patchcore() -> Any:
    model = Patchcore("wide_resnet50_2", pre_trained=False)
    model.model.memory_bank = torch.rand(PATCHCORE_BANK_SHAPE)
    return model


MODELS: dict[str, Callable[[], Any]] = {
    "rd": partial(ReverseDistillation, "resnet18", pre_trained=False),
    "patchcore": build_patchcore,
    "dinomaly-small": partial(Dinomaly, "vit_small_patch14_reg4_dinov2"),
    "dinomaly-base": partial(Dinomaly, "vit_base_patch14_reg4_dinov2"),
}


def load_pytorch(model: Any, frame: torch.Tensor) -> Predictor:
    return torch.inference_mode()(lambda file: model(read_image(file, as_tensor=True)[None]).pred_label)


def export_onnx(model: Any, frame: torch.Tensor) -> Predictor:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.process_cpu_count()
    session = onnxruntime.InferenceSession(model.to_onnx("onnx", input_size=tuple(frame.shape[1:])), options)
    return lambda file: session.run(None, {"input": read_image(file, as_tensor=True)[None].numpy()})


def export_openvino(model: Any, frame: torch.Tensor, compression: Any = None) -> Predictor:
    """The number of calibration images does not change the speed, so INT8 gets one."""
    loader = DataLoader([{"image": frame}])  # type: ignore[arg-type, var-annotated]
    data = SimpleNamespace(setup=lambda stage: None, val_dataloader=lambda: loader)
    path = model.to_openvino(
        f"openvino-{compression}", input_size=tuple(frame.shape[1:]), compression_type=compression, datamodule=data
    )
    return OpenVINOInferencer(path, device="CPU").predict


RUNTIMES: dict[str, Callable[[Any, torch.Tensor], Predictor]] = {
    "pytorch": load_pytorch,
    "onnx": export_onnx,
    "openvino": export_openvino,
    "openvino-int8": partial(export_openvino, compression=CompressionType.INT8_PTQ),
}


def main() -> None:
    model_name, frame_file, *runtime_names = sys.argv[1:]
    with redirect_stdout(sys.stderr):
        model, frame = MODELS[model_name]().eval(), read_image(frame_file, as_tensor=True)
        for name, buffer in model.post_processor.named_buffers():  # NaN until training, which breaks the INT8 graph
            buffer.fill_(0.0 if name.endswith("min") else 1.0 if name.endswith("max") else 0.5)
        predictors = {name: RUNTIMES[name](model, frame) for name in runtime_names}
    print("ready", flush=True)
    for line in sys.stdin:
        name, *files = line.rstrip("\n").split("\t")
        started_at = time.perf_counter()
        for file in files:
            predictors[name](file)
        print((time.perf_counter() - started_at) / len(files), flush=True)


if __name__ == "__main__":
    main()
