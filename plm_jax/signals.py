"""Ctrl-C and SIGTERM as a request to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def _handling(handler: Callable[[int, object], None], *numbers: signal.Signals) -> Iterator[None]:
    in_main_thread = threading.current_thread() is threading.main_thread()  # Python allows handlers only there
    usual = {number: signal.signal(number, handler) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        for number, earlier in usual.items():
            signal.signal(number, earlier)


def interrupting() -> contextlib.AbstractContextManager[None]:
    """Outside the loop SIGTERM acts like Ctrl-C, once, so that other hosts hear of it and locks are given back."""

    def interrupt(number: int, _: object) -> None:
        signal.signal(number, lambda *_: None)
        raise KeyboardInterrupt

    return _handling(interrupt, *[signal.SIGTERM] * (signal.getsignal(signal.SIGTERM) == signal.SIG_DFL))


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """A signal acts once the block is over; or never, if the block fails anyway."""
    noted: list[int] = []
    with _handling(lambda number, _: noted.append(number), signal.SIGINT, signal.SIGTERM):
        yield
    for number in noted:
        signal.raise_signal(number)


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """A second Ctrl-C acts as it usually would. A second SIGTERM does not: schedulers and launchers each send one."""
    stop, usual = threading.Event(), signal.getsignal(signal.SIGINT)

    def request(number: int, _: object) -> None:
        stop.set()
        if number == signal.SIGINT:
            signal.signal(number, usual)

    with _handling(request, signal.SIGINT, signal.SIGTERM):
        yield stop
