import shutil
from pathlib import Path

import pytest
import torch

from distill import Run, load, train
from distill.inference.serialization import SavedModel
from distill.signals import EXIT_RESUMABLE, STOP_FILE_VARIABLE
from shards.cache import open_dataset
from shards.writer import PackOptions
from tests.distill.training.support import make_miniature_config, read_losses
from tests.support import get_error_message, read_csv, run_cli

FLAGS = "--steps", 2, "--batch-size", 4, "--set", "train.precision=fp32"


@pytest.fixture(scope="module")
def initial_run(tmp_path_factory, dataset_directory):
    config = make_miniature_config("fast", dataset_directory, {"train.steps": 30})
    return train(config, tmp_path_factory.mktemp("initial") / "run", quiet=True)


def test_run_starts_from_the_weights_and_resumes_without_them(initial_run, dataset_directory, monkeypatch, capsys):
    """With another split seed, images that the first run trained on are in the validation split."""
    shutil.copytree(initial_run.directory, "first")
    source = Path(shutil.copytree(dataset_directory, "washer"))
    first = SavedModel.load(initial_run.model_file)
    training_names = {record.name for record in open_dataset(source, PackOptions()).get_split("train")}
    (source / min(training_names)).rename(source / "test/good/trained.png")
    command = "train", "--init", "first", "--data", source, *FLAGS, "--set=data.split_seed=1", "--set=optim.lr=1e-9"
    with monkeypatch.context() as patch:
        patch.setenv(STOP_FILE_VARIABLE, __file__)
        assert run_cli(*command, "--out", "run") == EXIT_RESUMABLE
    shutil.rmtree("first")
    assert run_cli(*command, "--out", "run") == 0
    assert "from validation to training, and 1 are left out" in capsys.readouterr().out

    run = Run(Path("run"))
    second = SavedModel.load(run.model_file)
    for old, new in zip(first.scorer.model.parameters(), second.scorer.model.parameters(), strict=True):
        assert torch.allclose(old, new, atol=1e-7)
    assert read_losses("run")[0] < read_losses(initial_run.directory)[0] * 0.8
    assert run.state["init"]["model_id"] == load(initial_run.directory).model_id
    assert set(first.trained_on) < set(second.trained_on)
    assert set(first.trained_on).isdisjoint(second.metadata.calibration.part_by_digest)
    assert len(read_csv("run/predictions.csv")) == 12 and not run.checkpoint_directory.exists()
    assert run_cli(*command, "--out", "run") == 0 and "finished already" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch rd --preset small", "has the arch fast, not rd. Give --arch fast."),
        ("--set model.teacher=test_vit2", "cannot change: model.teacher (was test_vit.r160_in1k"),
        ("--set model.width=48", "other shapes. These keys differ: model.width (was 32, now 48)"),
        ("--set data.split_seed=2 --set data.val_fraction=0.01", "none can set the threshold"),
        ("--init nowhere", "nowhere: no such run or file"),
    ],
)
def test_unusable_initial_run_is_refused(flags, message, initial_run, dataset_directory, capsys):
    command = "train", "--init", initial_run.directory, "--data", dataset_directory, *flags.split()
    assert message in get_error_message(capsys, *command)
    assert list(Path().iterdir()) == []
