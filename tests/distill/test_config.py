import subprocess
import sys
from pathlib import Path

import pytest

from distill import make_config
from distill.config import OptimConfig, parse_stored_config
from distill.models.fast import FastOptions
from distill.settings import parse_assignment
from distill.training.optimizer import get_learning_rate
from shards.errors import UserError
from tests.support import get_error_message


def test_settings_override_the_file_and_the_file_overrides_the_preset():
    Path("config.yaml").write_text("arch: mst\npreset: small\nseed: 3\ntrain: {epochs: 7, batch_size: 2}\noptim:\n")
    config = make_config({"train.batch_size": 6}, "config.yaml")
    assert (config.optim.warmup, config.model["teacher"]) == (0.25, "resnet18.tv_in1k")
    assert (config.seed, config.train.epochs, config.train.steps, config.train.batch_size) == (3, 7, None, 6)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_is_read_as_windows_editors_save_it(encoding):
    Path("config.yaml").write_bytes(
        "Arch: rd\r\nwandb: {mode: off, project: Größe}\r\noptim.lr: 1e-4\r\n".encode(encoding)
    )
    config = make_config(file="config.yaml")
    assert (config.arch, config.wandb.mode, config.wandb.project, config.optim.lr) == ("rd", "off", "Größe", 1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data nowhere", "nowhere: no such file or directory"),
        ("--config nowhere.yaml", "nowhere.yaml: no such file"),
        ("--step 3", "--steps"),
        ("--arch mts", "Did you mean 'mst'"),
        ("--set optim.lrr=1", "Did you mean 'optim.lr'"),
        ("--arch bsdrd --set lambda1=1", "Did you mean 'model.lambda1'"),
        ("--arch rd --set model.mask_ratio=0.5", "unknown key 'model.mask_ratio'"),
        ("--arch rd --set model.teacher=resnet19", "timm has no such backbone. Did you mean"),
        ("--arch rd --set model.teacher=resnet18.nope", "timm has no such backbone"),
        ("--arch mst --set model.encoder=resnet18", "must be a plain ViT"),
        ("--arch mst --set model.mask_ratio=1.5", "model.mask_ratio"),
        ("--arch rd --image-size 200 100", "The nearest is 192 96"),
        ("--set optim.lr=[", "not valid YAML"),
        ("--set optim.lr", "--set takes KEY=VALUE"),
        ("--set optim.lr=true", "optim.lr: expected a number"),
        ("--steps 3 --epochs 2", "exactly one of train.steps and train.epochs (got steps=3, epochs=2)"),
        ("--arch fast --batch-size 7 --set train.accumulate=2", "--batch-size 6 or 8"),
        ("--set model.depth=3", "add --arch fast"),
        ("--image-size 288 288", "The nearest is 294 294. These settings suit another model: add --arch fast."),
        ("--set format=3", "format version 3"),
        ("--preset paper", "--data is required"),
    ],
)
def test_invalid_flags_print_one_line_and_write_nothing(flags, message, capsys, dataset_directory):
    assert message in get_error_message(capsys, "train", *flags.split())
    assert list(Path().iterdir()) == []


def test_data_is_required_under_slurm(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with pytest.raises(UserError, match="--data is required"):
        make_config()


def test_learning_rate_follows_warmup_and_drops():
    config = OptimConfig(lr=1, warmup=0.25, drops=(0.6, 0.8))
    assert [get_learning_rate(config, step, 20) for step in (0, 4, 11, 12, 16)] == pytest.approx([0.2, 1, 1, 0.1, 0.01])


def test_help_imports_no_heavy_library():
    code = "import sys, distill.cli, sweeps.run; sys.exit(bool({'torch', 'numpy', 'ray', 'wandb'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("value", ["01, 1.10", "[01, 1.10]"])
def test_wandb_tags_stay_text(value):
    assert make_config(parse_assignment(f"wandb.tags={value}")).wandb.tags == ("01", "1.10")


def test_format_1_selects_the_old_value_of_an_option_that_is_not_set(monkeypatch):
    monkeypatch.setattr(FastOptions, "format_1_values", {"depth": 7})
    current = make_config({"arch": "fast"})
    stored = current.model_dump(mode="json") | {"format": 1}
    del stored["model"]["depth"], stored["model"]["width"]
    expected = current.with_overrides({"format": 1, "model.depth": 7})
    assert current.model["depth"] == 2
    assert parse_stored_config(stored, Path("config.yaml")) == expected
    assert make_config({"format": 1}) == current.with_format_1_defaults() == expected
    assert make_config({"format": 1, "model.depth": 2}).model["depth"] == 2
