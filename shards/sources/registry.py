"""Selects the reader of a source's layout."""

from collections.abc import Callable
from pathlib import Path

from shards.errors import UserError, format_suggestion
from shards.samples import Listing
from shards.sources.aitex import read_aitex
from shards.sources.annotated import read_annotated
from shards.sources.directory import read_directory
from shards.sources.inventory import describe_unused_files, format_examples
from shards.sources.kolektor import read_kolektor
from shards.sources.magnetic_tile import read_magnetic_tile
from shards.sources.manifest import read_manifest
from shards.sources.mvtec import read_mvtec
from shards.sources.visa import read_visa

# Tried in this order. A reader returns None for a directory in another layout.
READERS: dict[str, Callable[[Path], Listing | None]] = {
    "visa": read_visa,
    "magnetic-tile": read_magnetic_tile,
    "aitex": read_aitex,
    "kolektor": read_kolektor,
    "mvtec": read_mvtec,
    "folders": read_directory,
    "annotated": read_annotated,
}
ALIASES = dict.fromkeys(("mpdd", "aebad", "btad", "loco", "mvtec2"), "mvtec")


def list_source(source: Path, layout: str | None = None) -> Listing:
    """List the samples of a dataset directory or a manifest, and the files that are left out."""
    names = [*READERS, *ALIASES, "manifest"]
    if layout and layout not in names:
        raise UserError(f"Unknown layout '{layout}'.{format_suggestion(layout, names)} Layouts: {', '.join(names)}.")
    if not source.exists():
        raise UserError(f"{source}: {'a dead symbolic link' if source.is_symlink() else 'no such file or directory'}.")
    if source.is_file():
        return read_manifest(source)
    for name, read in READERS.items():
        if (not layout or ALIASES.get(layout, layout) == name) and (listing := read(source)):
            listing.ignored += describe_unused_files(source, listing)
            return listing

    entries = format_examples(map(_describe_entry, sorted(source.iterdir())), 8)
    raise UserError(
        f"{source}: does not match {f'the {layout} layout' if layout else 'any known layout'}. "
        f"Found {entries or 'nothing'}. "
        "Expected good/ (with bad/ and masks/ if you have them), train/good/ with test/<label>/, "
        "a LabelMe, COCO or YOLO export, a VisA, Magnetic Tile, AITEX or KolektorSDD directory, "
        "or the path of a CSV manifest."
    )


def _describe_entry(path: Path) -> str:
    if path.is_dir():
        return f"{path.name}/"
    return path.name if path.exists() else f"{path.name} (a dead symbolic link)"
