"""Spreads work over all cores, in order, with little of it in memory at a time."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import chain
from typing import Any, TypeVar

from vlm_finetune.utils.errors import RunError

Task = TypeVar("Task")
Result = TypeVar("Result")

SERIAL_SECONDS = 1.0
"""Work that is done by then is not worth starting processes for."""

_work: Callable[[Any], Any]


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Each process gets its own copy of `work`, once."""
    remaining, cores = iter(tasks), 1 if multiprocessing.current_process().daemon else core_count()
    deadline = time.monotonic() + SERIAL_SECONDS
    for task in remaining:
        if cores > 1 and time.monotonic() >= deadline:
            yield from _in_processes(work, chain([task], remaining), cores)
            return
        yield work(task)


def _in_processes(work: Callable[[Task], Result], tasks: Iterable[Task], cores: int) -> Iterator[Result]:
    # A forked process need not import torch and transformers again, which takes seconds and hundreds of MB.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(cores, context, _start, (work,))
    waiting: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            waiting.append(pool.submit(_run, task))
            if len(waiting) > 3 * cores:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    except BrokenProcessPool as error:
        raise RunError("A process that was reading the data died, most likely for lack of memory.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    """A worker that outlived a killed run would hold its lock on the index for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _work(task)
