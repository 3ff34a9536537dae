"""`python -m testbed.kernel` prints `built`, `failed` or `untried`. scripts/run asks it before each run."""

from testbed.errors import MachineError
from testbed.kernel import cache


def _state() -> str:
    try:
        cache.find()
    except MachineError:
        return "untried" if cache.last_failure() is None else "failed"
    return "built"


if __name__ == "__main__":
    if cache.work().is_symlink() or cache.work().exists():
        from testbed.kernel.workshop import tidy

        tidy()
    print(_state())
