"""The size limit for copies of data in the cache."""

import math
import os
import shutil
from pathlib import Path

from shards.errors import UserError

LIMIT_VARIABLE = "DISTILL_CACHE_LIMIT_GB"


def get_configured_limit() -> float:
    """Return the user's limit in bytes, which is infinite by default."""
    text = os.environ.get(LIMIT_VARIABLE) or "inf"
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise UserError(f"{LIMIT_VARIABLE} must be a number of gigabytes, 0 or more (got '{text}').")
    return gigabytes * 1e9


def get_available_bytes(directory: Path) -> float:
    """Return the size limit for a new copy in `directory`. Half of the free space stays free for checkpoints."""
    return min(get_configured_limit(), shutil.disk_usage(directory).free / 2)
