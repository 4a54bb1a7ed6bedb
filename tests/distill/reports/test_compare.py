import csv
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from PIL import Image

from distill import Run
from distill.inference.serialization import TRAINED_ON, SavedModel, write_tensors
from distill.reports import compare_figures
from distill.settings import dump_yaml
from shards.files import write_json, write_text
from tests.support import get_error_message, make_test_config, run_cli


def write_run(name, auroc, settings=None, arch="rd", source="washer", data_hash="1111", category=None, **metrics):
    """Write the files that `compare` reads. The run is unfinished if `auroc` is None."""
    run = Run(Path(name))
    write_text(run.config_file, dump_yaml(make_test_config(arch, source, settings).model_dump(mode="json")))
    run.update_state(data_hash=data_hash, category=category or Path(source).name)
    if auroc is not None:
        test_metrics = {"image_auroc": auroc, "by_category": {}, "by_domain": {}} | metrics
        write_json(run.directory / "metrics.json", {"format": 1, "val": {}, "test": test_metrics})
    return run


def compare_runs(capsys, *names):
    """Return the mean image AUROC by category and model, for the cells that have one."""
    assert run_cli("compare", *names, "--metric", "image_auroc", "--format", "csv") == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    return {(row["category"], row["model"]): round(float(row["mean"]), 6) for row in rows if row["mean"]}


def test_compare_averages_seeds_and_counts_absent_runs(capsys):
    write_run("a", 0.8)
    write_run("b", 0.9, {"seed": 1})
    write_run("failed", None, {"seed": 2}).update_state(error="out of memory")
    command = "compare", "a", "b", "failed", "absent", "--metric", "image_auroc", "--format"
    assert run_cli(*command, "markdown") == 0
    output = capsys.readouterr().out
    assert "| washer | 0.850 ± 0.071 (n=2, 1 failed) |" in output
    assert "failed: out of memory" in output and "absent: missing" in output
    assert run_cli(*command, "csv") == 0
    header, row = capsys.readouterr().out.splitlines()
    assert header == "metric,category,model,mean,std,runs,failed,unfinished,missing"
    assert row.startswith("image_auroc,washer,rd,0.85")
    write_run("copy", 0.8)
    assert "same model, category and seed" in get_error_message(capsys, "compare", "a", "copy")


def test_models_are_named_by_what_differs_or_by_name(capsys):
    for ratio in (0.4, 0.6):
        write_run(f"ratio{ratio}", ratio, {"model.mask_ratio": ratio}, arch="mst")
    write_run("plain", 0.1, {"model.sca": False}, arch="mst")
    assert [model for _, model in compare_runs(capsys, "ratio0.6", "ratio0.4")] == [
        "mst model.mask_ratio=0.4",
        "mst model.mask_ratio=0.6",
    ]
    assert compare_runs(capsys, "ratio0.4", "ratio0.6", "plain") == {
        ("washer", "mst"): 0.4,
        ("washer", "mst model.mask_ratio=0.6"): 0.6,
        ("washer", "mst model.sca=false"): 0.1,
    }
    named_means = compare_runs(capsys, "plain", "ratio0.4", "--name", "without SCA", "--name", "ours")
    assert list(named_means.items()) == [(("washer", "without SCA"), 0.1), (("washer", "ours"), 0.4)]
    assert "two models" in get_error_message(capsys, "compare", "plain", "ratio0.4", "--name=a", "--name=a")
    assert "once for each path" in get_error_message(capsys, "compare", "plain", "ratio0.4", "--name=a")


