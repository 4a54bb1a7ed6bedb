"""A script for any number of ranks: trains each given model for 10 steps, and keeps the checkpoint of the first."""

import sys
from pathlib import Path

from distill import distributed, train
from distill.training.checkpoint import list_checkpoints
from tests.distill.training.support import make_miniature_config, stop_at_first_sync
from tests.support import make_test_config


def train_first_steps(data_source, output_directory, networks, *archs):
    """`networks` is `miniature`, or `small` for the pretrained ones of that preset."""
    for arch in archs:
        settings = {"train.steps": 10, "train.batch_size": 8, "image.size": 128}
        if networks == "miniature":  # batch norm over so few positions amplifies rounding at a higher rate
            config = make_miniature_config(arch, data_source, settings | {"optim.lr": 5e-4})
        else:
            config = make_test_config(arch, data_source, settings)
        if arch == "mst":  # at its own rate and a 3-step warm-up, it amplifies rounding to 1e-2 within 10 steps
            config = config.with_overrides({"optim.lr": 1e-4})
        run_directory = Path(output_directory, arch)
        stop_at_first_sync(config.with_overrides({"train.checkpoint_every": 1}), run_directory)
        run = train(config, run_directory, quiet=True, finish=False)
        assert len(list_checkpoints(run.checkpoint_directory)) == 2


if __name__ == "__main__":
    with distributed.manage_process_group():
        train_first_steps(*sys.argv[1:])
