"""The models by name, with those of the plug-in modules in `DISTILL_PLUGINS`."""

import os
import sys
from importlib import import_module
from pathlib import Path

from distill.models.base import Model
from shards.errors import UserError, format_suggestion

MODELS: dict[str, type[Model]] = {}


def register[ModelClass: type[Model]](model: ModelClass) -> ModelClass:
    if MODELS.setdefault(model.name, model) is not model:
        raise ValueError(f"A model named '{model.name}' is already registered.")
    return model


def get_model_class(name: str) -> type[Model]:
    _import_plugins()
    if name not in MODELS:
        raise UserError(f"Unknown arch '{name}'.{format_suggestion(name, MODELS)} Models: {', '.join(sorted(MODELS))}.")
    return MODELS[name]


def _import_plugins() -> None:
    """Only the environment names plug-ins, so that opening a config or a run cannot run code."""
    for module in os.environ.get("DISTILL_PLUGINS", "").replace(",", " ").split():
        if module in sys.modules:
            continue
        # Last on the path, so that a file in the working directory cannot shadow an installed package.
        if str(Path.cwd()) not in sys.path:
            sys.path.append(str(Path.cwd()))
        try:
            import_module(module)
        except ImportError as error:
            raise UserError(f"DISTILL_PLUGINS: cannot import '{module}' ({error}).") from None
