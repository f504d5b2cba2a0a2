"""What a person sees while work goes on. All of it goes to standard error, from the first host alone."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from plm_jax import hosts

_console = Console(stderr=True, markup=False, highlight=False, emoji=False)
_SECONDS_BETWEEN_LINES = 20


def say(message: str) -> None:
    if hosts.is_lead():
        _console.print(message, soft_wrap=True)


@contextlib.contextmanager
def optional(what: str) -> Iterator[None]:
    """For extras, whose failure must not cost a run."""
    try:
        yield
    except Exception as error:
        say(f"{what} could not be made ({type(error).__name__}: {error}). The run is not affected.")


@contextlib.contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yields `advance(done, note)`. A terminal gets a bar; a log file gets a line now and then."""
    columns = TextColumn(title), BarColumn(), TaskProgressColumn(), TextColumn("{task.description}")
    live = _console.is_terminal and hosts.is_lead()
    options: dict[str, Any] = {"transient": True, "disable": not live, "redirect_stdout": False}  # results stay there
    with Progress(*columns, TimeRemainingColumn(), console=_console, **options) as bar:
        task = bar.add_task("", total=total, completed=done)
        last_line = time.monotonic()

        def advance(done: int, note: str) -> None:
            nonlocal last_line
            bar.update(task, completed=done, description=note)
            left = bar.tasks[0].time_remaining
            if not live and left and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                say(f"{title} {done / total:.0%}  {note}  {datetime.timedelta(seconds=left)} left")

        yield advance
