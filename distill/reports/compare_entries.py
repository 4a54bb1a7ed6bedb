"""Finds and reads what `distill compare` takes: runs, sweeps, trials and the directories of `distill eval`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distill.config import Config, parse_stored_config
from distill.evaluation.provenance import PROVENANCE_FILE, Provenance
from distill.models.registry import MODELS
from distill.runs import Run
from distill.settings import Settings, flatten_settings, read_yaml
from shards.dataset import POOLED
from shards.errors import UserError
from shards.samples import DEMO


@dataclass
class Entry:
    """The test metrics of one run or evaluation on one category. A pooled one has an entry for each category."""

    directory: Path  # of the results
    run: Run
    config: Config | None  # None if the model is a plug-in that is not loaded
    settings: Settings
    data_hash: str
    category: str
    status: str = "finished"  # or failed, unfinished
    metrics: dict[str, Any] = field(default_factory=dict)
    curves: dict[str, list[float]] | None = None  # None if an older release wrote the results
    provenance: Provenance | None = None  # of an evaluation
    pooled_category: str | None = None  # the category's name in the data of a pooled model
    is_pooled: bool = False
    is_aggregate: bool = False  # all categories of a pooled run together, which only its domains need
    given_name: str | None = None  # --name
    model: str = ""
    varied_settings: Settings = field(default_factory=dict)  # those that differ within the model's architecture

    @property
    def seeds(self) -> tuple[int, int]:
        return self.settings["seed"], self.settings["data.split_seed"]

    @property
    def domains(self) -> dict[str, dict[str, Any]]:
        return self.metrics.get("by_domain", {})

    @property
    def model_file(self) -> Path:
        """`eval --set` stores the changed model with its results."""
        own_file = Run(self.directory).model_file
        return own_file if own_file.is_file() else self.run.model_file

    def get_value(self, metric: str, domain: str | None = None) -> float | None:
        metrics = self.metrics if domain is None else self.domains.get(domain, {})
        return metrics.get(metric)


def read_entries(paths: Sequence[Path], names: Sequence[str] = ()) -> tuple[list[Entry], list[str]]:
    """Return the entries under `paths`, and a note for each directory without metrics. `names` pairs with `paths`."""
    if names and len(names) != len(paths):
        raise UserError(f"Give --name once for each path, in the same order: {len(paths)} paths, {len(names)} names.")
    entries: list[Entry] = []
    notes: list[str] = []
    visited: set[Path] = set()
    for index, path in enumerate(paths):
        directories = list(_find_results(path, notes)) if not path.is_file() else []
        for directory in directories:
            if directory.resolve() not in visited:
                visited.add(directory.resolve())
                new_entries = _read_results(directory, notes)
                entries += [replace(entry, given_name=names[index] if names else None) for entry in new_entries]
    return entries, notes


def _is_run(directory: Path) -> bool:
    return Run(directory).exists and Run(directory).config_file.exists()


def _is_evaluation(directory: Path) -> bool:
    """Older releases wrote no evaluation.json, so their results count only inside their run."""
    has_origin = (directory / PROVENANCE_FILE).is_file() or _is_run(directory.resolve().parent)
    return Run(directory).is_finished and has_origin


def _find_results(path: Path, notes: list[str]) -> Iterator[Path]:
    if _is_run(path) or _is_evaluation(path):
        yield path
    elif (path / "sweep.json").is_file():
        yield from _find_sweep_results(path, notes)
    elif (path / "trial.json").is_file():
        yield from filter(_is_run, sorted([*path.glob("run-*"), *path.parent.glob(f"{path.name}-seed*/run-*")]))
    elif runs := list(filter(_is_run, sorted(path.glob("*/")))):  # as `train --category all` writes
        yield from runs
    else:
        notes.append(f"{path}: missing, or not a run")


def _find_sweep_results(path: Path, notes: list[str]) -> list[Path]:
    trial_runs = list(filter(_is_run, sorted(path.glob("trials/*/run-*"))))
    if any(Run(directory).is_finished for directory in trial_runs):
        return trial_runs
    notes.append(f"{path}: no trial has test metrics but the winner. A study with `evaluate: all` scores every trial.")
    return list(filter(_is_run, sorted(path.glob("winner*"))))


def _read_results(directory: Path, notes: list[str]) -> list[Entry]:
    entry = _read_run(Run(directory)) if _is_run(directory) else _read_evaluation(directory)
    curves: dict[str, Any] | None = None
    if Run(directory).is_finished:
        content = Run(directory).metrics
        entry.metrics, curves = content["test"], content.get("curves")
        entry.curves = None if curves is None else next(iter(curves.values()), {})
        metrics_by_category = entry.metrics.get("by_category")
    else:
        error = entry.run.state.get("error")
        entry.status = "failed" if error else "unfinished"
        notes.append(f"{directory}: failed: {error}" if error else f"{directory}: unfinished")
        is_pooled = entry.settings["data.category"] == POOLED and "+" in entry.category
        metrics_by_category = {name: {} for name in entry.category.split("+")} if is_pooled else None
    if not metrics_by_category:
        return [entry]
    entry.is_pooled = True
    entries = [
        replace(entry, category=name, pooled_category=name, metrics=metrics, curves=curves and curves.get(name))
        for name, metrics in metrics_by_category.items()
    ]
    return [*entries, replace(entry, is_aggregate=True)] if entry.domains else entries


def _read_run(run: Run) -> Entry:
    config, settings = _parse_config(read_yaml(run.config_file), run.config_file)
    category = _get_category_title(settings["data.source"], run.state["category"])
    return Entry(run.directory, run, config, settings, run.state["data_hash"], category)


def _read_evaluation(directory: Path) -> Entry:
    data_hash = Run(directory).metrics["data_hash"]
    if not (directory / PROVENANCE_FILE).is_file():
        entry = _read_run(Run(directory.resolve().parent))
        category = entry.category if data_hash == entry.data_hash else f"data {data_hash[:8]}"
        return replace(entry, directory=directory, data_hash=data_hash, category=category)
    provenance = Provenance.read(directory)
    config, settings = _parse_config(provenance.config, directory / PROVENANCE_FILE)
    settings["data.source"] = provenance.source or settings["data.source"]
    category = _get_category_title(settings["data.source"], "+".join(provenance.categories))
    is_pooled = settings["data.category"] == POOLED
    run = Run((directory / provenance.run).resolve())
    return Entry(directory, run, config, settings, data_hash, category, provenance=provenance, is_pooled=is_pooled)


def _parse_config(content: dict[str, Any], path: Path) -> tuple[Config | None, Settings]:
    try:
        config = parse_stored_config(content, path)
    except UserError:
        if content.get("arch") in MODELS or "arch" not in content:
            raise
        return None, flatten_settings(content)  # the stored metrics need no plug-in
    return config, config.to_settings()


def _get_category_title(source: str, category: str) -> str:
    return "generated parts" if source == DEMO else category or Path(source).stem
