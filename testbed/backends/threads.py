"""Work that goes side by side on threads, each of which mostly waits for a guest."""

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

Task = TypeVar("Task")
Done = TypeVar("Done")

_STOPS: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar("stops", default=())


def side_by_side(work: Callable[[Task], Done], tasks: deque[Task], width: int) -> Generator[Done, None, None]:
    """Yield each task's outcome as it ends. The caller may change `tasks` meanwhile.

    An error, or closing the generator, interrupts the tasks that are under way.
    """
    if width == 1:
        while tasks:
            yield work(tasks.popleft())
        return
    stop, running = threading.Event(), set[Future[Done]]()

    def stoppable(task: Task) -> Done:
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
