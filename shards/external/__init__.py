"""WebDataset shards that another program wrote, read in place from a directory, a brace pattern or a URL."""

from typing import TYPE_CHECKING

from shards.external.source import is_external_source, normalize_source

if TYPE_CHECKING:
    from shards.dataset import ShardDataset
    from shards.writer import PackOptions

__all__ = ["is_external_source", "normalize_source", "open_external_dataset"]


def open_external_dataset(source: str, options: PackOptions) -> ShardDataset:
    """Open the shards of `source`, and index those that are new or changed."""
    from shards.external.assembly import open_shards

    return open_shards(normalize_source(source), options)
