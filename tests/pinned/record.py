"""The command that records the pins: it runs their tests, which then store what they observe."""

import os
import sys

import pytest

if __name__ == "__main__":
    os.environ["RECORD_PINS"] = "1"
    sys.exit(pytest.main(sys.argv[1:] or ["tests/pinned", "tests/integration/test_pinned.py"]))
