"""`distill eval --set score.*`: other scoring for a model's weights, with a threshold from the run's validation."""

from dataclasses import replace

from distill.config import Config
from distill.evaluation.evaluator import Validator
from distill.evaluation.results import SplitResults
from distill.inference.scorer import Scorer
from distill.inference.serialization import SavedModel
from distill.settings import Settings, check_keys
from shards.dataset import ShardDataset
from shards.errors import UserError
from shards.loader import ResizedImageDataset

SCORE_PREFIX = "score."


def override_score_keys(config: Config, overrides: Settings) -> Config:
    """Return `config` with `overrides`. Raise `UserError` for a key that needs training."""
    check_keys(overrides, config.to_settings(), "--set: ")
    for key in overrides:
        if not key.startswith(SCORE_PREFIX):
            score_keys = ", ".join(name for name in config.to_settings() if name.startswith(SCORE_PREFIX))
            raise UserError(f"--set {key}: needs `distill train`. Without training, only {score_keys} can change.")
    return config.with_overrides(overrides) if overrides else config


def refit_scoring(saved: SavedModel, config: Config, dataset: ShardDataset) -> tuple[SavedModel, SplitResults, str]:
    """Return the model that training with `config` on `dataset` gives, its validation results, and a note."""
    metadata, old_calibration = saved.metadata, saved.metadata.calibration
    scorer = Scorer(saved.scorer.model, metadata.geometry, config).to(saved.scorer.device)
    validator = Validator(scorer, ResizedImageDataset(dataset, "val", metadata.geometry, metadata.value_range))
    calibration, results, _ = validator.calibrate(config.score.false_alarm_rate)
    history = old_calibration.model_dump(include={"validation_digests", "calibration_digests"})
    changes = {"calibration": calibration.model_copy(update=history), "config": config.model_dump(mode="json")}
    settings = ", ".join(f"{SCORE_PREFIX}{name}={value}" for name, value in config.score)
    note = f"Scored with {settings}. The normalization and the threshold were fitted again, as at the end of training."
    return replace(saved, scorer=scorer, metadata=metadata.model_copy(update=changes)), results, note
