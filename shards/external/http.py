"""Shards on an HTTP or HTTPS server."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from html.parser import HTMLParser
from typing import BinaryIO, cast
from urllib.parse import urljoin

import requests
import urllib3

from shards.errors import UserError
from shards.external.source import QUERY_VARIABLE
from shards.external.storage import (
    MAX_CONNECTIONS,
    TIMEOUT_SECONDS,
    Response,
    check_status,
    format_range,
    make_transient_error,
)

MAX_LISTING_BYTES = 64 * 2**20
MAX_LISTING_DEPTH = 4
CREDENTIALS_ADVICE = f"Put a user name and password in ~/.netrc, or a signed query in {QUERY_VARIABLE}."
PATTERN_ADVICE = "Name the shards with a brace pattern, such as {train-{000..041},test-000}.tar."


class HttpStorage:
    def __init__(self) -> None:
        self.session = requests.Session()
        self.session.headers["Accept-Encoding"] = "identity"  # ranges count the stored bytes
        for prefix in ("http://", "https://"):
            self.session.mount(prefix, requests.adapters.HTTPAdapter(pool_maxsize=MAX_CONNECTIONS))

    def list_files(self, directory: str, depth: int = 1) -> list[str]:
        """Follow the links of the server's HTML directory listing that lead below `directory`."""
        if depth > MAX_LISTING_DEPTH:
            raise UserError(f"{directory}: the listing is over {MAX_LISTING_DEPTH} directories deep. {PATTERN_ADVICE}")
        directory = directory.rstrip("/") + "/"
        locations = []
        for url in sorted({urljoin(directory, link) for link in self._read_links(directory)}):
            if url.startswith(directory) and url != directory:
                locations += self.list_files(url, depth + 1) if url.endswith("/") else [url]
        return locations

    @contextmanager
    def open_range(self, location: str, start: int, stop: int | None) -> Iterator[Response]:
        with self._request(location, {"Range": format_range(start, stop)}) as response:
            headers, is_range = response.headers, response.status_code == 206
            size = headers.get("Content-Length", "")
            if is_range:
                content_range = re.fullmatch(rf"bytes {start}-\d+/(\d+|\*)", headers.get("Content-Range", ""))
                if content_range is None:
                    raise UserError(f"{location}: the server sent another range than the one from byte {start}.")
                size = content_range[1]
            version = headers.get("ETag") or headers.get("Last-Modified", "")
            yield Response(cast(BinaryIO, response.raw), int(size) if size.isdigit() else None, version, is_range)

    def _read_links(self, directory: str) -> list[str]:
        try:
            with self._request(directory, {}) as response:
                page = b"".join(_limit_size(response.iter_content(2**16), directory))
        except UserError as error:
            raise UserError(f"{error} If the server does not list directories: {PATTERN_ADVICE}") from None
        parser = _LinkParser()
        parser.feed(page.decode(errors="replace"))
        return parser.links

    @contextmanager
    def _request(self, url: str, headers: dict[str, str]) -> Iterator[requests.Response]:
        query = os.environ.get(QUERY_VARIABLE, "").removeprefix("?")
        try:
            with self.session.get(url, params=query, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
                check_status(url, response.status_code, CREDENTIALS_ADVICE)
                yield response
        except requests.exceptions.InvalidURL:
            raise UserError(f"{url}: not a valid URL.") from None
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            raise make_transient_error(error) from None


class _LinkParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(re.split("[?#]", link)[0])


def _limit_size(chunks: Iterator[bytes], directory: str) -> Iterator[bytes]:
    byte_count = 0
    for chunk in chunks:
        byte_count += len(chunk)
        if byte_count > MAX_LISTING_BYTES:
            raise UserError(f"{directory}: the listing is over {MAX_LISTING_BYTES:,} bytes.")
        yield chunk
