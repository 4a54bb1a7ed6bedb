from pathlib import Path

import torch

from distill.config import build_model
from distill.runs import Run
from sweeps.calls import prepare_winner_calls
from sweeps.feature_cache import FeatureCache
from sweeps.state import DATA_HASHES_KEY, SweepState
from tests.support import make_test_config
from tests.sweeps.support import make_plan


def test_features_are_computed_once_for_each_teacher_and_batch(dataset_directory):
    teacher = build_model(make_test_config("rd", dataset_directory), pretrained=True).teacher.eval()
    batch_sizes = []
    teacher.register_forward_hook(lambda module, inputs, outputs: batch_sizes.append(len(inputs[0])))
    images = torch.rand(2, 3, 64, 64).contiguous(memory_format=torch.channels_last)
    first, second = (FeatureCache(Path("features"), teacher, (64, 64))(images) for _ in range(2))
    assert batch_sizes == [1, 2, 1]  # each cache identifies its teacher with one image
    assert all(map(torch.equal, first, second)) and all(map(torch.equal, second, teacher(images)))

    other = FeatureCache(Path("features"), lambda batch: teacher(1 - batch), (64, 64))(images)
    assert all(map(torch.equal, other, teacher(1 - images)))


def test_first_point_of_each_training_comes_first():
    plan = make_plan("base: {arch: rd}\nspace: {optim.lr: [0.005, 0.1], score.sigma: [4, 8]}")
    assert [tuple(point.values()) for point in plan.fixed_points] == [(0.005, 4), (0.1, 4), (0.005, 8), (0.1, 8)]


def test_structural_student_is_shared_only_where_it_repeats():
    spaces = [
        "model.lambda1: {uniform: [1, 2]}",
        "optim.lr: [1, 2]",
        "model.lambda1: [1, 2], optim.lr: {uniform: [1, 2]}",
    ]
    plans = [make_plan(f"base: {{arch: bsdrd}}\nspace: {{{space}}}") for space in spaces]
    assert [plan.shares_modules for plan in plans] == [True, False, False]


def test_replaced_winner_is_kept():
    plan = make_plan("base: {arch: rd}\nspace: {optim.lr: [0.1]}")
    state = SweepState(Path("out"), {DATA_HASHES_KEY: ["hash"]})
    for rate in (0.005, 0.1):
        trial = state.add_trial({"optim.lr": rate}, 1)
        Run(state.get_trial_directory(trial) / "run-1").update_state(data_hash=trial.name)
        prepare_winner_calls(plan, state, trial)
    hashes = [Run(Path("out", name)).state["data_hash"] for name in ("previous-winner-001/winner", "winner")]
    assert hashes == ["001", "002"]
