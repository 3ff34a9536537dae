"""Two ways to use all cores: threads for work that mostly waits for a guest, and processes for computations."""

import contextvars
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from testbed.core.errors import RunError

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_STOPS: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("stops", default=())
_WORTH_A_PROCESS = 16
"""A process is forked only for at least this many items."""
_work: Callable[[int], Any]


def side_by_side(work: Callable[[Item], Answer], tasks: deque[Item], width: int) -> Generator[Answer, None, None]:
    """Yield each task's outcome as it ends. The caller may change `tasks` meanwhile.

    An error, or closing the generator, interrupts the tasks that are under way.
    """
    if width == 1:
        while tasks:
            yield work(tasks.popleft())
        return
    stop, running = threading.Event(), set[Future[Answer]]()

    def stoppable(task: Item) -> Answer:
        _STOPS.set((*_STOPS.get(), stop))
        return work(task)

    with ThreadPoolExecutor(width) as threads:
        try:
            while tasks or running:
                while tasks and len(running) < width:
                    running.add(threads.submit(contextvars.copy_context().run, stoppable, tasks.popleft()))
                # One at a time, as each may change what should be started next.
                ended = wait(running, return_when=FIRST_COMPLETED).done.pop()
                running.remove(ended)
                yield ended.result()
        finally:
            stop.set()


def check_interrupted() -> None:
    """Ctrl-C reaches only the main thread. Whatever waits on another one calls this, and is interrupted alike."""
    if any(stop.is_set() for stop in _STOPS.get()):
        raise KeyboardInterrupt


def spread(
    function: Callable[[Item], Answer], items: Sequence[Item], lost: Callable[[Item], Answer] | None = None
) -> list[Answer]:
    """Compute on forked processes, so that only the answers are pickled. Forking is safe only on Linux.

    If a process is killed, which lack of memory can cause, half as many go on. If the last is killed too, its item
    is answered by `lost`, or else RunError is raised.
    """
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    processes = min(cores, len(items) // _WORTH_A_PROCESS)
    if processes < 2 or multiprocessing.current_process().daemon:
        return [function(item) for item in items]
    context = multiprocessing.get_context("fork")
    answers: list[Answer] = []
    while len(answers) < len(items):
        pool = ProcessPoolExecutor(processes, context, _start, (lambda index: function(items[index]),))
        at_once = _WORTH_A_PROCESS // 2 if processes > 1 else 1
        try:
            for answer in pool.map(_answer, range(len(answers), len(items)), chunksize=at_once):
                answers.append(answer)  # those that came before a kill are kept
        except BrokenProcessPool:
            if processes > 1:
                processes //= 2
            elif lost:
                answers.append(lost(items[len(answers)]))
            else:
                raise RunError(
                    "the processes that plan this sweep keep being killed, perhaps for lack of memory: "
                    "free some, or sweep smaller jobs"
                ) from None
        finally:
            pool.shutdown(cancel_futures=True)
    return answers


def _start(work: Callable[[int], Any]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends the pool
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # the parent's handler would take it for the user's interrupt
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _answer(index: int) -> Any:
    return _work(index)
