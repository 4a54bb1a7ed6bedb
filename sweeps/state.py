"""The sweep directory: JSON files that only the driver writes, so that resuming unpickles nothing."""

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from distill.runs import Run
from distill.settings import Settings, describe_differences
from shards.errors import UserError
from shards.files import check_format, read_json, remove_path, require_empty_directory, write_json
from sweeps.growth import list_growth_keys

# The trials of format 1 choose their tile grid from the image shape alone. Those of format 3 may share submodules.
FORMAT = 3
STATE_FILE = "sweep.json"
DATA_HASHES_KEY = "data hashes"


class Trial(BaseModel):
    """The content of trial.json."""

    name: str
    settings: Settings
    seeds: tuple[int, int]  # the start and stop of a range
    rerun_of: str | None = None
    shares_modules: bool = False  # fixed when the trial is created, since its checkpoints depend on it
    status: Literal["waiting", "running", "finished", "stopped", "failed"] = "waiting"
    steps: int = 0
    seconds: float = 0.0
    curve: list[tuple[float, float]] = []  # (progress from 0 to 1, objective)
    by_seed: list[float] = []  # the final objective of each seed
    synthetic: bool = False
    node: str = ""
    error: str = ""
    retry: bool = False  # the error may be transient, so a resumed sweep runs the trial again

    @property
    def objective(self) -> float | None:
        return self.curve[-1][1] if self.curve and self.status != "failed" else None

    @property
    def has_ended(self) -> bool:
        return self.status in ("finished", "stopped", "failed")

    def derive(self, name: str, seeds: tuple[int, int]) -> Trial:
        """Return a new trial with this one's settings."""
        origin = self.rerun_of or self.name
        return Trial(
            name=name, settings=self.settings, seeds=seeds, rerun_of=origin, shares_modules=self.shares_modules
        )


def read_data_hashes(directory: Path | None) -> list[str]:
    """Return the dataset hashes of the sweep in `directory`, or [] for a new sweep."""
    content = _read_state_file(directory) if directory else None
    return content["identity"][DATA_HASHES_KEY] if content else []


def read_format_settings(directory: Path | None) -> Settings:
    """Return the config layer that selects the defaults with which the sweep in `directory` was started."""
    content = _read_state_file(directory) if directory else None
    return {"format": content["identity"]["format"]} if content else {}


def _read_state_file(directory: Path) -> dict[str, Any] | None:
    """Return None for an empty `directory`, and raise `UserError` for one that holds anything but a sweep."""
    path = directory / STATE_FILE
    if not path.exists():
        require_empty_directory(directory)
        return None
    content = read_json(path)
    check_format(path, content.get("format"), FORMAT)
    return content


class SweepState:
    def __init__(self, directory: Path, identity: Settings, defaults: Settings | None = None) -> None:
        """Open the sweep in `directory`, whose identity must equal `identity` or grow into it, or start one.

        `defaults` holds the value of each key that did not exist when the sweep was stored.
        """
        self.directory = directory
        self.best_config_file = directory / "best.yaml"  # the last file that a sweep writes
        self.shared_directory = directory / "shared"
        self.feature_directory = self.shared_directory / "features"
        if content := _read_state_file(directory):
            self.content = content
            self._update_identity(identity, defaults or {})
        else:
            self.content = {"format": FORMAT, "identity": identity, "seconds": 0.0, "searched": False}
            self.update_content()
        self.trials = self._read_trials()

    @property
    def is_finished(self) -> bool:
        return self.best_config_file.exists()

    @property
    def search_trials(self) -> list[Trial]:
        return [trial for trial in self.trials.values() if trial.rerun_of is None]

    def update_content(self, **changes: Any) -> None:
        self.content |= changes
        write_json(self.directory / STATE_FILE, self.content)

    def check_weights(self, checksums: list[str]) -> None:
        """Record the checksums of the pretrained weights, to which a resumed sweep may only add."""
        if not set(self.content.get("weights", [])) <= set(checksums):
            raise UserError(
                f"{self.directory}: was started with other pretrained weights. Restore them, or choose a new --out."
            )
        self.update_content(weights=checksums)

    def get_trial_directory(self, trial: Trial) -> Path:
        return self.directory / "trials" / trial.name

    def save_trial(self, trial: Trial) -> None:
        self.trials[trial.name] = trial
        write_json(self.get_trial_directory(trial) / "trial.json", trial.model_dump())

    def add_trial(self, settings: Settings, seed_count: int, shares_modules: bool = False) -> Trial:
        name = f"{len(self.search_trials) + 1:03d}"
        trial = Trial(name=name, settings=settings, seeds=(0, seed_count), shares_modules=shares_modules)
        self.save_trial(trial)
        return trial

    def delete_checkpoints(self, trial: Trial) -> None:
        for directory in self.get_trial_directory(trial).glob("run-*"):
            remove_path(Run(directory).checkpoint_directory)

    def _update_identity(self, identity: Settings, defaults: Settings) -> None:
        """Reopen the search if `identity` extends the stored one, and raise `UserError` for any other change."""
        stored_identity = {key: defaults[key] for key in identity if key in defaults} | self.content["identity"]
        growth = {key: identity[key] for key in list_growth_keys(stored_identity, identity)}
        if changes := describe_differences(stored_identity | growth, identity):
            raise UserError(
                f"{self.directory}: holds a sweep of another study or data: {'; '.join(changes)}. Choose a new --out. "
                "A sweep can gain trials, seeds and values of its keys, but not lose any."
            )
        if growth:
            self.best_config_file.unlink(missing_ok=True)
            self.update_content(identity=identity, searched=False)

    def _read_trials(self) -> dict[str, Trial]:
        """Return the stored trials in numeric order, with the interrupted ones reset to `waiting`."""
        paths = sorted(self.directory.glob("trials/*/trial.json"), key=lambda path: (len(path.parent.name), path))
        trials = [Trial.model_validate(read_json(path)) for path in paths]
        for trial in trials:
            if trial.status == "running" or (trial.retry and not self.is_finished):
                trial.status, trial.retry, trial.error = "waiting", False, ""
        return {trial.name: trial for trial in trials}
