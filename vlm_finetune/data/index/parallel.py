"""Runs a function over many tasks on all cores. The results keep their order, and few are in memory at a time."""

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
"""Worker processes are started only if the work takes longer than this."""

_work: Callable[[Any], Any]


def core_count() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(work: Callable[[Task], Result], tasks: Iterable[Task]) -> Iterator[Result]:
    """Yield `work(task)` for each task, in order.

    The first tasks run in this process, and the rest in worker processes. `work` is sent to each worker only once, so
    it may be large and may keep a cache.
    """
    remaining = iter(tasks)
    cores = 1 if multiprocessing.current_process().daemon else core_count()  # A daemon may not start processes.
    deadline = time.monotonic() + SERIAL_SECONDS
    for task in remaining:
        if cores > 1 and time.monotonic() >= deadline:
            yield from _in_processes(work, chain([task], remaining), cores)
            return
        yield work(task)


def _in_processes(work: Callable[[Task], Result], tasks: Iterable[Task], cores: int) -> Iterator[Result]:
    """Yield `work(task)` for each task from a pool of processes, with at most a few tasks waiting for each."""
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
    """Prepare a worker process: store `work`, leave Ctrl-C to the parent, and use only one thread."""
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    """End this worker when its parent ends. Otherwise a killed run's worker would keep the index locked for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run(task: Any) -> Any:
    return _work(task)
