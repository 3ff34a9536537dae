"""Run as a module, this prints `built`, `failed` or `untried`. scripts/run asks it before each run."""

from testbed.backends.kernel import cache
from testbed.core.errors import MachineError


def _state() -> str:
    try:
        cache.find()
    except MachineError:
        return "untried" if cache.last_failure() is None else "failed"
    return "built"


if __name__ == "__main__":
    if cache.work().is_symlink() or cache.work().exists():
        from testbed.backends.kernel.build import tidy

        tidy()
    print(_state())
