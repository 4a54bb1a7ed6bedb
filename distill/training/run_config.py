"""The config of a `train` command, with the defaults that come from its run directory and from `--init`."""

from pathlib import Path

from distill.config import Config, parse_stored_config, read_stored_config, resolve_config
from distill.inference.serialization import read_metadata
from distill.runs import Run
from distill.settings import Settings
from distill.training.initialization import find_model_file


def read_run_config(directory: Path | None) -> Config | None:
    """Return the config of the run in `directory`, if there is one."""
    if directory is None or not (run := Run(directory)).exists or not run.config_file.exists():
        return None
    return read_stored_config(run.config_file)


def resolve_run_config(directory: Path | None, *layers: tuple[str, Settings]) -> Config:
    """Resolve `layers` for the run in `directory`. A stored run keeps the defaults that it started with."""
    stored = read_run_config(directory)
    requested = {key: value for _, layer in layers for key, value in layer.items()}
    defaults: Settings = {"format": stored.format} if stored else {}
    if isinstance(init := requested.get("init"), str) and init:
        defaults |= _get_inherited_settings(stored if stored and stored.init else _read_initial_config(init), requested)
    return resolve_config(("", defaults), *layers)


def _read_initial_config(init: str) -> Config:
    path = find_model_file(init)
    return parse_stored_config(read_metadata(path).config, path)


def _get_inherited_settings(initial: Config, requested: Settings) -> Settings:
    if str(requested.get("arch", initial.arch)).lower() != initial.arch:
        return {}
    if requested.get("preset", initial.preset) != initial.preset:
        return {"arch": initial.arch}
    return initial.get_network_settings()
