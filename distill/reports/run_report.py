"""The result files of a run or an evaluation: predictions.csv, report.html and metrics.json."""

from datetime import date
from pathlib import Path

from distill.evaluation.results import EvaluationResult
from distill.reports.gallery import MAX_PREVIEW_COUNT, get_product_name
from distill.reports.html import Charts
from distill.reports.pages import write_page
from distill.reports.run_charts import draw_loss_curves, draw_pro_curve, draw_roc_curve, draw_score_histogram
from distill.reports.run_gallery import RunGallery
from distill.reports.tables import METRIC_TITLES, PRECISION_METRIC_TITLES, describe_contradictions, iterate_breakdown
from distill.runs import Run, read_json_lines
from distill.settings import dump_yaml
from shards.files import write_csv, write_json
from shards.summary import describe_leaks


def write_run_report(result: EvaluationResult, directory: Path, run: Run) -> None:
    """Write the result files to `directory`, metrics.json last."""
    rows = (
        (record.name, record.label, score, "defect" if is_rejected else "good")
        for (record, score), is_rejected in zip(result.test.scored, result.test.get_verdicts(result.calibration))
    )
    write_csv(directory / "predictions.csv", ("path", "label", "score", "verdict"), rows)
    _write_report_page(directory / "report.html", result, run)
    write_json(directory / "metrics.json", result.metrics)


def _write_report_page(path: Path, result: EvaluationResult, run: Run) -> None:
    results, summary = result.reported_results, result.metrics[result.reported_split]
    metadata, calibration = result.model.metadata, result.calibration
    is_good, is_rejected = results.is_good, results.get_verdicts(calibration)
    if calibration.by_category:  # the categories' scores have different scales
        scores = results.scores - [calibration.get_threshold(record.category) for record, _ in results.scored]
        threshold, score_label = 0.0, "score minus its category's threshold"
    else:
        scores, threshold, score_label = results.scores, calibration.get_threshold(), "score"
    good_scores, defect_scores = scores[is_good], scores[~is_good]

    charts = Charts()
    draw_score_histogram(charts, good_scores, defect_scores, threshold, score_label)
    draw_roc_curve(charts, good_scores, defect_scores, summary)
    draw_pro_curve(charts, results.sum_histograms())
    draw_loss_curves(charts, read_json_lines(run.log_file))
    gallery = RunGallery(result, is_training_data=result.dataset.hash == run.state["data_hash"])
    write_page(
        path,
        "run.html",
        arch=metadata.config["arch"],
        product=get_product_name(metadata, result.dataset.categories),
        date=date.today().isoformat(),
        model_id=metadata.model_id,
        has_ignore_mask=bool(metadata.geometry.ignore_mask),
        is_demo=metadata.is_demo,
        split=result.reported_split,
        summary=summary,
        titles=METRIC_TITLES,
        precision_titles=PRECISION_METRIC_TITLES,
        breakdown=list(iterate_breakdown(summary)),
        calibration=calibration,
        contradictions=describe_contradictions(result.metrics["test"]),
        notes=result.notes,
        true_positive_count=int(is_rejected[~is_good].sum()),
        false_positive_count=int(is_rejected[is_good].sum()),
        scores={"good": good_scores.tolist(), "defective": defect_scores.tolist(), "threshold": threshold},
        charts=charts,
        items=gallery.iterate_items(),
        suspected_count=len(calibration.describe_exclusions()),
        max_preview_count=MAX_PREVIEW_COUNT,
        leak_summary=describe_leaks(result.dataset),
        leaks=result.dataset.leaks,
        skipped=result.dataset.skipped,
        config=dump_yaml(metadata.config),
    )
