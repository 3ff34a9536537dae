"""`python -m testbed.kernel` prints `due` if no build has been tried yet. scripts/run asks before each run."""

from testbed.errors import MachineError
from testbed.kernel import cache, workshop


def _is_due() -> bool:
    try:
        cache.find()
    except MachineError:
        return cache.last_failure() is None
    return False


if __name__ == "__main__":
    workshop.tidy()
    print("due" if _is_due() else "settled")
