"""One metric of `distill compare` as a table of categories by models, with each cell summarized over seeds."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from distill.reports.compare_cost import COST_TITLES, format_cost
from distill.reports.compare_entries import Entry
from distill.reports.tables import ALL_METRIC_TITLES
from shards.errors import UserError


@dataclass(frozen=True)
class Cell:
    """One metric of one model on one category, over its seeds. The field names are the CSV columns."""

    category: str
    model: str
    mean: float | None
    std: float | None
    runs: int
    failed: int
    unfinished: int
    missing: int

    @classmethod
    def from_values(cls, category: str, model: str, values: list[float], statuses: Counter[str]) -> Cell:
        mean = fmean(values) if values else None
        std = stdev(values) if len(values) > 1 else None
        return cls(
            category, model, mean, std, len(values), statuses["failed"], statuses["unfinished"], statuses["missing"]
        )

    @property
    def absent_runs(self) -> list[str]:
        counts = {"failed": self.failed, "unfinished": self.unfinished, "missing": self.missing}
        return [f"{count} {status}" for status, count in counts.items() if count]

    def format(self, metric: str) -> str:
        absent_runs = self.absent_runs
        if self.mean is None:
            return ", ".join(absent_runs) or "-"
        if metric in COST_TITLES:
            return format_cost(metric, self.mean)
        spread = "" if self.std is None else f" ± {self.std:.3f}"
        return f"{self.mean:.3f}{spread} ({', '.join([f'n={self.runs}', *absent_runs])})"


type Table = list[list[Cell]]


def get_metric_title(metric: str, split_prefix: str = "") -> str:
    return COST_TITLES.get(metric) or split_prefix + ALL_METRIC_TITLES[metric]


def build_table(entries: list[Entry], metric: str) -> Table:
    """Return a row for each category and each of its domains, then the mean over categories. Columns are models."""
    groups = group_entries(entries)
    seed_count = len({entry.seeds for entry in entries})
    models = list(dict.fromkeys(entry.model for entry in entries))
    categories = sorted({entry.category for entry in entries})
    table = []
    for category in categories:
        domains = {domain for entry in entries if entry.category == category for domain in entry.domains}
        for domain in [None, *sorted(domains)]:
            title = category if domain is None else f"{category} / {domain}"
            table.append(
                [
                    _summarize_seeds(title, model, groups[category, model], metric, domain, seed_count)
                    for model in models
                ]
            )
    averaged_entries = [entry for entry in entries if not entry.is_aggregate]
    if len({entry.category for entry in averaged_entries}) > 1:
        table.append([_average_categories(model, averaged_entries, metric, seed_count) for model in models])
    if metric in COST_TITLES:  # the seeds share one measurement
        return [[replace(cell, std=None) for cell in cells] for cells in table]
    return table


def group_entries(entries: list[Entry]) -> dict[tuple[str, str], list[Entry]]:
    """Group by category and model."""
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        group = groups[entry.category, entry.model]
        for other in group:
            if entry.seeds == other.seeds:
                raise UserError(f"{other.directory} and {entry.directory}: have the same model, category and seed.")
        group.append(entry)
    return groups


def _summarize_seeds(
    title: str, model: str, entries: list[Entry], metric: str, domain: str | None, seed_count: int
) -> Cell:
    values = [value for entry in entries if (value := entry.get_value(metric, domain)) is not None]
    statuses = Counter(entry.status for entry in entries)
    statuses["missing"] = seed_count - len(entries)
    return Cell.from_values(title, model, values, statuses)


def _average_categories(model: str, entries: list[Entry], metric: str, seed_count: int) -> Cell:
    """Only a seed that has a value for every category counts."""
    category_count = len({entry.category for entry in entries})
    values_by_seed = defaultdict(list)
    for entry in entries:
        if entry.model == model and (value := entry.get_value(metric)) is not None:
            values_by_seed[entry.seeds].append(value)
    means = [fmean(values) for values in values_by_seed.values() if len(values) == category_count]
    return Cell.from_values("mean", model, means, Counter(missing=seed_count - len(means)))
