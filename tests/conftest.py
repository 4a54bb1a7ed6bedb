import os

import pytest
from hypothesis import settings

from shards.synthetic import write_demo_dataset
from tests.support import ROOT, create_shared_directory, make_test_config

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test reads the user's cache or W&B settings, or reaches W&B."""
    directory = tmp_path_factory.mktemp("environment")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_", "DISTILL_"))]:
            patch.delenv(name)
        for name in ("DISTILL_CACHE", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
            patch.setenv(name, str(directory / name))
        patch.setenv("NETRC", str(directory / "netrc"))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("ORT_DISABLE_TELEMETRY", "1")
        patch.setenv("OPENVINO_TELEMETRY_OPTOUT", "1")
        patch.setenv("PYTHONPATH", str(ROOT))  # scripts under tests/ import tests.support
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        yield


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def dataset_directory(tmp_path_factory, isolated_environment):
    """A small MVTec category: 24 training, 6 validation and 12 test images. Also caches the small weights."""
    from distill.config import build_model

    def write_dataset(directory):
        write_demo_dataset(directory / "washer", train=30, test=4, side=96)
        for arch in ("mst", "fast"):
            build_model(make_test_config(arch, directory / "washer"), pretrained=True)

    return create_shared_directory(tmp_path_factory, "shared-data", write_dataset) / "washer"


def train_shared_run(tmp_path_factory, config):
    from distill import Run, train

    def train_into(directory):
        train(config, directory / "run", quiet=True)

    return Run(create_shared_directory(tmp_path_factory, f"shared-{config.arch}", train_into) / "run")


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory, dataset_directory):
    """A finished run. Copy it before changing it."""
    settings = {"train.steps": 60, "image.size": (96, 96), "train.precision": "auto"}
    return train_shared_run(tmp_path_factory, make_test_config("rd", dataset_directory, settings))


@pytest.fixture(scope="session")
def memory_run(tmp_path_factory, dataset_directory):
    """A finished run of the default model. Copy it before changing it."""
    return train_shared_run(tmp_path_factory, make_test_config("memory", dataset_directory))
