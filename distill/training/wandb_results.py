"""The tables, plots and images that W&B gets at the end of a run. Imported only if W&B is enabled."""

from typing import Any

import cv2
import numpy as np
import wandb
from PIL import Image
from sklearn.metrics import precision_recall_curve, roc_curve

from distill.evaluation.results import EvaluationResult
from distill.reports.previews import LARGE_PIXELS, draw_heat_layer, pad_cropped_border
from distill.reports.run_gallery import ScoredImage, list_scored_images, read_original

CURVE_POINT_COUNT = 400
EXAMPLE_COUNT = 4  # of each outcome
MASK_CLASSES = {0: "good", 1: "defect"}


def create_result_media(result: EvaluationResult, log_images: bool) -> dict[str, Any]:
    """Return what to log for the reported split. Without `log_images`, it holds no file name and no pixel."""
    split = result.reported_split
    images = [image for image in list_scored_images(result) if image.record.split == split]
    media: dict[str, Any] = {f"{split}/predictions": _create_prediction_table(images, include_names=log_images)}
    media |= {f"{split}/{name}": plot for name, plot in _create_curves(images).items()}
    if log_images:
        media |= _create_examples(result, images)
    return media


def _create_prediction_table(images: list[ScoredImage], include_names: bool) -> wandb.Table:
    """Errors come first, so a table that is cut at W&B's limit keeps them."""
    columns: list[str | int] = ["category", "label", "score", "threshold", "verdict", "outcome"]
    table = wandb.Table(columns=["path", *columns] if include_names else columns)
    for image in images[: wandb.Table.MAX_ROWS]:
        record = image.record
        row = [record.category, record.label, image.score, image.threshold, image.verdict, image.outcome]
        table.add_data(*(_escape_surrogates(cell) for cell in ([record.name, *row] if include_names else row)))
    return table


def _escape_surrogates(cell: Any) -> Any:
    return cell.encode(errors="backslashreplace").decode() if isinstance(cell, str) else cell


def _create_curves(images: list[ScoredImage]) -> dict[str, Any]:
    """One line for each category, since their scores have different scales."""
    roc_rows, pr_rows = [], []
    for category in sorted({image.record.category for image in images}):
        members = [image for image in images if image.record.category == category]
        labels, scores = [not image.record.is_good for image in members], [image.score for image in members]
        if len(set(labels)) == 2:
            fpr, tpr, _ = roc_curve(labels, scores)
            precision, recall, _ = precision_recall_curve(labels, scores)
            roc_rows += _sample_curve(category, fpr, tpr)
            pr_rows += _sample_curve(category, recall[::-1], precision[::-1])
    if not roc_rows:
        return {}
    return {
        "roc": _plot_curve(roc_rows, "fpr", "tpr", "ROC curve", "False positive rate", "True positive rate"),
        "pr": _plot_curve(pr_rows, "recall", "precision", "Precision-recall curve", "Recall", "Precision"),
    }


def _sample_curve(category: str, x: np.ndarray, y: np.ndarray) -> list[list[Any]]:
    indices = np.unique(np.linspace(0, len(x) - 1, CURVE_POINT_COUNT).round().astype(int))
    return [[_escape_surrogates(category) or "defect", float(x[index]), float(y[index])] for index in indices]


def _plot_curve(rows: list[list[Any]], x: str, y: str, title: str, x_title: str, y_title: str) -> Any:
    return wandb.plot_table(
        "wandb/area-under-curve/v0",  # the chart of `wandb.plot.roc_curve` and `pr_curve`
        wandb.Table(columns=["class", x, y], data=rows),
        fields={"x": x, "y": y, "class": "class"},
        string_fields={"title": title, "x-axis-title": x_title, "y-axis-title": y_title},
    )


def _create_examples(result: EvaluationResult, images: list[ScoredImage]) -> dict[str, list[wandb.Image]]:
    examples = [
        example
        for outcome in ("missed", "false alarm", "caught", "passed")
        for example in [image for image in images if image.outcome == outcome][:EXAMPLE_COUNT]
    ]
    media: dict[str, list[wandb.Image]] = {"heat_maps": [], "masks": []}
    originals = [Image.fromarray(read_original(result, example.record, LARGE_PIXELS)) for example in examples]
    height, width = max(image.height for image in originals), max(image.width for image in originals)
    crop = result.model.metadata.geometry.crop

    def pad(pixels: np.ndarray) -> np.ndarray:  # W&B displays the images of one list at one size
        return cv2.copyMakeBorder(pixels, 0, height - pixels.shape[0], 0, width - pixels.shape[1], cv2.BORDER_CONSTANT)

    for example, original in zip(examples, originals):
        record = example.record
        caption = _escape_surrogates(f"{record.name} ({record.label}): {example.outcome}, {example.score:.2f}")
        layer = draw_heat_layer(example.anomaly_map, example.threshold, crop).convert("RGBA")
        overlay = Image.alpha_composite(original.convert("RGBA"), layer.resize(original.size)).convert("RGB")
        media["heat_maps"].append(wandb.Image(Image.fromarray(pad(np.asarray(overlay))), caption=caption))

        is_marked = (example.anomaly_map >= min(example.threshold, example.anomaly_map.max())) & (
            example.verdict == "defect"
        )
        masks = {"prediction": pad_cropped_border(is_marked, crop)}
        if (true_mask := result.dataset.read_mask(record)) is not None:
            masks["ground_truth"] = true_mask
        layers = {
            name: {"mask_data": pad(_resize_mask(mask, original.size)), "class_labels": MASK_CLASSES}
            for name, mask in masks.items()
        }
        media["masks"].append(wandb.Image(Image.fromarray(pad(np.asarray(original))), caption=caption, masks=layers))
    return media


def _resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return (cv2.resize(mask.astype(np.float32), size, interpolation=cv2.INTER_AREA) > 0).astype(np.uint8)
