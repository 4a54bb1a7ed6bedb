"""The description of a threshold: where it comes from, and its error rates."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from distill.inference.threshold import Calibration


def describe_threshold(calibration: Calibration) -> str:
    """Describe `calibration`, which has one threshold."""
    prefix = f"{calibration.threshold:.3f}"
    if calibration.origin == "manual":
        return f"{prefix}, set with --threshold. {_describe_resulting_rate(calibration)}"
    if defects := calibration.defects:
        low, high = defects.rate_interval
        return (
            f"{prefix} from {_count_images(defects, 'defective')}, for a miss rate of {defects.supported_rate:.1%} "
            f"(95% interval {low:.1%} to {high:.1%}). {_describe_resulting_rate(calibration)}"
        )
    if calibration.is_in_sample:
        return (
            f"{prefix} from {calibration.images} training images. Its false-alarm rate is unknown, and probably high. "
            "Set one with `distill calibrate`."
        )
    source = _count_images(calibration, "good")
    if calibration.is_fallback:
        return (
            f"{prefix} from {source} of the other categories. "
            "This category has none, so its false-alarm rate is unknown."
        )
    low, high = calibration.rate_interval
    text = (
        f"{prefix} from {source}, for a false-alarm rate of {calibration.supported_rate:.1%} "
        f"(95% interval {low:.1%} to {high:.1%})."
    )
    if calibration.has_too_few_parts:
        text += f" The requested {calibration.requested_rate:.1%} needs {calibration.min_part_count} parts."
    return text


def _count_images(calibration: Calibration, label: str) -> str:
    parts = f" of {calibration.part_count} parts or lots" if calibration.part_count < calibration.images else ""
    return f"{calibration.images} {label} images{parts}"


def _describe_resulting_rate(calibration: Calibration) -> str:
    if calibration.stated_rate is None:
        return "Its false-alarm rate is unknown. Give `distill calibrate` good images as well to measure it."
    low, high = calibration.rate_interval
    return (
        f"It rejects {calibration.rejected_count} of {len(calibration.reference_scores)} good parts, "
        f"for a false-alarm rate of {calibration.stated_rate:.1%} (95% interval {low:.1%} to {high:.1%})."
    )
