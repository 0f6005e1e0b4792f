"""Messages and progress on standard error: a live bar on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

SECONDS_BETWEEN_LINES = 15.0
_muted = False


def mute() -> None:
    """Silence this process. Every rank but the first calls it."""
    global _muted
    _muted = True


def say(message: str) -> None:
    if not _muted:
        print(message, file=sys.stderr, flush=True)


def size_text(size: float) -> str:
    """A number of bytes, in decimal units."""
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield `advance(count=1, note="", total=None)`, which shows the count, the note and the time left."""
    first, started, end = done, time.monotonic(), total
    last_line = started

    def status(count: int, note: str, total: int | None) -> str:
        nonlocal done, end
        done, end = done + count, total or end
        left = (time.monotonic() - started) * max(end - done, 0) / max(done - first, 1)
        return "  ".join(
            filter(None, [f"{done:,}/{end:,}", note, f"{timedelta(seconds=round(left))} left" * (done < end)])
        )

    def print_line(count: int = 1, note: str = "", total: int | None = None) -> None:
        nonlocal last_line
        line = status(count, note, total)
        if done >= end or time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            say(f"{title}  {line}")

    if _muted or not sys.stderr.isatty():
        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = [
        TextColumn("{task.description}", markup=False),
        BarColumn(20),
        TextColumn("{task.fields[status]}", markup=False),
    ]
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4) as bar:
        task = bar.add_task(title, total=total, completed=done, status="")
        yield lambda count=1, note="", total=None: bar.update(
            task, total=total, advance=count, status=status(count, note, total)
        )
