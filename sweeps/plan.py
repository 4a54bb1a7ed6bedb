"""A study combined with its flags: the configs of its trials, which are checked before any trial starts."""

import itertools
import json
import math
import random
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import optuna

from distill.config import RESUME_MUTABLE_KEYS, Config, build_model, get_unused_keys, resolve_config
from distill.data import choose_geometry, open_data
from distill.models import get_model_class
from distill.models.weights import list_weight_sources
from distill.settings import Settings, flatten_settings
from distill.training.accelerator import check_batch_size
from shards.errors import UserError
from shards.loader import ResizedImageDataset
from sweeps.axis import MAX_TRIALS
from sweeps.configs import (
    SCORING_PREFIX,
    check_default_arch,
    get_backbone_settings,
    get_effective_settings,
    get_training_key,
    list_module_configs,
)
from sweeps.study import RUNGS, Study

DEMO_SETTINGS = {"train.steps": 40, "image.size": (128, 128)}
# Prefixes of the keys that cannot change the objective of any model.
INEFFECTIVE_KEYS = (*RESUME_MUTABLE_KEYS, "score.false_alarm_rate", "train.cache_teacher", "format")
EARLY_STOPPING_KEYS = ("optim.", SCORING_PREFIX)


@dataclass
class Plan:
    """A point is the settings of one trial, for the keys that the study varies."""

    name: str
    study: Study
    flags: list[tuple[str, Settings]]  # config layers, as (origin, settings)

    def make_config(self, point: Settings, dataset: Settings | None = None) -> Config:
        """Return the config of `point` on `dataset`, which defaults to the study's first."""
        dataset = dataset or next(iter(self.study.datasets), {})
        layers = [*self._base_layers, (f"{self.name}: datasets: ", dataset)]
        defaults: Settings = {"train.validate_at": RUNGS, "train.keep_checkpoints": 1, "wandb.group": self.name}
        defaults["data.val_fraction"] = None  # the `paper` preset would hold out no image to rank trials on
        if not any("data.source" in layer for _, layer in layers):
            defaults |= self._get_demo_settings(point)
        config = resolve_config(("", defaults), *layers, (f"{self.name}: space: ", point))
        if 1 not in config.train.validate_at:  # the last validation gives the objective
            config = config.with_overrides({"train.validate_at": [*config.train.validate_at, 1]})
        return config

    def make_run_configs(self, point: Settings, seeds: range) -> list[Config]:
        """Return the configs that one trial averages, by seed and then by dataset. `seeds` are added to the base's."""
        configs = [self.make_config(point, dataset) for dataset in self.study.datasets or [{}]]
        return [config.model_copy(update={"seed": config.seed + seed}) for seed in seeds for config in configs]

    @property
    def _base_layers(self) -> list[tuple[str, Settings]]:
        return [(f"{self.name}: base: ", self.study.base), *self.flags]

    def _get_demo_settings(self, point: Settings) -> Settings:
        """Return the defaults of a sweep without --data, which keep its trials short."""
        config = resolve_config(*self._base_layers, (f"{self.name}: space: ", point))
        settings = DEMO_SETTINGS if get_model_class(config.arch).requires_gradient_steps else {}
        return settings if config.format == 1 else settings | self.study.demo

    @cached_property
    def base_config(self) -> Config:
        return self.make_config({})

    @cached_property
    def dataset_names(self) -> list[str]:
        """A distinct name for each dataset: its category or its source's name, or as much more as is needed."""
        datasets = [config.data for config in self.make_run_configs({}, range(1))]
        short_names = [data.category or Path(data.source).name for data in datasets]
        long_names = [f"{data.source}/{data.category}" if data.category else data.source for data in datasets]
        numbered_names = [f"{name} ({number})" for number, name in enumerate(short_names, 1)]
        return next(names for names in (short_names, long_names, numbered_names) if len(set(names)) == len(names))

    @cached_property
    def base_point(self) -> Settings:
        """The base config's values of the varied keys."""
        settings = self.base_config.to_settings()
        return {key: settings[key] for key in self.study.keys if key in settings}

    @cached_property
    def reference(self) -> Settings:
        """The model's default values of the varied keys at its preset, even where the base config sets others."""
        varied_keys = set(self.study.keys) - {"arch", "preset"}
        layers = [
            (origin, {key: value for key, value in layer.items() if key not in varied_keys})
            for origin, layer in self._base_layers
        ]
        return Plan(self.name, self.study.model_copy(update={"base": {}}), layers).base_point

    def get_identity(self) -> Settings:
        """Return the settings that a resumed sweep must keep: the study without `resources`, and the base config."""
        return _get_study_identity(self.study) | self.base_config.get_immutable_settings()

    def get_default_identity(self) -> Settings:
        """Return the identity that the plan's model and preset have under default settings."""
        config = self.base_config
        settings = {
            "format": config.format,
            "arch": config.arch,
            "preset": config.preset,
            "data.source": config.data.source,
        }
        return _get_study_identity(Study.model_construct()) | resolve_config(("", settings)).get_immutable_settings()

    def get_point_key(self, point: Settings) -> str:
        """Return a string that is equal for the points that train the same model."""
        return json.dumps(get_effective_settings(self.make_config(point)), sort_keys=True)

    @cached_property
    def fixed_points(self) -> list[Settings]:
        """The distinct points that do not depend on any result. The reference is the first."""
        candidates = [self.reference, *(self.base_point | point for point in self.study.include)]
        if self.study.method == "grid" and self.study.space:
            candidates += self._list_grid_points()
        elif self.study.method == "random":
            sampler = create_optuna_study(optuna.samplers.RandomSampler(seed=0))
            candidates += [self.sample_point(sampler) for _ in range(min(4 * self.study.budget, MAX_TRIALS))]
        points: dict[str, Settings] = {}
        for point in candidates:
            if len(points) < self.study.budget:
                points.setdefault(self.get_point_key(point), point)
        return self._postpone_repeated_trainings(list(points.values()))

    def _postpone_repeated_trainings(self, points: list[Settings]) -> list[Settings]:
        """Put the first point of each training first, so that no worker waits for another's weights."""
        counts: Counter[str] = Counter()

        def count_training(point: Settings) -> int:
            key = get_training_key(self.make_config(point))
            counts[key] += 1
            return counts[key]

        return sorted(points, key=count_training) if self.shares_trainings else points

    @cached_property
    def shares_trainings(self) -> bool:
        """Whether two trials can differ in `score.*` alone."""
        return self._can_repeat({key for key in self.study.keys if key.startswith(SCORING_PREFIX)})

    @cached_property
    def shares_modules(self) -> bool:
        """Whether two trainings can have an equal independent submodule."""
        unused_key_sets = map(get_unused_keys, list_module_configs(self.base_config).values())
        return any(self._can_repeat(unused_keys & set(self.study.keys)) for unused_keys in unused_key_sets)

    def _can_repeat(self, ignored_keys: set[str]) -> bool:
        """Return whether two trials can agree on every key that affects training, except the varied `ignored_keys`."""
        range_keys = {key for key, axis in self.study.space.items() if axis.uniform or axis.log_uniform}
        return bool(ignored_keys) and all(key.startswith(SCORING_PREFIX) for key in range_keys - ignored_keys)

    def get_rung_group(self, trial_settings: Settings, seed_count: int) -> str:
        """Return a string that is equal for the trials whose early objectives predict which one ends better."""
        values = [trial_settings.get(key) for key in self.study.keys if not key.startswith(EARLY_STOPPING_KEYS)]
        return json.dumps([seed_count, *values])

    def _list_grid_points(self) -> list[Settings]:
        study = self.study
        value_lists = [axis.values for axis in study.space.values()]
        if (point_count := math.prod(map(len, value_lists))) > MAX_TRIALS:
            raise UserError(f"{self.name}: the grid has {point_count:,} points, above the limit of {MAX_TRIALS:,}.")
        points = [self.base_point | dict(zip(study.space, values)) for values in itertools.product(*value_lists)]
        if study.stops_early or study.trials or study.minutes:  # these would favor the first points of an ordered grid
            random.Random(0).shuffle(points)
        return points

    def sample_point(self, optuna_study: optuna.Study) -> Settings:
        parameters = optuna_study.ask(self.study.distributions).params
        return self.base_point | {key: self.study.space[key].decode(value) for key, value in parameters.items()}

    @cached_property
    def sample_configs(self) -> list[Config]:
        """Configs that together hold every listed value, and samples of every range."""
        points = [{key: value} for key, axis in self.study.space.items() for value in axis.samples]
        return [self.make_config(point) for point in [*points, *self.fixed_points]]

    def check(self) -> None:
        """Raise `UserError` if a trial's config would be invalid, or a varied key cannot change the objective."""
        if self.study.datasets and any("data.source" in layer for _, layer in self._base_layers):
            raise UserError(f"{self.name}: has a `datasets` list, which conflicts with --data. Remove one of them.")
        base = {key: value for _, layer in self._base_layers for key, value in layer.items()}
        check_default_arch(self.name, base, [key for key in self.study.keys if not key.startswith(INEFFECTIVE_KEYS)])
        for key in self.study.keys:
            if key == "seed" or key.startswith("data."):
                raise UserError(f"{self.name}: '{key}' cannot be ranked. Use `seeds` or `datasets` to average over it.")
            if key.startswith(INEFFECTIVE_KEYS) or all(
                key in get_unused_keys(config) for config in self.sample_configs
            ):
                raise UserError(f"{self.name}: '{key}' has no effect on the objective of this model. Remove it.")
        for config in [*self.sample_configs, *self.make_run_configs(self.reference, range(1))]:
            if config.data.val_fraction == 0 and self.study.evaluate != "all":
                raise UserError(
                    f"{self.name}: data.val_fraction is 0, which leaves no held-out image to rank trials on."
                )
            if "train.batch_size" not in get_unused_keys(config):
                check_batch_size(config.train, self.study.resources.processes)

    def fetch_weights(self) -> list[str]:
        """Download the weights of each combination of a model and its backbones, and return their checksums."""
        configs = {json.dumps(get_backbone_settings(config)): config for config in self.sample_configs}
        models = (build_model(config, pretrained=True) for config in configs.values())
        return sorted({source.sha256 for model in models for source in list_weight_sources(model).values()})

    def prepare_data(self, stored_hashes: list[str]) -> list[str]:
        """Pack and resize each dataset before the trials, and return its hash. A new sweep has no `stored_hashes`."""
        hashes = []
        for index, config in enumerate(self.make_run_configs(self.reference, range(1))):
            dataset = open_data(config, stored_hashes[index] if index < len(stored_hashes) else None)
            geometry = choose_geometry(config, dataset)
            for split in ("train", "val"):
                ResizedImageDataset(dataset, split, geometry, memory=0)
            hashes.append(dataset.hash)
        return hashes


def create_optuna_study(sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return optuna.create_study(direction="maximize", sampler=sampler)


def _get_study_identity(study: Study) -> Settings:
    fields = study.model_dump(mode="json", exclude={"resources", "base", "demo", "datasets", "space"})
    space = {key: json.dumps(axis.model_dump(exclude_none=True)) for key, axis in study.space.items()}
    return flatten_settings(fields | {"space": space})
