"""The typed config: defaults, then a preset, then a YAML file, then flags."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from distill.models import Model, get_model_class
from distill.settings import Section, Settings, check_keys, flatten_settings, nest_settings, read_yaml, validate_section
from shards.errors import UserError
from shards.external import is_external_source, normalize_source
from shards.files import check_format
from shards.geometry import MAX_TILES
from shards.samples import DEMO
from shards.writer import PackOptions

FORMAT = 2
DEFAULT_ARCH = "memory"
FORMAT_1_ARCH = "fast"  # the default of format 1
DEMO_STEPS = 150

Fraction = Annotated[float, Field(ge=0, lt=1)]
Side = Annotated[int, Field(ge=32, le=2048)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AbsolutePath = Annotated[str, Field(min_length=1), AfterValidator(lambda path: str(Path(path).expanduser().absolute()))]

# Keys that a resumed run may change, since they do not affect the weights. The dataset's hash identifies the data.
RESUME_MUTABLE_KEYS = (
    "wandb.",
    "data.source",
    "train.checkpoint_every",
    "train.keep_checkpoints",
    "train.compile",
    "train.cuda_graph",
    "train.validate_at",
)
NETWORK_KEYS = ("arch", "preset", "image.size", "model.")
LENGTH_KEYS = ("train.steps", "train.epochs")
# Prefixes of the keys that only gradient steps read.
GRADIENT_KEYS = (
    "optim.",
    "augment.",
    *LENGTH_KEYS,
    "train.batch_size",
    "train.accumulate",
    "train.precision",
    "train.compile",
    "train.cuda_graph",
    "train.cache_teacher",
    "train.checkpoint_every",
    "train.keep_checkpoints",
)


class DataConfig(Section):
    format_1_values = {"val_fraction": None}

    source: str = DEMO
    category: str | None = None
    layout: str | None = None
    split_seed: Seed = 0
    by_image: bool = False
    val_fraction: Fraction | None = None
    val_defects: Fraction | None = None
    skip_bad: bool = False
    ignore: AbsolutePath | None = None

    @field_validator("source")
    @classmethod
    def _normalize_source(cls, source: str) -> str:
        if is_external_source(source):
            return normalize_source(source)
        return source if source == DEMO else str(Path(source).expanduser().absolute())

    @property
    def is_demo(self) -> bool:
        return self.source == DEMO

    @property
    def pack_options(self) -> PackOptions:
        return PackOptions(
            self.layout,
            self.category,
            self.split_seed,
            self.by_image,
            self.val_defects,
            self.skip_bad,
            self.val_fraction,
        )


class ImageConfig(Section):
    size: tuple[Side, Side] = (256, 256)
    tiles: tuple[PositiveInt, PositiveInt] | None = None
    overlap: float = Field(0.25, ge=0, le=0.5)
    crop: float = Field(1.0, ge=0.5, le=1)

    @field_validator("size", mode="before")
    @classmethod
    def _expand_square(cls, size: Any) -> Any:
        return (size, size) if isinstance(size, int) else size

    @field_validator("tiles", mode="before")
    @classmethod
    def _parse_auto(cls, tiles: Any) -> Any:
        return None if tiles == "auto" else tiles

    @model_validator(mode="after")
    def _check_tiles(self) -> Self:
        count = math.prod(self.tiles or ())
        if count > MAX_TILES:
            raise ValueError(f"at most {MAX_TILES} tiles are supported (got {count})")
        if count > 1 and self.crop < 1:
            raise ValueError("image.crop and image.tiles cannot be combined")
        return self


class AugmentConfig(Section):
    min_area: float = Field(1.0, gt=0, le=1)
    flip: bool = False
    exposure: Fraction = 0.0
    bicubic: bool = False
    replace_center_crop: bool = False


class TrainConfig(Section):
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = 200
    batch_size: PositiveInt = 16
    accumulate: PositiveInt = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    compile: bool | None = None
    cuda_graph: bool = True
    cache_teacher: bool = True
    checkpoint_every: PositiveInt | None = None
    keep_checkpoints: PositiveInt = 2
    validate_at: tuple[Annotated[float, Field(gt=0, le=1)], ...] = ()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if (self.steps is None) == (self.epochs is None):
            raise ValueError(
                f"set exactly one of train.steps and train.epochs (got steps={self.steps}, epochs={self.epochs})"
            )
        return self


class OptimConfig(Section):
    lr: PositiveFloat = 1e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    warmup: Fraction = 0.0
    drops: tuple[Fraction, ...] = ()
    cosine: bool = False


class ScoreConfig(Section):
    sigma: float = Field(4.0, ge=0, le=64)
    top_share: Fraction = 0.0
    false_alarm_rate: float = Field(0.05, gt=0, lt=1)


class WandbConfig(Section):
    mode: Literal["online", "offline", "off"] | None = None
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    job_type: str | None = None
    tags: tuple[Annotated[str, Field(min_length=1, max_length=64)], ...] = ()
    log_images: bool = False
    log_model: bool = False

    @field_validator("tags", mode="before")
    @classmethod
    def _split_tags(cls, tags: Any) -> Any:
        if isinstance(tags, str):
            return [tag.strip() for tag in tags.split(",") if tag.strip()]
        return () if tags is None else tags


class Config(Section):
    format: int = FORMAT  # selects the defaults of the keys that are not set
    arch: str = DEFAULT_ARCH
    preset: Literal["paper", "small"] | None = None
    seed: Seed = 0
    init: AbsolutePath | None = None
    data: DataConfig = DataConfig()
    image: ImageConfig = ImageConfig()
    augment: AugmentConfig = AugmentConfig()
    model: dict[str, Any] = {}
    train: TrainConfig = TrainConfig()
    optim: OptimConfig = OptimConfig()
    score: ScoreConfig = ScoreConfig()
    wandb: WandbConfig = WandbConfig()

    def to_settings(self) -> Settings:
        return flatten_settings(self.model_dump(mode="json"))

    def get_immutable_settings(self) -> Settings:
        return {key: value for key, value in self.to_settings().items() if not key.startswith(RESUME_MUTABLE_KEYS)}

    def get_network_settings(self) -> Settings:
        """Return the settings that a run inherits if it starts from the weights of this config's model."""
        return {key: value for key, value in self.to_settings().items() if key.startswith(NETWORK_KEYS)}

    def with_overrides(self, settings: Mapping[str, Any]) -> Config:
        return resolve_config(("", self.to_settings()), ("", flatten_settings(settings)))

    def get_default_settings(self) -> Settings:
        """Return the settings that this config's model and preset have if no other key is set."""
        identity = {"format": self.format, "arch": self.arch, "preset": self.preset, "data.source": self.data.source}
        return resolve_config(("", identity)).to_settings()

    def with_format_1_defaults(self) -> Config:
        """Return this config with the format 1 value of each option that is at its current default."""
        settings, defaults = self.to_settings(), self.get_default_settings()
        old_values = _get_format_1_settings(get_model_class(self.arch), self.preset)
        changes = {key: value for key, value in old_values.items() if settings[key] == defaults[key]}
        return self.with_overrides(changes | {"format": 1})


