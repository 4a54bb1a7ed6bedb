"""Builders of small sources."""

from pathlib import Path

from shards.images import decode_image
from shards.sources.registry import list_source
from shards.validation import validate_samples
from tests.support import make_noise_image, make_square_mask, save_image


def write_source(images=(), masks=(), root="set"):
    """Write a distinct noise image for each of `images`, and the default square mask for each of `masks`."""
    for seed, name in enumerate(images):
        save_image(Path(root, name), make_noise_image(seed))
    for name in masks:
        save_image(Path(root, name), make_square_mask())
    return Path(root)


def write_file(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def make_names(directory, count=5, suffix="png"):
    return [f"{directory}/{number}.{suffix}" for number in range(count)]


def get_mask_names(source):
    """Return the relative mask paths of each sample."""
    samples = list_source(source).samples
    return {sample.name: [mask.relative_to(source).as_posix() for mask in sample.masks] for sample in samples}


def decode_masks(source):
    """Return the boolean mask of each sample that has a nonempty one."""
    items, errors = validate_samples(list_source(source))
    assert errors == []
    return {item.sample.name: decode_image(item.mask_png) > 0 for item in items if item.mask_png}


def get_validation_errors(source):
    return validate_samples(list_source(source))[1]
