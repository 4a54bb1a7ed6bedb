import json
import sys
from pathlib import Path

import pytest

from distill import Run
from distill.config import WandbConfig
from sweeps.trial_environment import resolve_wandb_variables
from tests.support import make_flags, read_csv, run_process
from tests.sweeps.support import SWEEP_COMMAND, read_trials, write_study

BASE_URL = "http://127.0.0.1:8"
API_KEY = "local-" + "0" * 40
# A model without gradient steps, which records what the trial's process resolves. One option makes its scores NaN.
PLUGIN = """
import json
from pathlib import Path

from distill.models import register
from tests.distill.training.bank_model import Bank


@register
class Probe(Bank):
    name = "probe"

    def fit(self, loader):
        import wandb

        settings = wandb.setup().settings
        wandb_settings = [settings.base_url, settings.entity, settings.project]
        Path(OUTPUT).write_text(json.dumps({"home": str(Path.home()), "wandb": wandb_settings}))
        super().fit(loader)
        if self.options.patches_per_tile == 2:
            self.bank *= float("nan")
"""
# Runs a command with the --address of a cluster whose workers have another HOME.
WITH_OTHER_CLUSTER = """
import os, subprocess, sys
from sweeps.cluster import connect

with connect(None):
    import ray

    sys.exit(subprocess.call([*sys.argv[1:], "--address", ray.get_runtime_context().gcs_address]))
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The home directory of a user of a self-hosted W&B server."""
    from huggingface_hub.constants import HF_HOME

    directory = tmp_path / "home"
    settings_file = directory / ".config/wandb/settings"
    settings_file.parent.mkdir(parents=True)
    settings_file.write_text(f"[default]\nbase_url = {BASE_URL}\nentity = quality\nproject = washers\n")
    (directory / ".netrc").write_text(f"machine 127.0.0.1:8\n  login user\n  password {API_KEY}\n")
    monkeypatch.setenv("HF_HOME", HF_HOME)
    monkeypatch.setenv("HOME", str(directory))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_BASE_URL", "WANDB_CONFIG_DIR", "NETRC"):
        monkeypatch.delenv(name)
    return directory


def test_api_key_is_forwarded_only_to_trials_that_log_online(home, monkeypatch):
    expected = {"WANDB_BASE_URL": BASE_URL, "WANDB_ENTITY": "quality", "WANDB_PROJECT": "washers"}
    assert resolve_wandb_variables(WandbConfig(mode="online")) == expected | {"WANDB_API_KEY": API_KEY}
    assert resolve_wandb_variables(WandbConfig(mode="offline")) == expected
    assert resolve_wandb_variables(WandbConfig(mode="off")) == {}
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    assert resolve_wandb_variables(WandbConfig(mode="online")) == expected | {"WANDB_BASE_URL": "http://127.0.0.1:9"}


@pytest.mark.slow
@pytest.mark.parametrize("is_local", [True, False], ids=["local", "address"])
def test_trials_without_gradient_steps_resolve_the_user_settings(is_local, dataset_directory, home, monkeypatch):
    output_file = Path("resolved.json").absolute()
    Path("probe.py").write_text(PLUGIN.replace("OUTPUT", repr(str(output_file))))
    monkeypatch.setenv("DISTILL_PLUGINS", "probe")
    study = write_study("space: {model.patches_per_tile: [2]}\nasha: true\nfinalists: 0\nresources: {cpus: 2}")
    command = [*SWEEP_COMMAND, study, *make_flags("probe", dataset_directory), "--wandb", "offline", "--out", "out"]
    if not is_local:
        command = [sys.executable, "-c", WITH_OTHER_CLUSTER, "env", f"HOME={home}", *command]
        monkeypatch.setenv("HOME", str(Path("other-home").absolute()))
    run_process(*command)

    resolved = json.loads(output_file.read_text())
    assert resolved["wandb"] == [BASE_URL, "quality", "washers"]
    assert (resolved["home"] == str(home)) == is_local
    assert [(row["status"], row["steps"]) for row in read_csv("out/trials.csv")] == [("finished", "0"), ("failed", "0")]
    failed_trial = read_trials("out")["002"]
    assert "not finite" in failed_trial["error"] and not failed_trial["retry"]
    assert Run(Path("out/winner")).is_finished
