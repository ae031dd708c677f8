"""Decodes media in a child process, which can be killed when it takes too long.

A thread cannot be stopped inside PDFium, FFmpeg or Pillow. `multiprocessing` would either fork a process that has
threads and a GPU, or run the user's script a second time. So this module is started as a program of its own.
"""

import faulthandler
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")

_ORPHAN_SECONDS = 5
"""A child ends itself this long after its time limit, in case the server is no longer there to kill it."""


class WorkerEnded(Exception):
    """Raised when the child process crashed or was killed before it answered."""


class Worker:
    """Runs one function at a time in the child process, which is started when it is needed."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the process unless it is running, and wait until it is ready."""
        if self._process and self._process.poll() is None:
            return
        self.close()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C in the terminal is for the server, which lets its requests finish
        )
        self._exchange(None)

    def call(self, seconds: float, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)`, or raise its exception. After `seconds`, kill it and raise `TimeoutError`.

        The process must have been started.
        """
        timed_out = threading.Event()

        def time_out() -> None:
            timed_out.set()
            self.kill()

        timer = threading.Timer(seconds, time_out)
        timer.start()
        try:
            result, error = self._exchange((seconds, function, arguments))
        except WorkerEnded:
            if not timed_out.is_set():
                raise
        finally:
            timer.cancel()
            timer.join()
        if timed_out.is_set():
            self.close()
            raise TimeoutError
        if error:
            raise error
        return result

    def kill(self) -> None:
        """End the call that is under way. Any thread may call this."""
        process = self._process
        if process:
            process.kill()

    def close(self) -> None:
        """Kill the child process, wait for it and close its pipes. A later `start` makes a new one."""
        process = self._process
        if process:
            self._process = None
            with suppress(OSError), process:  # closing a broken pipe fails
                process.kill()

    def _exchange(self, message: object) -> Any:
        """Send one message to the child, and return its reply. Raise `WorkerEnded` if the child is gone."""
        assert self._process and self._process.stdin and self._process.stdout
        try:
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            self.close()
            raise WorkerEnded from error


def _answer_calls() -> None:
    """Run the child's main loop, which answers calls until the server closes the pipe."""
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints must not get into a reply
    warnings.simplefilter("ignore")
    with suppress(EOFError, BrokenPipeError), replies:
        while True:
            pickle.dump(_answer(pickle.load(sys.stdin.buffer)), replies)
            replies.flush()


def _answer(call: tuple[float, Callable[..., Any], tuple[Any, ...]] | None) -> tuple[Any, Exception | None]:
    """Run one call, and return its result and its exception. A call of None only asks whether the child is ready."""
    if call is None:
        return None, None
    seconds, function, arguments = call
    faulthandler.dump_traceback_later(seconds + _ORPHAN_SECONDS, exit=True)
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error
    finally:
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    _answer_calls()
