"""The validation objective that ranks a sweep's trials. It never reads the test split."""

import itertools
from contextlib import closing
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from distill.config import FORMAT
from distill.evaluation.accumulator import GroundTruth
from distill.evaluation.evaluator import Validator, get_rank_batches, score_batches
from distill.evaluation.results import SplitResults
from shards.parallel import prefetch
from shards.samples import GOOD
from shards.synthetic import DEFECT_TYPES, add_synthetic_defect

SYNTHETIC_DEFECT_COUNT = 48


def score_synthetic_defects(validator: Validator, real_results: SplitResults) -> SplitResults:
    """Return the good images of `real_results`, with the same synthetic defects for every model and seed."""
    scorer, images, good_indices = validator.scorer, validator.images, validator.good_indices

    source_indices = [
        good_indices[number * len(good_indices) // SYNTHETIC_DEFECT_COUNT] for number in range(SYNTHETIC_DEFECT_COUNT)
    ]

    def create_defect(number: int) -> tuple[np.ndarray, GroundTruth]:
        index = source_indices[number]
        rng, defect_type = np.random.default_rng(number), DEFECT_TYPES[number % len(DEFECT_TYPES)]
        good_canvas = images.read_images([index])[0]
        canvas, mask = add_synthetic_defect(good_canvas, defect_type, rng, strength=rng.uniform(0.15, 0.9))
        record = replace(images.records[index], label="synthetic")
        return canvas, GroundTruth.from_mask(record, mask, images.geometry)

    batches = get_rank_batches(range(SYNTHETIC_DEFECT_COUNT), scorer.batch_size)
    with closing(prefetch(create_defect, itertools.chain.from_iterable(batches))) as defects:
        for_canvases, for_truths = itertools.tee(defects)
        canvas_batches = (np.stack([next(for_canvases)[0] for _ in batch]) for batch in batches)
        group_id_batches = (images.get_group_ids(source_indices[number] for number in batch) for batch in batches)
        results = score_batches(scorer, canvas_batches, (truth for _, truth in for_truths), group_id_batches)
    return SplitResults.merge([results, real_results.select(lambda group: group.label == GOOD)])


def measure_objective(validator: Validator, real_results: SplitResults, by_category: bool = True) -> dict[str, Any]:
    """Return the objective and its metrics, each a mean over the categories, whose scores are not comparable."""
    results = real_results if validator.has_defects else score_synthetic_defects(validator, real_results)
    categories = results.split_by("category").values() if by_category else ()
    groups = [group for group in categories if 0 < group.is_good.mean() < 1]
    rows = [group.compute_objective() for group in groups or [results]]
    values_by_name = {name: [value for row in rows if (value := row[name]) is not None] for name in rows[0]}
    means = {name: fmean(values) if values else None for name, values in values_by_name.items()}
    return means | {"synthetic": not validator.has_defects}


def compute_objective(validator: Validator, config_format: int = FORMAT) -> dict[str, Any]:
    """Fit the scorer's normalization, and return the validation metrics of its current weights."""
    # A sweep of format 1 ranked its earlier trials over all categories at once.
    return measure_objective(validator, validator.fit_and_audit()[0], by_category=config_format > 1)
