"""Tables and messages for the terminal."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distill.inference.threshold import Calibration
from distill.reports.pages import format_number as format_number

MAX_PRINTED_EXCLUSIONS = 5
METRIC_TITLES = {
    "image_auroc": "image AUROC",
    "pixel_auroc": "pixel AUROC",
    "aupro": "AUPRO",
    "image_f1": "F1",
    "image_accuracy": "accuracy",
    "false_alarm_rate": "false alarms",
    "miss_rate": "misses",
}
# The metrics.json of earlier releases has none of these.
PRECISION_METRIC_TITLES = {
    "image_ap": "image AP",
    "image_f1_max": "image best F1",
    "pixel_ap": "pixel AP",
    "pixel_f1_max": "pixel best F1",
    "pixel_iou_max": "pixel best IoU",
    "pixel_iou": "pixel IoU",
}
ALL_METRIC_TITLES = METRIC_TITLES | PRECISION_METRIC_TITLES


def make_table(rows: Sequence[Sequence[str]]) -> Table:
    """Return a table whose header is `rows[0]`. Cells are not parsed as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in rows[0]:
        table.add_column(Text(title), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    return table


def print_table(rows: Sequence[Sequence[str]]) -> None:
    console = Console()
    if not console.is_terminal:
        console = Console(width=1000)  # a log gets no wrapped cells
    console.print(make_table(rows))


def iterate_breakdown(summary: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the metrics of each category, domain and defect type in a split's `summary`."""
    for attribute in ("category", "domain"):
        for name, metrics in summary[f"by_{attribute}"].items():
            yield f"{attribute} {name}", metrics
    # Metrics that count the good images would repeat another row.
    omitted = {"image_f1": None, "image_accuracy": None, "false_alarm_rate": None, "good": "-"}
    for name, metrics in summary["by_defect"].items():
        yield name, metrics | omitted


def describe_contradictions(test_summary: dict[str, Any]) -> list[str]:
    """Return a line for each stated false-alarm rate that lies below its interval on the test split."""
    summaries = {f" of {name}": summary for name, summary in test_summary["by_category"].items()}
    lines = []
    for suffix, summary in (summaries | {"": test_summary}).items():
        if not summary.get("contradicts_stated_rate"):  # version 0.1 did not write this key
            continue
        low, high = summary["intervals"]["false_alarm_rate"]
        lines.append(
            f"The test split{suffix} contradicts the stated false-alarm rate of "
            f"{summary['stated_false_alarm_rate']:.1%}: {summary['false_alarm_rate']:.1%} of its good images were "
            f"rejected (95% interval {low:.1%} to {high:.1%}, from {summary['good_parts']} parts or lots). "
            "Run `distill calibrate` on more good parts."
        )
    return lines


def print_metrics(metrics: dict[str, Any]) -> None:
    """Print the content of a metrics.json."""
    entries = [(split, metrics[split]) for split in ("val", "test") if metrics[split]["image_accuracy"] is not None]
    last_split, last_summary = entries[-1]
    entries += [(f"  {name}", entry) for name, entry in iterate_breakdown(last_summary)]
    rows = [["", "good", "bad", *METRIC_TITLES.values()]]
    for name, entry in entries:
        values = [format_number(entry[key]) for key in METRIC_TITLES]
        rows.append([name, str(entry["good"]), str(entry["defective"]), *values])
    print_table(rows)
    values = [
        f"{title} {last_summary[key]:.3f}"
        for key, title in PRECISION_METRIC_TITLES.items()
        if last_summary.get(key) is not None
    ]
    if values:
        print(f"On {last_split}: {', '.join(values)}.")

    calibration = Calibration.model_validate(metrics["calibration"])
    exclusions = calibration.describe_exclusions()
    lines = [calibration.describe(), *calibration.describe_threshold_images(), *exclusions[:MAX_PRINTED_EXCLUSIONS]]
    if len(exclusions) > MAX_PRINTED_EXCLUSIONS:
        lines.append(f"The report shows {len(exclusions) - MAX_PRINTED_EXCLUSIONS} more suspected training images.")
    lines += [*describe_contradictions(metrics["test"]), *metrics.get("notes", [])]
    if cropped_count := metrics["test"]["cropped_away"]:
        lines.append(f"The crop removed the defect from {cropped_count} test images. They still count as defective.")
    if metrics["generated_data"]:
        lines.append("This model was trained on generated parts. Its metrics say nothing about real ones.")
    print(*lines, sep="\n")
