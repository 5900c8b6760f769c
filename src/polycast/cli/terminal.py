"""Text for a person: results on standard output, diagnostics and progress on standard error."""

import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TextIO

from polycast.base import progress

PROGRESS_DELAY_SECONDS = (
    1.0  # processor seconds with nothing printed before a bar appears; waiting is not work
)
REFRESH_SECONDS = 0.1


class _Progress:
    """A listener that says once that kernels compile, and keeps the state that `animate` draws."""

    def __init__(self) -> None:
        self.state: tuple[str, float | None] = ("Working", None)
        self.quiet_since, self.has_reported_compiling = time.process_time(), False
        self.finished, self.lock = threading.Event(), threading.Lock()
        self.bar: Any = None

    def __call__(self, activity: str, fraction: float | None) -> None:
        if activity != progress.COMPILING_MESSAGE:
            self.state = activity, fraction
        elif not self.has_reported_compiling:
            self.has_reported_compiling = True
            print_diagnostic(f"{activity}...")

    def animate(self) -> None:
        """Runs on its own thread, so that even a long call that reports nothing gets a bar."""
        while not self.finished.wait(REFRESH_SECONDS):
            with self.lock:
                if time.process_time() - self.quiet_since > PROGRESS_DELAY_SECONDS:
                    self._draw(*self.state)

    def _draw(self, activity: str, fraction: float | None) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

        if self.bar is None:
            self.bar = Progress(
                TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(),
                console=Console(file=sys.stderr), auto_refresh=False, transient=True,
                redirect_stdout=False, redirect_stderr=False,
            )  # fmt: skip
            self.bar.add_task("", total=None)
            self.bar.start()
        task = self.bar.tasks[0]
        task.description, task.completed = _escape_control_characters(activity), fraction or 0
        task.total = None if fraction in (None, 1) else 1  # past the end, other work goes on
        self.bar.refresh()

    def clear(self) -> None:
        with self.lock:
            self.quiet_since = time.process_time()
            if self.bar is not None:
                self.bar.stop()
                self.bar = None


_progress: ContextVar[_Progress | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress() -> Iterator[None]:
    """Show the progress of the calls inside the block."""
    listener = _Progress()
    token = _progress.set(listener)
    animation = threading.Thread(target=listener.animate, daemon=True)
    if sys.stderr.isatty():
        animation.start()
    try:
        with progress.use_listener(listener):
            yield
    finally:
        listener.finished.set()
        if animation.is_alive():
            animation.join()
        listener.clear()
        _progress.reset(token)


def clear_progress() -> None:
    """Take the bar off the screen, before something else is printed."""
    if (listener := _progress.get()) is not None:
        listener.clear()


def print_text(text: str = "") -> None:
    """Print part of the result. Control characters in users' names appear as escapes."""
    clear_progress()
    _write_text(sys.stdout, text)


def print_diagnostic(text: str) -> None:
    """Print a message that is not part of the result, on standard error."""
    clear_progress()
    _write_text(sys.stderr, text)


def print_table(header: Sequence[str], rows: Iterable[Iterable[object]], digits: int = 6) -> None:
    """Print aligned columns. Floats show `digits` digits, and None shows as a dash."""

    def format_cell(cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.{digits}g}"
        return "-" if cell is None else _escape_control_characters(str(cell))

    lines = [[format_cell(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print_text(
        "\n".join("  ".join(map(str.ljust, line, widths, strict=False)).rstrip() for line in lines)
    )


def _write_text(stream: TextIO, text: str) -> None:
    text = "\n".join(map(_escape_control_characters, text.split("\n")))
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def _escape_control_characters(line: str) -> str:
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
