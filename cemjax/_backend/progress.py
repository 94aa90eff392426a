"""Progress bars, updated from the host between compiled runs so that they change no result."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from tqdm import tqdm

Tick = Callable[[int], object]
"""Reports how many more units of work are done."""


@contextlib.contextmanager
def progress_bar(progress: bool | None, unit: str, total: int | None = None) -> Iterator[Tick]:
    """By default a bar appears after two seconds, and only in a terminal or a notebook."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not (watched if progress is None else progress):
        yield lambda _: None
        return
    delay = 0 if progress else 2
    with tqdm(
        total=total, desc="cemjax", unit=f" {unit}", delay=delay, leave=bool(progress)
    ) as bar:
        yield bar.update
