"""The changes to a study that keep the finished trials of its sweep valid."""

import json
from typing import Any

from distill.settings import Settings
from sweeps.axis import Axis

# They decide which trials run and what is reported, and affect no trial's result.
BUDGET_KEYS = ("trials", "minutes", "finalists", "final_seeds", "asha", "evaluate")


def list_growth_keys(stored: Settings, requested: Settings) -> list[str]:
    """Return the keys of two sweep identities whose change only extends the sweep."""
    return [
        key
        for key in stored.keys() & requested.keys()
        if stored[key] != requested[key] and _is_growth(key, stored[key], requested[key])
    ]


def _is_growth(key: str, old: Any, new: Any) -> bool:
    if key == "seeds":
        return new > old
    if key == "include":
        return all(point in new for point in old)
    if key.startswith("space."):
        return Axis.model_validate(json.loads(new)).contains(Axis.model_validate(json.loads(old)))
    return key in BUDGET_KEYS
