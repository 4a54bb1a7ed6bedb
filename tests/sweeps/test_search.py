import itertools
import json
from pathlib import Path

import pytest

from sweeps.search import iterate_points
from sweeps.state import SweepState
from tests.sweeps.support import make_plan


@pytest.fixture(autouse=True)
def skip_state_files(monkeypatch):
    monkeypatch.setattr("sweeps.state.write_json", lambda path, value: None)


def simulate_search(plan, directory, compute_objective):
    state = SweepState(Path(directory), {})
    for point in iterate_points(plan, state):
        trial = state.add_trial(point, 1)
        trial.status, trial.curve = "finished", [(1.0, compute_objective(point))]
    return state.search_trials


@pytest.mark.parametrize("search", ["optuna", "random"])
def test_search_never_repeats_a_point_or_leaves_its_space(search):
    space = "{model.depth: {integer: [2, 4]}, model.dropout: {choice: [0.5, 0.05]}, augment.flip: [true, false]}"
    plan = make_plan(f"search: {search}\ntrials: 30\nspace: {space}", {"arch": "fast"})
    trials = simulate_search(plan, "out", lambda point: point["model.depth"])
    points = sorted(tuple(trial.settings.values()) for trial in trials)
    assert points == list(itertools.product((2, 3, 4), (0.05, 0.5), (False, True)))


def test_default_search_finds_the_best_of_27_points_in_9_trials():
    axes = {"model.depth": [1, 2, 3], "model.dropout": [0.05, 0.1, 0.2], "score.sigma": [2, 4, 8]}
    space = {key: {"choice": values} for key, values in axes.items()}
    plan = make_plan(json.dumps({"space": space}), {"arch": "fast"})
    success_count = 0
    for optimum in itertools.product(range(3), repeat=3):

        def compute_objective(point, optimum=optimum):
            indices = [values.index(point[key]) for key, values in axes.items()]
            return -sum(abs(index - best_index) for index, best_index in zip(indices, optimum))

        trials = simulate_search(plan, f"out-{optimum}", compute_objective)
        assert len(trials) == 9
        success_count += max(trial.objective for trial in trials) == 0
    assert success_count >= 24  # a random search expects 9
