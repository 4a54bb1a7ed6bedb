"""Opens a page in a real browser that has no network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright


@contextmanager
def open_page(file):
    """Yield the page. Fail on a console error, a request for another URL, or an image that does not load."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium on PATH")
    url, errors = Path(file).absolute().as_uri(), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: errors.append(request.url) if not request.url.startswith((url, "blob:")) else None,
        )
        page.goto(url)
        yield page
        page.evaluate("Promise.all([...document.images].map(image => image.decode()))")
        assert page.evaluate("document.images.length > 0")
    assert errors == []


def list_card_names(page, container="#cards"):
    """Return the image names of the visible page of a report's gallery."""
    return page.locator(f"{container} .name").evaluate_all("names => names.map(name => name.title)")


def get_card(page, name):
    return page.locator("#cards .card").nth(list_card_names(page).index(name))


def download_corrections(page):
    """Save the manifest in a directory that is unrelated to the images and the report, and return its path."""
    with page.expect_download() as download:
        page.click("#download")
    path = Path("Downloads", download.value.suggested_filename)
    download.value.save_as(path)
    return path
