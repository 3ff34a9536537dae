"""Spread pure computations over the cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_WORTH_A_PROCESS = 16
_work: Callable[[int], Any]


def spread(function: Callable[[Item], Answer], items: Sequence[Item]) -> list[Answer]:
    """Only the answers are pickled. That needs fork, which is safe to use only on Linux."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    processes = min(cores, len(items) // _WORTH_A_PROCESS)
    if processes < 2 or multiprocessing.current_process().daemon:
        return [function(item) for item in items]
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(processes, context, _start, (lambda index: function(items[index]),))
    try:
        return list(pool.map(_answer, range(len(items)), chunksize=_WORTH_A_PROCESS // 2))
    finally:
        pool.shutdown(cancel_futures=True)


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends the pool
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _answer(index: int) -> Any:
    return _work(index)
