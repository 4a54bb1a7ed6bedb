import pytest

from shards.errors import UserError
from sweeps.resources import Node, TrialResources, choose_trial_resources, count_trials_per_gpu
from sweeps.study import Resources
from tests.sweeps.support import make_plan


@pytest.mark.parametrize(
    ("requested", "nodes", "expected"),
    [
        ({}, [Node(16, 0)], TrialResources(4, 0, 4)),
        ({}, [Node(2, 0)], TrialResources(1, 0, 2)),
        ({}, [Node(16, 4), Node(16, 4)], TrialResources(4, 1, 8)),
        ({}, [Node(1, 4)], TrialResources(0, 1, 4)),
        ({}, [Node(12, 3), Node(2, 1), Node(8, 0)], TrialResources(2, 1, 4)),
        ({"gpus": 0.25}, [Node(4, 2)], TrialResources(0, 0.25, 8)),
        ({"gpus": 0.4}, [Node(8, 2)], TrialResources(2, 0.4, 4)),
        ({"processes": 2}, [Node(1, 4), Node(1, 1)], TrialResources(0, 2, 2)),
        ({"cpus": 8}, [Node(16, 4)], TrialResources(8, 1, 2)),
        ({"gpus": 0}, [Node(16, 4)], TrialResources(4, 0, 4)),
    ],
)
def test_default_resources_fill_the_cluster(requested, nodes, expected):
    assert choose_trial_resources(Resources(**requested), nodes) == expected


def test_trial_that_fits_no_node_is_rejected():
    with pytest.raises(UserError, match="4 GPUs, but the largest node has 8 and 2"):
        choose_trial_resources(Resources(processes=4), [Node(8, 2), Node(8, 2)])


@pytest.mark.parametrize(
    ("text", "node", "expected"),
    [
        ("base: {arch: rd, preset: small}", Node(16, 1), TrialResources(4, 0.25, 4)),
        ("base: {arch: rd, preset: small}", Node(16, 3), TrialResources(2, 0.5, 6)),  # every GPU has work
        ("base: {arch: rd, preset: small}", Node(1, 1), TrialResources(1, 1, 1)),
        ("base: {arch: rd, preset: small, train.batch_size: 256}", Node(16, 1), TrialResources(16, 1, 1)),
        ("base: {arch: rd, preset: small}\nresources: {gpus: 1}", Node(16, 1), TrialResources(16, 1, 1)),
    ],
)
def test_small_trials_share_a_gpu_by_default(text, node, expected):
    plan = make_plan(f"{text}\nspace: {{optim.lr: [1, 2, 3, 4, 5, 6]}}")
    assert choose_trial_resources(plan.study.resources, [node], count_trials_per_gpu(plan, [node])) == expected