def test_many_models_are_the_rows_of_a_text_table(capsys):
    directories = [write_run(f"run{sigma}", sigma / 10, {"score.sigma": sigma}).directory for sigma in range(5)]
    assert run_cli("compare", *directories, "--metric", "image_auroc") == 0
    assert "rd score.sigma=3.0 0.300 (n=1)" in [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def write_sweep():
    """Write two trials of BSDRD with two seeds each, where the second seed of trial 002 is a finalist's."""
    write_json(Path("sweep/sweep.json"), {})
    for name, seed, auroc in [
        ("001/run-0", 0, 0.8),
        ("001/run-1", 1, 0.9),
        ("002/run-0", 0, 0.6),
        ("002-seed1/run-0", 1, 0.8),
    ]:
        is_full = name.startswith("001")
        run = write_run(
            f"sweep/trials/{name}", auroc, {"seed": seed, "model.detail": is_full, "model.mbf": is_full}, "bsdrd"
        )
        write_json(run.directory.parent / "trial.json", {})
    shutil.copytree("sweep/trials/001/run-0", "sweep/winner")


def test_sweep_becomes_an_ablation_table(capsys):
    write_sweep()
    assert compare_runs(capsys, "sweep/trials/002") == {("washer", "bsdrd"): 0.7}
    assert run_cli("compare", "sweep", "--metric", "image_auroc", "--format", "latex") == 0
    latex = capsys.readouterr().out
    assert r"dataset & detail & mbf & image AUROC \\" in latex
    assert r"washer & $\times$ &  & 0.700 $\pm$ 0.141 \\" in latex
    assert r" & $\surd$ & $\surd$ & \textbf{0.850} $\pm$ 0.071 \\" in latex
    assert "over 2 seeds" in latex and r"All models use the \texttt{small} preset" in latex


def test_sweep_without_test_metrics_of_trials_shows_its_winner(capsys):
    write_sweep()
    for file in Path("sweep/trials").rglob("metrics.json"):
        file.unlink()
    assert compare_runs(capsys, "sweep") == {("washer", "bsdrd"): 0.8}


@pytest.mark.skipif(not shutil.which("pdflatex") or not shutil.which("pdftotext"), reason="no LaTeX")
def test_latex_prints_names_as_they_are(capsys):
    category, name = "[a]&50%", r"\input{x}$1#<2>|--*"
    write_run("run", 0.8, category=category)
    assert run_cli("compare", "run", "--name", name, "--format", "latex") == 0
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    Path("paper.tex").write_text(f"{preamble}\n{capsys.readouterr().out}\\end{{document}}")
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"], check=True, capture_output=True)
    words = subprocess.check_output(["pdftotext", "paper.pdf", "-"], text=True).split()
    assert category in words and name in words


def test_latex_escapes_names(capsys):
    write_run("run", 0.8, category="[a]_&")
    assert run_cli("compare", "run", "--name", "\\b{%}\n~", "--metric", "image_auroc", "--format", "latex") == 0
    assert r"{[}a{]}\_\& & \textbackslash{}b\{\%\} \textasciitilde{} & 0.800 \\" in capsys.readouterr().out


def test_run_of_a_plugin_that_is_not_loaded_is_compared(capsys):
    run = write_run("run", 0.8)
    run.config_file.write_text(run.config_file.read_text().replace("arch: rd", "arch: own"))
    assert compare_runs(capsys, "run") == {("washer", "own"): 0.8}


def test_run_and_evaluation_get_costs_curves_and_a_grid(trained_run, capsys, monkeypatch):
    assert run_cli("eval", trained_run.directory, "--set", "score.sigma=1", "--out", "sharp") == 0
    figures = []
    create_figure = compare_figures.Figure
    monkeypatch.setattr(
        compare_figures, "Figure", lambda **options: figures.append(create_figure(**options)) or figures[-1]
    )
    capsys.readouterr()
    assert run_cli("compare", trained_run.directory, "sharp", "--format", "csv", "--out", "figures") == 0
    rows = csv.DictReader(capsys.readouterr().out.splitlines())
    means = {(row["metric"], row["model"]): float(row["mean"]) for row in rows}
    parameter_count = sum(map(torch.numel, SavedModel.load(trained_run.model_file).scorer.parameters()))
    runs = {"rd score.sigma=1.0": Run(Path("sharp")), "rd score.sigma=4.0": trained_run}
    for model, run in runs.items():
        assert means["aupro", model] == run.metrics["test"]["aupro"]
        assert means["parameters", model] == parameter_count and means["latency_ms", model] > 0

    for figure, curve in zip(figures, ("roc", "pro")):
        expected_curves = [run.metrics["curves"]["washer"][curve] for run in runs.values()]
        assert [line.get_ydata()[1:].tolist() for line in figure.axes[0].lines] == expected_curves
    grid_axes = figures[2].axes
    assert [axes.get_title() for axes in grid_axes[:4]] == ["image", "ground truth", *runs]
    assert {axes.get_ylabel() for axes in grid_axes[::4]} == {"good", *trained_run.metrics["test"]["by_defect"]}
    assert any(
        (a.images[0].get_array() != b.images[0].get_array()).any() for a, b in zip(grid_axes[2::4], grid_axes[3::4])
    )
    for name in ("roc", "pro", "grid"):
        assert Image.open(f"figures/washer-{name}.png").width > 500
        assert Path(f"figures/washer-{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "score.sigma & image AUROC" in Path("figures/table.tex").read_text()


def test_compare_reads_a_trained_run(trained_run, capsys):
    expected_auroc = round(trained_run.metrics["test"]["image_auroc"], 6)
    assert compare_runs(capsys, trained_run.directory) == {("washer", "rd"): expected_auroc}


def test_pooled_run_has_a_row_for_each_category_and_their_mean(capsys):
    metrics = {
        "by_category": {"bolt": {"image_auroc": 0.9}, "nut": {"image_auroc": 0.7}},
        "by_domain": {"night": {"image_auroc": 0.4}},
    }
    write_run("pooled", 0.5, {"data.category": "pooled"}, source="parts", category="bolt+nut", **metrics)
    write_run("bolt", 1.0, source="parts/bolt", data_hash="2222")
    write_run("nut", 0.8, {"data.category": "nut"}, source="parts", category="nut", data_hash="3333")
    assert compare_runs(capsys, "pooled", "bolt", "nut") == {
        ("bolt", "rd"): 1.0,
        ("nut", "rd"): 0.8,
        ("mean", "rd"): 0.9,
        ("bolt", "rd pooled"): 0.9,
        ("nut", "rd pooled"): 0.7,
        ("mean", "rd pooled"): 0.8,
        ("bolt+nut", "rd pooled"): 0.5,
        ("bolt+nut / night", "rd pooled"): 0.4,
    }


@pytest.mark.parametrize(
    ("second_run", "expected_row_count"),
    [
        ({"source": "b/photos", "data_hash": "2222", "settings": {"data.split_seed": 1}}, 2),
        ({"source": "b/photos", "data_hash": "2222", "arch": "mst"}, 2),
        ({"source": "a/photos", "data_hash": "2222", "settings": {"seed": 1}}, 2),
        ({"source": "a/photos", "data_hash": "2222", "settings": {"data.split_seed": 1}}, 1),
        ({"source": "b/photos", "data_hash": "1111", "settings": {"seed": 1}}, 1),
    ],
    ids=["other data", "other data and model", "changed data", "other split", "moved data"],
)
def test_runs_share_a_row_only_if_they_share_a_dataset(capsys, second_run, expected_row_count):
    write_run("first", 0.8, source="a/photos")
    write_run("second", 0.9, **second_run)
    categories = {category for category, _ in compare_runs(capsys, "first", "second")}
    assert len(categories - {"mean"}) == expected_row_count


def test_data_replaced_between_two_splits_gets_two_rows(capsys):
    for seed in range(2):
        run = write_run(f"run{seed}", 0.8, {"data.split_seed": seed}, data_hash=str(seed))
        write_tensors(run.model_file, {TRAINED_ON: torch.full((1, 8), seed, dtype=torch.uint8)}, "")
    source = Path("washer").absolute()
    assert list(compare_runs(capsys, "run0", "run1")) == [(f"washer ({source}, {seed})", "rd") for seed in range(2)]
