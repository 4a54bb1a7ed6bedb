from pathlib import Path

import pytest

from shards.errors import UserError
from sweeps.study import STUDY_DIRECTORY, find_study, read_study
from tests.sweeps.support import write_study


@pytest.mark.parametrize("name", ["lambdas", "lambdas.yaml", "sweeps/lambdas.yaml"])
def test_shipped_study_is_found_by_name(name):
    assert find_study(Path(name)) == STUDY_DIRECTORY / "lambdas.yaml"


def test_unknown_study_name_gets_a_suggestion():
    with pytest.raises(UserError, match="no such study. Did you mean 'lambdas.yaml'"):
        find_study(Path("lambda.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("spaces: {}", "Did you mean 'space'"),
        ("space: {optim.lr: {log_unifrom: [1, 2]}}", "Did you mean 'log_uniform'"),
        ("space: {optim.lr: {uniform: [2, 1]}}", r"\[low, high\]"),
        ("search: grid\nspace: {optim.lr: {uniform: [1, 2]}}", "listed values"),
        ("space: {optim.lr: [1, 2]}\nresources: {processes: 2, gpus: 0.5}", "one GPU for each"),
        ("space: {optim.lr: [1, 2]}\nevaluate: all\nasha: true", "conflicts with `asha: true`"),
        ("space: {optim.lr: [1, 2], optim: {lr: [3, 4]}}", "'optim.lr' is given twice"),
        ("space: {optim.lr: [1, 2]}\ntrials: 2\nTrials: 3", "'trials' is given twice"),
    ],
)
def test_invalid_study_is_rejected(text, message):
    with pytest.raises(UserError, match=f"^study.yaml: .*{message}"):
        read_study(write_study(text))


def test_names_that_look_like_numbers_stay_text():
    text = """
        base: {data: {category: 010}}
        datasets: [1.10, {source: 007, category: 01}, {source: parts, category: 1.10}]
        space: {model.teacher_weights: [1.10, 1.1, 01], score.sigma: [1.10, 0.50]}
        include: [{model.teacher_weights: 2.50}]
    """
    study = read_study(write_study(text))
    assert study.base == {"data.category": "010"}
    assert [list(dataset.values()) for dataset in study.datasets] == [["1.10"], ["007", "01"], ["parts", "1.10"]]
    assert [axis.values for axis in study.space.values()] == [["1.10", "1.1", "01"], [0.5, 1.1]]
    assert study.include == [{"model.teacher_weights": "2.50"}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_study_with_a_byte_order_mark_equals_the_plain_file(encoding):
    text = "base: {wandb.project: Größe}\nspace: {optim.lr: [0.1, 0.2]}\n"
    Path("plain.yaml").write_text(text, encoding="utf-8")
    Path("saved.yaml").write_text(text, encoding=encoding, newline="\r\n")
    assert read_study(Path("saved.yaml")) == read_study(Path("plain.yaml"))
