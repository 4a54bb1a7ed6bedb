"""The end of a run: calibration, evaluation and the result files."""

from pathlib import Path

from distill import distributed
from distill.config import Config
from distill.evaluation.audit import GoodImage
from distill.evaluation.evaluator import Validator, score_split
from distill.evaluation.results import EvaluationResult
from distill.inference.metadata import ModelMetadata
from distill.inference.serialization import SavedModel
from distill.reports.run_report import write_run_report
from distill.training.loggers import MetricsLogger
from shards.files import remove_path, write_csv
from shards.loader import ResizedImageDataset

VALIDATION_SCORES_FILE = "validation-scores.csv"
VALIDATION_COLUMNS = ("path", "label", "score", "verdict", "category", "part", "excluded")


def finalize_run(config: Config, validator: Validator, test_images: ResizedImageDataset, logger: MetricsLogger) -> None:
    run, scorer, dataset = logger.run, validator.scorer, test_images.dataset
    calibration, validation_results, good_images = validator.calibrate(config.score.false_alarm_rate)
    validation_digests = sorted({record.digest for record in dataset.get_split("val")})
    calibration = calibration.model_copy(update={"validation_digests": validation_digests})
    metadata = ModelMetadata.from_dataset(dataset, scorer.geometry, calibration, config)
    trained_on = {record.digest for record in dataset.get_split("train")} | dataset.inherited_digests
    if scorer.model.supports_holdout:
        trained_on |= {image.digest for image in good_images}
    saved = SavedModel(scorer, metadata, trained_on)
    result = EvaluationResult(saved, dataset, validation_results, score_split(scorer, test_images))

    def write_results() -> None:
        assert logger.wandb
        saved.save(run.model_file)
        _write_validation_scores(run.directory / VALIDATION_SCORES_FILE, result, good_images)
        write_run_report(result, run.directory, run)
        remove_path(run.checkpoint_directory)
        logger.wandb.log_results(result)

    distributed.run_on_rank_zero(write_results)


def _write_validation_scores(path: Path, result: EvaluationResult, good_images: list[GoodImage]) -> None:
    exclusions = {image.name: image.exclusion for image in good_images}
    rows = []
    for (record, score), is_defect in zip(result.val.scored, result.val.get_verdicts(result.calibration), strict=True):
        verdict = "defect" if is_defect else "good"
        exclusion = exclusions.get(record.name) or ""
        rows.append((record.name, record.label, score, verdict, record.category, record.part, exclusion))
    write_csv(path, VALIDATION_COLUMNS, rows)
