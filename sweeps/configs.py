"""What configs have in common: their training, submodules and backbones, and the keys that their model reads."""

import json

from distill.config import FORMAT, GRADIENT_KEYS, Config, get_unused_keys, resolve_config
from distill.models import Model, get_model_class
from distill.models.registry import MODELS
from distill.settings import Settings
from shards.errors import UserError
from shards.samples import DEMO

SCORING_PREFIX = "score."


def get_effective_settings(config: Config) -> Settings:
    unused_keys = get_unused_keys(config)
    return {key: value for key, value in config.get_immutable_settings().items() if key not in unused_keys}


def get_training_key(config: Config) -> str:
    """Return a string that is equal for the configs that train the same weights."""
    settings = get_effective_settings(config)
    return json.dumps({key: settings[key] for key in sorted(settings) if not key.startswith(SCORING_PREFIX)})


def list_module_configs(config: Config) -> dict[str, Config]:
    """Return the config that trains each independent submodule of the config's model alone."""
    if config.init:  # its weights need the whole model
        return {}
    model_class = get_model_class(config.arch)
    modules = model_class.list_independent_modules(model_class.Options.model_validate(config.model))
    return {name: config.with_overrides(settings | {"train.validate_at": []}) for name, settings in modules.items()}


def get_backbone_settings(config: Config) -> Settings:
    """Return `arch`, and the settings that select its pretrained networks."""
    settings = {"arch": config.arch}
    for name in get_model_class(config.arch).list_backbone_options():
        settings |= {f"model.{option}": config.model[option] for option in (name, f"{name}_weights")}
    return settings


def _uses_key(model_class: type[Model], key: str) -> bool:
    if key.startswith("model."):
        return key.removeprefix("model.") in model_class.Options.model_fields
    return model_class.requires_gradient_steps or not key.startswith(GRADIENT_KEYS)


def check_default_arch(study_name: str, base: Settings, varied_keys: list[str]) -> None:
    """If a study names no model, and has a key that the default one ignores, raise and name the models that use it."""
    if "arch" in (*base, *varied_keys):
        return
    default_arch = resolve_config(("", {"format": base.get("format", FORMAT), "data.source": DEMO})).arch
    for key in (*varied_keys, *(key for key in base if key.startswith("model."))):
        archs = [arch for arch, model_class in sorted(MODELS.items()) if _uses_key(model_class, key)]
        if archs and default_arch not in archs:
            raise UserError(
                f"{study_name}: names no `arch`, and the default model, {default_arch}, does not use '{key}'. "
                f"Add `arch: NAME` to the study's `base`, or pass --arch NAME, with one of: {', '.join(archs)}."
            )
