"""Decides which entries of `distill compare` have the same model and which the same dataset, and names both."""

import json
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from scipy.cluster.hierarchy import DisjointSet

from distill.config import FORMAT, RESUME_MUTABLE_KEYS
from distill.inference.serialization import read_training_digests
from distill.reports.compare_entries import Entry
from distill.settings import Settings
from shards.dataset import POOLED
from shards.errors import UserError

# Runs that differ only in these keys have the same model.
NON_MODEL_KEYS = ("format", "seed", "data.source", "data.category", "data.split_seed", "data.layout")


def format_setting(value: Any) -> str:
    """Return `value` as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def name_models(entries: list[Entry]) -> None:
    """Name each model by its architecture and the settings that differ within it. Call `name_datasets` first."""
    entries_by_arch = defaultdict(list)
    for entry in entries:
        entries_by_arch[entry.settings["arch"]].append(entry)
    for arch, peers in entries_by_arch.items():
        varied_keys = _list_varied_keys(peers)
        for entry in peers:
            entry.varied_settings = {key: entry.settings.get(key) for key in varied_keys}
            assignments = [f"{key}={format_setting(value)}" for key, value in _select_named_settings(entry).items()]
            entry.model = " ".join([arch, *([POOLED] if entry.is_pooled else []), *assignments])
    if entries[0].given_name is None:
        _separate_evaluations(entries)
        entries.sort(key=_get_sort_key)
    else:
        _apply_given_names(entries)


def _list_varied_keys(entries: list[Entry]) -> list[str]:
    return [
        key
        for key in dict.fromkeys(key for entry in entries for key in entry.settings)
        if key not in NON_MODEL_KEYS and not key.startswith(RESUME_MUTABLE_KEYS)
        if any(entry.settings.get(key) != entries[0].settings.get(key) for entry in entries)
    ]


def _select_named_settings(entry: Entry) -> Settings:
    """Where several settings vary, a name omits those that have the default value of the entry's preset."""
    if len(entry.varied_settings) < 2 or entry.config is None:
        return entry.varied_settings
    defaults = entry.config.model_copy(update={"format": FORMAT}).get_default_settings() | {"preset": None}
    return {key: value for key, value in entry.varied_settings.items() if value != defaults[key]}


def _separate_evaluations(entries: list[Entry]) -> None:
    """Append its directory to the name of an evaluation that has the model, category and seeds of another entry."""
    counts = Counter((entry.model, entry.category, entry.seeds) for entry in entries)
    for entry in entries:
        if entry.directory != entry.run.directory and counts[entry.model, entry.category, entry.seeds] > 1:
            entry.model += f" ({entry.directory})"


def _get_sort_key(entry: Entry) -> tuple[Any, ...]:
    values = entry.varied_settings.values()
    order = [(value, "") if isinstance(value, int | float) else (-1, format_setting(value)) for value in values]
    return entry.settings["arch"], entry.is_pooled, order, entry.model


def _apply_given_names(entries: list[Entry]) -> None:
    models_by_name: dict[str, str] = {}
    for entry in entries:
        name = entry.given_name or ""
        if (first_model := models_by_name.setdefault(name, entry.model)) != entry.model:
            raise UserError(f"--name {name}: names two models, '{first_model}' and '{entry.model}'.")
        entry.model = name


def name_datasets(entries: list[Entry]) -> None:
    """Where different datasets have the same category name, append the source and the hash of each to it."""
    entries_by_category = defaultdict(list)
    for entry in entries:
        entries_by_category[entry.category].append(entry)
    for category, category_entries in entries_by_category.items():
        datasets = _group_hashes_by_dataset(category_entries)
        if datasets.n_subsets == 1:
            continue
        names: dict[str, str] = {}
        for entry in category_entries:
            name = f"{category} ({entry.settings['data.source']}, {entry.data_hash[:8]})"
            entry.category = names.setdefault(datasets[entry.data_hash], name)


def _group_hashes_by_dataset(entries: list[Entry]) -> DisjointSet:
    """One dataset has a hash for each split, so hashes are joined if their runs read the same, unchanged path."""
    entries_by_path = defaultdict(list)
    for entry in entries:
        entries_by_path[_get_category_path(entry)].append(entry)
    datasets = DisjointSet(entry.data_hash for entry in entries)
    for group in entries_by_path.values():
        hashes = [entry.data_hash for entry in group]
        if len(set(hashes)) > 1 and not _has_data_changed(group):
            for data_hash in hashes:
                datasets.merge(hashes[0], data_hash)
    return datasets


def _get_category_path(entry: Entry) -> Path:
    """`--data mvtec --category bottle` and `--data mvtec/bottle` have the same path."""
    source = Path(entry.settings["data.source"]).resolve()
    return source if source.name == entry.category else source / entry.category


def _has_data_changed(entries: list[Entry]) -> bool:
    """Return whether equal data settings gave different hashes, or one model shares no training image with others."""
    hashes_by_settings = defaultdict(set)
    for entry in entries:
        data_settings = tuple((key, value) for key, value in sorted(entry.settings.items()) if key.startswith("data."))
        hashes_by_settings[data_settings].add(entry.data_hash)
    if any(len(hashes) > 1 for hashes in hashes_by_settings.values()):
        return True
    model_files = [entry.run.model_file for entry in entries if entry.run.model_file.is_file()]
    digests = [read_training_digests(file) for file in model_files]
    return any(digests[0].isdisjoint(other) for other in digests[1:])
