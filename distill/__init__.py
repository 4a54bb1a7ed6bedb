"""Teacher-student models that find defects in images, learning from good parts alone.

Names load on first use, so that scoring an export never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distill.config import Config, make_config
    from distill.inference.detector import Detector, Prediction, load
    from distill.runs import Run
    from distill.training.train import train
    from shards.errors import UserError

_MODULE_BY_NAME = {
    "Config": "distill.config",
    "make_config": "distill.config",
    "Detector": "distill.inference.detector",
    "Prediction": "distill.inference.detector",
    "load": "distill.inference.detector",
    "Run": "distill.runs",
    "train": "distill.training.train",
    "UserError": "shards.errors",
}
__all__ = ["Config", "Detector", "Prediction", "Run", "UserError", "load", "make_config", "train"]


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'distill' has no attribute '{name}'")
    return getattr(import_module(_MODULE_BY_NAME[name]), name)
