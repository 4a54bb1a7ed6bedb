"""The error type that commands report without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """An error that the user can fix. The message names the file or setting, and the cause."""


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice most similar to `value`, or "" if none is similar."""
    matches = get_close_matches(value.lower(), list(choices), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""
