"""Python imports this at its start, while `launch` has put this folder on PYTHONPATH.

Any Python that the script starts finds it, whatever its version and its packages.
"""

import importlib
import os
import sys
from pathlib import Path


def _start() -> None:
    folder = Path(__file__).parent
    sys.path[:] = [entry for entry in sys.path if entry != str(folder)]
    if os.environ.get("TESTBED_SCRIPT_PREFIX") == sys.prefix:
        sys.path.insert(0, str(folder.parents[3]))  # the testbed that was started, which need not be installed
        importlib.import_module("testbed")
        del sys.path[0]
        importlib.import_module("testbed.runtime.script.launch").arrive()

    own = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # the installation's, which this one has hidden
    except ImportError as error:
        sys.modules[__name__] = own
        if error.name != __name__:
            raise


_start()
