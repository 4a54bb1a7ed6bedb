"""Recognition and validation of a `data.source` that names external shards."""

import json
import os
import re
from pathlib import Path

from shards.errors import UserError

SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst")
URL_SCHEMES = ("http", "https", "s3")
URL_PATTERN = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
BRACE_PATTERN = re.compile(r"\{[^{}]*(,|\.\.)[^{}]*\}")
# A whole word, so that `valve-000.tar` is not a validation shard. The name of the matching group is the split.
SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(?:(?P<train>train(?:ing)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))(?:set|data)?(?![a-z])",
    re.IGNORECASE,
)
QUERY_VARIABLE = "DISTILL_URL_QUERY"


def is_external_source(source: str) -> bool:
    """Return whether `source` is a URL, a brace pattern, a tar file, or a directory of shards that is not a pack."""
    if source.startswith("pipe:") or get_url_scheme(source):
        return True
    if Path(source).is_dir():
        return not _has_pack_index(Path(source)) and _is_shard_directory(Path(source))
    return is_shard_name(source) or is_brace_pattern(source)


def normalize_source(source: str) -> str:
    """Return `source` as a config stores it. Raise `UserError` if it is a command or may contain credentials."""
    if source.startswith("pipe:"):
        raise UserError("data.source: `pipe:` commands are never run. Give the shards' path, or http(s) or s3 URL.")
    scheme = get_url_scheme(source)
    if scheme is None:
        return str(Path(source).expanduser().absolute())
    if scheme not in URL_SCHEMES:
        raise UserError(f"data.source: {scheme}:// is not supported. Give a path, or an http(s) or s3 URL.")
    # The messages omit the URL, because it may contain a secret.
    authority = source.split("/")[2]
    if "@" in authority or (":" in authority and "@" in source and not re.search(r":\d+$", authority)):
        raise UserError(
            "data.source: the URL contains a user name or password, which would be stored with the run. Put them in "
            "~/.netrc for HTTP, or in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3."
        )
    if "?" in source or "#" in source:
        raise UserError(
            "data.source: the URL has a query or fragment, which may contain a token and would be stored with the "
            f"run. Remove it, and put the text after the '?' in the environment variable {QUERY_VARIABLE}."
        )
    return source


def get_url_scheme(source: str) -> str | None:
    match = URL_PATTERN.match(source)
    return match[1].lower() if match else None


def is_shard_name(name: str) -> bool:
    return name.lower().endswith(SHARD_SUFFIXES)


def is_brace_pattern(source: str) -> bool:
    """Return whether `source` needs brace expansion. An existing path is literal, whatever its name."""
    return bool(BRACE_PATTERN.search(source)) and not os.path.lexists(source)


def _has_pack_index(directory: Path) -> bool:
    """Tell a pack's index.json, which may be damaged, from another tool's file of that name."""
    try:
        index = json.loads((directory / "index.json").read_bytes())
    except FileNotFoundError:
        return False
    except OSError, ValueError:
        return True
    return isinstance(index, dict) and "records" in index and "format" in index


def _is_shard_directory(directory: Path) -> bool:
    """An archive beside images is a backup or a download, unless it is named like `train-000.tar`."""
    from shards.images import SUFFIXES, is_ignored_name

    has_shards, image_count = False, 0
    for _, subdirectories, file_names in os.walk(directory):
        subdirectories[:] = sorted(name for name in subdirectories if not is_ignored_name(name))
        file_names = [name for name in file_names if not is_ignored_name(name)]
        shard_names = [name for name in file_names if is_shard_name(name)]
        if any(SPLIT_PATTERN.match(name) and re.search(r"\d\.t", name) for name in shard_names):
            return True
        has_shards = has_shards or bool(shard_names)
        image_count += sum(Path(name).suffix.lower() in SUFFIXES for name in file_names)
        if image_count > 1:
            return False
    return has_shards
