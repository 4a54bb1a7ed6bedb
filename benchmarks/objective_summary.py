"""`python -m benchmarks.objective_summary objective.jsonl` prints how each objective ranked the settings.

A cell has the Spearman correlation with the final test image AUROC, then the AUROC that the objective's choice loses
against the best setting. Both are means over datasets and seeds.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from benchmarks.candidate_defects import GENERATORS
from shards.synthetic import DEFECT_TYPES

type Row = dict[str, Any]

# The order of a rung's defects.
TYPES = (*GENERATORS, *DEFECT_TYPES)
TYPE_SETS = {"current types": DEFECT_TYPES, "candidate types": tuple(GENERATORS), "all types": TYPES}
STUDIES = {
    "λ": ("model.lambda",),
    "mask ratio": ("model.mask_ratio",),
    "backbone": ("model.teacher", "model.encoder"),
    "learning rate": ("optim.lr",),
}


def list_studies(point: dict[str, Any]) -> list[str]:
    """Return the studies that `point` belongs to. MST's default is in all of MST's."""
    if point["arch"] == "bsdrd":
        return ["λ"]
    if point.get("model.mask_ratio") == 0.4:
        return [study for study in STUDIES if study != "λ"]
    return [study for study, prefixes in STUDIES.items() if any(key.startswith(prefixes) for key in point)]


def compute_candidate(defect_types: tuple[str, ...], rung_index: int, row: Row) -> float:
    """Return the mean of image AUROC and AUPRO on the defects of `defect_types`."""
    rung, type_indices = row["rungs"][rung_index], [TYPES.index(name) for name in defect_types]
    scores, aupros = (
        np.reshape(rung[key], (len(TYPES), -1))[type_indices] for key in ("defect_scores", "defect_aupros")
    )
    return float((scores[..., None] > rung["good_scores"]).mean() + aupros.mean()) / 2


def format_agreement(groups: list[list[Row]], compute_objective: Callable[[Row], float]) -> str:
    correlations, regrets = [], []
    for rows in groups:
        objectives = [compute_objective(row) for row in rows]
        aurocs = [row["rungs"][-1]["test"]["image_auroc"] for row in rows]
        correlations.append(spearmanr(objectives, aurocs).statistic)
        regrets.append(max(aurocs) - aurocs[np.argmax(objectives)])
    return f"{np.nanmean(correlations):.2f}, {np.mean(regrets):.3f}" if groups else "-"


def main() -> None:
    groups: dict[str, dict[tuple[str, int], list[Row]]] = {study: defaultdict(list) for study in STUDIES}
    for row in map(json.loads, Path(sys.argv[1]).read_text().splitlines()):
        if row["rungs"] and "error" not in row:
            for study in list_studies(row["point"]):
                groups[study][row["dataset"], row["seed"]].append(row)
    objectives: dict[str, Callable[[Row], float]] = {
        "the objective, at the end": lambda row: row["rungs"][-1]["validation"]["objective"]
    }
    for name, defect_types in TYPE_SETS.items():
        for rung_index, rung_name in enumerate(("20%", "60%", "the end")):
            objectives[f"{name}, at {rung_name}"] = partial(compute_candidate, defect_types, rung_index)
    comparable_groups = [[rows for rows in groups[study].values() if len(rows) > 1] for study in STUDIES]
    print("| | " + " | ".join(STUDIES) + " |\n" + "|---" * (len(STUDIES) + 1) + "|")
    for name, objective in objectives.items():
        print(f"| {name} | " + " | ".join(format_agreement(each, objective) for each in comparable_groups) + " |")


if __name__ == "__main__":
    main()
