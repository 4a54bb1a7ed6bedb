"""YAML files, dotted keys and validation errors, which configs and studies share."""

import io
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, ValidatorFunctionWrapHandler, field_validator
from ruamel.yaml import YAML

from distill.yaml_parser import is_text_key, normalize_key, parse_yaml
from shards.errors import UserError, format_suggestion
from shards.files import read_text

MAX_YAML_BYTES = 2**20
MAX_KEY_DEPTH = 4
MAX_KEY_LENGTH = 100
TEXT_LIST_KEYS = ("wandb.tags",)

Settings = dict[str, Any]  # values by dotted key

_SHORT_REPR = reprlib.Repr(maxlevel=2, maxstring=200)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    # For each option whose default has changed behavior since config format 1: the value that behaves as it did then.
    format_1_values: ClassVar[dict[str, Any]] = {}

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_lossy_coercion(cls, value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
        result = validate(value)
        if isinstance(value, float) and isinstance(result, str):  # 1.10 would become "1.1"
            raise ValueError("expected text; put the value in quotes")
        if isinstance(value, bool) and type(result) in (int, float):
            raise ValueError("expected a number")
        return result


def read_yaml(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: no such file.")
    if path.stat().st_size > MAX_YAML_BYTES:
        raise UserError(f"{path}: larger than the limit of 1 MiB for a YAML file.")
    text = read_text(path)
    if not text.strip():
        raise UserError(f"{path}: is empty.")
    content = parse_yaml(text, path) or {}
    if not isinstance(content, dict):
        raise UserError(f"{path}: expected lines of the form `key: value`.")
    return content


def dump_yaml(content: Any) -> str:
    yaml, stream = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style = False
    yaml.dump(content, stream)
    return stream.getvalue()


def parse_assignment(assignment: str) -> Settings:
    """Parse the KEY=VALUE of `--set`. VALUE is YAML, except that a text key takes an unquoted one literally."""
    key, separator, value = assignment.partition("=")
    if not separator:
        raise UserError(f"--set takes KEY=VALUE, not {_SHORT_REPR.repr(assignment)}.")
    value = value.strip()
    yaml_prefixes = ("'", '"', "[") if normalize_key(key) in TEXT_LIST_KEYS else ("'", '"')
    is_literal = is_text_key(key) and value not in ("", "null") and not value.startswith(yaml_prefixes)
    return flatten_settings({key: value if is_literal else parse_yaml(value, f"--set {key}", key)})


def flatten_settings(tree: Mapping[str, Any], prefix: str = "") -> Settings:
    """Return the leaves of `tree` by normalized dotted key."""
    if prefix.count(".") >= MAX_KEY_DEPTH:
        raise UserError(f"Unknown key '{prefix[:-1][:MAX_KEY_LENGTH]}'.")
    settings: Settings = {}
    for name, value in tree.items():
        key = prefix + normalize_key(name)
        entries = flatten_settings(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
        if duplicate_keys := settings.keys() & entries.keys():
            raise UserError(f"The key '{min(duplicate_keys)[:MAX_KEY_LENGTH]}' is given twice.")
        settings |= entries
    return settings


def nest_settings(settings: Settings) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in settings.items():
        *parents, name = key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        section[name] = value
    return tree


def check_keys(keys: Iterable[str], known_keys: Iterable[str], prefix: str) -> None:
    """Raise a `UserError` that starts with `prefix` if one of `keys` is not in `known_keys`."""
    known_keys = list(known_keys)
    for key in keys:
        if key not in known_keys:
            raise UserError(f"{prefix}unknown key '{key[:MAX_KEY_LENGTH]}'.{_suggest_key(key, known_keys)}")


def _suggest_key(key: str, known_keys: list[str]) -> str:
    """Prefer a key of the same name in another section, or one in the section `key`, to a similar spelling."""
    name = key.rpartition(".")[2]
    for known_key in known_keys:
        if known_key.endswith(f".{name}") or known_key.startswith(f"{key}."):
            return f" Did you mean '{known_key}'?"
    return format_suggestion(key, known_keys)


def validate_section[T: Section](section: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """Build `section` from `values`. A `UserError` names the first invalid key, after `prefix`, and its value."""
    try:
        return section.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    names = [part for part in problem["loc"] if isinstance(part, str) and "[" not in part]  # no index or union member
    key = (prefix + ".".join(names)).rstrip(".")
    message = problem["msg"].removeprefix("Value error, ")
    if not isinstance(problem["input"], dict):
        message += f" (got {_SHORT_REPR.repr(problem['input'])})"
    raise UserError(f"{key}: {message}." if key else f"{message}.")


def describe_differences(old: Settings, new: Settings) -> list[str]:
    return [f"{key} (was {old.get(key)}, now {new.get(key)})" for key in old | new if old.get(key) != new.get(key)]
