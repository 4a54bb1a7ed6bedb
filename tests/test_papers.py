"""The papers' studies and published figures."""

import csv
import re
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest

from benchmarks.reproduce import find_protocols
from sweeps.plan import Plan
from sweeps.study import find_study, read_study
from tests.support import ROOT, make_flags, read_csv, run_process


def list_variants(study_name):
    plan = Plan(
        study_name, read_study(find_study(Path(study_name))), [("", {"data.source": "demo", "preset": "paper"})]
    )
    plan.check()
    return [plan.make_config(point).model for point in plan.fixed_points]


def test_studies_hold_the_variants_of_the_papers():
    switches = [(options["mprb"], options["sca"]) for options in list_variants("mst_ablation")]
    assert switches == [(True, True), (False, False), (True, False)]
    variants = list_variants("bsdrd_ablation")
    single_students = [(v["structural"], v["asff"]) for v in variants if v["structural"] != v["detail"]]
    assert single_students == [(True, False), (True, True), (False, True)]
    assert len({(v["dfcs"], v["mbf"], v["freqcc"]) for v in variants if v["structural"] and v["detail"]}) == 8
    assert len(variants) == 11 and {v["gate_loss"] for v in variants} == {"paper"}
    assert len({options["teacher"] for options in list_variants("bsdrd_backbones")}) == 3


def test_published_categories_average_to_the_published_means():
    values, means = defaultdict(list), {}
    with (ROOT / "benchmarks/published.csv").open() as file:
        for row in csv.DictReader(file):
            if row["dataset"] in ("mvtec", "mpdd") and row["arch"] in ("mst", "mmr") and not row["variant"]:
                if row["category"] == "mean":
                    means[row["dataset"], row["arch"]] = float(row["image_auroc"])
                else:
                    values[row["dataset"], row["arch"]].append(float(row["image_auroc"]))
    assert len(means) == 4 and {key: fmean(group) for key, group in values.items()} == pytest.approx(means, abs=1e-3)


def test_reproduce_runs_only_the_papers_models():
    for directory in ("mvtec/screw", "aebad/AeBAD_S", "magnetic-tile"):
        Path("data", directory).mkdir(parents=True)
    run_names = [run.name for protocol in find_protocols(Path("data"), Path("out"), ()) for run in protocol.runs]
    expected = [f"{arch}-{name}-0" for arch in ("mst", "mmr", "rd") for name in ("screw", "AeBAD_S")]
    expected += [f"{arch}-magnetic-tile-{seed}" for arch in ("bsdrd", "rd") for seed in range(3)]
    assert sorted(run_names) == sorted(expected)


@pytest.mark.extended
@pytest.mark.parametrize(("arch", "variant_count"), [("mst", 3), ("bsdrd", 11)])
def test_one_command_writes_the_ablation_table(arch, variant_count, dataset_directory):
    settings = {"model.teacher": "test_resnet", "model.teacher_weights": "random", "wandb.mode": "off"}
    if arch == "mst":
        settings |= {"model.encoder": "test_vit3", "model.encoder_weights": "random"}
    flags = make_flags(arch, dataset_directory, settings)
    run_process(sys.executable, "-m", "sweeps.run", f"{arch}_ablation", *flags, "--out", "sweep", timeout=1200)
    values_by_trial = defaultdict(list)
    for row in read_csv("sweep/results.csv"):
        if row["split"] == "test":
            values_by_trial[row["trial"]].append(float(row["image_auroc"]))
    latex = Path("sweep/results.tex").read_text()
    rows = [line for line in latex.splitlines() if line.count(r"$\pm$") == 3]
    means = sorted(float(re.search(r"\d\.\d{3}", row)[0]) for row in rows)
    assert len(means) == variant_count and "over 3 seeds" in latex and r"\texttt{small}" in latex
    assert means == pytest.approx(sorted(map(fmean, values_by_trial.values())), abs=1e-3)
