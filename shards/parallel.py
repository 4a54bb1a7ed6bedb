"""An ordered thread-pool map with bounded memory, and progress bars. Decoders and NumPy release the GIL."""

import os
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

MAX_WORKERS = 16


def get_cpu_count() -> int:
    return os.process_cpu_count() or 1


def prefetch[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None = None
) -> Generator[Result]:
    """Like `map`, but compute up to `2 * workers` results ahead on threads."""
    workers = workers or min(get_cpu_count(), MAX_WORKERS)
    with ThreadPoolExecutor(workers) as executor:
        yield from executor.map(function, items, buffersize=2 * workers)


def track_progress[Item](items: Iterable[Item], title: str, total: int, unit: str = "images") -> Iterable[Item]:
    """Show a progress bar while `items` is consumed, if stderr is a terminal."""
    return tqdm(items, title, total, unit=f" {unit}", leave=False, disable=None, delay=0.5)
