"""Calibration from the scores of good images, with a record of the images that were used."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from distill.evaluation.audit import GoodImage, group_images
from distill.inference.threshold import Calibration, ExcludedImage

MAX_REFERENCE_COUNT = 1000


def fit_threshold(images: Sequence[GoodImage], rate: float) -> Calibration:
    """Return one threshold from the audited `images`."""
    accepted = [image for image in images if not image.exclusion]
    part_ids: dict[object, int] = {}
    parts = [part_ids.setdefault(image.part, len(part_ids)) for image in accepted]
    calibration = Calibration.fit([image.score for image in accepted], rate, parts)
    passed_images = [image for image in accepted if not calibration.is_defect(image.score)]
    excluded = [
        ExcludedImage(name=escape_name(image.name), score=image.score, reason=image.exclusion or "suspect")
        for image in sorted(images, key=lambda image: -image.score)
        if image.exclusion or image.is_suspect
    ]
    provenance = {
        "threshold_image": escape_name(max(passed_images, key=lambda image: image.score).name),
        "excluded": excluded,
        "part_by_digest": {image.digest: part for image, part in zip(accepted, parts)},
        "reference_scores": _sample_part_scores(accepted),
    }
    return calibration.model_copy(update=provenance)


def fit_defects(images: Sequence[GoodImage], miss_rate: float) -> Calibration:
    """Return `Calibration.defects` for the defective image files `images`. A miss is a false alarm of the negation."""
    calibration = fit_threshold([replace(image, score=-image.score) for image in images], miss_rate)
    return calibration.model_copy(update={"files": get_file_digests(images), "reference_scores": []})


def get_file_digests(images: Sequence[GoodImage]) -> dict[str, str]:
    """Return `Calibration.files` for `images`, whose names are paths."""
    return {str(Path(image.name).absolute()): image.digest for image in images if not image.exclusion}


def fit_calibration(images: Sequence[GoodImage], rate: float, categories: set[str]) -> Calibration:
    """Return one threshold from the audited `images`, or one for each of several `categories`."""
    overall = fit_threshold(images, rate)
    if len(categories) < 2:
        return overall
    fallback = overall.model_copy(update={"is_fallback": True, "threshold_image": None, "excluded": []})
    by_category = {category: fit_threshold(group, rate) for category, group in group_images(images, "category").items()}
    return Calibration.combine(dict.fromkeys(categories, fallback) | by_category)


def _sample_part_scores(images: Sequence[GoodImage]) -> list[float]:
    """Return the score of one image of each part, ascending. Digests select the images, independently of scores."""
    score_by_part = {image.part: image.score for image in sorted(images, key=lambda image: image.digest)}
    return sorted(list(score_by_part.values())[:MAX_REFERENCE_COUNT])


def escape_name(name: str) -> str:
    """JSON cannot hold the surrogates of a file name that is not UTF-8."""
    return name.encode(errors="backslashreplace").decode()
