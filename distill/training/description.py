"""What a run prints before it trains."""

from collections.abc import Collection
from dataclasses import replace

from accelerate.accelerator import Accelerator

from distill import distributed
from distill.config import DEFAULT_ARCH, FORMAT_1_ARCH, Config, get_unused_keys
from distill.data import describe_scale
from distill.training.trainer import Trainer
from shards.dataset import ShardDataset
from shards.geometry import Geometry
from shards.samples import SPLITS
from shards.summary import describe_leaks

MAX_PRINTED_SKIPS = 5


def describe_run(trainer: Trainer, accelerator: Accelerator, notes: list[str]) -> str:
    config, dataset, geometry = trainer.config, trainer.data.images.dataset, trainer.data.images.geometry
    lines = [*_describe_data(config, dataset, geometry), *notes]
    if trainer.data.model.supports_holdout:
        lines.append(f"All {len(trainer.data.images)} good train and val images are fitted, and set the threshold.")

    size = f"{geometry.size[0]}x{geometry.size[1]}"
    tiles = f" in {geometry.tiles[0]}x{geometry.tiles[1]} tiles" if geometry.tile_count > 1 else ""
    if trainer.step_count:
        length = f"for {trainer.step_count} steps of {config.train.batch_size}"
        precision = accelerator.mixed_precision.replace("no", "fp32")
    else:
        length, precision = "without gradient steps", "fp32"
    devices = f"{distributed.get_world_size()} x {accelerator.device.type}"
    directory = trainer.logger.run.directory
    lines.append(f"Training {config.arch} at {size}{tiles} {length}, on {devices} in {precision}, into {directory}")
    if trainer.step:
        lines.append(f"Resuming after step {trainer.step}.")
    return "\n".join(lines)


def describe_unused_keys(config: Config, requested_keys: Collection[str]) -> list[str]:
    """Return a note if a key that has no effect on the model is in `requested_keys`, or is not at its default."""
    settings, defaults = config.to_settings(), config.get_default_settings()
    set_keys = {key for key, value in settings.items() if key in requested_keys or value not in (None, defaults[key])}
    keys = sorted(set_keys & get_unused_keys(config))
    if not keys:
        return []
    if all(key.startswith("model.") for key in keys):
        return [f"Note: with its other options, {config.arch} does not use {', '.join(keys)}."]
    advice = f" For a model that does, add --arch {FORMAT_1_ARCH}." if config.arch == DEFAULT_ARCH else ""
    return [f"Note: {config.arch} takes no gradient steps, so it does not use {', '.join(keys)}.{advice}"]


def _describe_data(config: Config, dataset: ShardDataset, geometry: Geometry) -> list[str]:
    source = "generated parts (a demo, not real data)" if config.data.is_demo else config.data.source
    training_names = {record.name for record in dataset.get_split("train")}
    counts = {split: len(dataset.get_split(split)) for split in SPLITS}
    counts["val"] -= sum(record.name in training_names for record in dataset.get_split("val"))
    lines = [f"Data: {source}; {', '.join(f'{count} {split}' for split, count in counts.items())} images."]
    if dataset.validates_on_training_images:
        lines.append("No good image is held out, so training images serve as the good validation images.")
    elif config.data.val_fraction == 0:
        lines.append("The data has a validation split of its own, which stays although data.val_fraction is 0.")
    lines += [*describe_leaks(dataset), *describe_scale(config, dataset, replace(geometry, ignore_mask=None))]
    if geometry.ignored is not None:
        lines.append(f"Ignoring {geometry.ignored.mean():.1%} of each image: the white pixels of {config.data.ignore}.")
    lines += [f"Left out {entry}" for entry in dataset.skipped[:MAX_PRINTED_SKIPS]]
    if len(dataset.skipped) > MAX_PRINTED_SKIPS:
        lines.append(f"The report lists {len(dataset.skipped) - MAX_PRINTED_SKIPS} more entries that were left out.")
    return lines
