"""`distill predict`: scores image and video files, and writes the log, the report, boxes, masks and overlays."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from distill.deployment.production.file_scorer import FileScorer, PredictOptions
from distill.deployment.production.listing import describe_skipped_files, list_inputs
from distill.deployment.production.log import check_log_directory, open_batch_directory
from distill.deployment.production.reloader import describe_ids, describe_model
from distill.deployment.production.video import is_video
from distill.inference.detector import load
from shards.errors import UserError
from shards.files import create_numbered_directory, write_csv
from shards.parallel import track_progress


def predict_files(
    model: Path, inputs: Sequence[Path], output_directory: Path | None, options: PredictOptions
) -> Counter[str]:
    """Return the count of each verdict. After an interruption, the same call scores the remaining files."""
    if output_directory is not None:
        check_log_directory(output_directory, "predict")
    listing = list_inputs(inputs)
    for line in describe_skipped_files(listing.skipped):
        print(line, file=sys.stderr)
    if listing.empty_directories:
        raise UserError(f"{listing.empty_directories[0]}: contains no images or videos.")
    detector = load(model)
    print(*describe_model(detector, options.category), sep="\n")
    if detector.metadata.calibration.by_category:  # an unknown category fails before any image is scored
        counts = Counter(detector.choose_category(file, options.category) for file in listing.files)
        print(f"Images by category: {', '.join(f'{name} {count}' for name, count in counts.items())}.")

    directory = output_directory or create_numbered_directory(Path("runs"), "predict")
    settings = asdict(options) | {"model": describe_ids(detector), "inputs": [str(path) for path in inputs]}
    settings["working_directory"] = str(Path.cwd())
    with open_batch_directory(directory, settings):
        scorer = FileScorer(detector, model, inputs, directory, options, Path.cwd())
        if listing.skipped:
            write_csv(directory / "skipped.csv", ("path", "reason"), listing.skipped.items())
        files = [file for file in listing.files if not scorer.history.is_unmodified(file)]
        frame_count = 0 if any(map(is_video, files)) else len(files)  # 0 is unknown
        for frame, result in track_progress(scorer.score_files(files), "Scoring", frame_count):
            scorer.write_result(frame, result)
        scorer.finish()
    scorer.report.remove_previews()
    return scorer.verdict_counts
