"""Progress bars, on standard error."""

from collections.abc import Iterable, Iterator

from tqdm.auto import tqdm


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Iterate with a progress bar, which appears only on a terminal and after one second."""
    yield from tqdm(items, desc=title, total=total, delay=1, leave=False, disable=None)
