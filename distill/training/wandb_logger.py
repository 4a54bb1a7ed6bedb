"""Logging of a run to W&B. No method prompts, blocks or raises."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from distill.config import Config
from distill.evaluation.results import EvaluationResult
from distill.inference.serialization import SavedModel
from distill.runs import Run, read_json_lines
from shards.cache import get_cache_directory

INIT_TIMEOUT_SECONDS = 15
FINISH_TIMEOUT_SECONDS = 60


class WandbSession:
    """One W&B run, whose files are in `directory`/wandb."""

    def __init__(self, config: Config, directory: Path, run_id: str) -> None:
        self._run: Any = None
        self._directory, self._run_id = directory, run_id
        mode = config.wandb.mode or os.environ.get("WANDB_MODE", "offline")
        if mode in ("off", "disabled"):
            return
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        if mode == "online":
            with self._suppress_errors("W&B is not reachable, so it logs offline"):
                self._start(config, "online")
        if self._run is None:
            with self._suppress_errors():
                self._start(config, "offline")

    def log_table(self, name: str, columns: list[str], rows: list[list[Any]], summary: dict[str, Any]) -> None:
        if self._run is None:
            return
        with self._suppress_errors(), _stage_files_in(self._directory / "wandb"):
            import wandb

            # A swept key can have values of several types.
            self._run.log({name: wandb.Table(columns=[*columns], data=rows, allow_mixed_types=True)})
            self._run.summary.update({key: value for key, value in summary.items() if value is not None})

    def close(self, failed: bool) -> None:
        if self._run is not None:
            with self._suppress_errors():
                self._run.finish(exit_code=int(failed))

    def _start(self, config: Config, mode: Any) -> None:
        _set_wandb_directories()
        import wandb

        if mode == "online" and not wandb.login(prompt=False, verify=False):
            raise RuntimeError("no API key; run `wandb login`")
        settings = wandb.Settings(
            console="off",
            silent=mode == "offline",
            init_timeout=INIT_TIMEOUT_SECONDS,
            finish_timeout=FINISH_TIMEOUT_SECONDS,
        )
        defaults = wandb.setup().settings  # from the WANDB_* variables and the settings files
        tags = [*(config.wandb.tags or defaults.run_tags or ()), config.arch]
        if config.data.is_demo:
            tags.append("generated-parts")
        self._run = wandb.init(
            dir=self._directory,
            mode=mode,
            id=self._run_id,
            resume="allow" if mode == "online" else None,
            name=config.wandb.name or defaults.run_name or "/".join(self._directory.resolve().parts[-2:]),
            project=config.wandb.project or defaults.project or "distill-ad",
            entity=config.wandb.entity,
            group=config.wandb.group,
            job_type=config.wandb.job_type or defaults.run_job_type or "train",
            tags=list(dict.fromkeys(tags)),
            config=config.model_dump(mode="json"),
            reinit="create_new",
            settings=settings,
        )
        self._run.define_metric("*", step_metric="step")  # W&B's own step cannot decrease after a resume

    @contextmanager
    def _suppress_errors(self, consequence: str = "W&B failed, and the run continues without it") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._run = None
            print(f"{consequence}: {' '.join(str(error).split())[:200]}", file=sys.stderr)


class WandbLogger(WandbSession):
    def __init__(self, config: Config, run: Run) -> None:
        super().__init__(config, run.directory, run.state["wandb_id"])
        self._config, self._files = config.wandb, run

    def log_rows(self, rows: list[dict[str, Any]], prefix: str = "") -> None:
        if self._run is None:
            return
        with self._suppress_errors():
            for row in rows:
                # W&B's summary takes the last value of each key, even None.
                values = {key: value for key, value in row.items() if value is not None}
                self._run.log({key if key == "step" else prefix + key: value for key, value in values.items()})

    def log_results(self, result: EvaluationResult) -> None:
        if self._run is None:
            return
        with self._suppress_errors(), _stage_files_in(self._directory / "wandb"):
            from distill.training.wandb_results import create_result_media

            self._run.summary.update(self._create_summary(result.metrics))
            self._run.log(create_result_media(result, self._config.log_images))
            if self._config.log_model:
                self._log_model(result.model)

    def _create_summary(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Without real validation defects, the last validation's metrics on synthetic defects remain."""
        last_rows = read_json_lines(self._files.validation_file)[-1:]
        summary = {"by_defect": metrics["test"]["by_defect"]}
        for split, values in [*(("val", row) for row in last_rows), ("val", metrics["val"]), ("test", metrics["test"])]:
            for key, value in values.items():
                if key != "step" and value is not None and not isinstance(value, dict):
                    summary[f"{split}/{key}"] = value
        return summary

    def _log_model(self, model: SavedModel) -> None:
        """Log a copy of `model` that names no image."""
        metadata = model.metadata.model_copy(update={"calibration": model.metadata.calibration.without_paths()})
        with TemporaryDirectory(dir=self._directory / "wandb") as directory:
            path = Path(directory, self._files.model_file.name)
            replace(model, metadata=metadata, trained_on=()).save(path)
            self._run.log_artifact(str(path), name=f"model-{self._run.id}", type="model")


def log_table(
    config: Config,
    directory: Path,
    run_id: str,
    name: str,
    columns: list[str],
    rows: list[list[Any]],
    summary: dict[str, Any],
) -> None:
    """Log the table `name` and `summary` as a W&B run of their own, such as a sweep's leaderboard."""
    session = WandbSession(config, directory, run_id)
    session.log_table(name, columns, rows, summary)
    session.close(failed=False)


@contextmanager
def _stage_files_in(directory: Path) -> Iterator[None]:
    """W&B keeps tables and artifacts in WANDB_DATA_DIR until their upload. Its default is in the home directory."""
    if "WANDB_DATA_DIR" in os.environ:
        yield
        return
    os.environ["WANDB_DATA_DIR"] = str(directory.resolve())
    try:
        yield
    finally:
        del os.environ["WANDB_DATA_DIR"]


def _set_wandb_directories() -> None:
    """W&B keeps its own logs below the home directory. Use our cache if that is missing or read-only."""
    home = os.path.expanduser("~")  # noqa: PTH111 (Path.home raises if there is none)
    if not os.access(home, os.W_OK):
        os.environ.setdefault("WANDB_CACHE_DIR", str(get_cache_directory() / "wandb"))
    if not os.access(home, os.R_OK):
        os.environ.setdefault("WANDB_CONFIG_DIR", str(get_cache_directory() / "wandb"))
