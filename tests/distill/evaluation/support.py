import uuid

from shards.dataset import Record


def make_record(label="good", category="", domain="", group=""):
    """Return the record of a distinct 16x16 test image."""
    digest = uuid.uuid4().hex
    return Record(digest, "test", label, category, domain, group, 16, 16, digest, "", [0], None)
