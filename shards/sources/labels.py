"""Determines which labels of a manifest mean good."""

import re
import unicodedata
from collections import Counter

from shards.errors import UserError
from shards.samples import GOOD
from shards.sources.columns import BAD_FLAG_NAMES, GOOD_FLAG_NAMES, MISSING_VALUES, normalize_name
from shards.sources.common import GOOD_NAMES, could_mean_good
from shards.sources.inventory import format_examples
from shards.sources.table import Table

TRUE_VALUES = {"1", "true", "t", "yes", "y", "positive"}
FALSE_VALUES = {"0", "false", "f", "no", "n", "negative"}
UNKNOWN_LABELS = MISSING_VALUES | {"?", "unknown", "unlabeled", "unlabelled", "unsure", "tbd", "todo"}


def read_labels(table: Table, column: str, splits: list[str | None], has_mask: list[bool]) -> list[str]:
    """Return each row's label: `GOOD`, or its defect type. Raise `UserError` if the labels have two readings."""
    labels = [cell.lower() for cell in table.get_column(column)]
    values = list(map(_normalize_value, labels))
    name, distinct_values = normalize_name(column), set(values)

    if name in GOOD_FLAG_NAMES | BAD_FLAG_NAMES and distinct_values <= TRUE_VALUES | FALSE_VALUES:
        good_values = TRUE_VALUES if name in GOOD_FLAG_NAMES else FALSE_VALUES
        return [GOOD if value in good_values else "bad" for value in values]

    good_values = distinct_values.intersection(GOOD_NAMES)
    if not good_values and "none" in distinct_values and name.startswith(("defect", "anomaly")):
        good_values = {"none"}
    elif not good_values and _is_zero_good(values, splits, has_mask):
        good_values = {"0"}
    _check_defect_labels(table, values, good_values)

    is_test_only = all(split == "test" for split in splits)
    could_be_good = not distinct_values.isdisjoint(FALSE_VALUES | {"-1"})
    if distinct_values - {"bad"} and not good_values and (could_be_good or not is_test_only):
        raise UserError(
            f"{table.path}: cannot determine which label in the column '{column}' means good, among "
            f"{format_examples(map(repr, sorted(distinct_values)), 8)}. Label the good images 'good'."
        )
    return [GOOD if value in good_values else label for value, label in zip(values, labels)]


def _normalize_value(label: str) -> str:
    """Convert full-width letters to ASCII, and a spreadsheet's 1.0 to 1."""
    return re.sub(r"(?<=\d)[.,]0+$", "", unicodedata.normalize("NFKC", label))


def _is_zero_good(values: list[str], splits: list[str | None], has_mask: list[bool]) -> bool:
    """Class 0 is good by convention, but some datasets use 1. The splits, masks or class sizes must agree."""
    counts = Counter(values)
    if "0" not in counts or not all(value.isdecimal() for value in counts):
        return False
    if training_values := {value for value, split in zip(values, splits) if split == "train"}:
        return "0" in training_values
    masked_values = {value for value, is_masked in zip(values, has_mask) if is_masked}
    if masked_values and masked_values != counts.keys():
        return "0" not in masked_values
    return counts["0"] == max(counts.values())


def _check_defect_labels(table: Table, values: list[str], good_values: set[str]) -> None:
    """Raise `UserError` for a label that would count as a defect type, but can also mean good or unlabeled."""
    for value in dict.fromkeys(values):
        if value in good_values:
            continue
        is_second_good_value = good_values and value in ("0", "false", "negative", "no")
        if value in UNKNOWN_LABELS or could_mean_good(value) or is_second_good_value:
            raise UserError(
                f"{table.locate_row(values.index(value))}: the label {value!r} does not state whether the image is "
                "good or defective. Write 'good', 'bad' or a defect type, or remove the row."
            )
