import os
import pwd
import shutil
import stat
import sys
import time
from pathlib import Path

import pytest

from shards.cache import open_dataset
from shards.cache_entries import MAX_UNUSED_SECONDS, get_cache_directory, get_or_create_entry
from shards.errors import UserError
from shards.files import write_text
from shards.writer import PackOptions
from tests.support import make_noise_image, save_image, start_process

HOLDER_SCRIPT = """
import time
from shards.cache import PackOptions, open_dataset
dataset = open_dataset("photos", PackOptions())
print("opened", flush=True)
time.sleep(100)
"""


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch):
    monkeypatch.setenv("DISTILL_CACHE", "cache")
    for seed in range(4):
        save_image(f"photos/good/{seed}.png", make_noise_image(seed))


def create_entry(kind="other", source=None):
    """Return a plain path, which does not hold the entry."""
    return Path(get_or_create_entry(kind, 0, lambda path: write_text(path, "content"), source))


def cache_photos(source="photos", **options):
    """Return the paths of the cached pack and of an entry derived from it, without holding them."""
    dataset = open_dataset(source, PackOptions(**options))
    return Path(dataset.directory), create_entry(f"pixels-{dataset.hash}", dataset.directory)


def get_mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def test_unchanged_source_is_packed_once():
    entries = cache_photos()
    inode = entries[0].stat().st_ino
    cache_photos(seed=1)
    create_entry()
    assert all(entry.exists() for entry in entries)
    assert cache_photos() == entries and entries[0].stat().st_ino == inode


def test_changed_source_supersedes_its_entries():
    old_entries = cache_photos()
    save_image("photos/good/0.png", make_noise_image(9))
    new_entries = cache_photos()
    assert [entry.exists() for entry in (*old_entries, *new_entries)] == [False, False, True, True]


@pytest.mark.parametrize("source", ["photos", "manifest.csv"])
@pytest.mark.parametrize("delete", [lambda: shutil.rmtree("photos"), Path("photos/good/0.png").unlink])
def test_entries_are_removed_with_their_photos(source, delete):
    Path("manifest.csv").write_text("image,label\nphotos/good/0.png,good\nphotos/good/1.png,good\n")
    cache_photos(source)
    delete()
    entry = create_entry()
    assert sorted(entry.parent.iterdir()) == [entry, entry.with_suffix(".json")]


def test_entry_is_kept_while_a_process_uses_it():
    cache_photos()
    with start_process(sys.executable, "-c", HOLDER_SCRIPT) as process:
        try:
            assert process.stdout.readline() == "opened\n"
            shutil.rmtree("photos")
            create_entry()
            assert list(Path("cache").rglob("*.tar"))
        finally:
            process.kill()
    entry = create_entry()
    assert sorted(entry.parent.iterdir()) == [entry, entry.with_suffix(".json")]


def test_open_dataset_stays_readable_after_its_source_is_deleted():
    dataset = open_dataset("photos", PackOptions())
    shutil.rmtree("photos")
    create_entry()
    assert dataset.read_pixels(dataset.records[0]).shape == (48, 48)


def test_unused_entries_expire():
    entry = create_entry("expired")
    entry_without_source = entry.with_name("pixels-0")
    entry_without_source.touch()
    expiry_time = time.time() - MAX_UNUSED_SECONDS - 1
    for path in (entry.with_suffix(".json"), entry_without_source):
        os.utime(path, (expiry_time, expiry_time))
    create_entry()
    assert not entry.exists() and not entry_without_source.exists()


def test_default_cache_is_private(monkeypatch):
    monkeypatch.delenv("DISTILL_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("xdg").absolute()))
    Path("xdg/distill-ad").mkdir(0o755, parents=True)
    assert get_mode(create_entry().parent) == get_mode("xdg/distill-ad") == 0o700


@pytest.mark.parametrize(
    ("cache_mode", "expected_mode"), [(0o755, 0o700), (0o1777, 0o700), (0o2770, 0o2770), (0o775, 0o770)]
)
def test_entries_are_shared_only_in_a_group_writable_cache(cache_mode, expected_mode):
    Path("cache").mkdir()
    Path("cache").chmod(cache_mode)
    assert get_mode(create_entry().parent) == expected_mode


def test_unwritable_home_names_the_variable(monkeypatch):
    monkeypatch.delenv("DISTILL_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", "photos/good/0.png")  # not even root can create a directory in it
    with pytest.raises(UserError, match="Set DISTILL_CACHE"):
        open_dataset("photos", PackOptions())


def test_missing_home_names_the_variable(monkeypatch):
    for name in ("DISTILL_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    with pytest.raises(UserError, match="Set DISTILL_CACHE"):
        get_cache_directory()
