"""Ends the other ranks when one rank dies, and lets one of them say what happened."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from lightning import Callback, LightningModule, Trainer

from vlm_finetune.utils.errors import RunError
from vlm_finetune.utils.terminal import error_console

LAUNCHER_VARIABLE = "VLM_FINETUNE_LAUNCHER"
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe")  # gloo raises RuntimeError
_ADVICE = (
    "A rank that leaves no message was most often killed for lack of host memory. "
    "Try fewer --devices, a lower --mbs or --gradient-checkpointing, and continue with --resume."
)


@contextmanager
def tied_to_launcher() -> Iterator[None]:
    """Make the ranks that Lightning starts inside this block end when rank 0 does, even in the middle of a collective.

    If a Python caller has started rank 0, then rank 0 ends with that caller in the same way.
    """
    rank = int(os.environ.get("LOCAL_RANK", "0"))
    launcher = os.environ.get(LAUNCHER_VARIABLE)
    left = threading.Event()
    if launcher:
        threading.Thread(target=_watch_launcher, args=(int(launcher), rank, left), daemon=True).start()
    if rank == 0:
        os.environ[LAUNCHER_VARIABLE] = str(os.getpid())
    try:
        yield
    except RuntimeError as error:
        if not is_lost_peer(error):
            raise
        time.sleep(10 if launcher and rank else 1)  # a watcher knows which rank it was, and ends this process first
        raise RunError(f"Another rank has ended. {_ADVICE}") from error
    finally:
        left.set()
        os.environ.pop(LAUNCHER_VARIABLE, None)


class RankWatch(Callback):
    """Reports, as a callback on rank 0, which other rank a signal has killed.

    Lightning itself answers the death of a rank by killing all others, without a message.
    """

    def __init__(self) -> None:
        self._may_speak = threading.Lock()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        for rank, process in enumerate(getattr(trainer.strategy.launcher, "procs", []), trainer.global_rank + 1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if not is_lost_peer(exception):
            self._may_speak.acquire(blocking=False)  # this rank has its own cause, and Lightning may kill the others

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        status = process.wait()
        if status < 0 and self._may_speak.acquire(blocking=False):
            _leave(f"Rank {rank} was ended by {signal.Signals(-status).name}. {_ADVICE}")


def is_lost_peer(error: BaseException) -> bool:
    """Return whether `error` is that of a collective in which another rank has ended."""
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _LOST_PEER)


def _watch_launcher(launcher: int, rank: int, left: threading.Event) -> None:
    """Wait until the parent process has ended, and then end this one. Only rank 1 prints why."""
    while os.getppid() == launcher:
        time.sleep(0.5)
    _leave(f"Rank 0 has ended. {_ADVICE}" if rank == 1 and not left.is_set() else None)


def _leave(message: str | None) -> NoReturn:
    """Print the message and end the process at once, since the main thread may be waiting inside a collective."""
    try:
        if message:
            error_console.print(f"\nError: {message}")
    finally:
        os._exit(1)
