"""The label and the other fields that a sample's `cls` and `json` members state."""

import json
import re
from typing import Any

from shards.errors import UserError
from shards.external.archive import RawSample
from shards.samples import GOOD
from shards.sources.columns import MISSING_VALUES
from shards.sources.common import could_mean_good, normalize_label
from shards.sources.labels import FALSE_VALUES, TRUE_VALUES, UNKNOWN_LABELS

INTEGER_PATTERN = re.compile(r"[+-]?[0-9]{1,18}(\.0*)?")
AMBIGUOUS_LABELS = UNKNOWN_LABELS | TRUE_VALUES | FALSE_VALUES


def read_fields(sample: RawSample) -> dict[str, Any]:
    """Return the object in the `json` member, without its null values."""
    member = sample.members.get("json")
    try:
        fields = json.loads(member.content) if member else {}
    except ValueError, RecursionError:
        raise UserError("the json member is not valid JSON.") from None
    return {key: value for key, value in fields.items() if value is not None} if isinstance(fields, dict) else {}


def get_text_field(fields: dict[str, Any], key: str) -> str:
    """Return a field as text. A placeholder such as NA is empty, so that it does not join samples into one group."""
    text = str(fields.get(key, "")).strip()
    return "" if text.lower() in MISSING_VALUES else text


def read_label(sample: RawSample, fields: dict[str, Any]) -> str | None:
    """Return the label, or None if there is none. A `json` label is preferred, since it may name the defect type."""
    json_label = _parse_json_label(fields["label"]) if "label" in fields else None
    if "cls" not in sample.members:
        return json_label
    class_text = sample.members["cls"].content.decode(errors="replace").strip()
    class_label = _parse_class_index(class_text, "cls")
    if json_label and (json_label == GOOD) != (class_label == GOOD):
        raise UserError(f"cls {class_text} contradicts the json label {json.dumps(fields['label'])}.")
    return json_label or class_label


def _parse_json_label(value: object) -> str:
    # `true` means good in some datasets, and defective in others.
    if type(value) not in (int, float, str) or not (text := str(value).strip()):
        raise UserError(f"the json label must be a class index or a name (got {json.dumps(value)[:40]}).")
    if not isinstance(value, str) or INTEGER_PATTERN.fullmatch(text):
        return _parse_class_index(text, "the json label")
    label = normalize_label(text.lower())
    if label != GOOD and (label in AMBIGUOUS_LABELS or could_mean_good(label)):
        raise UserError(f"the json label {text[:40]!r} does not state whether the image is good or defective.")
    return label


def _parse_class_index(text: str, description: str) -> str:
    class_index = int(text.partition(".")[0]) if INTEGER_PATTERN.fullmatch(text) else -1
    if class_index < 0:
        raise UserError(f"{description} must be an integer, 0 for good and above 0 for a defect (got {text[:40]!r}).")
    return {0: GOOD, 1: "defect"}.get(class_index, f"defect-{class_index}")
