"""Makes file permissions apply in tests that run as root."""

import os
from contextlib import contextmanager
from pathlib import Path

UNPRIVILEGED_USER_ID = 54321


@contextmanager
def drop_root_privileges():
    """Use relative paths and import nothing in the block: only the working directory is sure to be accessible."""
    user_id = os.geteuid()
    Path().chmod(0o777)
    os.seteuid(user_id or UNPRIVILEGED_USER_ID)
    try:
        yield
    finally:
        os.seteuid(user_id)
