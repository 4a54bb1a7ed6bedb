"""`distill pack` and `distill inspect`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from distill.cli.options import PATH

if TYPE_CHECKING:
    from shards.dataset import ShardDataset


def _print_dataset_summary(dataset: ShardDataset) -> None:
    from distill.reports.tables import print_table
    from shards.summary import build_count_table, describe_leaks, describe_sizes

    print_table(build_count_table(dataset))
    skipped_lines = [f"Left out {description}" for description in dataset.skipped]
    print(describe_sizes(dataset), *describe_leaks(dataset), *skipped_lines, sep="\n")


@click.command()
@click.argument("source", type=PATH)
@click.argument("output_directory", type=PATH, metavar="OUT")
@click.option("--layout", help="Default: detected from the directory.")
@click.option("--category", help="Pack only this category.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Seed of the split.")
@click.option("--by-image", is_flag=True, help="Split at random by image, as the papers do. Duplicates then leak.")
@click.option("--val-fraction", type=click.FloatRange(0, 1, max_open=True), help="Fraction of good parts to hold out.")
@click.option("--val-defects", type=click.FloatRange(0, 1, max_open=True), help="Fraction of defects to validate on.")
@click.option("--skip-bad", is_flag=True, help="Skip unusable images, and record their names.")
def pack(source: Path, output_directory: Path, **options: Any) -> None:
    """Pack a dataset directory or a CSV manifest into WebDataset shards."""
    from shards import cache, writer

    source = cache.get_demo_source() if str(source) == cache.DEMO else source
    _print_dataset_summary(writer.pack_dataset(source, output_directory, writer.PackOptions(**options)))


@click.command()
@click.argument("data")
@click.option("--category", help="Inspect only this category.")
@click.option("--out", "output_directory", type=PATH, help="Directory for the contact sheet and the list of leaks.")
@click.option("--skip-bad", is_flag=True, help="Skip the unusable images of a source.")
@click.option("--hash", "only_hash", is_flag=True, help="Print only the hash that identifies the data.")
def inspect(data: str, category: str | None, output_directory: Path | None, skip_bad: bool, only_hash: bool) -> None:
    """Print counts, sizes and leaks, verify checksums, and draw a contact sheet."""
    import numpy as np

    from shards.cache import open_source
    from shards.files import check_output_directory, open_output_directory, write_csv
    from shards.images import write_png
    from shards.summary import draw_contact_sheet
    from shards.writer import PackOptions

    if not only_hash:
        check_output_directory(output_directory, "inspect")
    dataset = open_source(data, PackOptions(category=category, skip_bad=skip_bad))
    if only_hash:
        return print(dataset.hash)
    dataset.verify()
    _print_dataset_summary(dataset)
    leaks = ((image.name, image.split, duplicate.name, duplicate.split) for image, duplicate in dataset.leaks)
    with open_output_directory(output_directory, "inspect") as directory:
        write_png(directory / "contact-sheet.png", np.asarray(draw_contact_sheet(dataset)))
        write_csv(directory / "leaks.csv", ("path", "split", "twin", "twin_split"), leaks)
    print(f"All checksums match. Wrote contact-sheet.png and leaks.csv to {directory}")


COMMANDS = [pack, inspect]
