"""VisA, as a whole or one object's directory, with the one-class split of split_csv/1cls.csv."""

from pathlib import Path

from shards.errors import UserError
from shards.samples import Listing, Sample
from shards.sources.common import normalize_label
from shards.sources.table import read_table

SPLIT_FILE = "split_csv/1cls.csv"
COLUMNS = ("object", "split", "label", "image", "mask")


def read_visa(root: Path) -> Listing | None:
    if (root / SPLIT_FILE).is_file():
        split_file, object_name = root / SPLIT_FILE, None
    elif (root.resolve().parent / SPLIT_FILE).is_file():
        split_file, object_name = root.resolve().parent / SPLIT_FILE, root.resolve().name
    else:
        return None
    table = read_table(split_file, lambda header: set(COLUMNS) <= set(header))
    if table is None:
        raise UserError(f"{split_file}: expected VisA's columns {','.join(COLUMNS)}.")

    samples = []
    prefix = f"{object_name}/" if object_name else ""
    for category, split, label, image, mask in zip(*map(table.get_column, COLUMNS)):
        if object_name in (None, category):
            masks = [root / mask.removeprefix(prefix)] if mask else []
            samples.append(
                Sample(root / image.removeprefix(prefix), image, normalize_label(label), split, masks, category)
            )
    return Listing("visa", samples, masks_hold_ids=True, metadata_files={split_file}) if samples else None
