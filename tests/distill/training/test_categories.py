import shutil
from pathlib import Path

import pytest

from distill import Run
from distill.signals import EXIT_RESUMABLE, STOP_FILE_VARIABLE
from tests.distill.training.support import make_miniature_flags
from tests.support import get_error_message, read_csv, run_cli


def test_each_category_gets_a_run_also_after_a_stop_and_a_failure(dataset_directory, monkeypatch, capsys):
    for name in ("a", "b"):
        shutil.copytree(dataset_directory, f"set/{name}")
    damaged_image = Path("set/a/train/good/000.png")
    damaged_image.write_text("no image")
    command = "train", *make_miniature_flags("fast", "set"), "--category", "all", "--out", "runs"
    with monkeypatch.context() as patch:
        patch.setenv(STOP_FILE_VARIABLE, __file__)
        assert run_cli(*command) == EXIT_RESUMABLE
    assert "Stopped in b. Repeat the command with --out runs." in capsys.readouterr().err

    assert run_cli(*command) == 1
    output = capsys.readouterr()
    assert "Resuming after step 1." in output.out and "1 of 2 categories failed" in output.err
    assert [bool(row["aupro"]) for row in read_csv("runs/summary.csv")] == [False, True, False]

    damaged_image.unlink()
    assert run_cli(*command) == 0
    assert "runs/b is finished already" in capsys.readouterr().out
    runs = [Run(Path("runs", name)) for name in ("a", "b")]
    assert [run.state["category"] for run in runs] == ["a", "b"]
    first, second = (run.metrics["test"]["pixel_auroc"] for run in runs)
    summary = {row["category"]: float(row["pixel_auroc"]) for row in read_csv("runs/summary.csv")}
    assert summary == pytest.approx({"a": first, "b": second, "mean": (first + second) / 2}) and first != second


@pytest.mark.parametrize(
    ("category", "message"),
    [("../up", "cannot name a directory"), ("", "without a category"), ("a", "already holds other files")],
)
def test_unusable_category_or_output_directory_is_refused(category, message, dataset_directory, capsys):
    Path("manifest.csv").write_text(f"image,label,category\n{dataset_directory}/train/good/000.png,good,{category}\n")
    assert message in get_error_message(capsys, "train", "--data", "manifest.csv", "--category", "all", "--out", ".")