def make_config(settings: Mapping[str, Any] | None = None, file: str | Path | None = None) -> Config:
    """Return a validated config from the YAML `file`, overridden by `settings` with nested or dotted keys."""
    return resolve_config(
        (f"{file}: ", flatten_settings(read_yaml(Path(file))) if file else {}), ("", flatten_settings(settings or {}))
    )


def resolve_config(*layers: tuple[str, Settings]) -> Config:
    """Merge (origin, settings) layers over the model's defaults. Later layers take precedence."""
    try:
        return _resolve_layers(layers)
    except UserError as error:
        has_arch = any("arch" in layer for _, layer in layers)
        if has_arch or not _can_resolve((*layers, ("", {"arch": FORMAT_1_ARCH}))):
            raise
        raise UserError(f"{error} These settings suit another model: add --arch {FORMAT_1_ARCH}.") from None


def _can_resolve(layers: Sequence[tuple[str, Settings]]) -> bool:
    try:
        _resolve_layers(layers)
    except UserError:
        return False
    return True


def _resolve_layers(layers: Sequence[tuple[str, Settings]]) -> Config:
    requested: Settings = reduce(_merge_settings, (layer for _, layer in layers), {})
    for origin, layer in layers:
        check_format(Path(origin.removesuffix(": ") or "Config"), layer.get("format", FORMAT), FORMAT)
    is_format_1 = requested.get("format") == 1
    model_class = get_model_class(str(requested.get("arch", FORMAT_1_ARCH if is_format_1 else DEFAULT_ARCH)).lower())
    known_keys = [*Config().to_settings(), *(f"model.{name}" for name in model_class.Options.model_fields)]
    for origin, layer in layers:
        _check_layer_keys(layer, known_keys, origin or f"Config for {model_class.name}: ")
    requested = {key: value for key, value in requested.items() if key in known_keys} | {"arch": model_class.name}
    if "data.source" not in requested:
        requested = _apply_demo_defaults(requested, model_class)

    preset = model_class.presets.get(str(requested.get("preset")), {})
    old_values = _get_format_1_settings(model_class, requested.get("preset")) if is_format_1 else {}
    settings: Settings = reduce(_merge_settings, (model_class.defaults, preset, old_values, requested), {})
    config = _validate_config(model_class, settings)
    model_class.check_size(model_class.Options.model_validate(config.model), config.image.size)
    return config


