import pytest
import torch

from distill.cli.options import run_command
from distill.models.registry import MODELS
from shards.errors import UserError
from sweeps.run import command
from tests.sweeps.support import make_plan


@pytest.mark.parametrize(
    ("name", "trial_count", "paper_values"),
    [
        ("lambdas", 1, "1.1 0.6 0.8"),
        ("mask_ratio", 5, "0.4"),
        ("backbones", 7, "wide_resnet50_2.tv_in1k facebook/vit-mae-base"),
        ("mst_modules", 4, "True True"),
        ("bsdrd_modules", 9, "True True True True True True paper"),
    ],
)
def test_shipped_studies_start_with_the_paper_setting(name, trial_count, paper_values, capsys):
    with pytest.raises(SystemExit):
        run_command(command, [f"{name}.yaml", "--dry-run", "--data", "demo", "--preset", "paper"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line[:3].isdigit()]
    assert (len(rows), " ".join(rows[0][1:])) == (trial_count, paper_values)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base: {arch: rd}\nspace: {model.lambda1: [1, 2]}", "unknown key 'model.lambda1'"),
        ("base: {arch: bsdrd, model.freqcc: false}\nspace: {model.lambda2: [1, 2]}", "no effect"),
        ("base: {arch: mst}\nspace: {model.mask_ratio: {uniform: [0.1, 1.5]}}", "model.mask_ratio"),
        ("base: {arch: fast}\nspace: {train.checkpoint_every: [1, 2]}", "no effect"),
        ("base: {arch: fast}\nspace: {image.size: {integer: [128, 256]}}", "multiples of 16"),
        ("space: {model.depth: [1, 2]}", "names no `arch`, .* memory, does not use 'model.depth'.* one of: fast"),
        ("space: {optim.lr: [0.1, 0.2]}", "names no `arch`, .* one of: bsdrd, fast"),
        ("base: {data.val_fraction: 0}\nspace: {score.sigma: [1, 2]}", "no held-out image"),
        ("space: {data.split_seed: [1, 2]}", "cannot be ranked"),
        ("base: {arch: rd}\nspace: {train.batch_size: [4, 5]}\nresources: {processes: 2}", "4 or 6"),
    ],
)
def test_check_covers_the_whole_space(text, message):
    with pytest.raises(UserError, match=message):
        make_plan(text).check()


@pytest.mark.parametrize("key", ["optim.lr", "train.steps"])
def test_model_without_gradient_steps_rejects_training_keys(key, monkeypatch):
    monkeypatch.setattr(MODELS["rd"], "requires_gradient_steps", False)
    with pytest.raises(UserError, match=f"'{key}' has no effect"):
        make_plan(f"base: {{arch: rd}}\nspace: {{{key}: [1, 2]}}").check()


def test_first_trial_ignores_base_values_of_varied_keys():
    plan = make_plan("base: {arch: bsdrd, model.lambda1: 5}\ninclude: [{model.lambda2: 1}, {model.lambda1: 9}]")
    weights = [(point["model.lambda1"], point["model.lambda2"]) for point in plan.fixed_points]
    assert weights == [(1.1, 0.6), (5, 1), (9, 0.6)]


def test_weights_are_fetched_once_for_each_backbone(monkeypatch):
    teachers = []
    monkeypatch.setattr(
        "sweeps.plan.build_model",
        lambda config, pretrained: teachers.append(config.model["teacher"]) or torch.nn.Module(),
    )
    space = "{model.teacher: [resnet18.tv_in1k, resnet34.tv_in1k], optim.lr: [0.1, 0.2]}"
    make_plan(f"base: {{arch: rd, preset: small}}\nspace: {space}").fetch_weights()
    assert teachers == ["resnet18.tv_in1k", "resnet34.tv_in1k"]
