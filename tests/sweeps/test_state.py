from pathlib import Path

import pytest

from shards.errors import UserError
from sweeps.state import SweepState
from tests.sweeps.support import make_plan, run_sweep_command


def open_state(settings):
    plan = make_plan("base: {arch: mst}\nspace: {optim.lr: [0.1, 0.2]}", settings)
    return SweepState(Path("out"), plan.get_identity(), plan.get_default_identity())


def test_key_that_the_stored_sweep_lacks_must_have_its_default():
    state = open_state({})
    for key in ("model.mask_ratio", "score.top_share", "final_seeds"):
        del state.content["identity"][key]
    state.add_trial({"optim.lr": 0.1}, 1)
    state.update_content()
    assert list(open_state({}).trials) == list(open_state({"model.mask_ratio": 0.4}).trials) == ["001"]
    with pytest.raises(UserError, match=r"data: model.mask_ratio \(was 0.4, now 0.5\). Choose"):
        open_state({"model.mask_ratio": 0.5})


def test_resuming_with_other_pretrained_weights_is_refused():
    open_state({}).check_weights(["a"])
    open_state({}).check_weights(["a"])
    with pytest.raises(UserError, match="other pretrained weights"):
        open_state({}).check_weights(["b"])


def open_study(text):
    plan = make_plan(f"base: {{arch: mst}}\n{text}")
    return SweepState(Path("out"), plan.get_identity(), plan.get_default_identity())


FIRST_STUDY = "space: {optim.lr: [0.1, 0.2], score.sigma: {uniform: [1, 2]}}\nseeds: 2\ninclude: [{model.sca: false}]"


@pytest.mark.parametrize(
    ("old", "new", "is_growth"),
    [
        ("[0.1, 0.2]", "[0.05, 0.1, 0.2]", True),
        ("[1, 2]", "[0, 3]", True),
        ("seeds: 2", "seeds: 3", True),
        ("seeds: 2", "seeds: 2\ntrials: 20\nevaluate: all", True),
        ("false}]", "false}, {model.mprb: false}]", True),
        ("[0.1, 0.2]", "[0.1, 0.3]", False),
        ("[1, 2]", "[1.5, 3]", False),
        ("uniform", "log_uniform", False),
        ("seeds: 2", "seeds: 1", False),
        ("model.sca", "model.mprb", False),
    ],
)
def test_finished_sweep_reopens_only_for_a_study_that_extends_it(old, new, is_growth):
    state = open_study(FIRST_STUDY)
    state.update_content(searched=True)
    state.best_config_file.touch()
    if is_growth:
        assert not open_study(FIRST_STUDY.replace(old, new)).content["searched"]
    else:
        with pytest.raises(UserError, match="another study"):
            open_study(FIRST_STUDY.replace(old, new))
    assert state.is_finished != is_growth


def test_stored_sweep_that_named_no_arch_resumes_as_fast(capsys):
    plan = make_plan("space: {model.depth: [1, 2]}", {"format": 1})
    SweepState(Path("out"), plan.get_identity())
    assert run_sweep_command("study.yaml", "--data", "demo", "--dry-run", "--out", "out") == 0
    assert plan.base_config.arch == "fast" and capsys.readouterr().out.split()[-4:] == ["001", "2", "002", "1"]
