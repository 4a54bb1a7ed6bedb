"""Determines which column of a manifest holds which field."""

import re

from shards.errors import UserError, format_suggestion
from shards.sources.annotations.registry import has_annotation_suffix
from shards.sources.common import BAD_NAMES, GOOD_NAMES, SPLIT_NAMES, split_words
from shards.sources.inventory import has_image_suffix
from shards.sources.table import Table

MISSING_VALUES = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "none", "null", "nil", "-", "--"}
# The name of a column of booleans states which value is a defect.
_FLAG_PREFIXES = ("", "is", "has")
GOOD_FLAG_NAMES = {prefix + name for prefix in _FLAG_PREFIXES for name in GOOD_NAMES}
BAD_FLAG_NAMES = {prefix + name for prefix in _FLAG_PREFIXES for name in BAD_NAMES}


def _combine_words(stems: str, suffixes: str) -> set[str]:
    return {stem + suffix for stem in stems.split() for suffix in ("", *suffixes.split())}


# Compared with `normalize_name(column)`.
ALIASES = {
    "image": _combine_words("image img file photo picture", "s path name file filename filepath") | {"path", "fname"},
    "label": _combine_words("label class", "s name id")
    | _combine_words("defect anomaly", "type class name label")
    | {"status", "result", "verdict", "target", "quality", "cls"}
    | GOOD_FLAG_NAMES
    | BAD_FLAG_NAMES,
    "split": _combine_words("split subset partition", "s name") | {"set", "datasplit"},
    "mask": _combine_words("mask gt gtmask groundtruth annotation segmentation", "s path name file filename filepath"),
    "group": _combine_words("group", "s id name") | _combine_words("serial", "number no") | {"partid", "itemid"},
    "category": _combine_words("category object product", "name type"),
    "domain": _combine_words("domain", "name id"),
}
# These can identify one physical part, a kind of part, or neither.
_POSSIBLE_GROUP = re.compile(
    r"(part|item|lot|batch|sample|specimen|piece|unit|wafer|session|video|sequence|sn)(id|no|nr|number|name)?"
    r"|.*(group|serial).*"
)
_SPLIT_WORDS = {"split", "fold", "holdout", *SPLIT_NAMES}


def normalize_name(column: str) -> str:
    """Remove spaces and punctuation. A leading underscore stays, so that such a column has no meaning."""
    return column if column.startswith("_") else re.sub(r"[\W_]", "", column)


def is_missing(cell: str) -> bool:
    return cell.lower() in MISSING_VALUES


def is_header(cells: list[str]) -> bool:
    names = set(map(normalize_name, cells))
    return not names.isdisjoint(ALIASES["image"]) and not names.isdisjoint(ALIASES["label"])


def resolve_columns(table: Table) -> dict[str, str]:
    """Return the column of each field that `table` has. Raise `UserError` if another column could be a field."""
    columns = {field: column for field in ALIASES if (column := _find_column(table, field))}
    for column in table.header:
        if column not in (columns["image"], columns["label"], columns.get("split")) and not column.startswith("_"):
            _check_column(table, column, columns)
    return columns


def _find_column(table: Table, field: str) -> str | None:
    if table.header.count(field) > 1:
        raise UserError(f"{table.path}: the column '{field}' appears twice.")
    if field in table.header:
        return field
    aliases = [column for column in table.header if normalize_name(column) in ALIASES[field]]
    if field in ("image", "mask") and len(aliases) > 1:
        aliases = [column for column in aliases if _has_existing_file(table, column)] or aliases
    if field not in ("image", "label"):
        aliases = [column for column in aliases if _affects_result(table.get_column(column), field)]
    if len(aliases) > 1:
        raise UserError(
            f"{table.path}: both '{aliases[0]}' and '{aliases[1]}' could be the column '{field}'. "
            f"Rename the correct one to '{field}'."
        )
    return aliases[0] if aliases else None


def _affects_result(cells: list[str], field: str) -> bool:
    values = [cell.casefold() for cell in cells if not is_missing(cell)]
    distinct_count = len(set(values))
    if field == "group":
        return distinct_count < len(values) and (distinct_count > 1 or len(values) < len(cells))
    return distinct_count > (1 if field in ("category", "domain") else 0)


def _check_column(table: Table, column: str, columns: dict[str, str]) -> None:
    cells = table.get_column(column)
    values = {cell.lower() for cell in cells if not is_missing(cell)}
    if "split" not in columns and values and values <= SPLIT_NAMES.keys():
        raise _create_column_error(table, column, "split")
    if column in columns.values() or not values or normalize_name(column) in ALIASES["image"]:
        return

    words = set(split_words(column))
    if "split" not in columns and len(values) <= 10 and words & _SPLIT_WORDS and words <= _SPLIT_WORDS | {"is", "set"}:
        raise _create_column_error(table, column, "split")
    if "mask" not in columns and _has_existing_file(table, column, exclude=columns["image"]):
        raise _create_column_error(table, column, "mask")
    if "group" not in columns and _POSSIBLE_GROUP.fullmatch(normalize_name(column)) and _affects_result(cells, "group"):
        raise _create_column_error(table, column, "group")

    similar_fields = [field for field in ALIASES if field not in columns and field[:2] == column[:2]]
    is_alias = any(normalize_name(column) in ALIASES[field] for field in similar_fields)
    if not is_alias and (suggestion := format_suggestion(column, similar_fields)):
        raise UserError(f"{table.path}: unknown column '{column}'.{suggestion} To ignore it, rename it to '_{column}'.")


def _create_column_error(table: Table, column: str, field: str) -> UserError:
    return UserError(
        f"{table.path}: the column '{column}' could be the {field}. "
        f"Rename it to '{field}' to use it, or to '_{column}' to ignore it."
    )


def _has_existing_file(table: Table, column: str, exclude: str | None = None) -> bool:
    """Return whether `column` names an image or annotation file that the column `exclude` does not."""
    names = set(table.get_column(column)) - set(table.get_column(exclude) if exclude else ())
    paths = (table.path.parent / name.replace("\\", "/") for name in names if "." in name)
    return any((has_image_suffix(path) or has_annotation_suffix(path)) and path.is_file() for path in paths)
