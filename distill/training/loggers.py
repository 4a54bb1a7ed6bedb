"""Logging of loss terms and validation metrics to the run's files, the terminal and W&B."""

import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from distill import distributed
from distill.config import Config
from distill.runs import Run, append_json_lines
from distill.training.wandb_logger import WandbLogger
from shards.files import name_io_errors

LINE_INTERVAL_SECONDS = 15
BAR_FORMAT = "Training {percentage:3.0f}%|{bar}| {n}/{total} steps{postfix}"


class ProgressLogger:
    """A progress bar on a terminal, and a line every `LINE_INTERVAL_SECONDS` in `log_file` and in a pipe."""

    def __init__(self, log_file: Path, steps: range, batch_size: int, quiet: bool) -> None:
        self.log_file, self.steps, self.batch_size, self.quiet = log_file, steps, batch_size, quiet
        self.started_at = self.printed_at = time.monotonic()
        self.bar = tqdm(
            total=steps.stop, initial=steps.start, bar_format=BAR_FORMAT, disable=quiet or None, dynamic_ncols=True
        )

    def update(self, step: int, loss: float) -> None:
        now = time.monotonic()
        steps_per_second = (step - self.steps.start) / (now - self.started_at)
        remaining = tqdm.format_interval((self.steps.stop - step) / steps_per_second)
        status = f"loss {loss:.4f}, {steps_per_second * self.batch_size:.1f} images/s, {remaining} left"
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update(step - self.bar.n)
        if now - self.printed_at >= LINE_INTERVAL_SECONDS or step == self.steps.stop:
            self.printed_at = now
            self._print_line(f"step {step}/{self.steps.stop}, {status}")

    def close(self) -> None:
        self.bar.close()

    def _print_line(self, line: str) -> None:
        with name_io_errors(self.log_file), self.log_file.open("a") as file:
            print(line, file=file)
        if self.bar.disable and not self.quiet:
            print(line, flush=True)


class MetricsLogger:
    """All ranks call the same methods, and only rank 0 writes."""

    def __init__(self, config: Config, run: Run, quiet: bool) -> None:
        self.config, self.run = config, run
        self.quiet = quiet or distributed.get_rank() > 0
        self.wandb = WandbLogger(config, run) if distributed.get_rank() == 0 else None
        self.progress: ProgressLogger | None = None

    def print_message(self, text: str) -> None:
        if not self.quiet:
            print(text, flush=True)

    def start_progress(self, steps: range) -> None:
        if self.wandb:
            log_file = self.run.directory / "train.log"
            self.progress = ProgressLogger(log_file, steps, self.config.train.batch_size, self.quiet)

    def stop_progress(self) -> None:
        if self.progress:
            self.progress.close()

    def log_steps(self, rows: list[dict[str, Any]]) -> None:
        if self.wandb and self.progress and rows:
            append_json_lines(self.run.log_file, rows)
            self.wandb.log_rows(rows)
            self.progress.update(rows[-1]["step"], rows[-1]["loss"])

    def log_validation(self, row: dict[str, Any]) -> None:
        if self.wandb:
            append_json_lines(self.run.validation_file, [row])
            self.wandb.log_rows([row], "val/")

    def close(self, failed: bool) -> None:
        if self.wandb:
            self.wandb.close(failed)
