"""Study files: what to vary, how to search, and within what budget."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from optuna.distributions import BaseDistribution
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from distill.settings import Section, Settings, check_keys, flatten_settings, read_yaml, validate_section
from distill.yaml_parser import normalize_key
from shards.errors import UserError, format_suggestion
from sweeps.axis import MAX_TRIALS, Axis, is_numeric

STUDY_DIRECTORY = Path(__file__).parent / "studies"
DEFAULT_TRIALS = 9
RUNGS = (0.2, 0.6, 1.0)  # the fractions of a trial at which it is validated


def shorten_key(key: str) -> str:
    return key.removeprefix("model.")


def format_point(point: Settings) -> str:
    return " ".join(f"{shorten_key(key)}={format_cell(value)}" for key, value in point.items())


def format_cell(value: object) -> object:
    return json.dumps(value, separators=(",", ":")) if isinstance(value, list | tuple) else value


class Resources(Section):
    """The resources of one trial, summed over its processes."""

    cpus: PositiveInt | None = None
    gpus: NonNegativeFloat | None = None
    processes: PositiveInt = 1

    @model_validator(mode="after")
    def _check_gpus(self) -> Self:
        if self.gpus and self.gpus != self.processes and (self.processes > 1 or self.gpus > 1):
            raise ValueError("gpus must be a fraction of one GPU, or one GPU for each of the processes")
        return self


class Study(Section):
    base: Settings = {}
    demo: Settings = {}
    space: dict[str, Axis] = {}
    include: list[Settings] = []
    search: Literal["grid", "random", "optuna"] | None = None
    trials: Annotated[int, Field(gt=0, le=MAX_TRIALS)] | None = None
    minutes: PositiveFloat | None = None
    asha: bool | None = None
    seeds: Annotated[int, Field(gt=0, le=100)] = 1
    datasets: list[Settings] = []
    finalists: NonNegativeInt = 3
    final_seeds: Annotated[int, Field(gt=0, le=100)] = 3
    evaluate: Literal["winner", "all"] = "winner"
    resources: Resources = Resources()

    @model_validator(mode="after")
    def _check_space(self) -> Self:
        if not self.space and not self.include:
            raise ValueError("a study needs a `space` or an `include` list")
        if self.search == "grid" and not all(axis.values for axis in self.space.values()):
            raise ValueError("a grid search needs listed values, not ranges")
        if self.evaluate == "all" and self.asha:
            raise ValueError("`evaluate: all` trains every trial to its end, so it conflicts with `asha: true`")
        return self

    @property
    def method(self) -> str:
        return self.search or ("grid" if all(axis.grid for axis in self.space.values()) else "optuna")

    @property
    def stops_early(self) -> bool:
        return (self.method != "grid" and self.evaluate != "all") if self.asha is None else self.asha

    @property
    def budget(self) -> int:
        return self.trials or (MAX_TRIALS if self.minutes or self.method == "grid" else DEFAULT_TRIALS)

    @property
    def distributions(self) -> dict[str, BaseDistribution]:
        return {key: axis.distribution for key, axis in self.space.items()}

    @property
    def keys(self) -> list[str]:
        """The config keys that the study varies."""
        return list(dict.fromkeys([*self.space, *(key for point in self.include for key in point)]))


def find_study(name: Path) -> Path:
    """Return the file `name`, or else the shipped study NAME, NAME.yaml or sweeps/NAME.yaml."""
    shipped_name = str(name).removeprefix("sweeps/").removesuffix(".yaml")
    for path in (name, STUDY_DIRECTORY / f"{shipped_name}.yaml"):
        if path.is_file():
            return path
    names = sorted(path.name for path in STUDY_DIRECTORY.glob("*.yaml"))
    raise UserError(f"{name}: no such study.{format_suggestion(name.name, names)} Shipped studies: {', '.join(names)}.")


def read_study(path: Path) -> Study:
    content = read_yaml(path)
    try:
        return validate_section(Study, _normalize_study(content))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _normalize_study(content: dict[str, Any]) -> dict[str, Any]:
    """Convert nested keys to dotted ones. A value of the wrong type is left for validation to report."""
    fields = {key: value for key, value in _normalize_keys(content).items() if value is not None}
    check_keys(fields, Study.model_fields, "")
    for name in ("base", "demo"):
        if isinstance(fields.get(name), dict):
            fields[name] = flatten_settings(fields[name])
    if isinstance(fields.get("evaluate"), str):
        fields["evaluate"] = fields["evaluate"].strip().lower()
    if isinstance(fields.get("space"), dict):
        fields["space"] = _merge_unique(_iterate_axes(fields["space"]))
    if isinstance(fields.get("resources"), dict):
        fields["resources"] = flatten_settings(fields["resources"])
        check_keys(fields["resources"], Resources.model_fields, "resources: ")
    if isinstance(points := fields.get("include"), list):
        fields["include"] = [flatten_settings(point) if isinstance(point, dict) else point for point in points]
    if isinstance(datasets := fields.get("datasets"), list):
        mappings = (dataset if isinstance(dataset, dict) else {"source": dataset} for dataset in datasets)
        fields["datasets"] = [flatten_settings(mapping, "data.") for mapping in mappings]
    return fields


def _iterate_axes(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each dotted key of a nested `space`, with the fields of its `Axis`."""
    for name, value in _normalize_keys(tree).items():
        key = prefix + name
        if not isinstance(value, dict):
            yield key, _normalize_axis(key, {"grid": value if isinstance(value, list) else [value]})
        elif "." in key or _normalize_keys(value).keys() & Axis.model_fields.keys():
            yield key, _normalize_axis(key, value)
        else:
            yield from _iterate_axes(value, f"{key}.")


def _normalize_axis(key: str, content: dict[str, Any]) -> dict[str, Any]:
    fields = _normalize_keys(content)
    check_keys(fields, Axis.model_fields, f"space.{key}: ")
    for kind in ("grid", "choice"):
        if isinstance(values := fields.get(kind), list) and is_numeric(values):
            fields[kind] = sorted(set(values))
    return fields


def _normalize_keys(mapping: dict[Any, Any]) -> dict[str, Any]:
    keys = (normalize_key(key).replace("loguniform", "log_uniform") for key in mapping)
    return _merge_unique(zip(keys, mapping.values()))


def _merge_unique(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in items:
        if key in mapping:
            raise UserError(f"The key '{key}' is given twice.")
        mapping[key] = value
    return mapping
