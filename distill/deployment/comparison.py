"""`distill compare --out`: the LaTeX table, and each category's curves and heat maps."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from distill.deployment.evaluate import open_evaluation_data
from distill.inference.detector import Detector
from distill.inference.preview_size import fit_size
from distill.inference.serialization import SavedModel
from distill.reports.compare import Comparison
from distill.reports.compare_entries import Entry
from distill.reports.compare_figures import CURVES, draw_curves, draw_grid
from distill.reports.compare_table import group_entries
from distill.reports.visualization import draw_heat_map
from shards.dataset import Record, ShardDataset
from shards.errors import UserError
from shards.files import open_output_directory, write_text
from shards.images import to_rgb
from shards.summary import draw_outline

DEFECT_ROW_COUNT = 6
THUMBNAIL_PIXELS = 320 * 320
MAX_STEM_LENGTH = 60


def write_comparison(comparison: Comparison, output_directory: Path) -> list[str]:
    """Write table.tex and the figures. Return a note for each figure that lacks something."""
    entries = [entry for entry in comparison.entries if entry.status == "finished" and not entry.is_aggregate]
    notes = [
        f"{directory}: an older release stored no curves. Compare the output of `distill eval` instead."
        for directory in dict.fromkeys(entry.directory for entry in entries if entry.curves is None)
    ]
    groups = group_entries(entries)
    with open_output_directory(output_directory, "compare") as directory:
        write_text(directory / "table.tex", comparison.format_latex())
        for category, stem in _choose_file_stems(sorted({entry.category for entry in entries})).items():
            entries_by_model = {model: group for (name, model), group in groups.items() if name == category}
            for curve in CURVES:
                draw_curves(directory / f"{stem}-{curve}", curve, entries_by_model, category)
            first_seeds = [min(group, key=lambda entry: entry.seeds) for group in entries_by_model.values()]
            try:
                titles = ["image", "ground truth", *entries_by_model]
                draw_grid(directory / f"{stem}-grid", titles, _build_grid_rows(first_seeds))
            except UserError as error:
                notes.append(f"{category}: has no grid of images. {error}")
    return notes


def _choose_file_stems(categories: list[str]) -> dict[str, str]:
    """Return a distinct file name for each category that is safe in a path and in LaTeX."""
    stems = [re.sub(r"[^\w-]+", "-", name, flags=re.ASCII).strip("-")[:MAX_STEM_LENGTH] for name in categories]
    if "" in stems or len({stem.lower() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}".rstrip("-") for number, stem in enumerate(stems, 1)]
    return dict(zip(categories, stems))


def _build_grid_rows(entries: list[Entry]) -> list[tuple[str, list[np.ndarray]]]:
    """Return a row for each of a few test images: the image, its mask, and each entry's heat map."""
    dataset, records = _open_test_records(entries)
    columns = [_draw_heat_maps(SavedModel.load(entry.model_file), dataset, records) for entry in entries]
    rows = []
    for record, *heat_maps in zip(records, *columns):
        image = to_rgb(
            dataset.read_pixels(record),
            dataset.value_range,
            fit_size((record.height, record.width), THUMBNAIL_PIXELS),
            clip=True,
        )
        mask = dataset.read_mask(record)
        ground_truth = image if mask is None else draw_outline(image, mask, (255, 0, 0))
        rows.append((record.label, [image, ground_truth, *heat_maps]))
    return rows


def _open_test_records(entries: list[Entry]) -> tuple[ShardDataset, list[Record]]:
    """Select test images of the first entry that no entry's model has seen. No score affects the selection."""
    used_digests: set[str] = set()
    for entry in reversed(entries):
        saved = SavedModel.load(entry.model_file)
        used_digests |= {*saved.trained_on, *(saved.metadata.calibration.validation_digests or ())}
    source, category = (entry.provenance.source, entry.provenance.category) if entry.provenance else (None, None)
    dataset = open_evaluation_data(entry.run, saved, source, category).dataset
    records_by_label: dict[str, list[Record]] = {}
    for record in dataset.get_split("test"):
        if record.digest not in used_digests and entry.pooled_category in (None, record.category):
            records_by_label.setdefault(record.label, []).append(record)
    if not records_by_label:
        raise UserError("No test image is new to every model.")
    # The first image of each label, then the second of each, and so on.
    ranked = [(index, record) for group in records_by_label.values() for index, record in enumerate(group)]
    records = [record for _, record in sorted(ranked, key=lambda pair: pair[0])]
    defects = [record for record in records if not record.is_good][:DEFECT_ROW_COUNT]
    return dataset, [*sorted(defects, key=lambda r: r.label), *[record for record in records if record.is_good][:1]]


def _draw_heat_maps(saved: SavedModel, dataset: ShardDataset, records: list[Record]) -> list[np.ndarray]:
    detector, value_range = Detector(saved.metadata, saved.scorer.score), saved.metadata.value_range
    heat_maps = []
    for record in records:
        pixels, size = (
            to_rgb(dataset.read_pixels(record), value_range, clip=True),
            fit_size((record.height, record.width), THUMBNAIL_PIXELS),
        )
        prediction = replace(detector.predict(pixels, category=record.category), size=size)
        heat_maps.append(draw_heat_map(to_rgb(pixels, value_range, size), prediction))
    return heat_maps