def parse_stored_config(content: Mapping[str, Any], path: Path) -> Config:
    """Return the resolved config that the run or model at `path` stores, with the options added since its format."""
    check_format(path, content.get("format"), FORMAT)
    model_class = get_model_class(str(content.get("arch")))
    old_values = _get_format_1_settings(model_class, content.get("preset")) if content["format"] == 1 else {}
    try:
        return _validate_config(model_class, old_values | flatten_settings(content))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def read_stored_config(path: Path) -> Config:
    return parse_stored_config(read_yaml(path), path)


def _get_format_1_settings(model_class: type[Model], preset: object) -> Settings:
    """A model class may have `format_1_presets`, with the earlier value of each key that its presets have changed."""
    options = flatten_settings({"data": DataConfig.format_1_values, "model": model_class.Options.format_1_values})
    return options | getattr(model_class, "format_1_presets", {}).get(str(preset), {})


def _validate_config(model_class: type[Model], settings: Settings) -> Config:
    tree = nest_settings(settings)
    options = validate_section(model_class.Options, tree.get("model", {}), "model.")
    return validate_section(Config, tree | {"model": options.model_dump(mode="json")})


def _check_layer_keys(layer: Settings, known_keys: list[str], origin: str) -> None:
    sections = {key.partition(".")[0] for key in known_keys if "." in key}
    keys = (key for key, value in layer.items() if value is not None or key not in sections)  # a section may be empty
    check_keys(keys, known_keys, origin)


def _apply_demo_defaults(requested: Settings, model_class: type[Model]) -> Settings:
    if requested.get("preset") == "paper" or "SLURM_JOB_ID" in os.environ:
        raise UserError("--data is required under SLURM and with --preset paper. `--data demo` gives generated parts.")
    length = {"train.steps": DEMO_STEPS} if model_class.requires_gradient_steps else {}
    return _merge_settings({"preset": "small", **length}, requested)


def _merge_settings(base: Settings, overrides: Settings) -> Settings:
    """Setting one of `LENGTH_KEYS` clears the other."""
    sets_length = any(overrides.get(key) is not None for key in LENGTH_KEYS)
    return base | (dict.fromkeys(LENGTH_KEYS) if sets_length else {}) | overrides


def build_model(config: Config, pretrained: bool) -> Model:
    model_class = get_model_class(config.arch)
    return model_class(model_class.Options.model_validate(config.model), config.image.size, pretrained)


def get_unused_keys(config: Config) -> set[str]:
    """Return the dotted keys that have no effect on the config's model."""
    model_class = get_model_class(config.arch)
    options = model_class.Options.model_validate(config.model)
    keys = {f"model.{name}" for name in model_class.unused_options(options)}
    if not model_class.requires_gradient_steps:
        keys |= {key for key in config.to_settings() if key.startswith(GRADIENT_KEYS)}
    return keys
