"""When one rank dies, the others end too, and one of them says what happened."""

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
    """Ranks that Lightning starts from inside this block end when rank 0 does, even in the middle of a collective.

    So does rank 0, where a Python caller started it.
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
        if not _is_lost_peer(error):
            raise
        time.sleep(10 if launcher and rank else 1)  # a watcher knows which rank it was, and ends this process first
        raise RunError(f"Another rank has ended. {_ADVICE}") from error
    finally:
        left.set()
        os.environ.pop(LAUNCHER_VARIABLE, None)


class RankWatch(Callback):
    """For rank 0. Lightning answers the death of a rank that it started by killing all others, without a word."""

    def __init__(self) -> None:
        self._may_speak = threading.Lock()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        for rank, process in enumerate(getattr(trainer.strategy.launcher, "procs", []), trainer.global_rank + 1):
            threading.Thread(target=self._watch, args=(rank, process), daemon=True).start()

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        if not _is_lost_peer(exception):
            self._may_speak.acquire(blocking=False)  # this rank has its own cause, and Lightning may kill the others

    def _watch(self, rank: int, process: "subprocess.Popen[bytes]") -> None:
        status = process.wait()
        if status < 0 and self._may_speak.acquire(blocking=False):
            _leave(f"Rank {rank} was ended by {signal.Signals(-status).name}. {_ADVICE}")


def _is_lost_peer(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _LOST_PEER)


def _watch_launcher(launcher: int, rank: int, left: threading.Event) -> None:
    while os.getppid() == launcher:
        time.sleep(0.5)
    _leave(f"Rank 0 has ended. {_ADVICE}" if rank == 1 and not left.is_set() else None)


def _leave(message: str | None) -> NoReturn:
    """At once: the main thread may be inside a collective."""
    try:
        if message:
            error_console.show_cursor()
            error_console.print(f"\nError: {message}")
    finally:
        os._exit(1)
