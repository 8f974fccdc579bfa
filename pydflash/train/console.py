"""A run's messages and progress bars, and how it is told to stop."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm


class Console:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet or sys.stderr is None
        self._signal: int | None = None

    def say(self, message: str) -> None:
        if not self._quiet:
            tqdm.write(message, file=sys.stderr)

    @contextmanager
    def bar(self, title: str) -> Iterator[Callable[[float, str], None]]:
        """Gives a function that takes the share that is done, and a note. Only a terminal shows the bar."""
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
        with tqdm(
            desc=title, total=1, bar_format=layout, miniters=0, leave=False, disable=self._quiet or None
        ) as bar:

            def show(done: float, note: str) -> None:
                bar.set_postfix_str(note, refresh=False)
                bar.update(min(done, 1) - bar.n)

            yield show

    def interrupt(self) -> None:
        """For when another process of the run has had a signal."""
        self._signal = self._signal or signal.SIGINT

    def interrupted(self) -> bool:
        return self._signal is not None

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """A first Ctrl-C or SIGTERM only sets `interrupted`, and takes effect after the block."""

        def handle(number: int, _: object) -> None:
            if self.interrupted():
                raise KeyboardInterrupt
            self._signal = number

        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        earlier = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, handler)
        if self._signal is not None:
            signal.raise_signal(self._signal)
            raise KeyboardInterrupt  # if the caller's handler lets the program go on
