"""Image files -> samples -> splits -> tar shards and an index -> batches. This package imports no model."""
