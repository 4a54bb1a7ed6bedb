"""The released commits, and the runs that each one writes for the tests."""

FIRST_RELEASE = "e4ad4cb"  # version 0.1
ARCHS_BY_RELEASE = {FIRST_RELEASE: ["rd", "mst", "mmr", "bsdrd"], "541543f": ["rd"]}
# Commands that leave out keys whose defaults have changed since.
STOPPED_RUNS = {
    "default": {},
    "paper": {"arch": "bsdrd", "preset": "paper", "model.teacher": "resnet18.tv_in1k", "optim.lr": 1e-4},
}
